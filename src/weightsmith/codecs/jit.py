"""Compiling with numba. Importing this module imports numba, so do it only where a kernel is about to run."""

import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar, cast

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., object])


def kernel(function: Function) -> Function:
    """Compile `function` on its first call, to run without the GIL.

    numba keeps the machine code beside the source or, where the install is read-only, in the user's cache.
    """
    return _compiled(function, fastmath=False)


def summing_kernel(function: Function) -> Function:
    """A `kernel` whose floating-point sums may be taken in any order, which lets its loops be vectorised."""
    return _compiled(function, fastmath={"reassoc"})


def inlined(function: Function) -> Function:
    """Mark a helper that only kernels call. It is compiled into them and cached with them."""
    return register_jitable(error_model="numpy", forceinline=True)(function)


@cache
def _fingerprint() -> int:
    """Of the helpers that are compiled into kernels. numba notices a change only in a kernel's own file."""
    helpers = sorted(Path(__file__).with_name("blocks").glob("*.py"))
    return zlib.crc32(b"".join(path.read_bytes() for path in helpers))


def _compiled(function: Function, fastmath: bool | set[str]) -> Function:
    function.__qualname__ += f"_{_fingerprint():08x}"  # The cache file is named after this.
    try:
        compiled = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath, cache=True)(function)
    except RuntimeError:  # Neither place can be written to, as in a locked-down container.
        compiled = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath)(function)
    return cast(Function, compiled)
