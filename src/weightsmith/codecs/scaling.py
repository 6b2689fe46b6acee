"""Kernels that scale float32 values, round them to 8 bits, and measure the error, all in one pass."""

import numpy as np

from weightsmith.codecs.jit import summing_kernel
from weightsmith.core.tensor import Array

E4M3_MAX = 448.0
INT8_MAX = 127.0


@summing_kernel
def to_e4m3(values: Array, scale: np.float32, codes: Array) -> tuple[float, float]:
    """Round `values / scale` to nearest even. Returns the sums of squared errors and values, in units of scale."""
    error = energy = np.float32(0)
    for i in range(len(values)):
        size = min(abs(values[i]) / scale, np.float32(E4M3_MAX))
        bits = np.float32(size).view(np.int32)
        # Keep three bits of the fraction. Below 2^-6 the steps stay 2^-9 apart.
        kept = np.int32(np.int32(bits + np.int32(0x7FFFF) + np.int32((bits >> 20) & 1)) & np.int32(-0x100000))
        steps = np.rint(size * np.float32(512))
        is_small = size < np.float32(2.0**-6)
        code = np.int32(steps) if is_small else np.int32((kept >> 20) - (120 << 3))
        miss = size - (steps * np.float32(1 / 512) if is_small else np.int32(kept).view(np.float32))
        codes[i] = code | ((np.float32(values[i]).view(np.int32) >> 24) & 0x80)
        error += miss * miss
        energy += size * size
    return float(error), float(energy)


@summing_kernel
def to_int8(values: Array, scales: Array, codes: Array) -> tuple[float, float]:
    """Round each row of `values` over its own scale. Returns the sums of squared errors and values."""
    total_error = total_energy = 0.0
    for row in range(len(values)):
        scale = scales[row]
        error = energy = np.float32(0)
        for i in range(values.shape[1]):
            value = values[row, i] / scale
            code = np.rint(min(max(value, np.float32(-INT8_MAX)), np.float32(INT8_MAX)))
            codes[row, i] = np.int32(code)
            error += (value - code) * (value - code)
            energy += value * value
        total_error += np.float64(scale) ** 2 * error
        total_energy += np.float64(scale) ** 2 * energy
    return total_error, total_energy
