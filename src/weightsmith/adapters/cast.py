"""Change the dtype of a checkpoint's weights."""

from __future__ import annotations

from weightsmith.codecs.casts import cast
from weightsmith.core import dtypes
from weightsmith.core.adapter import Adapter
from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import UsageError

_WIDE = {"f32": dtypes.F32, "f16": dtypes.F16, "bf16": dtypes.BF16}


class Cast(Adapter):
    """Store the weights as `dtype`. Integers, markers and schedules keep theirs."""

    def __init__(self, dtype: str) -> None:
        if dtype not in _WIDE:
            raise UsageError(f"Unknown dtype {dtype!r}.")
        self.dtype = _WIDE[dtype]

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        tensors, changed = dict(checkpoint), {}
        for name, tensor in checkpoint.items():
            if tensor.scheme or (tensor.dtype.kind == "float" and tensor.dtype != self.dtype):
                tensors[name] = cast(tensor, self.dtype, name)
                changed[name] = f"{tensor.scheme or tensor.dtype} to {self.dtype}"
        return checkpoint.derive(tensors, changed=changed)
