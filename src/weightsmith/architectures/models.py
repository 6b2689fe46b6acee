"""Identification of files that hold networks, as opposed to patches for them."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from weightsmith.architectures.evidence import describe_fit
from weightsmith.architectures.fitting import (
    Dims,
    Fit,
    Scale,
    Sighting,
    best_label,
    fit_networks,
    scale_of,
)
from weightsmith.architectures.header import Header
from weightsmith.architectures.identity import Identity, Part
from weightsmith.architectures.names import BIAS_LEAVES, WEIGHT_LEAVES, Group
from weightsmith.architectures.prefixes import WRAPPERS, Hint, component_hint
from weightsmith.architectures.regions import Region, Survey
from weightsmith.architectures.registry import networks, tables
from weightsmith.architectures.schema import Family, Network, Slot
from weightsmith.architectures.special import MODEL_MARKERS, is_marker

_LAYOUTS = {"llama.cpp": "other", "wan": "original"}
_SHAPED_LEAVES = (*WEIGHT_LEAVES, ".weight._data", ".base_layer.weight")
_MANY = 50
_KIND_ORDER = ("denoiser", "controlnet", "ip_adapter", "text_encoder", "vae", "vision_encoder")


class _Judged(NamedTuple):
    """A region, and the plausible networks for it with the best first."""

    region: Region
    sightings: tuple[Sighting, ...]
    fits: dict[Network, list[Fit]]
    whole: bool
    miniature: bool

    def cost(self, network: Network) -> float:
        return min(fit.cost(self.whole) for fit in self.fits[network])


def identify_model(header: Header, found: Survey, claimed: tuple[str, ...], forced: Family | None) -> Identity:
    """Identify each region, and the family from the region that has one."""
    total = sum(len(group.names) for region in found.regions for group in region.groups)
    total += len(found.rest["unknown"])
    judged = [_judge(region, header, total, forced) for region in found.regions]
    family, also_fits = _choose_family(judged, claimed, forced)
    position = {name: at for at, name in enumerate(header.shapes)}

    def in_order(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(names, key=position.__getitem__))

    described = [_known_part(each, in_order(each.region.names), family) for each in judged if each.fits]
    unknown = in_order(chain(found.rest["unknown"], *(each.region.names for each in judged if not each.fits)))
    described += _hinted_parts(unknown, judged, family)
    described.sort(key=lambda pair: _precedence(pair[0]))
    parts = tuple(part for part, _ in described)
    placed = {name for part in parts if part.network is None for name in part.names}
    rest = {kind: in_order(names) for kind, names in found.rest.items()}
    rest["unknown"] = tuple(name for name in unknown if name not in placed)
    if not parts or (len(rest["unknown"]) > total / 2 and not forced):
        rest["unknown"] = in_order(chain(rest["unknown"], *(part.names for part in parts)))
        evidence = ["its tensor names match no known network"]
        return Identity("unknown", forced, forced and forced.name, evidence=evidence, rest=rest, shapes=header.shapes)
    naming = parts[0].naming
    return Identity(
        _kind(parts),
        family,
        family and family.name,
        also_fits,
        variant=_variant(parts[0], rest["markers"]),
        layout=naming and _LAYOUTS.get(naming, naming),
        evidence=[line for _, lines in described for line in lines]
        + [f"the marker tensor {name} is present" for name in rest["markers"]],
        parts=parts,
        rest=rest,
        shapes=header.shapes,
    )


def _variant(main: Part, markers: Iterable[str]) -> str | None:
    """The main part's variant, with what markers add. They replace the name of the plain variant."""
    marks = [mark for name in markers if (mark := MODEL_MARKERS[name])]
    plain = main.network is None or main.variant == main.network.variants[0].name
    return ", ".join([main.variant, *marks] if main.variant and not (marks and plain) else marks) or None


def _judge(region: Region, header: Header, total: int, forced: Family | None) -> _Judged:
    sightings = tuple(
        Sighting(
            module.removeprefix(region.prefix),
            _dims(module, group, header),
            len(group.names) / len(group.samples),
        )
        for group in region.groups
        if not is_marker(group.pattern)
        for module in group.samples
    )
    fits = [fit for table in region.tables for fit in fit_networks(tables()[table], sightings)]
    scale = scale_of(sightings)
    # Under a prefix that means nothing, a few familiar layers may be those of an unrelated network.
    nested = not region.hint and region.prefix not in ("", *WRAPPERS) and len(region.names) < 0.8 * total
    plausible = [
        fit
        for fit in fits
        if (forced and fit.network is forced.denoiser)
        or (_suits_prefix(fit.network, region) and _is_plausible(fit, scale) and (fit.whole or not nested))
    ]
    whole = any(fit.whole for fit in plausible)
    if scale.miniature and not forced and any(fit.whole and not fit.foreign for fit in plausible):
        plausible = [fit for fit in plausible if not fit.foreign]  # its sizes say little, so the names decide
    ranks = {network: rank for rank, network in enumerate(networks())}
    by_network: dict[Network, list[Fit]] = {}
    for fit in sorted(plausible, key=lambda fit: (fit.cost(whole), ranks[fit.network])):
        by_network.setdefault(fit.network, []).append(fit)
    if any(_is_relative(fit, region, scale) for fit in _contenders(by_network)):
        by_network = {n: each for n, each in by_network.items() if forced and n is forced.denoiser}
    return _Judged(region, sightings, by_network, whole, scale.miniature)


def _dims(module: str, group: Group, header: Header) -> Dims:
    for leaf in group.leaves:
        shape = header.shapes.get(module + leaf) if leaf in _SHAPED_LEAVES else None
        if shape is None or (leaf == ".scale" and ".weight" in group.leaves):
            continue
        if shape[1:] == (1,):  # bitsandbytes stores a column of packed codes, in any dtype
            continue
        if not header.is_packed(module + leaf):
            return (*shape, 0, 0)[:3]
        if len(shape) == 2:
            return shape[0], None, 0
    return next((shape for leaf in BIAS_LEAVES if (shape := header.shapes.get(module + leaf))), ())


def _suits_prefix(network: Network, region: Region) -> bool:
    if region.hint is None or region.hint.component == network.component:
        return True
    if region.hint.component == "denoiser":
        return network.component == "other"
    return region.hint.component == "text_encoder" and network.component == "vision_encoder"


def _is_plausible(fit: Fit, scale: Scale) -> bool:
    """Whether to believe a fit at all. The less the sizes confirm, the more the names must."""
    kind, miniature = fit.network.kind, scale.miniature
    if fit.network.sketch:
        return bool(fit.signs) and not fit.missing and fit.released
    if not fit.signs:
        return kind == "denoiser" and not fit.foreign and fit.wrong == 0 and not miniature
    if fit.strangers <= 1 and fit.foreign <= 0.5:  # one odd key
        return True
    if kind == "text_encoder" and fit.wrong == 0 and not fit.missing:  # saved with a decoder that nothing uses
        return True
    # A language model may bring a vision tower, and a miniature is a test that may hold anything.
    generous = (kind == "text_encoder" and fit.whole) or (kind == "denoiser" and miniature)
    return fit.foreign <= (0.6 if generous else 0.35) and (fit.released or miniature or not fit.missing)


def _contenders(by_network: dict[Network, list[Fit]]) -> list[Fit]:
    """The best fit, and the best of the denoiser that knows most names, which wrong sizes may have outranked."""
    ranked = list(by_network.values())
    if ranked and ranked[0][0].network.kind == "denoiser":
        return [ranked[0][0], min(ranked, key=lambda fits: min(fit.foreign for fit in fits))[0]]
    return [fits[0] for fits in ranked[:1]]


def _is_relative(fit: Fit, region: Region, scale: Scale) -> bool:
    """Whether the file is another model, which only shares names with the network."""
    if fit.network.generic:
        return (fit.resized if scale.full else fit.alien) and not (scale.miniature or region.hint)
    if fit.network.kind != "denoiser":
        return False
    if scale.miniature:  # a fixture may hold anything, but not scores of unknown tensors in place of known ones
        return fit.missing > 0 and fit.strangers > 3 and fit.foreign * len(region.names) > _MANY
    derived = fit.whole and fit.missing > 0 and fit.strangers > 1
    changed = bool(fit.wrong or fit.strangers > 1 or (fit.whole and fit.missing))
    return derived or (scale.full and fit.reads_another_encoder and changed)


def _choose_family(
    judged: Sequence[_Judged], claimed: tuple[str, ...], forced: Family | None
) -> tuple[Family | None, list[str]]:
    owners = networks()
    main = next((each for each in judged if each.fits and owners[next(iter(each.fits))]), None)
    if main is None or forced:
        return forced, []
    if all(fit.reads_another_encoder and n.kind != "denoiser" for n, fits in main.fits.items() for fit in fits):
        return None, []  # an add-on for some other model
    least = min(map(main.cost, main.fits))
    tied = [(n, family) for n in main.fits if (family := owners[n]) and main.cost(n) == least]

    def filled(family: Family) -> int:
        slots = [_slot_for(family, each) for each in judged if each.fits and each is not main]
        return len({slot for slot in slots if slot})

    # The encoders and VAE beside a denoiser say which of its look-alikes it is.
    most = max(filled(family) for _, family in tied)
    tied = [(network, family) for network, family in tied if filled(family) == most]
    tied.sort(key=lambda pair: all(fit.shallow for fit in main.fits[pair[0]]))
    tied.sort(key=lambda pair: (*claimed, pair[1].name).index(pair[1].name))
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
    fit, label = best_label(each.fits[network], each.whole, each.miniature)
    if own:
        slot = family.slots[0] if family and network is family.denoiser else None
    known = (network, fit.naming, label, fit.released, network.variants[fit.variant].sizes, slot)
    part = Part(network.component, network.name, each.region.prefix, names, *known)
    return part, describe_fit(fit, label, each.sightings, each.region.prefix)


def _hinted_parts(
    unknown: Iterable[str], judged: Sequence[_Judged], family: Family | None
) -> list[tuple[Part, list[str]]]:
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
    described = []
    for (prefix, component), names in placed.items():
        slots = [s for s in family.slots if s.network.component == component] if family else []
        slot = next((s for s in slots if s.prefix.startswith(prefix) or _has_prefix(s, prefix)), None)
        own_name = prefix.split(".")[-2] if "text_encoders." in prefix else component
        part = Part(component, slot.name if slot else own_name, prefix, tuple(names), slot=slot)
        described.append((part, [f"the tensors under {prefix} are those of an {part.title}"]))
    return described


def _precedence(part: Part) -> tuple[int, int, str]:
    kind = part.network.kind if part.network else part.component
    rank = _KIND_ORDER.index(kind) if kind in _KIND_ORDER else len(_KIND_ORDER)
    return rank, -len(part.names) if kind == "denoiser" else 0, part.prefix.removesuffix(".")


def _kind(parts: Sequence[Part]) -> str:
    components = {part.component for part in parts} - {"other"}
    if len(components) > 1 and components != {"text_encoder", "vision_encoder"}:
        return "checkpoint"
    return parts[0].network.kind if parts[0].network else parts[0].component
