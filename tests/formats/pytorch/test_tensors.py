import io
import pickle
import random

import numpy as np
import pytest
import torch

import weightsmith as ws
from tests.files import bits
from tests.pickled import Call, around, assert_holds, deflated, legacy, saved, unzipped, view, zipped

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

CLASSIC = [
    "float64",
    "float32",
    "float16",
    "bfloat16",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint8",
    "bool",
    "complex64",
    "complex128",
]
UNTYPED = [
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "uint16",
    "uint32",
    "uint64",
]
WRITERS = pytest.mark.parametrize("write", [saved, legacy, deflated])


def of_random_bits(dtype, *shape):
    dtype = getattr(torch, dtype)
    raw = np.random.default_rng(shape).integers(0, 2 if dtype == torch.bool else 256, np.prod(shape) * dtype.itemsize)
    return torch.from_numpy(raw.astype(np.uint8)).view(dtype).reshape(shape)


@WRITERS
def test_every_dtype_is_read_exactly(read, write):
    tensors = {dtype: of_random_bits(dtype, 5, 6)[1:, ::2] for dtype in CLASSIC + UNTYPED}
    tensors |= {f"whole {dtype}": of_random_bits(dtype, 3, 2) for dtype in CLASSIC + UNTYPED}
    assert_holds(read(write(tensors)), tensors)


@pytest.mark.parametrize(
    ("dtype", "name", "shape"),
    [("float4_e2m1fn_x2", "F4", (4, 6)), ("complex32", "C32", (4, 3)), ("bits16", "U16", (4, 3))],
)
def test_types_that_numpy_lacks_keep_their_bytes(read, dtype, name, shape):
    tensor = of_random_bits(dtype, 3, 4)
    found = read(saved({"w": tensor.T}))["w"]
    assert (str(found.dtype), found.shape) == (name, shape)
    assert found.tobytes() == bits(tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).T)


@WRITERS
def test_mixed_dtypes_follow_the_memo_past_its_short_indices(read, write):
    dtypes = [torch.float32] * 60 + [torch.float16, torch.bfloat16, torch.bfloat16, torch.float16, torch.float32] * 3
    tensors = {f"layer{index}": torch.randn(3, 2).to(dtype) for index, dtype in enumerate(dtypes)}
    assert_holds(read(write({"state_dict": tensors})), tensors)


@WRITERS
def test_views_honour_strides_and_offsets(read, write):
    base = torch.randn(4, 6, 5, 3)
    tensors = {
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "transposed": base[1, :, :, 0].T,
        "offset": base[2:],
        "tied": base,
        "tied again": base,
        "expanded": base[3, 2, :, :1].expand(2, 5, 7),
        "overlapping": base.reshape(-1).unfold(0, 5, 2),
        "diagonal": base[0, :5, :, 1].diagonal(),
        "scalar": base[1, 2, 3, 1],
        "empty": base[:, 6:],
        "nothing": torch.empty(0, dtype=torch.int64),
    }
    assert_holds(read(write(tensors)), tensors)


def test_any_range_of_any_view_matches_torch(read):
    rng, base = random.Random(0), torch.arange(4000.0)
    views = {}
    for number in range(150):
        shape = [rng.randint(1, 6) for _ in range(rng.randint(1, 4))]
        views[f"v{number}"] = base.as_strided(shape, [rng.choice((0, 1, 2, 6, 37)) for _ in shape], rng.randrange(99))
    for name, tensor in read(saved(views)).items():
        start, stop = sorted(rng.randint(0, tensor.size) for _ in range(2))
        assert tensor.read(start, stop).tolist() == views[name].reshape(-1)[start:stop].tolist()


def test_a_view_of_many_chunks_is_converted_by_several_threads(read, tmp_path):
    tensors = {"w": torch.randn(700, 900).T, "rows longer than a chunk": torch.randn(300_000, 2).T}
    ws.save(read(deflated(tensors)), tmp_path / "out.safetensors", threads=3)
    assert_holds(ws.open(tmp_path / "out.safetensors"), tensors)


def test_lazy_negation_and_conjugation_are_applied(read):
    numbers = torch.randn(3, 4, dtype=torch.complex64)
    tensors = {"conj": numbers.conj().T, "both": numbers.conj()._neg_view(), "neg": torch.randn(5)._neg_view()}
    assert_holds(read(saved(tensors)), tensors)


def test_big_endian_storages_are_swapped_as_torch_swaps_them(read):
    tensors = {dtype: of_random_bits(dtype, 3, 4).T for dtype in CLASSIC} | {"plain": torch.randn(4)}
    content = zipped(unzipped(saved(tensors)) | {"archive/byteorder": b"big"})
    assert_holds(read(content), torch.load(io.BytesIO(content)))


class Subclass(torch.Tensor):
    pass


def test_parameters_subclasses_and_tensors_with_attributes_are_plain_tensors(read):
    noted, parameter = torch.randn(2, 3), torch.nn.Parameter(torch.randn(3))
    noted.note = parameter.note = "anything"
    tensors = {"noted": noted, "with state": parameter, "parameter": torch.nn.Parameter(torch.randn(2).half())}
    tensors["subclass"] = torch.randn(3, 2).T.as_subclass(Subclass)
    assert_holds(read(saved(tensors)), tensors)


def test_a_device_tensor_is_cast_to_its_dtype(read):
    data = torch.randn(3)
    call = Call(torch._utils._rebuild_device_tensor_from_cpu_tensor, data, torch.bfloat16, "xla:0", False)
    assert_holds(read(saved({"w": call})), {"w": data.bfloat16()})


def test_quantised_tensors_are_dequantised_and_reported(read):
    values, scales, zeros = torch.randn(4, 3, 2), torch.tensor([0.1, 0.02, 0.3]), torch.tensor([1, -2, 3])
    tensors = {
        "per tensor": torch.quantize_per_tensor(values, 0.03, 120, torch.quint8),
        "per channel": torch.quantize_per_channel(values, scales, zeros, 1, torch.qint8),
    }
    model = read(saved(tensors))
    assert_holds(model, {name: tensor.dequantize() for name, tensor in tensors.items()})
    assert model.account.changed.keys() == tensors.keys()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.eye(3).to_sparse(), "sparse"),
        (lambda: torch.eye(3).to_sparse_csr(), "sparse"),
        (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), "ragged"),
        (lambda: torch.empty(2, device="meta"), "meta tensor"),
        (lambda: torch.quantize_per_tensor(torch.ones(4), 1.0, 0, torch.quint4x2), "fewer than 8 bits"),
    ],
)
def test_a_tensor_without_dense_values_is_refused_by_name_unless_it_is_left_outside(read, make, words):
    with pytest.raises(ws.BadFileError, match=f"odd is .*{words}"):
        read(saved({"w": torch.ones(2), "odd": make()}))
    model = read(saved({"state_dict": {"w": torch.ones(2)}, "odd": make()}))
    assert (list(model), list(model.account.dropped)) == (["w"], ["odd"])


@pytest.mark.parametrize("protocol", range(2, 6))
def test_a_plain_pickle_of_tensors_is_read(read, protocol):
    tensors = {"a": torch.randn(3, 2).T, "long": torch.randn(20_000).half()}
    assert_holds(read(pickle.dumps(tensors, protocol)), tensors)


@pytest.mark.parametrize(
    ("shape", "strides", "offset", "words"),
    [
        ((5,), (1,), 0, "past the end"),
        ((2,), (1,), 3, "past the end"),
        ((2, 2), (3, 1), 0, "past the end"),
        ((2,), (-1,), 3, "counts"),
        ((2,), (1,), -1, "do not agree"),
        ((2, 2), (1,), 0, "do not agree"),
        ((1,) * 33, (1,) * 33, 0, "up to 32"),
        ((2**40, 2**40, 0), (0, 0, 0), 0, "impossibly large"),
        ((2**20, 2**20), (0, 0), 0, "limit"),
    ],
)
def test_a_view_that_does_not_fit_its_storage_is_refused(read, shape, strides, offset, words):
    with pytest.raises(ws.BadFileError, match=words):
        read(around(view(4, shape, strides, offset), bytes(16)))


def test_many_names_for_one_storage_cannot_fill_the_disk(read):
    with pytest.raises(ws.BadFileError, match="size of all tensors"):
        read(saved([torch.ones(2**18)] * 300))
