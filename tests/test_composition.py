"""Every feature works on every form of input, and gives what it gives on the same values in a plain file."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import weightsmith as ws

FORMS = {
    "model.ckpt": None,
    "model.safetensors.index.json": {"max_shard_size": "4MB"},
    "diffusers.safetensors": {"layout": "diffusers"},
    "folder": {"layout": "diffusers"},
    "model.bpk": {},
    "q8_0.gguf": {"dtype": "q8_0"},
    "fp8.safetensors": {"dtype": "fp8_e4m3"},
    "scaled.safetensors": {"dtype": "fp8_scaled"},
    "int8.safetensors": {"dtype": "int8"},
}
JOBS = [
    "convert MODEL",
    "combine MODEL",
    "merge MODEL flux-tuned.safetensors --alpha 0.3",
    "merge flux-tuned.safetensors MODEL --method slerp",
    "merge flux-tuned.safetensors flux.safetensors --method add-difference --base MODEL",
    "lora bake MODEL style.safetensors:0.5 detail.safetensors",
]


@pytest.fixture(scope="module", params=FORMS)
def form(request, samples, tmp_path_factory):
    """A Flux in one form, and the F32 values that it stands for in the original layout."""
    folder = tmp_path_factory.mktemp("form")
    path, plain, flux = folder / request.param, folder / "plain.safetensors", samples / "flux.safetensors"
    if FORMS[request.param] is None:
        torch.save({"state_dict": load_file(flux)}, path)
    else:
        ws.convert(flux, str(path).removesuffix(".index.json"), **FORMS[request.param])
    ws.convert(path if "dtype" in (FORMS[request.param] or {}) else flux, plain, dtype="f32")
    return path, plain


def values(path):
    with ws.open(path) as model:
        return {name: tensor.numpy() for name, tensor in ws.normalize(model).items()}


@pytest.mark.parametrize("job", JOBS)
def test_writing_jobs(form, job, cli, samples, tmp_path, monkeypatch):
    monkeypatch.chdir(samples)
    outputs = [tmp_path / "form.safetensors", tmp_path / "plain.safetensors"]
    for model, out in zip(form, outputs, strict=True):
        cli(*(model if word == "MODEL" else word for word in job.split()), "-o", out, "--dtype", "f32")
    found, expected = map(values, outputs)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert np.abs(found[name] - array).max() < 1e-6, name


@pytest.mark.parametrize("out", ["out.gguf", "out.bpk", "out"])
def test_every_container_can_be_written(form, out, cli, tmp_path):
    cli("convert", form[0], "-o", tmp_path / out, "--dtype", "f32")
    cli("convert", tmp_path / out, "-o", tmp_path / "back.safetensors")
    found, expected = values(tmp_path / "back.safetensors"), values(form[1])
    assert found.keys() == expected.keys()
    assert all(np.array_equal(found[name], array) for name, array in expected.items())


def test_reports(form, cli, samples, tmp_path):
    model, plain = form
    record = cli("inspect", model, "--json").record
    assert (record["kind"], record["architecture"]) == ("denoiser", "flux1")
    cli("check", model)
    cli("fits", model, samples / "style.safetensors")
    assert cli("diff", model, plain, "--json").record["same"]
    collection = shutil.copytree(model.parent, tmp_path / "collection")
    assert [row["architecture"] for row in cli("scan", collection, "--json").records] == ["flux1", "flux1"]


def test_extraction_and_splitting(form, cli, samples, tmp_path):
    tuned = tmp_path / "tuned.safetensors"
    ws.bake_lora(form[1], [samples / "detail.safetensors"], tuned)
    cli("lora", "extract", form[0], tuned, "-o", tmp_path / "lora.safetensors", "--rank", 24, "--dtype", "f32")
    ws.bake_lora(form[1], [tmp_path / "lora.safetensors"], tmp_path / "again.safetensors")
    again = values(tmp_path / "again.safetensors")
    assert all(np.abs(again[name] - array).max() < 1e-5 for name, array in values(tuned).items())

    (part,) = cli("split", form[0], "-o", tmp_path / "parts", "--dtype", "f32", "--json").record["written"]
    found = values(Path(part))
    assert all(np.array_equal(found[name], array) for name, array in values(form[1]).items())
