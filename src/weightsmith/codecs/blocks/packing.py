"""Moving 16 blocks at a time between their bytes, their fields and their values. One block is one lane."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from weightsmith.codecs.blocks.lanes import (
    WIDTH,
    Lanes,
    at_least,
    at_most,
    bits_of,
    from_bits,
    load,
    rint,
    spread,
    store,
    to_float,
    to_int,
    transpose,
    where,
)
from weightsmith.codecs.blocks.layouts import DMIN, FIELDS, MINS, SCALES, D, Layout
from weightsmith.codecs.jit import inlined, kernel

Array: TypeAlias = NDArray[Any]

SLACK = 4 * WIDTH
"""Bytes after the last block that `pack` and `decode` may touch, as they move whole vectors."""

HALF_MAX = 65504.0
HALF_NORMAL = 2.0**-14  # Below this, 16-bit floats are the multiples of HALF_STEP.
HALF_STEP = 2.0**-24
HALF_REBIAS = (127 - 15) << 10


@inlined
def round_to_half(value: Lanes) -> Lanes:
    """The nearest finite 16-bit float. Tiny values round outwards: a scale rounded down would clip or vanish."""
    size = at_most(abs(value), HALF_MAX)
    tiny = rint(size * (1 / HALF_STEP) + 0.4999) * HALF_STEP
    size = where(size < HALF_NORMAL, tiny, from_bits((bits_of(size) + 0x1000) & ~0x1FFF))
    return where(value < 0, -size, size)


@inlined
def half_bits(value: Lanes) -> Lanes:
    """The bits of a value that is already a 16-bit float. Not every processor has an instruction for this."""
    size = abs(value)
    bits = where(size < HALF_NORMAL, size * (1 / HALF_STEP), to_float(bits_of(size) >> 13) - HALF_REBIAS)
    return to_int(bits + where(value < 0, 0x8000, 0))


@inlined
def half_value(bits: Lanes) -> Lanes:
    size = to_float(bits & 0x7FFF)
    exponent_shift = to_int(where(size < 0x7C00, HALF_REBIAS, 2 * HALF_REBIAS))  # Inf and NaN stay so.
    size = where(size < 0x400, size * HALF_STEP, from_bits(((bits & 0x7FFF) + exponent_shift) << 13))
    return from_bits(bits_of(size) ^ ((bits & 0x8000) << 16))


@inlined
def nearest(value: Lanes, lowest: Lanes, highest: Lanes) -> Lanes:
    """The closest whole number in a range."""
    return rint(at_most(at_least(value, lowest), highest))


@inlined
def pack(fields: Array, layout: Layout, words: Array, packed: Array, first_block: int) -> None:
    """Write the fields of 16 blocks as bytes. `words` is scratch space."""
    pieces, flips = layout.pieces, layout.flips
    zero = to_int(spread(0))
    word, bits = 0, zero
    for i in range(len(pieces)):
        if pieces[i, 3] != word:
            store(words, word, bits ^ flips[word])
            word, bits = word + 1, zero
        bits = bits ^ (((load(fields, pieces[i, 0]) >> pieces[i, 1]) & pieces[i, 2]) << pieces[i, 4])
    store(words, word, bits ^ flips[word])
    # Backwards, so that what spills over the end of a block is overwritten by the start of the next.
    for word in range(len(flips) - WIDTH, -1, -WIDTH):
        transpose(words, word * WIDTH, WIDTH, packed, first_block * layout.size + 4 * word, layout.size)


@kernel
def decode(packed: Array, layout: Layout, values: Array) -> None:
    """Fill `values`, one row a block and a multiple of 16 rows, from `packed` and its slack."""
    grid, pieces, flips = layout.grid, layout.pieces, layout.flips
    block = values.shape[1]
    words = np.empty((len(flips), WIDTH), np.int32)
    fields = np.empty((FIELDS, WIDTH), np.int32)
    x = np.empty((block, WIDTH), np.float32)
    zero = to_int(spread(0))
    for field in range(FIELDS):
        store(fields, field, zero)
    for first in range(0, len(values), WIDTH):
        for word in range(0, len(flips), WIDTH):
            transpose(packed, first * layout.size + 4 * word, layout.size, words, word * WIDTH, WIDTH)
        for i in range(len(pieces)):
            field, shift, mask, word = pieces[i, 0], pieces[i, 1], pieces[i, 2], pieces[i, 3]
            piece = ((load(words, word) ^ flips[word]) >> pieces[i, 4]) & mask
            store(fields, field, (load(fields, field) & ~(mask << shift)) ^ (piece << shift))
        d, dmin = half_value(load(fields, D)), half_value(load(fields, DMIN))
        for group in range(grid.groups):
            step = d * (to_float(load(fields, SCALES + group)) + grid.lowest_scale)
            offset = dmin * (to_float(load(fields, MINS + group)) - grid.min_zero)
            for i in range(group * grid.group_size, (group + 1) * grid.group_size):
                store(x, i, step * (to_float(load(fields, i)) - grid.code_zero) - offset)
        for i in range(0, block, WIDTH):
            transpose(x, i * WIDTH, WIDTH, values, first * block + i, block)
