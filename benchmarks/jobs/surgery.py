"""Commands that copy tensors under a new header, against a torch script and a plain copy."""

import weightsmith as ws
from benchmarks import models
from benchmarks.harness import Case, peer


def cases(bench):
    denoiser, out, folder = str(bench.model("sd1")), str(bench.out / "out.safetensors"), str(bench.out / "parts")
    vae = str(bench.cached("vae.safetensors", lambda path: _noise("vae", bench, path)))
    whole = str(bench.cached("sd1-whole.safetensors", lambda path: ws.combine([denoiser, vae], path)))
    peers = {"torch": peer("torch_cast.py", whole, out, "float16"), "cp": ["cp", "--reflink=never", whole, out]}
    jobs = {
        "meta set": (["meta", "set", whole, "a=b", "-o", out], f"ws.set_metadata({whole!r}, {out!r}, {{'a': 'b'}})"),
        "split": (["split", whole, "-o", folder], f"ws.split({whole!r}, {folder!r})"),
        "combine": (["combine", whole, vae, "-o", out], f"ws.combine({[whole, vae]!r}, {out!r})"),
    }
    for name, (command, api) in jobs.items():
        yield Case(f"{name}, SD1", command, api, peers, goal={"torch": 2}, memory=128)


def _noise(family, bench, path):
    models.write_noise(path, models.model_shapes(family, bench.small), "F16", 0)
