"""torch_diff.py A B: the relative difference and the cosine of each tensor."""

import sys

import torch
from safetensors.torch import load_file

first, second = map(load_file, sys.argv[1:])
for name, tensor in first.items():
    a, b = tensor.float().flatten(), second[name].float().flatten()
    norm = a.norm()
    print(name, float((a - b).norm() / norm), float(torch.dot(a, b) / (norm * b.norm())))
