"""Merges and comparisons, against torch scripts and, where it is installed, sd-mecha."""

from importlib.util import find_spec

import weightsmith as ws
from benchmarks import models
from benchmarks.harness import Case, peer
from benchmarks.models import TITLES

LINEAR = {"torch": 2.5, "sd-mecha": 10}
OTHERS = {"torch": 2, "sd-mecha": 2}

# The peers hold whole models in memory, so three of SDXL would not fit.
MERGES = {
    "weighted-sum": ("sd1", "sdxl", "flux"),
    "add-difference": ("sd1", "flux"),
    "slerp": ("sd1", "flux"),
    "ties": ("sd1", "flux-slice"),
    "dare": ("sd1", "flux-slice"),
}


def cases(bench):
    for method, families in MERGES.items():
        for family in families:
            yield _merge(bench, method, family)
    for family in ("sd1", "sdxl", "flux"):
        a, b = (_model(bench, family, seed) for seed in (0, 1))
        peers = {"torch": peer("torch_diff.py", a, b)}
        api = f"ws.diff({str(a)!r}, {str(b)!r})"
        yield Case(f"diff, {TITLES[family]}", ["diff", a, b], api, peers, goal=LINEAR, memory=160, code=1)


def _merge(bench, method, family):
    count = 2 if method in ("weighted-sum", "slerp") else 3
    a, b, *base = inputs = [str(_model(bench, family, seed)) for seed in range(count)]
    out = str(bench.out / "out.safetensors")
    peers = {"torch": peer("torch_merge.py", method, out, *inputs)}
    if find_spec("sd_mecha"):
        peers["sd-mecha"] = peer("mecha_merge.py", method, out, *inputs)
    return Case(
        f"{method}, {TITLES[family]}",
        command=["merge", a, b, "-o", out, "--method", method, "--alpha", "0.3", *(base and ["--base", *base])],
        api=f"ws.merge({[a, b]!r}, {out!r}, method={method!r}, alpha=0.3, base={base[0] if base else None!r})",
        peers=peers,
        goal=LINEAR if method in ("weighted-sum", "add-difference") else OTHERS,
        memory=160,
    )


def _model(bench, family, seed):
    """A denoiser under its original names, which are those that sd-mecha knows."""

    def make(path):
        shapes = ws.normalize(models.model_shapes(family, bench.small))
        prefixed = {f"model.diffusion_model.{name}": shape for name, shape in shapes.items()}
        models.write_noise(path, prefixed, "BF16" if family.startswith("flux") else "F16", seed)

    return bench.cached(f"{family}-to-merge-{seed}.safetensors", make)
