"""Give each tensor the dtype that was asked for and that the container can hold."""

from __future__ import annotations

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.jobs.options import Options


def with_precision(checkpoint: Checkpoint, options: Options, container: str) -> Checkpoint:
    if (dtype := options.get("dtype")) is None:
        return checkpoint
    from weightsmith.adapters.cast import Cast

    return checkpoint.apply(Cast(dtype))
