"""PyTorch's layout to Burn's."""

import math

import numpy as np

from benchmarks import models
from benchmarks.harness import Case, peer


def cases(bench):
    out = bench.out / "out.bpk"
    for label, family, dtype in (("SD1", "sd1", "F32"), ("Flux", "flux", "F16")):
        source = bench.model(family, dtype)
        largest = max(map(math.prod, models.model_shapes(family, bench.small).values()))
        yield Case(
            f"To Burn, {label} in {dtype}",
            command=["convert", source, "-o", out],
            api=f"ws.convert({str(source)!r}, {str(out)!r})",
            peers={"torch": peer("torch_to_burn.py", source, out.with_suffix(".safetensors"))},
            goal={"torch": 2},
            memory=256 + 2 * largest * np.dtype(models.ARRAYS[dtype]).itemsize // 2**20,
        )
