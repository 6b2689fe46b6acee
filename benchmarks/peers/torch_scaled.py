"""torch_scaled.py SRC OUT fp8_scaled|int8: give each matrix of the blocks a scale, as conversion scripts do."""

import sys

import torch
from safetensors.torch import load_file, save_file

tensors = load_file(sys.argv[1])
for name in [name for name, tensor in tensors.items() if tensor.ndim == 2 and "block" in name]:
    weight = tensors[name].float()
    if sys.argv[3] == "int8":
        scale = weight.abs().amax(1, keepdim=True) / 127
        tensors[name] = (weight / scale).round_().to(torch.int8)
    else:
        scale = weight.abs().max() / 448
        tensors[name] = (weight / scale).clamp_(-448, 448).to(torch.float8_e4m3fn)
    tensors[f"{name}_scale"] = scale
save_file(tensors, sys.argv[2])
