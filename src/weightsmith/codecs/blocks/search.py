"""Choosing the scales and codes of GGUF blocks, for the least squared error.

Each group tries a few ways to lay the grid of codes over its values. A trial fixes the codes; the best step
(and offset) for those codes, and the error that they leave, then follow in closed form from a few sums. The
winners are rounded to what the block can store, and the codes are chosen again against the rounded numbers.

The code reads as if for one block. Every variable holds 16, one in each lane.
"""

import numpy as np

from weightsmith.codecs.blocks.lanes import (
    WIDTH,
    Lanes,
    at_least,
    at_most,
    fma,
    load,
    spread,
    store,
    to_int,
    transpose,
    where,
)
from weightsmith.codecs.blocks.layouts import DMIN, FIELDS, MINS, SCALES, D, Grid, Layout
from weightsmith.codecs.blocks.packing import Array, half_bits, nearest, pack, round_to_half
from weightsmith.codecs.jit import inlined, kernel

NEGLIGIBLE = 1e-15  # Far below the smallest step that a block can hold, and its square is still a float32.


@inlined
def _divide(a: Lanes, b: Lanes) -> Lanes:
    return where(abs(b) > NEGLIGIBLE, a / b, 0)


@inlined
def _extremes(x: Array, start: int, stop: int) -> tuple[Lanes, Lanes]:
    low = high = load(x, start)
    for i in range(start + 1, stop):
        low, high = at_most(low, load(x, i)), at_least(high, load(x, i))
    return low, high


@inlined
def _write_codes(
    x: Array, start: int, stop: int, step: Lanes, offset: Lanes, grid: Grid, fields: Array
) -> tuple[Lanes, Lanes]:
    """Store a group's codes. Returns the sums of its squared errors and squared values."""
    per_step = _divide(spread(1), step)
    lowest, highest = spread(grid.lowest), spread(grid.highest)
    error = energy = spread(0)
    for i in range(start, stop):
        value = load(x, i)
        code = nearest((value - offset) * per_step, lowest, highest)
        store(fields, i, to_int(code) + grid.code_zero)
        miss = fma(code, step, offset - value)
        error, energy = fma(miss, miss, error), fma(value, value, energy)
    return error, energy


@inlined
def _fit_step(x: Array, start: int, stop: int, grid: Grid, trials: Array) -> Lanes:
    """The best step for a grid centred on zero. A trial puts the largest value that far past the lowest code."""
    low, high = _extremes(x, start, stop)
    peak = where(high > -low, high, low)
    per_peak = _divide(spread(1), peak)
    lowest, highest = spread(grid.lowest), spread(grid.highest)
    best_step, best_gain = peak / lowest, spread(0)
    for trial in range(len(trials)):
        per_step = per_peak * (lowest - trials[trial])
        xq = qq = spread(0)
        for i in range(start, stop):
            value = load(x, i)
            code = nearest(value * per_step, lowest, highest)
            xq, qq = fma(value, code, xq), fma(code, code, qq)
        step = xq / qq
        gain = step * xq  # What these codes take off the squared error. NaN, for all zeros, never wins.
        better = gain > best_gain
        best_step, best_gain = where(better, step, best_step), where(better, gain, best_gain)
    return best_step


@kernel
def encode_centred(values: Array, layout: Layout, trials: Array, packed: Array, sums: Array) -> None:
    """Encode a type without mins. `sums` gets each block's squared error and squared values."""
    grid, block = layout.grid, values.shape[1]
    x = np.empty((block, WIDTH), np.float32)
    steps = np.empty((grid.groups, WIDTH), np.float32)
    fields = np.empty((FIELDS, WIDTH), np.int32)
    words = np.empty((len(layout.flips), WIDTH), np.int32)
    lowest_scale, highest_scale = spread(grid.lowest_scale), spread(grid.highest_scale)
    for batch in range(len(values) // WIDTH):
        for i in range(0, block, WIDTH):
            transpose(values, batch * WIDTH * block + i, block, x, i * WIDTH, WIDTH)
        widest = error = energy = spread(0)
        for group in range(grid.groups):
            step = _fit_step(x, group * grid.group_size, (group + 1) * grid.group_size, grid, trials)
            store(steps, group, step)
            widest = where(abs(step) > abs(widest), step, widest)
        d = round_to_half(widest / lowest_scale)
        store(fields, D, half_bits(d))
        for group in range(grid.groups):
            start = group * grid.group_size
            scale = nearest(_divide(load(steps, group), d), lowest_scale, highest_scale)
            scale = where(abs(scale) < 1, 1, scale)  # The finest grid is never worse than a group of zeros.
            store(fields, SCALES + group, to_int(scale - lowest_scale))
            missed, held = _write_codes(x, start, start + grid.group_size, d * scale, spread(0), grid, fields)
            error, energy = error + missed, energy + held
        pack(fields, layout, words, packed, batch * WIDTH)
        store(sums, 2 * batch, error)
        store(sums, 2 * batch + 1, energy)


@inlined
def _fit_line(x: Array, start: int, stop: int, grid: Grid, trials: Array) -> tuple[Lanes, Lanes, Lanes]:
    """The best step and offset for a grid that starts at code 0, and the mean code that goes with them.

    A trial is two numbers: how far below code 0 the smallest value goes, and how far above the top the largest.
    """
    low, high = _extremes(x, start, stop)
    ceiling = spread(0 if grid.groups > 1 else np.inf)  # K-quants can only subtract their mins.
    low = at_most(low, ceiling)
    per_range = _divide(spread(1), high - low)
    zero, highest, count = spread(0), spread(grid.highest), spread(grid.group_size)
    if len(trials) == 0:
        return (high - low) / highest, low, zero
    # Sums are of y = x - low, which keeps their differences accurate when the values are nearly equal.
    y_sum = zero
    for i in range(start, stop):
        y_sum = y_sum + (load(x, i) - low)
    best_step, best_shift, best_sum, best_gain = (high - low) / highest, zero, zero, zero
    for trial in range(0, len(trials), 2):
        below = spread(trials[trial])
        per_step = per_range * (highest + below + trials[trial + 1])
        q = qq = yq = zero
        for i in range(start, stop):
            y = load(x, i) - low
            code = nearest(fma(y, per_step, -below), zero, highest)
            q, qq, yq = q + code, fma(code, code, qq), fma(y, code, yq)
        variance = count * qq - q * q
        free_shift = where(variance > 0, (qq * y_sum - q * yq) / variance, 0)
        shift = at_most(free_shift, ceiling - low)
        step = (yq - shift * q) / qq
        gain = step * (yq - shift * q) + shift * (2 * y_sum - count * shift)
        better = gain > best_gain
        best_step, best_shift = where(better, step, best_step), where(better, shift, best_shift)
        best_sum, best_gain = where(better, q, best_sum), where(better, gain, best_gain)
    return best_step, low + best_shift, best_sum / count


@kernel
def encode_offset(values: Array, layout: Layout, trials: Array, packed: Array, sums: Array) -> None:
    """Encode a type with mins. `sums` gets each block's squared error and squared values."""
    grid, block = layout.grid, values.shape[1]
    x = np.empty((block, WIDTH), np.float32)
    fits = np.empty((3 * grid.groups, WIDTH), np.float32)
    fields = np.empty((FIELDS, WIDTH), np.int32)
    words = np.empty((len(layout.flips), WIDTH), np.int32)
    lowest_scale, highest_scale = spread(grid.lowest_scale), spread(grid.highest_scale)
    for batch in range(len(values) // WIDTH):
        for i in range(0, block, WIDTH):
            transpose(values, batch * WIDTH * block + i, block, x, i * WIDTH, WIDTH)
        widest = furthest = error = energy = spread(0)
        for group in range(grid.groups):
            start = group * grid.group_size
            step, offset, mean_code = _fit_line(x, start, start + grid.group_size, grid, trials)
            store(fits, 3 * group, step)
            store(fits, 3 * group + 1, offset)
            store(fits, 3 * group + 2, mean_code)
            widest, furthest = at_least(step, widest), where(abs(offset) > abs(furthest), offset, furthest)
        d, unit = round_to_half(widest / highest_scale), round_to_half(furthest / highest_scale)
        store(fields, D, half_bits(d))
        store(fields, DMIN, half_bits(unit if grid.min_zero else -unit))
        for group in range(grid.groups):
            start, step = group * grid.group_size, load(fits, 3 * group)
            scale = nearest(_divide(step, d), lowest_scale, highest_scale)
            # Rounding the step tilts the grid. Moving the offset makes it tilt about the group's mean.
            offset = fma(step - d * scale, load(fits, 3 * group + 2), load(fits, 3 * group + 1))
            units = nearest(_divide(offset, unit), lowest_scale, highest_scale)
            store(fields, SCALES + group, to_int(scale))
            store(fields, MINS + group, to_int(units))
            missed, held = _write_codes(x, start, start + grid.group_size, d * scale, unit * units, grid, fields)
            error, energy = error + missed, energy + held
        pack(fields, layout, words, packed, batch * WIDTH)
        store(sums, 2 * batch, error)
        store(sums, 2 * batch + 1, energy)
