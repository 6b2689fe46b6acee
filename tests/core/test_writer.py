import errno
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import weightsmith as ws
from tests.files import noise
from weightsmith.core import dtypes, staging
from weightsmith.core.views import Computed


def model_that(action):
    """A checkpoint that does something while it is being written."""

    def compute(start, stop):
        action()
        return np.ones(stop - start, np.float32)

    return ws.Checkpoint({"a": ws.InMemory(noise(100)), "b": Computed(dtypes.F32, (100,), compute)})


def fail(error):
    def action(*_):
        raise error

    return action


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize("shard", [None, 400])
def test_a_failed_run_leaves_only_what_was_there(tmp_path, error, shard):
    out = tmp_path / "out.safetensors"
    out.write_bytes(b"old")
    with pytest.raises((KeyboardInterrupt, ws.RefusedError)):
        ws.save(model_that(fail(error)), out, force=True, max_shard_size=shard)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_failed_run_removes_the_folders_that_it_made(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        ws.save(model_that(fail(KeyboardInterrupt())), tmp_path / "new" / "deep" / "out.safetensors")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("links", [True, False])
def test_the_slower_of_two_writers_does_not_replace_the_other(tmp_path, monkeypatch, links):
    if not links:
        monkeypatch.setattr(os, "link", fail(OSError(errno.EPERM, "no links on this drive")))
    out = tmp_path / "out.safetensors"
    with pytest.raises(ws.RefusedError, match="already exists"):
        ws.save(model_that(lambda: ws.save(ws.Checkpoint({"first": ws.InMemory(noise(2))}), out)), out)
    assert list(load_file(out)) == ["first"]
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.usefixtures("file_locks")
def test_what_a_killed_run_left_is_cleared_but_a_live_run_is_left_alone(tmp_path):
    out, abandoned = tmp_path / "out.safetensors", tmp_path / ".out.safetensors.0123abcd.partial"
    abandoned.write_bytes(b"half")
    with staging.staged([out]) as (file,):
        file.write(b"live")
        staging.clear_abandoned(out)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"live"]


def test_free_space_is_checked_first_but_not_for_a_dry_run(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    model, out = model_that(fail(AssertionError("read"))), tmp_path / "out.safetensors"
    with pytest.raises(ws.RefusedError, match="has 10 free"):
        ws.save(model, out)
    assert ws.save(model, out, dry_run=True).tensors["b"] == {"dtype": "F32", "shape": [100]}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("size", [200, 5000])
def test_an_input_that_changes_during_the_run_stops_it(tmp_path, size):
    source = tmp_path / "in.safetensors"
    save_file({"x": noise(1000)}, source)
    with ws.open(source) as model:
        changing = model_that(lambda: os.truncate(source, size))
        with pytest.raises(ws.BadFileError, match="changed while"):
            ws.save(model.derive({**changing, **model}), tmp_path / "out.safetensors", threads=1)
    assert list(tmp_path.iterdir()) == [source]


def test_a_tensor_that_gives_the_wrong_data_is_not_written(tmp_path):
    wrong = Computed(dtypes.F16, (4,), lambda start, stop: np.zeros(4, np.int16))
    with pytest.raises(ws.RefusedError, match="w gave 4 int16"):
        ws.save(ws.Checkpoint({"w": wrong}), tmp_path / "out.safetensors")
