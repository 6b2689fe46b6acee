import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from samples import write_samples
from weightsmith.cli.main import main

os.environ["HF_HUB_OFFLINE"] = "1"


class Run(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def record(self):
        (only,) = self.records
        return only


@pytest.fixture
def cli(capsys):
    """Run the command in this process, and require the exit code `code` unless that is None."""

    def run(*words, code=0):
        capsys.readouterr()
        try:
            found = main([str(word) for word in words])
        except SystemExit as stop:
            found = stop.code
        result = Run(found, *capsys.readouterr())
        assert code in (None, found), result
        return result

    return run


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """The folder that `examples/samples.py` fills. Tests must not change it."""
    folder = tmp_path_factory.mktemp("samples")
    write_samples(folder)
    return folder


@pytest.fixture
def in_samples(samples, tmp_path, monkeypatch):
    """Work in a copy of the samples."""
    monkeypatch.chdir(shutil.copytree(samples, tmp_path / "samples"))
    return Path.cwd()


@pytest.fixture(scope="session")
def shared():
    """The folder of real headers and third-party files that may lie beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("no folder of real headers beside the checkout")
    return folder
