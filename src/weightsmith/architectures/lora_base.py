"""Identification of a LoRA: its algorithm, its spelling, and the family whose layers it patches."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from weightsmith.architectures.evidence import describe_fit
from weightsmith.architectures.fitting import Dims, Fit, Sighting, best_label, fit_networks, is_miniature
from weightsmith.architectures.identity import Identity, Part, Shapes
from weightsmith.architectures.lora_keys import (
    SUPPORTED_ALGORITHMS,
    ModuleName,
    lora_layout,
    plain_path,
    split_lora_key,
    split_module,
)
from weightsmith.architectures.names import Group, Shape, group_by_module, split_numbers
from weightsmith.architectures.registry import families
from weightsmith.architectures.schema import Family, Slot

# A family must know this share of the patched layers to be a candidate.
_KNOWN = 0.5
_DEEP = 20
_WORD = re.compile("[a-z]{2,}")
_ALGORITHM_ORDER = ("dora", "lokr", "loha", "lora", "diff")


class _Sample(NamedTuple):
    path: str
    flat: bool
    weight: float
    tensors: Mapping[str, str]
    """Stored names by role."""


class Patch(NamedTuple):
    """The tensors that patch one network."""

    component: str
    prefix: str
    names: tuple[str, ...]
    samples: tuple[_Sample, ...]


class LoraSurvey:
    """All that a LoRA's names say. LoRAs from one trainer share it, whatever their ranks."""

    def __init__(self, alike: Sequence[list[str]]) -> None:
        keys = [(names, split_lora_key(names[0])) for names in alike]
        self.unknown = tuple(name for names, key in keys if key is None for name in names)
        groups = group_by_module([names for names, key in keys if key], _split_suffix)
        self.patches = _patches(groups)
        found = {key.algorithm for _, key in keys if key and key.algorithm}
        refused = sorted(found - SUPPORTED_ALGORITHMS)
        self.algorithm = next(iter(refused or [name for name in _ALGORITHM_ORDER if name in found]), None)
        factors = [names for names, key in keys if key and key.algorithm] or list(alike)
        main = [names for names in factors if split_module(names[0]).component == "denoiser"]
        self.layout = lora_layout(max(main or factors, key=len)[0])


class _Candidate(NamedTuple):
    family: Family
    cost: float
    fits: tuple[tuple[Slot, Fit, str | None] | None, ...]
    """For each patch: its slot, how it fits, and the variant shown."""


def identify_lora(shapes: Shapes, found: LoraSurvey, claimed: Family | None, forced: Family | None) -> Identity:
    sightings = tuple(
        tuple(Sighting(s.path, _dims(s.tensors, shapes), s.weight, s.flat) for s in patch.samples)
        for patch in found.patches
    )
    best, also_fits, evidence = _decide(found, sightings, claimed and claimed.name, forced and forced.name)
    parts = []
    for patch, fitted in zip(found.patches, best.fits if best else [None] * len(found.patches), strict=True):
        if fitted is None:
            parts.append(Part(patch.component, patch.component, patch.prefix, patch.names))
            continue
        slot, fit, label = fitted
        sizes = slot.network.variants[fit.variant].sizes
        known = (slot.network, fit.naming, label, fit.released, sizes, slot)
        parts.append(Part(patch.component, slot.name, patch.prefix, patch.names, *known))
    return Identity(
        "lora",
        best and best.family,
        best and best.family.name,
        list(also_fits),
        variant=next((part.variant for part in parts if part.component == "denoiser"), None),
        layout=found.layout,
        algorithm=found.algorithm,
        evidence=list(evidence),
        parts=tuple(parts),
        rest={"ema": (), "schedules": (), "markers": (), "unknown": found.unknown},
        shapes=shapes,
    )


def _split_suffix(name: str) -> tuple[str, str]:
    key = split_lora_key(name)
    assert key is not None
    return key.module, name[len(key.module) :]


def _patches(groups: Sequence[Group]) -> tuple[Patch, ...]:
    sorted_groups: dict[tuple[str, str], list[Group]] = {}
    for group in groups:
        module = split_module(group.samples[0])
        encoder = module.prefix if module.component == "text_encoder" else ""
        sorted_groups.setdefault((module.component, encoder), []).append(group)
    patches = []
    for (component, _), members in sorted(sorted_groups.items()):
        modules = [(group, name, split_module(name)) for group in members for name in group.samples]
        outer = _outer_prefix([module for _, _, module in modules]) if component == "denoiser" else ""
        samples = tuple(
            _Sample(
                plain_path(module.path.removeprefix(outer)),
                module.flat,
                len(group.names) / len(group.samples),
                {key.role: name + leaf for leaf in group.leaves if (key := split_lora_key(name + leaf))},
            )
            for group, name, module in modules
        )
        prefix = split_module(max(members, key=lambda group: len(group.names)).samples[0]).prefix + outer
        patches.append(Patch(component, prefix, tuple(n for group in members for n in group.names), samples))
    return tuple(patches)


def _outer_prefix(modules: Sequence[ModuleName]) -> str:
    """A prefix that no dialect is known to use, if removing it from every module uncovers known layers."""
    prefix = ""
    for segment in modules[0].path.split(".", 8)[:-1] if not modules[0].flat else ():
        if _known_families([module.path.removeprefix(prefix) for module in modules]):
            return prefix
        prefix += segment + "."
        if segment.isdigit() or not all(module.path.startswith(prefix) for module in modules):
            break
    return ""


def _known_families(paths: Sequence[str]) -> list[Family]:
    """The families whose denoisers have nearly as many of these layers as any, and enough of them."""
    patterns = {split_numbers(plain_path(path))[0].replace(".", "_") for path in paths}
    words = set(_WORD.findall(" ".join(patterns)))
    # Reading a table takes time, so first pass over those whose text lacks many of the words.
    likely = _near_best({name: sum(w in f.denoiser.table.source for w in words) for name, f in families().items()})
    tables = {family.name: family.denoiser.table for family in likely}
    return _near_best({name: len(table.flat_patterns.keys() & patterns) for name, table in tables.items()})


def _near_best(counts: Mapping[str, int]) -> list[Family]:
    most = max(counts.values(), default=0)
    return [families()[name] for name, count in counts.items() if count and count >= 0.7 * most]


def _dims(tensors: Mapping[str, str], shapes: Shapes) -> Dims:
    """The shape of the layer that a module patches, as far as its factors show it."""
    by_role = {role: shape for role, name in tensors.items() if (shape := shapes.get(name))}
    if "down" in by_role or "up" in by_role:
        return _product(by_role.get("up"), by_role.get("down"), tucker=False)
    if "hada_w1_a" in by_role:
        return _product(by_role["hada_w1_a"], by_role.get("hada_w1_b"), "hada_t1" in by_role)
    if "lokr_w1" in by_role or "lokr_w1_a" in by_role:
        first, second = (
            by_role.get(w) or _product(by_role.get(w + "_a"), by_role.get(w + "_b"), t in by_role)
            for w, t in (("lokr_w1", "lokr_t1"), ("lokr_w2", "lokr_t2"))
        )
        return tuple(a and b and a * b for a, b in zip(first[:2], second[:2], strict=False))
    return by_role.get("diff", ())[:2]


def _product(left: Shape | None, right: Shape | None, tucker: bool) -> Dims:
    rows = left[-1 if tucker else 0] if left else None
    return rows, right[1] if right and len(right) > 1 else None


@lru_cache(maxsize=256)
def _decide(
    found: LoraSurvey, sightings: tuple[tuple[Sighting, ...], ...], claimed: str | None, forced: str | None
) -> tuple[_Candidate | None, list[str], list[str]]:
    """Return the likeliest family, the others that fit as well, and the evidence."""
    if not found.patches:
        return None, [], ["it patches no layer"]
    pool = list(families().values())
    if forced:
        pool = [families()[forced]]
    elif found.patches[0].component == "denoiser":
        pool = _known_families([sighting.path for sighting in sightings[0]])
    miniature = is_miniature(sightings[0])
    candidates = [_candidate(family, found.patches, sightings, miniature) for family in pool]
    candidates = [each for each in candidates if forced or _is_plausible(each, miniature)]
    if not candidates:
        return None, [], ["the layers that it patches belong to no known family at these sizes"]
    least = min(each.cost for each in candidates)
    tied = [each for each in candidates if each.cost == least]
    tied.sort(key=lambda each: (each.family.name != claimed, _oddities(each, found.patches)))
    if _fills_every_block(tied[0]):
        tied = [each for each in tied if _fills_every_block(each)]
    evidence = [
        line
        for patch, seen, fitted in zip(found.patches, sightings, tied[0].fits, strict=True)
        if fitted
        for line in describe_fit(fitted[1], fitted[2], seen, patch.prefix)
    ]
    return tied[0], [each.family.name for each in tied[1:]], evidence


def _candidate(
    family: Family, patches: Sequence[Patch], sightings: Sequence[tuple[Sighting, ...]], miniature: bool
) -> _Candidate:
    cost, fits = 0.0, []
    for patch, seen in zip(patches, sightings, strict=True):
        options = [
            (slot, *best_label(fit_networks((slot.network,), seen), False, miniature))
            for slot in family.lora_slots(patch.component, patch.prefix)
        ]
        best = min(options, key=lambda option: option[1].cost(), default=None)
        fits.append(best)
        cost += len(patch.names) * (best[1].cost() if best else 2)
    return _Candidate(family, round(cost, 6), tuple(fits))


def _is_plausible(candidate: _Candidate, miniature: bool) -> bool:
    if candidate.fits[0] is None:
        return False
    fit = candidate.fits[0][1]
    if fit.released or (miniature and fit.signs):
        return fit.foreign <= _KNOWN
    return fit.foreign <= 0.1 and (miniature or bool(fit.signs))


def _fills_every_block(candidate: _Candidate) -> bool:
    """Whether the LoRA ends exactly where a deep network does, which would be no accident."""
    fit = candidate.fits[0] and candidate.fits[0][1]
    return fit is not None and bool(fit.signs) and fit.released and not fit.shallow and fit.blocks >= _DEEP


def _oddities(candidate: _Candidate, patches: Sequence[Patch]) -> int:
    """How unusual the LoRA would be for this family: it stops short, or is not spelt as kohya would."""
    count = 0
    for patch, fitted in zip(patches, candidate.fits, strict=True):
        if fitted is None:
            continue
        slot, fit, _ = fitted
        if patch.component == "denoiser":
            count += fit.released and fit.shallow
            count += patch.prefix == "lora_unet_" and fit.naming != candidate.family.kohya
        elif patch.prefix.startswith("lora_"):
            count += patch.prefix not in slot.lora[:1]
    return count
