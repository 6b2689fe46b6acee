"""`weightsmith convert`."""

from __future__ import annotations

import argparse

from weightsmith.cli import batch, options
from weightsmith.jobs.convert import convert
from weightsmith.jobs.frameworks import LAYOUTS

_LISTS = {
    "keep": ("COMPONENT", "write only this: denoiser, text_encoder, vae, or an encoder such as clip_l"),
    "drop": ("COMPONENT", "leave out a component, or the EMA copies with `ema`"),
    "include": ("PATTERN", "write only the tensors whose names match"),
    "exclude": ("PATTERN", "leave out the tensors whose names match"),
    "rename": ("REGEX=TEXT", "replace part of each name; the rules apply in order"),
}
_FLAGS = {
    "use_ema": "put the EMA copies in place of the weights",
    "repair_position_ids": "restore CLIP's token positions",
    "allow_partial": "write what fits the template, although some of it is missing",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    batch.add_arguments(parser, "SRC", "a weight file, an index of shards, a folder or a URL")
    group = parser.add_argument_group("changes")
    group.add_argument("--layout", type=str.lower, choices=LAYOUTS, help="the naming and arrangement of the weights")
    for name, (metavar, about) in _LISTS.items():
        group.add_argument(f"--{name}", action="append", default=[], metavar=metavar, help=f"{about} (repeatable)")
    group.add_argument("--template", metavar="FILE", help="a file with the names and shapes that the output must have")
    for name, about in _FLAGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", action="store_true", help=about)
    options.add_writing(parser)
    options.set_up(
        parser,
        run,
        "convert model.ckpt -o model.safetensors --drop ema --dtype f16",
        "convert model.safetensors -o pipeline --layout diffusers",
        "convert flux.safetensors -o flux.gguf --dtype q4_k_m",
        'convert "old/*.ckpt" -o new --dtype f16',
    )


def run(args: argparse.Namespace) -> int:
    return batch.run(args, convert, **{name: getattr(args, name) for name in ("layout", "template", *_LISTS, *_FLAGS)})
