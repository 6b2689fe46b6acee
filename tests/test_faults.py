"""Under every writing command, whatever goes wrong: nothing that existed is lost, and nothing partial looks whole."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from weightsmith.core import staging, writer

COMMANDS = [
    "convert model.ckpt -o out/x.safetensors --dtype f16",
    "convert model.safetensors -o out/x.safetensors --max-shard-size 1MB",
    "convert model.safetensors -o out --layout diffusers",
    "convert flux.safetensors -o out/x.gguf",
    "convert flux.safetensors -o out/x.bpk",
    "meta set flux.safetensors a=b -o out/x.safetensors",
    "meta strip style.safetensors -o out/x.safetensors",
    "split model.safetensors -o out",
    "combine model.safetensors vae.safetensors -o out/x.safetensors",
    "merge flux.safetensors flux-tuned.safetensors -o out/x.safetensors",
    "lora convert style.safetensors -o out/x.safetensors --for diffusers",
    "lora bake flux.safetensors style.safetensors -o out/x.safetensors",
    "lora merge style.safetensors detail.safetensors -o out/x.safetensors",
    "lora resize style.safetensors -o out/x.safetensors --rank 4",
    "lora extract flux.safetensors flux-tuned.safetensors -o out/x.safetensors --rank 4",
]
SEVERAL_FILES = [command for command in COMMANDS if "shard" in command or "-o out " in f"{command} "]
every_command = pytest.mark.parametrize("command", COMMANDS)
pytestmark = pytest.mark.usefixtures("in_samples")

DYING = """
import itertools, os, sys
from weightsmith.cli.main import main
from weightsmith.core import staging, writer

owner, name = (writer._Output, "put") if sys.argv[1] == "writing" else (staging, "_publish")
real, calls = getattr(owner, name), itertools.count()
setattr(owner, name, lambda *arguments: os._exit(9) if next(calls) else real(*arguments))
main(sys.argv[2:])
"""


def contents(pattern="*"):
    return {path: path.read_bytes() for path in Path("out").rglob(pattern) if path.is_file()}


def visible():
    return contents("[!.]*")


def earlier_output(cli, command):
    """Run the command, and mark its files so that they cannot be confused with those of a later run."""
    cli(*command.split())
    for path, content in contents().items():
        path.write_bytes(content + b" ")
    return contents()


def on_second_call(monkeypatch, owner, name, act):
    real, calls = getattr(owner, name), itertools.count()

    def wrapper(*arguments):
        if next(calls) == 1:
            act()
        return real(*arguments)

    monkeypatch.setattr(owner, name, wrapper)


def raising(error):
    def act():
        raise error

    return act


@every_command
def test_an_interruption_or_a_full_disk_changes_nothing(command, cli, monkeypatch):
    before = earlier_output(cli, command)
    for error, code, said in (
        (KeyboardInterrupt(), 130, "Interrupted"),
        (OSError(errno.ENOSPC, "No space left on device"), 1, "No space left"),
    ):
        with monkeypatch.context() as patch:
            on_second_call(patch, writer._Output, "put", raising(error))
            assert said in cli(*command.split(), "--force", code=code).err
        assert contents() == before


@every_command
def test_a_kill_keeps_the_old_output_and_the_next_run_tidies_up(command, cli):
    before = earlier_output(cli, command)
    assert subprocess.run([sys.executable, "-c", DYING, "writing", *command.split(), "--force"]).returncode == 9
    assert visible() == before != contents()
    cli(*command.split(), "--force")
    assert contents().keys() == before.keys()


@every_command
def test_too_little_space_is_refused_first_but_not_in_a_dry_run(command, cli, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100))
    assert "Free some space" in cli(*command.split(), code=1).err
    assert cli(*command.split(), "--dry-run", "--json").record["tensors"]
    assert not Path("out").exists()


@every_command
def test_an_input_that_shrinks_fails_the_run(command, cli, monkeypatch):
    source = next(word for word in command.split() if "." in word)
    on_second_call(monkeypatch, writer._Output, "put", lambda: os.truncate(source, 1000))
    assert f"{source}: the file changed" in cli(*command.split(), code=1).err
    assert not Path("out").exists()


@every_command
@pytest.mark.usefixtures("file_locks")
def test_of_two_writers_the_first_to_finish_keeps_the_name(command, cli, monkeypatch):
    theirs = {}

    def overtake():
        subprocess.run([sys.executable, "-m", "weightsmith", *command.split()], check=True, capture_output=True)
        theirs.update(visible())

    on_second_call(monkeypatch, writer._Output, "put", overtake)
    assert "already exists" in cli(*command.split(), "--threads", 1, code=1).err
    assert contents() == theirs != {}


@pytest.mark.parametrize("command", SEVERAL_FILES)
def test_a_failure_among_the_renames_restores_the_old_files(command, cli, monkeypatch):
    before = earlier_output(cli, command)
    on_second_call(monkeypatch, staging, "_publish", raising(PermissionError(errno.EACCES, "The file is in use")))
    cli(*command.split(), "--force", code=1)
    assert contents() == before


@pytest.mark.parametrize("command", SEVERAL_FILES)
def test_a_kill_among_the_renames_mixes_no_old_file_with_a_new_one(command, cli):
    before = earlier_output(cli, command)
    subprocess.run([sys.executable, "-c", DYING, "renaming", *command.split(), "--force"])
    assert len(visible()) == 1
    assert sorted(contents("*.replaced").values()) == sorted(before.values())
