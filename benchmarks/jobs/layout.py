"""Layout conversions, which only move bytes, against a plain copy of the file."""

import weightsmith as ws
from benchmarks.harness import Case


def cases(bench):
    flux, sd1 = bench.model("flux", "F16"), bench.model("sd1", "F16")
    original = bench.cached("flux-original-F16.safetensors", lambda path: _save_original(flux, path))
    file, folder = bench.out / "out.safetensors", bench.out / "folder"
    yield _case("Flux, diffusers to original", flux, file, "original")
    yield _case("Flux, original to a diffusers folder", original, folder, "diffusers")
    yield _case("SD1, diffusers to original", sd1, file, "original")

    on_disk = _case("Flux, diffusers to original, to disk", flux, bench.disk / "out.safetensors", "original")
    copy = ["sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"', flux, bench.disk / "copy"]
    on_disk.peers, on_disk.goal = {"cp and sync": copy}, {"cp and sync": 1 / 1.3}
    yield on_disk


def _case(name, source, out, layout):
    return Case(
        name,
        command=["convert", source, "-o", out, "--layout", layout],
        api=f"ws.save(ws.open({str(source)!r}).apply(ws.Layout({layout!r})), {str(out)!r})",
        peers={"cp": ["cp", "--reflink=never", source, out.with_name("copy")]},
        goal={"cp": 1 / 1.3},
        memory=128,
    )


def _save_original(source, path):
    with ws.open(source) as model:
        ws.save(model.apply(ws.Layout("original")), path)
