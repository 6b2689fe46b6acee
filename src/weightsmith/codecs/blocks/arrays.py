"""GGUF blocks as functions on arrays: float32 values to packed bytes, and back."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weightsmith.codecs.blocks import packing, search
from weightsmith.codecs.blocks.lanes import WIDTH
from weightsmith.codecs.blocks.layouts import Grid, layouts

# How far past the ends of the grid, in steps, each trial puts a group's extremes. The first is the plain fit, so
# values that already lie on a grid stay on it. The rest were added one at a time, each being the one that took
# most off the error on bell-shaped, heavy-tailed and flat samples, until little was left to gain.
_WIDE_GRID = [
    *[(0, 0), (0.5, -0.25), (0, 0.5), (0.5, 0.25), (0.25, -0.75), (0.25, -0.25), (-0.25, 0.25), (0.25, 0.25)],
    *[(-1, -0.75), (-0.25, -1), (0.25, -1), (0.5, 0), (0, 0.25), (-0.75, -1), (-0.25, -0.75), (0, -1)],
    *[(-0.75, -0.25), (0, -0.5)],
]
_TRIALS: dict[str, NDArray[np.float32]] = {
    name: np.array(trials, np.float32).reshape(-1)
    for name, trials in {
        "Q8_0": [],
        "Q4_0": [0],
        "Q5_0": [0, -0.9, 0.4],
        "Q3_K": [0, -0.8, 0.5, -0.3, 0.9, -1],
        "Q6_K": [0, -1, -2, -3, -4, -5, -6, 0.4, -0.6, -1.4, -7, -2.4],
        "Q4_1": [],
        "Q5_1": [(0, 0)],
        "Q2_K": [(0, 0), (0.6, 0.4), (0.2, 0.6), (0.6, 0), (-0.2, 0.4), (0.2, 0.2), (0.2, -0.4), (0, 0.4)],
        "Q4_K": _WIDE_GRID,
        "Q5_K": _WIDE_GRID,
    }.items()
}


class Encoded(NamedTuple):
    data: NDArray[np.uint8]
    squared_error: float
    squared_values: float


def largest_value(name: str) -> float:
    """The magnitude up to which any block of this type can be encoded, given its 16-bit scales."""
    grid = layouts()[name].grid
    return packing.HALF_MAX * grid.highest_scale * (grid.highest if grid.lowest else 1)


def encode(values: NDArray[np.float32], name: str) -> Encoded:
    """Pack whole blocks of values. Raises OverflowError for NaN, infinity or anything past `largest_value`."""
    layout = layouts()[name]
    blocks = values.reshape(-1, _block_size(layout.grid))
    count = len(blocks)
    if count % WIDTH:
        blocks = np.concatenate([blocks, np.zeros((-count % WIDTH, blocks.shape[1]), np.float32)])
    blocks = np.ascontiguousarray(blocks, np.float32)
    blocks.flags.writeable = False  # numba would compile once for read-only input and once for the rest.
    packed = np.empty(len(blocks) * layout.size + packing.SLACK, np.uint8)
    sums = np.empty((len(blocks) // WIDTH, 2, WIDTH), np.float32)
    kernel = search.encode_centred if layout.grid.lowest else search.encode_offset
    kernel(blocks, layout, _TRIALS[name], packed, sums)
    error, energy = (float(sums[:, row].sum(dtype=np.float64)) for row in (0, 1))
    limit = largest_value(name)
    if not energy <= limit**2 and not (peak := float(np.abs(blocks).max())) <= limit:
        raise OverflowError(peak)
    return Encoded(packed[: count * layout.size], error, energy)


def decode(data: NDArray[np.uint8], name: str) -> NDArray[np.float32]:
    """The values of whole blocks, flat."""
    layout = layouts()[name]
    count = data.size // layout.size
    padded = count + -count % WIDTH
    packed = np.zeros(padded * layout.size + packing.SLACK, np.uint8)
    packed[: data.size] = data.reshape(-1)
    values = np.empty((padded, _block_size(layout.grid)), np.float32)
    packing.decode(packed, layout, values)
    return values[:count].reshape(-1)


def _block_size(grid: Grid) -> int:
    return grid.groups * grid.group_size
