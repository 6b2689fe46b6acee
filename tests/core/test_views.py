import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.files import noise
from weightsmith.core import dtypes, views
from weightsmith.core.errors import RefusedError
from weightsmith.core.tensor import InMemory

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
shapes = st.lists(st.integers(0, 9), max_size=4).map(tuple)


@quick
@given(shapes, st.integers(1, 200))
def test_spans_cover_a_tensor_once_in_whole_rows_where_a_row_fits(shape, chunk):
    tensor = InMemory(np.zeros(shape, np.float32))
    spans = list(tensor.spans(chunk))
    assert [index for start, stop in spans for index in range(start, stop)] == list(range(math.prod(shape)))
    assert all(stop - start <= chunk for start, stop in spans)
    if 0 < tensor.row_size <= chunk:
        assert all(start % tensor.row_size == 0 for start, _ in spans)


@quick
@given(st.integers(1, 12), st.integers(1, 12), st.data())
def test_any_range_of_a_chain_of_views_equals_numpy(rows, columns, data):
    array = noise(rows, columns)
    tensor, cut = InMemory(array), data.draw(st.integers(0, rows))
    lazy = views.transpose(tensor.rows(cut, rows).joined([tensor.rows(0, cut)]))
    expected = np.concatenate([array[cut:], array[:cut]]).T.reshape(-1)
    start = data.draw(st.integers(0, array.size))
    stop = data.draw(st.integers(start, array.size))
    assert lazy.read(start, stop).tolist() == expected[start:stop].tolist()


@pytest.mark.parametrize("dtype", [dtypes.U8, dtypes.BF16, dtypes.F32, dtypes.I64])
def test_a_transpose_of_many_chunks_keeps_every_bit(dtype):
    raw = np.random.default_rng(0).integers(0, 256, (700, 900 * dtype.size), np.uint8)
    array = raw.view(dtype.numpy)
    assert views.transpose(InMemory(array)).tobytes() == array.view(f"u{dtype.size}").T.tobytes()


def test_parts_of_different_dtypes_are_joined_without_loss():
    half, single = noise(2, 3, dtype=np.float16), noise(1, 3, seed=1)
    joined = InMemory(half).joined([InMemory(single)])
    assert joined.dtype == dtypes.F32
    assert np.array_equal(joined.numpy(), np.concatenate([half, single]))


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(RefusedError, match="reshape"):
        views.reshape(InMemory(noise(2, 3)), (4, 2))
    with pytest.raises(RefusedError, match="join"):
        views.join([InMemory(noise(2, 3)), InMemory(noise(3, 2))])


def test_a_whole_tensor_step_runs_once_for_all_chunks():
    array, calls = noise(600, 1000), itertools.count()
    tensor = views.whole(dtypes.F32, array.shape, lambda: (next(calls), array)[1])
    assert np.array_equal(tensor.numpy(), array)
    assert next(calls) == 1
