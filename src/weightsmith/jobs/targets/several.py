"""Several safetensors files from one checkpoint, as the subfolders of a pipeline and the parts of a split are."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from pathlib import Path

from weightsmith.core.adapter import renamed
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.writer import FilePlan
from weightsmith.jobs.options import Options
from weightsmith.jobs.save import Planned
from weightsmith.jobs.targets import safetensors

REST = ""
"""The group of the tensors that are in no other."""


def grouped(checkpoint: Checkpoint, groups: Collection[str]) -> dict[str, Checkpoint]:
    """The tensors named `<group>.<name>` by group, without that prefix. Empty groups are left out."""
    members: dict[str, dict[str, str]] = {}
    for name in checkpoint:
        group, _, local = name.partition(".")
        group, local = (group, local) if group in groups else (REST, name)
        members.setdefault(group, {})[name] = local
    return {
        group: renamed(
            Checkpoint({name: checkpoint[name] for name in names}, checkpoint.metadata, checkpoint.origin),
            names.__getitem__,
        )
        for group, names in members.items()
    }


def plan_files(checkpoint: Checkpoint, paths: Mapping[str, Path], options: Options) -> Planned:
    """Plan each group of a checkpoint whose dtypes are settled into its file, or its shards."""
    files: list[FilePlan] = []
    outdated: list[Path] = []
    for group, members in grouped(checkpoint, paths).items():
        # With a limit, even one that nothing reaches, the shards of an earlier output count as outdated.
        limit = options.get("max_shard_size") if group != REST else None
        each: Options = {**options, "max_shard_size": sys.maxsize if limit is None else limit}
        planned = safetensors.plan_as_it_is(members, paths[group], each)
        files += planned.files
        outdated += planned.outdated
        checkpoint = checkpoint.derive(notes=planned.checkpoint.account.notes)
    return Planned(checkpoint, files, outdated)
