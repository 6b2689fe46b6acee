"""How well a set of modules fits a network, by names and by sizes."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from weightsmith.architectures.geometry import expected_shape
from weightsmith.architectures.names import split_numbers
from weightsmith.architectures.rows import Dimension, Row
from weightsmith.architectures.schema import Network
from weightsmith.architectures.table import Match, Place, Table

Dims = tuple[int | None, ...]
"""A weight's leading dimensions: None where the file does not show one, 0 for an axis that it lacks."""

# Sizes count as a released model's though this share of the layers differ: a widened input, an odd key.
_TOLERANCE = 0.2
# A file that lacks more than this share of a network's layers is partial, and what it lacks says nothing.
_WHOLE = 0.25
# No released diffusion network is this narrow throughout, so one that is was scaled down on purpose.
_MINIATURE_WIDTH = 512
# Stands for a place that a variant does not have, which lies beyond its depth.
_NOWHERE = Place({"": 0}, {"": 0})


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
    strangers: int
    """How many kinds of module its table does not know."""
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
    def whole(self) -> bool:
        return self.missing <= _WHOLE

    @property
    def label(self) -> str | None:
        return self.network.variants[self.variant].name

    def cost(self, whole: bool = False) -> float:
        sizes = (self.wrong or 0) + 0.02 * self.too_deep if self.released else 0.4 + 0.2 * self.misshapen
        return round(2 * self.foreign + sizes + (0.2 * self.missing if whole else 0), 9)


def is_miniature(sightings: Iterable[Sighting]) -> bool:
    widths = [min(filter(None, dims[:2])) for _, dims, _, _ in sightings if any(dims[:2])]
    return bool(widths) and max(widths) <= _MINIATURE_WIDTH


class _Question(NamedTuple):
    """All that a verdict on one module depends on. Most modules of a block ask the same few."""

    shape: tuple[Dimension, ...]
    conditions: tuple[str, ...]
    section: str | None
    span: tuple[int, int]
    indices: tuple[tuple[str, int], ...]
    dims: Dims


class _Reading(NamedTuple):
    """What a table makes of a file's modules, before any sizes are assumed."""

    naming: str
    questions: list[tuple[Match, Dims, float]]
    """Each with the share of the tensors that it stands for."""
    rows: frozenset[Row]
    strangers: int
    signs: tuple[str, ...]


@lru_cache(maxsize=256)
def fit_networks(users: tuple[Network, ...], sightings: tuple[Sighting, ...]) -> list[Fit]:
    """Judge every variant of some networks that share a table."""
    reading = _read(users[0].table, sightings)
    return [_fit(network, index, reading) for network in users for index in range(len(network.variants))]


@lru_cache(maxsize=16)
def _read(table: Table, sightings: tuple[Sighting, ...]) -> _Reading:
    flat = any(sighting.flat for sighting in sightings)
    naming = table.naming_of([sighting.path for sighting in sightings], flat=flat)
    total = sum(sighting.weight for sighting in sightings)
    asked: dict[_Question, tuple[Match, Dims, float]] = {}
    rows, strangers, signs = set(), set(), []
    for path, dims, weight, is_flat in sightings:
        match = table.match(path, naming, flat=is_flat)
        if match is None:
            strangers.add((split_numbers(path)[0], path.rpartition(".")[2]))
            continue
        row = match.row
        rows.add(row)
        if table.is_sign(match):
            signs.append(path)
        indices = tuple(match.indices.items())
        question = _Question(row.shape, row.conditions, row.flags.get("at"), match.span, indices, dims)
        asked[question] = match, dims, weight / total + asked.get(question, (match, dims, 0.0))[2]
    return _Reading(naming, list(asked.values()), frozenset(rows), len(strangers), tuple(signs))


def _fit(network: Network, variant: int, reading: _Reading) -> Fit:
    geometry = network.geometries[variant]
    matched = checked = wrong = misshapen = 0.0
    room: dict[str, int] = {}  # by index, how many blocks the variant has after the last one seen
    for match, dims, share in reading.questions:
        if match.row.conditions and not geometry.has(match.row):
            continue
        matched += share
        indices, sizes = geometry.place(match) or _NOWHERE
        for index in indices.keys() & sizes.keys():
            room[index] = min(sizes[index] - 1 - indices[index], room.get(index, sizes[index]))
        pairs = [pair for pair in zip(dims, expected_shape(match, sizes), strict=False) if None not in pair]
        if pairs:
            checked += share
            if any(seen != wanted for seen, wanted in pairs):
                wrong += share
                misshapen += share * _misshapen(pairs)
    required = _required_rows(network, variant, reading.naming)
    return Fit(
        network,
        variant,
        reading.naming,
        foreign=max(0.0, round(1 - matched, 9)),
        strangers=reading.strangers,
        wrong=wrong / checked if checked else None,
        misshapen=misshapen / checked if checked else 0.0,
        too_deep=any(left < 0 for left in room.values()),
        missing=len(required - reading.rows) / len(required),
        shallow=any(left > 0 for left in room.values()),
        blocks=sum(geometry.sizes.get(index, 0) for index in room),
        signs=reading.signs,
    )


def _misshapen(pairs: Sequence[tuple[Any, Any]]) -> bool:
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


def best_label(fits: Sequence[Fit], whole: bool, miniature: bool) -> tuple[Fit, str | None]:
    """Pick among one network's variants. The label is None where the file does not settle it."""

    def score(fit: Fit) -> tuple[float, float, bool]:
        return fit.cost(whole), round(fit.wrong or 0, 9), whole and fit.released and fit.shallow

    best = min(fits, key=score)
    labels = {fit.label for fit in fits if score(fit) == score(best)}
    # A miniature denoiser keeps what marks its variant, such as the inpainting channels.
    telling = best.released or (miniature and best.network.kind == "denoiser")
    return best, best.label if telling and len(labels) == 1 else None
