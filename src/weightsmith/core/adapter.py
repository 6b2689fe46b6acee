"""The adapter: a step from one checkpoint to another that reads no weights."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from weightsmith.core.checkpoint import Checkpoint
from weightsmith.core.errors import RefusedError


class Adapter(ABC):
    """Implement `__call__` with `checkpoint.derive`, which records what the step did."""

    @abstractmethod
    def __call__(self, checkpoint: Checkpoint) -> Checkpoint: ...

    def alternative(self, name: str, kind: str | None = None) -> str | None:
        """Another name under which a wanted tensor, of a module of this kind, may be stored."""
        return None

    def __or__(self, other: Adapter) -> Adapter:
        """`a | b` applies `a` and then `b`."""
        return Chain(self, other)


class Chain(Adapter):
    """Adapters in order."""

    def __init__(self, *steps: Adapter) -> None:
        self.steps = steps

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        for step in self.steps:
            checkpoint = step(checkpoint)
        return checkpoint

    def alternative(self, name: str, kind: str | None = None) -> str | None:
        found = None
        for step in self.steps:
            found = step.alternative(found or name, kind) or found
        return found


def renamed(checkpoint: Checkpoint, rename: Callable[[str], str]) -> Checkpoint:
    """The checkpoint with `rename` applied to every name. Two tensors may not land on one name."""
    old_names: dict[str, str] = {}
    for name in checkpoint:
        new = rename(name)
        if old_names.setdefault(new, name) != name:
            raise RefusedError(
                f"{checkpoint.origin.path}: both {old_names[new]} and {name} would be named {new}. "
                "Leave one of them out, or give them different names."
            )
    tensors = {new: checkpoint[old] for new, old in old_names.items()}
    return checkpoint.derive(tensors, renamed={old: new for new, old in old_names.items()})
