"""The identity adapter."""

from __future__ import annotations

from weightsmith.core.adapter import Adapter
from weightsmith.core.checkpoint import Checkpoint


class PassThrough(Adapter):
    """Change nothing: the start of a chain that is built step by step, or the stand-in for an optional step."""

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint
