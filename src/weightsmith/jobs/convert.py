"""`convert`: one input, a chain of adapters, one output."""

from __future__ import annotations

from typing import Unpack

from weightsmith.core.locations import PathLike
from weightsmith.jobs.open import Input, opened
from weightsmith.jobs.options import Options
from weightsmith.jobs.save import Result, save


def convert(source: Input, out: PathLike, **options: Unpack[Options]) -> Result:
    """Write `source` to `out`, in the container that the name asks for."""
    with opened(source, options) as checkpoint:
        return save(checkpoint, out, **options)
