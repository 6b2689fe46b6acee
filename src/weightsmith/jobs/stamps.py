"""What a batch's output was made from, recorded in its own metadata so that the two appear in one step.

A stamp holds only digests, since outputs get shared and paths are private.
"""

from __future__ import annotations

from weightsmith.core.checkpoint import Checkpoint

KEY = "weightsmith.made_from"


def stamped(checkpoint: Checkpoint, stamp: str | None) -> Checkpoint:
    """The checkpoint with this stamp or with none. One that came with the input would be untrue of the output."""
    if checkpoint.metadata.get(KEY) == stamp:
        return checkpoint
    metadata = {key: value for key, value in checkpoint.metadata.items() if key != KEY}
    return checkpoint.derive(metadata=metadata | ({KEY: stamp} if stamp else {}))
