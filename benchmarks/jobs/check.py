"""Scans for NaN and Inf."""

from benchmarks.harness import Case, peer
from benchmarks.jobs.convert import _save_with_torch


def cases(bench):
    sd1 = bench.model("sd1", "F32")
    ckpt = bench.cached("sd1-F32.ckpt", lambda path: _save_with_torch(sd1, path))
    for label, source in (("SD1 in F32", sd1), ("SD1 .ckpt", ckpt), ("Flux in F16", bench.model("flux", "F16"))):
        yield Case(
            f"check, {label}",
            command=["check", source],
            api=f"ws.check({str(source)!r})",
            peers={"torch": peer("torch_check.py", source)},
            goal={"torch": 2},
            memory=128,
        )
