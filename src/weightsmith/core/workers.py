"""The worker threads that pull chunks through a chain."""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias, TypeVar

from weightsmith.core.errors import UsageError
from weightsmith.core.sharing import forget, lease
from weightsmith.core.tensor import CHUNK, Tensor

T = TypeVar("T")
R = TypeVar("R")

Progress: TypeAlias = Callable[[int, int], None]
"""Told the work done and the work in all, in one unit, from any thread."""

MAX_DEFAULT_THREADS = 8
"""Disks and memory are saturated before this, and every thread holds a few chunks."""


def thread_count(threads: int | None) -> int:
    if threads is None:
        return min(os.cpu_count() or 1, MAX_DEFAULT_THREADS)
    if threads < 1:
        raise UsageError(f"The number of threads must be at least 1, not {threads}.")
    return threads


def threads_for(tensors: Collection[Tensor], threads: int | None) -> int:
    """As `thread_count`, but one for tensors so small that threads would mostly be waiting for the GIL."""
    return thread_count(threads) if sum(tensor.size for tensor in tensors) >= CHUNK * len(tensors) else 1


def parallel_map(function: Callable[[T], R], items: Sequence[T], threads: int | None = None) -> list[R]:
    """`function` of each item, in order, computed by the workers."""
    results: dict[int, R] = {}

    def compute(index: int, _: None) -> None:
        results[index] = function(items[index])

    _Crew([lambda: [None]] * len(items), compute).run(threads)
    return [results[index] for index in range(len(items))]


def map_chunks(
    tensors: Sequence[Tensor],
    visit: Callable[[int, int, int], R],
    threads: int | None = None,
    progress: Progress | None = None,
    chunk: int = CHUNK,
) -> list[list[R]]:
    """`visit(index, start, stop)` for every chunk of every tensor. Results come by tensor, in chunk order."""
    results: list[dict[int, R]] = [{} for _ in tensors]
    total, done, lock = sum(tensor.nbytes for tensor in tensors), 0, threading.Lock()

    def compute(index: int, span: tuple[int, int]) -> None:
        nonlocal done
        results[index][span[0]] = visit(index, *span)
        if progress:
            with lock:
                done += tensors[index].dtype.nbytes(span[1] - span[0])
                progress(done, total)

    _Crew([_spans_of(tensor, chunk) for tensor in tensors], compute).run(threads)
    return [[found[start] for start in sorted(found)] for found in results]


def _spans_of(tensor: Tensor, chunk: int) -> Callable[[], Sequence[tuple[int, int]]]:
    return lambda: list(tensor.spans(chunk))


class _Crew:
    """Each worker takes a job of its own, so that whole-tensor steps run side by side; at the end they share."""

    def __init__(self, jobs: Sequence[Callable[[], Sequence[Any]]], compute: Callable[[int, Any], None]) -> None:
        self._waiting = iter(enumerate(jobs))
        self._started: deque[tuple[int, deque[Any]]] = deque()
        self._compute = compute
        self._lock = threading.Lock()
        self._errors: list[BaseException] = []

    def run(self, threads: int | None) -> None:
        others = [threading.Thread(target=self._work, daemon=True) for _ in range(thread_count(threads) - 1)]
        warm_allocator()
        with _one_blas_thread():
            try:
                for thread in others:
                    thread.start()
                self._work()
                for thread in others:
                    thread.join()
            except BaseException as error:
                self._errors.append(error)
        forget()
        if self._errors:
            raise self._errors[0]

    def _work(self) -> None:
        try:
            while not self._errors and (job := self._next_job()):
                with lease():
                    for piece in self._pieces(job[1]):
                        self._compute(job[0], piece)
        except BaseException as error:
            self._errors.append(error)

    def _next_job(self) -> tuple[int, deque[Any]] | None:
        with self._lock:
            self._started = deque(job for job in self._started if job[1])
            for index, pieces in self._waiting:
                self._started.append((index, deque(pieces())))
                return self._started[-1]
            return max(self._started, key=lambda job: len(job[1]), default=None)

    def _pieces(self, pieces: deque[Any]) -> Iterator[Any]:
        while not self._errors:
            try:
                yield pieces.popleft()
            except IndexError:
                return


def warm_allocator() -> None:
    """glibc hands freed blocks of a chunk's or a header's size back to the system, and new ones cost page faults.

    Once it has freed one larger block, it keeps them. The zeroed pages are never touched.
    """
    bytes(16 * 2**20)


def _one_blas_thread() -> AbstractContextManager[object]:
    # The workers already fill the cores, and a product must not depend on how BLAS splits it.
    if "numpy" not in sys.modules or os.environ.get("OPENBLAS_NUM_THREADS") == "1":
        return nullcontext()
    from threadpoolctl import threadpool_limits

    limits: AbstractContextManager[object] = threadpool_limits(1, user_api="blas")
    return limits
