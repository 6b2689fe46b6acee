"""Bounds on what a file may ask of us, each well above what real files hold. See docs/formats.md."""

from __future__ import annotations

import math
from collections.abc import Sequence

from weightsmith.core.errors import BadFileError

HEADER_BYTES = 100_000_000
"""A header, an index, a config or a sidecar. The safetensors library has the same limit."""

TENSORS = 1_000_000
DIMENSIONS = 32
NESTING = 100

VALUES = 2**48
"""In one tensor, counting each axis as at least 1: an empty tensor takes no bytes whatever its other axes claim."""

EXPANSION = 64
"""How many times its own size a file may unfold to, through compression, shared storage or repeated views."""

EXPANSION_FREE_BYTES = 256 * 2**20
"""What a file of any size may unfold to."""


def enforce(path: str, what: str, found: int, limit: int) -> None:
    """Refuse a file in which `what` is past its limit."""
    if found > limit:
        raise BadFileError(
            path,
            f"{what} is {found:,}, and the limit is {limit:,}",
            "No real model comes near this, so the file is probably damaged. Download it again.",
            "limit",
        )


def enforce_name(path: str, name: str) -> None:
    enforce(path, "the depth of a tensor's name", name.count("."), NESTING)


def enforce_shape(path: str, name: str, shape: Sequence[int]) -> None:
    enforce(path, f"the number of axes of {name}", len(shape), DIMENSIONS)
    enforce(path, f"the size of {name}", math.prod(filter(None, shape)), VALUES)
