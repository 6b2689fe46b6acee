"""torch_check.py SRC: load a file and name its tensors that hold NaN or Inf, as checking scripts do."""

import sys

import torch
from safetensors.torch import load_file

source = sys.argv[1]
tensors = torch.load(source, mmap=True)["state_dict"] if source.endswith(".ckpt") else load_file(source)
bad = [name for name, tensor in tensors.items() if not torch.isfinite(tensor).all()]
sys.exit(f"Not finite: {bad}" if bad else 0)
