"""What a file is, from its names, shapes and metadata."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from weightsmith.architectures.header import Source, read_header
from weightsmith.architectures.identity import Identity
from weightsmith.architectures.lora_base import LoraSurvey, identify_lora
from weightsmith.architectures.lora_keys import is_lora_key
from weightsmith.architectures.models import identify_model
from weightsmith.architectures.names import group_by_pattern
from weightsmith.architectures.regions import Survey, survey
from weightsmith.architectures.registry import claimed_family, get_family
from weightsmith.architectures.schema import Family

_CLAIM_KEYS = ("modelspec.architecture", "ss_base_model_version")


def identify(source: Source, architecture: str | None = None) -> Identity:
    """Identify a checkpoint, a header dict or a list of names, as far as it allows.

    The tensors decide, and metadata only breaks ties. `architecture` overrides both.
    """
    header = read_header(source)
    architecture = architecture or header.architecture
    forced = get_family(architecture) if architecture else None
    claims = _claims(header.metadata)
    claimed = next((family for _, family in claims if family), None)
    found = _survey(tuple(header.shapes))
    if isinstance(found, LoraSurvey):
        identity = identify_lora(header.shapes, found, claimed, forced)
    else:
        identity = identify_model(header, found, claimed, forced)
    if forced:
        identity.evidence.insert(0, f"the architecture was given as {forced.name}")
    return _weigh_claims(identity, claims) if claims else identity


@lru_cache(maxsize=64)
def _survey(names: tuple[str, ...]) -> Survey | LoraSurvey:
    """The work that depends on names alone, which files from one trainer have in common."""
    alike = group_by_pattern(names)
    patching = sum(len(group) for group in alike if is_lora_key(group[0]))
    # The FaceID adapters consist mostly of LoRA factors, yet are loaded as IP-adapters.
    adapter = any(group[0].startswith("image_proj.") for group in alike)
    return LoraSurvey(alike) if patching and 2 * patching >= len(names) and not adapter else survey(alike)


def _claims(metadata: Mapping[str, Any]) -> list[tuple[str, Family | None]]:
    texts = [text for key in _CLAIM_KEYS if isinstance(text := metadata.get(key), str) and text.strip()]
    return [(text, claimed_family(text)) for text in texts]


def _weigh_claims(identity: Identity, claims: list[tuple[str, Family | None]]) -> Identity:
    fitting = [identity.architecture, *identity.also_fits]
    for text, family in claims:
        if identity.family and family and family.name not in fitting:
            line = f"the metadata claims {family.title} ({text[:80]}), which the tensors contradict"
            return replace(identity, claim=text, contradicted=True, evidence=[*identity.evidence, line])
    text, family = claims[0]
    if identity.also_fits and family is identity.family:
        identity.evidence.append(f"the metadata ({text[:80]}) decides among the families that fit")
    return replace(identity, claim=text)
