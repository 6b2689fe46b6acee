"""torch_to_burn.py SRC OUT: load, transpose the Linear weights, rename the norms and save, as porting scripts do."""

import sys

from safetensors.torch import load_file, save_file

tensors = load_file(sys.argv[1])
result = {}
for name, tensor in tensors.items():
    module, _, leaf = name.rpartition(".")
    if tensors.get(f"{module}.weight", tensor).ndim == 1:
        name = f"{module}.{'gamma' if leaf == 'weight' else 'beta'}"
    result[name] = tensor.t().contiguous() if tensor.ndim == 2 else tensor
save_file(result, sys.argv[2])
