"""The tensors whose stored bytes are not simply their values: strided, big-endian, negated or quantised."""

from __future__ import annotations

from typing import Any

import numpy as np

from weightsmith.core.dtypes import F32
from weightsmith.core.sharing import Once, Whole
from weightsmith.core.tensor import Array, InMemory, Shape, Tensor, gather
from weightsmith.core.views import Computed


def strided(run: Tensor, shape: Shape, strides: Shape, logical_shape: Shape) -> Tensor:
    """A view over `run`. Only the run is held, so an expanded tensor takes no more memory than its storage."""
    dtype = run.dtype
    steps = [step * dtype.size if size > 1 else 0 for size, step in zip(shape, strides, strict=True)]
    view = Whole(run.nbytes, lambda: np.lib.stride_tricks.as_strided(gather(run).view(dtype.bits), shape, steps))

    def read(start: int, stop: int) -> Array:
        return _flat_range(view(), start // dtype.block, stop // dtype.block).view(dtype.numpy)

    return Computed(dtype, logical_shape, read)


def _flat_range(view: Array, start: int, stop: int) -> Array:
    row = view.size // len(view)
    first, last = start // row, -(-stop // row)
    if row == 1 or row <= stop - start or start == stop:
        # Copying in the stored order first keeps the transposing within the cache.
        rows = np.ascontiguousarray(view[first:last].copy(order="K"))
        return rows.reshape(-1)[start - first * row : stop - first * row]
    spans = ((index, max(start - index * row, 0), min(stop - index * row, row)) for index in range(first, last))
    return np.concatenate([_flat_range(view[index], begin, end) for index, begin, end in spans])


def swapped(tensor: Tensor) -> Tensor:
    """Big-endian values as little-endian ones. Each half of a complex number is swapped on its own."""
    dtype = tensor.dtype
    unit = f"u{dtype.size // 2 if dtype.kind == 'complex' else dtype.size}"
    return Computed(dtype, tensor.shape, lambda *span: tensor.read(*span).view(unit).byteswap().view(dtype.numpy))


def signed(tensor: Tensor, negate: bool, conjugate: bool) -> Tensor:
    dtype = tensor.dtype

    def read(start: int, stop: int) -> Array:
        values = tensor.read(start, stop)
        if dtype.kind != "complex":
            return -values if negate else values
        halves = values.view(f"f{dtype.size // 2}").reshape(-1, 2).copy()
        for half, flipped in enumerate((negate, negate != conjugate)):
            if flipped:
                halves[:, half] = -halves[:, half]
        return halves.reshape(-1).view(dtype.numpy)

    return Computed(dtype, tensor.shape, read)


def numbers(values: list[Any]) -> Tensor:
    if not all(type(value) is float or (type(value) is int and abs(value) < 2**63) for value in values):
        raise ValueError("its quantisation parameters are not numbers")
    return InMemory(np.array(values, np.float64))


def dequantised(codes: Tensor, scales: Tensor, zeros: Tensor, run: int) -> Tensor:
    """(code - zero) x scale, where the scale and the zero move on after every `run` values."""
    parameters = Once(lambda: [gather(each).astype(np.float32) for each in (scales, zeros)])

    def read(start: int, stop: int) -> Array:
        with np.errstate(all="ignore"):
            scale, zero = parameters()
            channel = np.arange(start, stop) // run % len(scale)
            values: Array = (codes.read(start, stop).astype(np.float32) - zero[channel]) * scale[channel]
        return values

    return Computed(F32, codes.shape, read)
