"""Casts, and the commands that read only a header."""

import sys

from benchmarks.harness import Case, peer


def cases(bench):
    sd1, flux = bench.model("sd1", "F32"), bench.model("flux", "F16")
    ckpt = bench.cached("sd1-F32.ckpt", lambda path: _save_with_torch(sd1, path))
    for label, source in (("SD1", sd1), ("SD1 .ckpt", ckpt)):
        yield _cast(f"F32 to F16, {label}", source, bench.out, "f16", "float16", 3.5)
    yield _cast("F16 to fp8, Flux", flux, bench.out, "fp8_e4m3", "float8_e4m3fn", 5)

    on_disk = _cast("F32 to F16, SD1, to disk", sd1, bench.disk, "f16", "float16", None)
    copy = ["sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"', bench.model("sd1"), bench.disk / "copy"]
    on_disk.peers, on_disk.goal = {"cp and sync": copy}, {"cp and sync": 1 / 1.2}
    yield on_disk

    whole = bench.model("flux-whole", "BF16", seed=None)
    out = bench.disk / "out.safetensors"
    yield Case("BF16 to fp8, all of Flux, to disk", ["convert", whole, "-o", out, "--dtype", "fp8_e4m3"], memory=128)

    numpy = {"import numpy": [sys.executable, "-c", "import numpy"]}
    for label, source in (("all of Flux", whole), ("SDXL LoRA", bench.lora("sdxl"))):
        api = f"ws.inspect({str(source)!r})"
        yield Case(f"inspect, {label}", ["inspect", source], api, numpy, goal={"import numpy": 0.5})


def _cast(name, source, folder, dtype, torch_dtype, goal):
    out = folder / "out.safetensors"
    return Case(
        name,
        command=["convert", source, "-o", out, "--dtype", dtype],
        api=f"ws.convert({str(source)!r}, {str(out)!r}, dtype={dtype!r})",
        peers={"torch": peer("torch_cast.py", source, out, torch_dtype)},
        goal={"torch": goal},
        memory=128,
    )


def _save_with_torch(source, path):
    import torch
    from safetensors.torch import load_file

    torch.save({"state_dict": load_file(source)}, path)
