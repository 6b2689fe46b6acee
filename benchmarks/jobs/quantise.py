"""Quantising, against ggml where GGML_LIBRARY names it, stable-diffusion.cpp if it is installed, and torch."""

import os
from importlib.util import find_spec

from benchmarks.harness import Case, peer

GOALS = {"q4_k": 5, "q5_k": 5, "q6_k": 5, "q2_k": 5, "q3_k": 2, "q8_0": 2, "q4_0": 1, "q4_1": 1, "q5_0": 1, "q5_1": 1}


def cases(bench):
    flux = bench.model("flux", "BF16")
    for dtype in GOALS:
        yield _blocks(bench, "Flux", flux, dtype, os.cpu_count())
    # Real weights, such as google/flan-t5-base, on one core.
    if (real := os.environ.get("REAL_WEIGHTS")) and not bench.small:
        for dtype in GOALS:
            yield _blocks(bench, "real weights on one core", real, dtype, 1)
    out = bench.out / "out.safetensors"
    for dtype, goal in (("fp8_scaled", 4), ("int8", 2)):
        yield _case(f"{dtype}, Flux", flux, out, dtype, {"torch": peer("torch_scaled.py", flux, out, dtype)}, goal)
    whole = bench.model("flux-whole", "BF16", seed=None)
    command = ["convert", whole, "-o", bench.disk / "out.gguf", "--dtype", "q4_k_m"]
    yield Case("q4_k_m, all of Flux, to disk", command, memory=384)


def _blocks(bench, title, source, dtype, threads):
    out = bench.out / "out.gguf"
    peers = {"ggml": peer("ggml_quantise.py", source, out, dtype, threads)} if "GGML_LIBRARY" in os.environ else {}
    if title == "Flux" and dtype in ("q4_k", "q8_0", "q4_0") and find_spec("stable_diffusion_cpp"):
        peers["sd.cpp"] = peer("sdcpp_convert.py", source, out, dtype)
    return _case(f"{dtype}, {title}", source, out, dtype, peers, GOALS[dtype], threads)


def _case(name, source, out, dtype, peers, goal, threads=None):
    return Case(
        name,
        ["convert", source, "-o", out, "--dtype", dtype, *(["--threads", threads] if threads else [])],
        f"ws.convert({str(source)!r}, {str(out)!r}, dtype={dtype!r}, threads={threads})",
        peers,
        goal=dict.fromkeys(peers, goal),
        memory=384,
    )
