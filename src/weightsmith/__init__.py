"""Identify, check, convert, quantise, bake and merge the weight files of diffusion models."""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported when first used, which keeps start-up short.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
