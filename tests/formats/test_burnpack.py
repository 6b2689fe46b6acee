import cbor2
import numpy as np
import pytest

import weightsmith as ws
from tests.burn import arrays, index_of, raw_bpk, read_bpk, write_bpk
from tests.files import entry
from weightsmith.core.dtypes import F32
from weightsmith.core.views import Computed
from weightsmith.formats import burnpack

ODD = arrays({"z.bias": (3,), "a.table": (5, 7), "scalar": (), "empty": (0, 2), "last": (2,)})


def values(path):
    with ws.open(path) as model:
        return {name: tensor.numpy() for name, tensor in model.items()}


@pytest.mark.parametrize("alignment", [1, 256])
@pytest.mark.parametrize("trailing", [b"", b"\n", bytes(300)])
@pytest.mark.parametrize("content", [ODD, arrays({"a": (64,), "b": (128,)})], ids=["odd", "aligned anyway"])
def test_reads_the_layouts_of_every_release(tmp_path, alignment, trailing, content):
    path = write_bpk(tmp_path / "m.bpk", content, alignment)
    path.write_bytes(path.read_bytes() + trailing)
    np.testing.assert_equal(values(path), content)


@pytest.mark.parametrize("alignment", [1, 256])
def test_a_cut_file_does_not_pass_for_the_other_layout(tmp_path, alignment):
    path = write_bpk(tmp_path / "m.bpk", ODD, alignment)
    whole, gap = path.read_bytes(), -index_of(path)[1] % 256
    for lost in (1, gap, 300):
        path.write_bytes(whole[:-lost])
        with pytest.raises(ws.BadFileError, match="cut short"):
            ws.open(path)


def test_an_old_file_with_trailing_bytes_never_passes_for_a_new_one(tmp_path):
    path = write_bpk(tmp_path / "m.bpk", ODD, 1)
    path.write_bytes(path.read_bytes() + bytes(-index_of(path)[1] % 256))
    np.testing.assert_equal(values(path), ODD)


@pytest.mark.parametrize(
    ("spelling", "data"),
    [("Bool", b"\1\0"), ({"Bool": "Native"}, b"\1\0"), ({"Bool": "U8"}, b"\1\0"), ({"Bool": "U32"}, b"\1" + bytes(7))],
)
def test_reads_every_spelling_of_bool_and_writes_the_current_one(tmp_path, spelling, data):
    path = raw_bpk(tmp_path / "m.bpk", {"tensors": {"mask": entry(spelling, [2], 0, len(data))}}, data)
    assert values(path)["mask"].tolist() == [True, False]
    ws.convert(path, tmp_path / "out.bpk")
    assert index_of(tmp_path / "out.bpk")[0]["tensors"] == {"mask": entry({"Bool": "Native"}, [2], 0, 2)}


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (b"\xff", "not a Burnpack map"),
        ([], "not a Burnpack map"),
        (b"\x81" * 5000 + b"\x00", "not a Burnpack map"),
        (b"\xa2" + (cbor2.dumps("tensors") + b"\xa0") * 2, "not a Burnpack map"),
        ({"tensors": {}, "extra": cbor2.CBORTag(35, "(a+)+")}, "not a Burnpack map"),
        ({"tensors": {"a": entry("F32", [-1], 0, 4)}}, "not a Burnpack map"),
        ({"tensors": {"a": entry("F32", [3], 0, 8)}}, "does not take"),
        ({"tensors": {"a": entry("F8", [8], 0, 8)}}, "unknown dtype"),
        ({"tensors": {"a": entry("F32", [2], 0, 8), "b": entry("F32", [1], 4, 8)}}, "overlaps"),
        ({"tensors": {"a": entry({"QFloat": {}}, [4], 0, 8)}}, "a is quantised by Burn"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refuses_a_bad_header(tmp_path, index, message):
    with pytest.raises(ws.BadFileError, match=message):
        ws.open(raw_bpk(tmp_path / "m.bpk", index, bytes(8)))


def test_refuses_a_later_version(tmp_path):
    with pytest.raises(ws.BadFileError, match="version 2"):
        ws.open(raw_bpk(tmp_path / "m.bpk", {"tensors": {}}, version=2))


@pytest.mark.parametrize("length", [0, 1, 23, 24, 200, 255, 256, 70_000])
def test_what_is_written_reads_alike_in_every_release(tmp_path, length):
    path = tmp_path / "m.bpk"
    ws.save(ws.Checkpoint({name: ws.InMemory(array) for name, array in ODD.items()}, {"note": "x" * length}), path)
    index, end = index_of(path)
    spans = [each["data_offsets"] for each in index["tensors"].values()]
    assert list(index["tensors"]) == sorted(ODD) and all(start % 256 == 0 for start, _ in spans)
    assert path.stat().st_size == end + max(stop for _, stop in spans)
    np.testing.assert_equal(read_bpk(path), ODD)
    np.testing.assert_equal(read_bpk(path, alignment=1), ODD)
    assert ws.open(path).metadata["note"] == "x" * length


def test_editing_metadata_keeps_ids_and_scalars(tmp_path):
    path = write_bpk(tmp_path / "m.bpk", ODD, 1, {"last": 2**64 - 1}, scalars={"step": {"UInt": 7}})
    ws.set_metadata(path, None, {"note": "é"})
    index, _ = index_of(path)
    assert (index["tensors"]["last"]["param_id"], index["scalars"]) == (2**64 - 1, {"step": {"UInt": 7}})
    assert ws.open(path).metadata == {"note": "é"}
    np.testing.assert_equal(read_bpk(path), ODD)


@pytest.mark.parametrize(
    ("count", "size", "what"),
    [(100_001, 1, "number of tensors"), (1, 10 * 2**28 + 1, "size of t0"), (11, 10 * 2**28, "size of the file")],
)
def test_burns_limits_are_checked_before_writing(tmp_path, count, size, what):
    model = ws.Checkpoint(dict.fromkeys((f"t{number}" for number in range(count)), Computed(F32, (size,), None)))
    with pytest.raises(ws.RefusedError, match=f"{what}.*Burn's limit"):
        burnpack.plan(tmp_path / "m.bpk", model, {})


def test_a_file_from_burn_is_written_again_byte_for_byte(shared, tmp_path):
    source = shared / "files/burn/model.bpk"
    ws.convert(source, tmp_path / "copy.bpk")
    assert (tmp_path / "copy.bpk").read_bytes() == source.read_bytes()
    ws.convert(source, tmp_path / "torch.safetensors")
    ws.convert(tmp_path / "torch.safetensors", tmp_path / "back.bpk")
    np.testing.assert_equal(read_bpk(tmp_path / "back.bpk"), read_bpk(source))
