"""Outputs appear whole or not at all: each is written beside its target, synced, and then renamed."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from weightsmith.core.errors import RefusedError

_STEM = 48
"""Characters of the target's name that its temporary file repeats, which keeps that name legal."""


def refuse_existing(targets: Sequence[Path], force: bool) -> None:
    for target in targets:
        if target.is_dir():
            raise RefusedError(f"{target} is a folder, so a file cannot be written there. Choose another name.")
        if not force and os.path.lexists(target):
            raise RefusedError(f"{target} already exists. Use --force to replace it, or choose another name.")


def refuse_full_disk(target: Path, nbytes: int) -> None:
    folder = next(parent for parent in target.absolute().parents if parent.exists())
    free = shutil.disk_usage(folder).free
    if free < nbytes:
        raise RefusedError(
            f"{target} needs {nbytes:,} bytes, but the disk has {free:,} free. Free some space, or write elsewhere."
        )


@contextmanager
def staged(targets: Sequence[Path], force: bool = False) -> Iterator[list[BinaryIO]]:
    """Open a temporary file for each target. They take their names, in order, only if the block succeeds."""
    refuse_existing(targets, force)
    temporaries = [path.with_name(f".{path.name[:_STEM]}.{os.urandom(4).hex()}.partial") for path in targets]
    new_folders = {folder for path in targets for folder in path.absolute().parents if not folder.exists()}
    try:
        with ExitStack() as stack:
            files = [stack.enter_context(_create(path)) for path in temporaries]
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())
            if sys.platform == "win32":
                stack.close()  # An open file cannot be renamed there. Elsewhere it stays locked to the end.
            refuse_existing(targets, force)
            for temporary, target in zip(temporaries, targets, strict=True):
                _publish(temporary, target, force)
    except OSError as error:
        raise RefusedError(
            f"Cannot write {targets[-1]}: {error.strerror or error}. "
            "Check the free space and the permissions of its folder."
        ) from error
    finally:
        _tidy(temporaries, new_folders)


def clear_abandoned(target: Path) -> None:
    """Delete what a killed run left beside `target`. A run that is still writing holds its file locked."""
    ours = re.compile(rf"\.{re.escape(target.name[:_STEM])}\.[0-9a-f]{{8}}\.partial")
    for path in target.parent.glob(".*.partial"):
        if ours.fullmatch(path.name):
            with suppress(OSError):
                with path.open("r+b") as file:
                    _lock(file)
                path.unlink()


def _create(temporary: Path) -> BinaryIO:
    temporary.parent.mkdir(parents=True, exist_ok=True)
    file = temporary.open("x+b")
    with suppress(OSError):
        _lock(file)
    return file


def _lock(file: BinaryIO) -> None:
    # Windows has no fcntl and needs none: it refuses to delete an open file.
    with suppress(ImportError):
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _publish(temporary: Path, target: Path, force: bool) -> None:
    if not force:
        # A link fails if another writer has just taken the name. FAT and some network drives have no links.
        with suppress(OSError):
            os.link(temporary, target)
            return
        refuse_existing([target], force)
    with suppress(FileNotFoundError):
        shutil.copymode(target, temporary)
    temporary.replace(target)


def _tidy(temporaries: Sequence[Path], new_folders: set[Path]) -> None:
    for temporary in temporaries:
        with suppress(OSError):
            temporary.unlink()
    for folder in sorted(new_folders, reverse=True):
        with suppress(OSError):
            folder.rmdir()  # Only succeeds where nothing was written.
