"""How each family is released: the prefix of a denoiser in a file of its own."""

from weightsmith.architectures.schema import Family

_WHOLE = "model.diffusion_model."
_PREFIX_ALONE = {"sdxl": _WHOLE, "sdxl-refiner": _WHOLE, "sd3": _WHOLE, "anima": "net.", "cosmos-predict2": "net."}


def prefix_alone(family: Family | None) -> str:
    """What the original names of a denoiser start with when it has a file to itself."""
    return _PREFIX_ALONE.get(family.name, "") if family else ""
