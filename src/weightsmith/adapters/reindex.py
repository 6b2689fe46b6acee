"""Close the gaps in the numbers of layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from weightsmith.adapters.patterns import Pattern, matcher
from weightsmith.core import limits
from weightsmith.core.adapter import Adapter, renamed
from weightsmith.core.checkpoint import Checkpoint


class Reindex(Adapter):
    """The numbers under each prefix become 0, 1, 2... in order, at every depth: `fc.0, fc.2` give `fc.0, fc.1`.

    A `Sequential` counts its layers that have no parameters, and a Rust `Vec` of the others does not.
    `within` limits the change to the lists whose path it matches.
    """

    def __init__(self, within: Pattern = "*") -> None:
        self._is_wanted = matcher(within)

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        numbers = defaultdict(set)
        for name in checkpoint:
            limits.enforce_name(checkpoint.origin.path, name)
            for _, path, number in _indices(name.split(".")):
                numbers[path].add(number)
        ranks = {
            path: {number: str(rank) for rank, number in enumerate(sorted(found, key=lambda n: (len(n), n)))}
            for path, found in numbers.items()
            if self._is_wanted(path)
        }

        def close_gaps(name: str) -> str:
            segments = name.split(".")
            new = {place: ranks[path][number] for place, path, number in _indices(segments) if path in ranks}
            return ".".join(new.get(place, segment) for place, segment in enumerate(segments))

        return renamed(checkpoint, close_gaps)


def _indices(segments: list[str]) -> Iterator[tuple[int, str, str]]:
    """The place of each index, the path of its list, and its digits."""
    for place, segment in enumerate(segments):
        if segment.isascii() and segment.isdigit():
            yield place, ".".join(segments[:place]), segment.lstrip("0")
