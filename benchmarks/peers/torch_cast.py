"""torch_cast.py SRC OUT DTYPE: load, cast and save, as conversion scripts do."""

import sys

import torch
from safetensors.torch import load_file, save_file

source, out, dtype = sys.argv[1], sys.argv[2], getattr(torch, sys.argv[3])
tensors = torch.load(source, mmap=True)["state_dict"] if source.endswith(".ckpt") else load_file(source)
matrices_only = dtype.itemsize == 1
save_file({name: t if matrices_only and t.ndim != 2 else t.to(dtype) for name, t in tensors.items()}, out)
