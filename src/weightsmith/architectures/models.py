"""Identification of files that hold networks, as opposed to patches for them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from weightsmith.architectures.evidence import describe_fit
from weightsmith.architectures.fitting import (
    Dims,
    Fit,
    Sighting,
    best_label,
    fit_networks,
    is_miniature,
    is_whole,
)
from weightsmith.architectures.header import Header
from weightsmith.architectures.identity import Identity, Part
from weightsmith.architectures.names import BIAS_LEAVES, WEIGHT_LEAVES, Group
from weightsmith.architectures.prefixes import Hint, component_hint
from weightsmith.architectures.regions import Region, Survey
from weightsmith.architectures.registry import networks, tables
from weightsmith.architectures.schema import Family, Network, Slot
from weightsmith.architectures.special import MODEL_MARKERS, is_marker

_LAYOUTS = {"llama.cpp": "other", "wan": "original"}
_KIND_ORDER = ("denoiser", "controlnet", "ip_adapter", "text_encoder", "vae", "vision_encoder")


class _Judged(NamedTuple):
    """A region, and the plausible networks for it with the best first."""

    region: Region
    sightings: list[Sighting]
    fits: dict[Network, list[Fit]]
    whole: bool

    def cost(self, network: Network) -> float:
        return min(fit.cost(self.whole) for fit in self.fits[network])


def identify_model(header: Header, found: Survey, claimed: Family | None, forced: Family | None) -> Identity:
    """Identify each region, and the family from the region that has one."""
    judged = [_judge(region, header, forced) for region in found.regions]
    family, also_fits = _choose_family(judged, claimed, forced)
    order = {name: position for position, name in enumerate(header.shapes)}
    rest = {kind: list(names) for kind, names in found.rest.items()}
    parts, evidence = [], []
    for each in judged:
        names = tuple(sorted([n for group in each.region.groups for n in group.names], key=order.__getitem__))
        if each.fits:
            part, lines = _known_part(each, names, family)
            parts.append(part)
            evidence += lines
        else:
            rest["unknown"] += names
    parts += _hinted_parts(rest["unknown"], judged, family, evidence)
    owned = {name for part in parts if part.network is None for name in part.names}
    rest["unknown"] = [name for name in rest["unknown"] if name not in owned]
    parts.sort(key=_precedence)
    kind = _kind(parts, len(rest["unknown"]))
    main = parts[0] if kind != "unknown" else None
    marks = [mark for name in rest["markers"] if (mark := MODEL_MARKERS[name])]
    evidence += [f"the marker tensor {name} is present" for name in rest["markers"]]
    plain = main is None or main.network is None or main.variant == main.network.variants[0].name
    labels = [main.variant, *marks] if main and main.variant and not (marks and plain) else marks
    return Identity(
        kind,
        family,
        family and family.name,
        also_fits,
        variant=", ".join(labels) or None,
        layout=_LAYOUTS.get(main.naming, main.naming) if main and main.naming else None,
        evidence=evidence or ["its tensor names match no known network"],
        parts=tuple(parts),
        rest={kind: tuple(sorted(names, key=order.__getitem__)) for kind, names in rest.items()},
        shapes=header.shapes,
    )


def _judge(region: Region, header: Header, forced: Family | None) -> _Judged:
    sightings = [
        Sighting(
            module.removeprefix(region.prefix),
            _dims(module, group, header),
            len(group.names) / len(group.samples),
        )
        for group in region.groups
        if not is_marker(group.pattern)
        for module in group.samples
    ]
    fits = [fit for table in region.tables for fit in fit_networks(tables()[table], sightings)]
    miniature = is_miniature(sightings)
    odd = 1.001 * max([len(g.names) for g in region.groups if len(g.samples) == 1], default=0)
    odd_share = odd / sum(len(group.names) for group in region.groups)
    plausible = [
        fit
        for fit in fits
        if (forced and networks()[fit.network] is forced and fit.network.kind == "denoiser")
        or (_suits_prefix(fit.network, region) and _is_plausible(fit, miniature, odd_share))
    ]
    whole = is_whole(plausible)
    ranks = {network: rank for rank, network in enumerate(networks())}
    by_network: dict[Network, list[Fit]] = {}
    for fit in sorted(plausible, key=lambda fit: (fit.cost(whole), ranks[fit.network])):
        by_network.setdefault(fit.network, []).append(fit)
    return _Judged(region, sightings, by_network, whole)


def _dims(module: str, group: Group, header: Header) -> Dims:
    for leaf in group.leaves:
        shape = header.shapes.get(module + leaf) if leaf in WEIGHT_LEAVES else None
        if shape is None or (leaf == ".scale" and ".weight" in group.leaves):
            continue
        if not header.is_packed(module + leaf):
            return (*shape, 0, 0)[:3]
        if len(shape) == 2 and shape[1] > 1:
            return shape[:1]
    return next((shape for leaf in BIAS_LEAVES if (shape := header.shapes.get(module + leaf))), ())


def _suits_prefix(network: Network, region: Region) -> bool:
    if region.hint is None or region.hint.component == network.component:
        return True
    if region.hint.component == "denoiser":
        return network.component == "other"
    return region.hint.component == "text_encoder" and network.component == "vision_encoder"


def _is_plausible(fit: Fit, miniature: bool, odd_share: float) -> bool:
    """Whether to believe a fit at all. The less the sizes confirm, the more the names must."""
    if not fit.signs:
        return fit.network.kind == "denoiser" and not fit.foreign and fit.wrong == 0 and not miniature
    if fit.wrong is None:
        return fit.foreign <= max(0.35, odd_share) or (fit.missing <= 0.05 and fit.foreign <= 0.6)
    if fit.released or miniature or fit.missing <= 0.02:
        return fit.foreign <= 0.6
    return fit.foreign <= odd_share


def _choose_family(
    judged: Sequence[_Judged], claimed: Family | None, forced: Family | None
) -> tuple[Family | None, list[str]]:
    owners = networks()
    main = next((each for each in judged if each.fits and owners[next(iter(each.fits))]), None)
    if main is None or forced:
        return forced, []
    least = min(map(main.cost, main.fits))
    tied = [(n, family) for n in main.fits if (family := owners[n]) and main.cost(n) == least]

    def strangers(family: Family) -> int:
        return sum(_slot_for(family, each) is None for each in judged if each.fits and each is not main)

    # The encoders and VAE beside a denoiser say which of its look-alikes it is.
    fewest = min(strangers(family) for _, family in tied)
    tied = [(network, family) for network, family in tied if strangers(family) == fewest]
    tied.sort(key=lambda pair: (pair[1] is not claimed, all(fit.shallow for fit in main.fits[pair[0]])))
    names = list(dict.fromkeys(family.name for _, family in tied))
    return tied[0][1], names[1:]


def _slot_for(family: Family | None, each: _Judged) -> Slot | None:
    """The family's slot for a region: the one with its prefix, or else the best-fitting network's."""
    slots = [slot for slot in family.slots if slot.network in each.fits] if family else []
    if any(fit.released and fit.wrong is not None for fits in each.fits.values() for fit in fits):
        slots = [slot for slot in slots if any(fit.released for fit in each.fits[slot.network])]
    slots.sort(key=lambda slot: each.cost(slot.network))
    return next((slot for slot in slots if _has_prefix(slot, each.region.prefix)), None) or next(
        (slot for slot in slots if each.cost(slot.network) == min(map(each.cost, each.fits))), None
    )


def _has_prefix(slot: Slot, prefix: str) -> bool:
    return prefix.endswith((slot.prefix, *slot.other_prefixes)) or prefix == slot.folder + "."


def _known_part(each: _Judged, names: tuple[str, ...], family: Family | None) -> tuple[Part, list[str]]:
    slot = _slot_for(family, each)
    best = next(iter(each.fits))
    own = [network for network in each.fits if family and networks()[network] is family]
    named = [network for network in each.fits if network.name in each.region.prefix.split(".")]
    if best.kind == "text_encoder" and slot is None and named:
        best = named[0]
    network = own[0] if own else slot.network if slot else best
    fit, label = best_label(each.fits[network], each.whole)
    sizes = network.variants[fit.variant].sizes
    part = Part(network.component, network.name, each.region.prefix, names, network, fit.naming, label)
    slot = family.slots[0] if family and network is family.denoiser else None if own else slot
    part = replace(part, released=fit.released, sizes=sizes, slot=slot)
    return part, describe_fit(fit, label, each.sightings, each.region.prefix)


def _hinted_parts(
    unknown: Iterable[str], judged: Sequence[_Judged], family: Family | None, evidence: list[str]
) -> list[Part]:
    """Parts of unknown networks, which their prefixes still place."""
    placed: dict[Hint, list[str]] = {}
    # `transformer.` leads the names of many models, and means a denoiser only beside other components.
    in_folder = any(each.region.hint for each in judged)
    for name in unknown:
        hint = component_hint(name)
        if hint is None and in_folder and name.startswith("transformer."):
            hint = Hint("transformer.", "denoiser")
        if hint:
            placed.setdefault(hint, []).append(name)
    parts = []
    for (prefix, component), names in placed.items():
        slots = [s for s in family.slots if s.network.component == component] if family else []
        slot = next((s for s in slots if s.prefix.startswith(prefix) or _has_prefix(s, prefix)), None)
        own_name = prefix.split(".")[-2] if "text_encoders." in prefix else component
        parts.append(Part(component, slot.name if slot else own_name, prefix, tuple(names), slot=slot))
        evidence.append(f"the tensors under {prefix} match no known {component.replace('_', ' ')}")
    return parts


def _precedence(part: Part) -> tuple[int, int]:
    kind = part.network.kind if part.network else part.component
    rank = _KIND_ORDER.index(kind) if kind in _KIND_ORDER else len(_KIND_ORDER)
    return rank, -len(part.names) if kind == "denoiser" else 0


def _kind(parts: Sequence[Part], unknown: int) -> str:
    if not parts or sum(len(part.names) for part in parts) < unknown:
        return "unknown"
    components = {part.component for part in parts} - {"other"}
    if len(components) > 1 and components != {"text_encoder", "vision_encoder"}:
        return "checkpoint"
    return parts[0].network.kind if parts[0].network else parts[0].component
