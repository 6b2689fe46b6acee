"""How well a set of modules fits a network, by names and by sizes."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from weightsmith.architectures.geometry import Geometry, expected_shape
from weightsmith.architectures.rows import Row
from weightsmith.architectures.schema import Network
from weightsmith.architectures.table import Match

Dims = tuple[int | None, ...]
"""A weight's leading dimensions: None where the file does not show one, 0 for an axis that it lacks."""

# Sizes count as a released model's though this share of the layers differ: a widened input, an odd key.
_TOLERANCE = 0.2
# A file that lacks more than this share of a network's layers is partial, and what it lacks says nothing.
_WHOLE = 0.25
# No released diffusion network is this narrow throughout, so one that is was scaled down on purpose.
_MINIATURE_WIDTH = 512


class Sighting(NamedTuple):
    """One module of a file, standing for `weight` of its tensors."""

    path: str
    dims: Dims
    weight: float
    flat: bool = False


class Fit(NamedTuple):
    """The verdict on one variant of a network. Shares run from 0, a perfect fit, to 1."""

    network: Network
    variant: int
    naming: str
    foreign: float
    """Share of the tensors that it has no layer for."""
    wrong: float | None
    """Share of the matched tensors whose size differs; None if no size is known."""
    misshapen: float
    """Share whose proportions differ, which tells scaled-down look-alikes apart."""
    too_deep: bool
    missing: float
    """Share of its layers that the file lacks."""
    shallow: bool
    """The file stops short of the last block."""
    blocks: int
    """How many blocks the variant has, in the stacks that the file touches."""
    signs: tuple[str, ...]

    @property
    def released(self) -> bool:
        """Whether nothing in the sizes speaks against this being the released model."""
        return self.wrong is None or self.wrong <= _TOLERANCE

    @property
    def label(self) -> str | None:
        return self.network.variants[self.variant].name

    def cost(self, whole: bool = False) -> float:
        sizes = (self.wrong or 0) + 0.02 * self.too_deep if self.released else 0.4 + 0.2 * self.misshapen
        return round(2 * self.foreign + sizes + (0.2 * self.missing if whole else 0), 9)


def is_whole(fits: Iterable[Fit]) -> bool:
    return any(fit.missing <= _WHOLE for fit in fits)


def is_miniature(sightings: Iterable[Sighting]) -> bool:
    widths = [min(dims[0], dims[1]) for _, dims, _, _ in sightings if len(dims) > 1 and dims[0] and dims[1]]
    return bool(widths) and max(widths) <= _MINIATURE_WIDTH


def fit_networks(users: Sequence[Network], sightings: Sequence[Sighting]) -> list[Fit]:
    """Judge every variant of some networks that share a table."""
    table = users[0].table
    flat = any(sighting.flat for sighting in sightings)
    naming = table.naming_of([sighting.path for sighting in sightings], flat=flat)
    found = [(s, match) for s in sightings if (match := table.match(s.path, naming, flat=s.flat))]
    signs = tuple(sighting.path for sighting, match in found if table.is_sign(match))
    total = sum(sighting.weight for sighting in sightings)
    return [
        _fit(network, index, naming, found, total, signs) for network in users for index in range(len(network.variants))
    ]


def _fit(
    network: Network,
    variant: int,
    naming: str,
    found: Sequence[tuple[Sighting, Match]],
    total: float,
    signs: tuple[str, ...],
) -> Fit:
    geometry = network.geometries[variant]
    matched = checked = wrong = misshapen = 0.0
    room: dict[str, int] = {}
    for (path, dims, weight, flat), _ in found:
        verdict = _judge(geometry, path, naming, flat, dims)
        if verdict is None:
            continue
        matched += weight
        if verdict.checked:
            checked += weight
            wrong += weight * verdict.wrong
            misshapen += weight * verdict.misshapen
        for index, left in verdict.room:
            if left < room.get(index, left + 1):
                room[index] = left
    required = _required_rows(network, variant, naming)
    return Fit(
        network,
        variant,
        naming,
        foreign=max(0.0, round(1 - matched / total, 9)),
        wrong=wrong / checked if checked else None,
        misshapen=misshapen / checked if checked else 0.0,
        too_deep=any(left < 0 for left in room.values()),
        missing=len(required.difference([match.row for _, match in found])) / len(required),
        shallow=any(left > 0 for left in room.values()),
        blocks=sum(geometry.sizes.get(index, 0) for index in room),
        signs=signs,
    )


class _Verdict(NamedTuple):
    checked: bool
    wrong: bool
    misshapen: bool
    room: tuple[tuple[str, int], ...]
    """For each index, how many blocks the variant has after this one."""


@lru_cache(maxsize=1 << 16)
def _judge(geometry: Geometry, path: str, naming: str, flat: bool, dims: Dims) -> _Verdict | None:
    match = geometry.table.match(path, naming, flat=flat)
    if match is None or not geometry.has(match.row):
        return None
    place = geometry.place(match)
    if place is None:
        return _Verdict(False, False, False, (("", -1),))
    indices, sizes = place
    room = tuple([(index, sizes[index] - 1 - at) for index, at in indices.items() if index in sizes])
    pairs = [
        (seen, wanted)
        for seen, wanted in zip(dims, expected_shape(match, sizes), strict=False)
        if seen is not None and wanted is not None
    ]
    wrong = any(seen != wanted for seen, wanted in pairs)
    return _Verdict(bool(pairs), wrong, wrong and _misshapen(pairs), room)


def _misshapen(pairs: list[tuple[int, int]]) -> bool:
    if any(bool(seen) != bool(wanted) for seen, wanted in pairs):
        return True
    return len(pairs) > 1 and pairs[0][0] * pairs[1][1] != pairs[0][1] * pairs[1][0]


@lru_cache(maxsize=1 << 10)
def _required_rows(network: Network, variant: int, naming: str) -> frozenset[Row]:
    return frozenset(
        row
        for row in network.table.rows
        if naming in row.spellings
        and "optional" not in row.flags
        and "unused" not in row.flags
        and network.geometries[variant].has(row)
        and not row.spellings[naming][0].templates[0].startswith(network.siblings)
    )


def best_label(fits: Sequence[Fit], whole: bool) -> tuple[Fit, str | None]:
    """Pick among one network's variants. The label is None where the file does not settle it."""

    def score(fit: Fit) -> tuple[float, float, bool]:
        return fit.cost(whole), round(fit.wrong or 0, 9), whole and fit.released and fit.shallow

    best = min(fits, key=score)
    labels = {fit.label for fit in fits if score(fit) == score(best)}
    return best, best.label if len(labels) == 1 else None
