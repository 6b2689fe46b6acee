"""Burnpack files made and read without weightsmith, and torch models with every kind of module."""

import struct

import cbor2
import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

import weightsmith as ws
from tests.files import bits, noise

ARRAYS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I8": "i1", "U16": "<u2"}
CLASSES = {
    nn.Linear: "linear",
    nn.Embedding: "embedding",
    nn.modules.conv._ConvNd: "conv",
    nn.modules.batchnorm._BatchNorm: "batch_norm",
    nn.LayerNorm: "layer_norm",
    nn.GroupNorm: "group_norm",
    nn.modules.instancenorm._InstanceNorm: "instance_norm",
    nn.RMSNorm: "rms_norm",
    nn.PReLU: "prelu",
    nn.MultiheadAttention: "attention",
    nn.LSTM: "lstm",
    nn.GRU: "gru",
}


def raw_bpk(path, index, data=b"", alignment=256, version=1):
    encoded = index if isinstance(index, bytes) else cbor2.dumps(index)
    head = b"NRUB" + struct.pack("<HI", version, len(encoded)) + encoded
    path.write_bytes(head + bytes(-len(head) % alignment) + data)
    return path


def write_bpk(path, arrays, alignment=256, ids=(), **fields):
    """As Burn writes it. Release 0.19 has an alignment of 1."""
    data, entries = b"", {}
    for name, array in arrays.items():
        data += bytes(-len(data) % alignment)
        dtype = next(key for key, code in ARRAYS.items() if array.dtype == code)
        entries[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": (len(data), len(data) + array.nbytes)}
        entries[name] |= {"param_id": ids[name]} if name in ids else {}
        data += array.tobytes()
    return raw_bpk(path, {"tensors": dict(sorted(entries.items())), **fields}, data, alignment)


def index_of(path):
    content = path.read_bytes()
    assert content[:6] == b"NRUB\x01\x00"
    end = 10 + int.from_bytes(content[6:10], "little")
    return cbor2.loads(content[10:end]), end


def read_bpk(path, alignment=256):
    (index, end), content = index_of(path), path.read_bytes()
    data = content[end + -end % alignment :]
    return {
        name: np.frombuffer(data[slice(*entry["data_offsets"])], ARRAYS[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in index["tensors"].items()
    }


def arrays(shapes):
    return {name: noise(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def of_shapes(shapes, **metadata):
    return ws.Checkpoint({name: ws.InMemory(array) for name, array in arrays(shapes).items()}, metadata)


def seeded(model):
    torch.manual_seed(0)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_()
    return model.eval()


def every_kind():
    layers = {
        "embed": nn.Embedding(6, 6),
        "fc1": nn.Linear(6, 4),
        "square": nn.Linear(4, 4),
        "head": nn.Linear(4, 4, bias=False),
        "conv": nn.Conv2d(4, 4, 1),
        "up": nn.ConvTranspose1d(4, 2, 3),
        "stats": nn.BatchNorm2d(4),
        "ln": nn.LayerNorm(4),
        "gn": nn.GroupNorm(2, 4),
        "instance_norm": nn.InstanceNorm1d(4, affine=True),
        "rms": nn.RMSNorm(4),
        "prelu": nn.PReLU(4),
        "attn": nn.MultiheadAttention(4, 2),
        "memory": nn.LSTM(3, 4, num_layers=2, bidirectional=True),
    }
    return seeded(nn.ModuleDict(layers))


def live_kinds(model):
    modules = {path: module for path, module in model.named_modules() if list(module.parameters(recurse=False))}
    return {path: kind for path, module in modules.items() for cls, kind in CLASSES.items() if isinstance(module, cls)}


def saved(model, path):
    save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, path, {"format": "pt"})
    return path


def stored(checkpoint):
    return {name: (tensor.shape, tensor.tobytes()) for name, tensor in checkpoint.items()}


def expected(model):
    """What `stored` gives after a round trip."""
    tensors = model.state_dict().items()
    return {name: (tensor.shape, bits(tensor)) for name, tensor in tensors if "num_batches_tracked" not in name}
