import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import weightsmith as ws
from tests.files import bits, data_of, entry, raw_safetensors

TORCH_TYPES = [
    *("bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float16", "bfloat16"),
    *("float32", "float64", "complex64", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    *("float8_e8m0fnu", "float4_e2m1fn_x2"),
]


def test_every_dtype_reads_and_writes_as_the_reference_library_does(tmp_path):
    raw = torch.randint(0, 2, (3, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tensors = {name: raw.clone().view(getattr(torch, name)) for name in TORCH_TYPES}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3), "odd": torch.ones(3, dtype=torch.uint8)}
    source, out = tmp_path / "no suffix ü", tmp_path / "out.safetensors"
    save_file(tensors, source, {"title": "ü"})
    with ws.open(source) as model:
        assert {name: each.tobytes() for name, each in model.items()} == {n: bits(t) for n, t in tensors.items()}
        ws.save(model.derive(dict(sorted(model.items()))), out)
    for name, tensor in load_file(out).items():
        assert (tensor.dtype, tensor.shape, bits(tensor)) == (
            tensors[name].dtype,
            tensors[name].shape,
            bits(tensors[name]),
        )
    assert safe_open(out, "pt").metadata() == {"title": "ü", "format": "pt"}
    with ws.open(out) as model:
        assert all(tensor.offset % tensor.dtype.size == 0 for tensor in model.values())


def test_deviations_are_read_and_never_written(tmp_path):
    header = {"__metadata__": {"steps": 5, "args": {"a": None}}, "w": entry("F8", [2], 0, 2)}
    source = raw_safetensors(tmp_path / "in.safetensors", b" " + json.dumps(header).encode() + b"\0", b"\x38\x40junk")
    with ws.open(source) as model:
        assert {finding.code for finding in model.origin.findings} == {"trailing", "metadata", "dtype"}
        ws.save(model, tmp_path / "out.safetensors")
    repaired = safe_open(tmp_path / "out.safetensors", "pt")
    assert repaired.metadata() == {"steps": "5", "args": '{"a": null}', "format": "pt"}
    assert repaired.get_tensor("w").float().tolist() == [1, 2]


def test_six_bit_types_pass_through(tmp_path):
    source = raw_safetensors(tmp_path / "in.safetensors", {"w": entry("F6_E2M3", [2, 4], 0, 6)}, b"abcdef")
    ws.convert(source, tmp_path / "out.safetensors")
    assert data_of(tmp_path / "out.safetensors") == b"abcdef"


@pytest.mark.parametrize("header", [{}, {"__metadata__": None}, {"a:b": entry("F32", [0], 0, 0)}])
def test_a_file_with_no_data_opens(tmp_path, header):
    assert list(ws.open(raw_safetensors(tmp_path / "x", header))) == [name for name in header if ":" in name]


ONE = json.dumps(entry("U8", [4], 0, 4))


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (f'{{"a":{ONE},"a":{ONE}}}'.encode(), "lists a 2 times"),
        (f'{{"a":{ONE},"\\u0061":{ONE}}}'.encode(), "lists a 2 times"),
        (b'{"a":', "not valid JSON"),
        (b'{"\xff":1}', "not valid JSON"),
        (b'{"__metadata__":{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}}", "not valid JSON"),
        ({"__metadata__": [1]}, "not a JSON object"),
        ({"a": entry("U8", [-4], 0, 4)}, "entry of a"),
        ({"a": entry("U8", [1] * 40, 0, 1)}, "entry of a"),
        ({"a": {"dtype": "U8"}}, "entry of a"),
        ({"a": entry("U7", [4], 0, 4)}, "unknown dtype U7"),
        ({"a": entry("F32", [4], 0, 4)}, "does not take the 4 bytes"),
        ({"a": entry("U8", [0, 2**62, 2**62], 0, 0)}, "limit"),
        ({"a": entry("U8", [3], 0, 3), "b": entry("U8", [2], 2, 4)}, "b overlaps"),
        ({"a": entry("U8", [3], 1, 4)}, "gap in the data before a"),
        ({"a": entry("U8", [10**12], 0, 10**12)}, "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_kind_of_bad_header_is_named(tmp_path, header, message):
    with pytest.raises(ws.BadFileError, match=rf"bad\.safetensors: .*{message}"):
        ws.open(raw_safetensors(tmp_path / "bad.safetensors", header, b"1234"))
