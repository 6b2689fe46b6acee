"""PyTorch files that today's torch does not write: old containers, re-zipped ones, and pickles spelt by hand."""

import io
import pickle
import struct
import tarfile
import zipfile

from tests.files import bits


def saved(value, **settings):
    import torch

    buffer = io.BytesIO()
    torch.save(value, buffer, **settings)
    return buffer.getvalue()


def legacy(value, **settings):
    return saved(value, _use_new_zipfile_serialization=False, **settings)


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, method=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, method, 1)
    return buffer.getvalue()


def deflated(value):
    return zipped(unzipped(saved(value)), zipfile.ZIP_DEFLATED)


class Call:
    """Pickles as a call of `function`, which is never made here."""

    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def text(string):
    return b"X" + struct.pack("<I", len(string.encode())) + string.encode()


def number(value):
    return b"\x8a\x08" + struct.pack("<q", value)


def view(count, shape, strides, offset=0, kind="FloatStorage", key="0"):
    """The opcodes of a tensor over a storage of `count` values."""
    storage = b"(" + text("storage") + f"ctorch\n{kind}\n".encode() + text(key) + text("cpu") + number(count) + b"tQ"
    sizes = b"".join(b"(" + b"".join(map(number, numbers)) + b"t" for numbers in (shape, strides))
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + number(offset) + sizes + b"\x89}tR"


def around(opcodes, *storages, method=zipfile.ZIP_STORED):
    """A zip file whose pickle is these opcodes."""
    members = {f"archive/data/{key}": content for key, content in enumerate(storages)}
    return zipped({"archive/data.pkl": b"\x80\x02" + opcodes + b".", "archive/version": b"3", **members}, method)


def tarred(storage, views):
    """The oldest container. `views` gives (offset, shape, strides) by name, on all but the first of the F32 values."""

    def dumped(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    kind = b"\x80\x02(K\x01" + text("cpu") + b"ctorch\nFloatStorage\nt."
    members = {
        "sys_info": dumped({"little_endian": True}),
        "storages": dumped(1) + kind + struct.pack("<q", storage.size) + storage.tobytes(),
        "tensors": dumped(len(views)),
        "pickle": b"\x80\x02}(" + b"".join(text(name) + text(str(10 + key)) + b"Q" for key, name in enumerate(views)),
    }
    members["storages"] += dumped([(2, 1, 1, storage.size - 1)])
    members["pickle"] += b"u."
    for key, (offset, shape, strides) in enumerate(views.values()):
        layout = struct.pack(f"<i4x{2 * len(shape) + 1}q", len(shape), *shape, *strides, offset)
        members["tensors"] += dumped((10 + key, 2, None)) + layout
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def assert_holds(model, tensors):
    """The checkpoint has exactly these torch tensors, bit for bit."""
    assert list(model) == list(tensors)
    for name, tensor in tensors.items():
        plain = tensor.detach().resolve_conj().resolve_neg()
        assert model[name].shape == tuple(tensor.shape), name
        assert f"torch.{model[name].dtype.array}" == str(tensor.dtype), name
        assert model[name].tobytes() == bits(plain.new_empty(plain.shape).copy_(plain)), name
