"""`weightsmith lora`. Each action imports its job when it runs, so that help and the others start quickly."""

from __future__ import annotations

import argparse
from typing import Any

from weightsmith.cli import options
from weightsmith.cli.account import run_job

_USE = "LORA[:STRENGTH]"
_USE_HELP = (
    "a LoRA, its strength (default: 1), and any weights of its own, as in style.safetensors:0.8:text_encoder=0.5"
)
_BLOCKS_HELP = (
    "multiply the strength by block or component: a list of numbers, or entries such as IN04=0.5,text_encoder=0"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  weightsmith lora convert style.safetensors -o out.safetensors --for comfyui"
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    for name, (summary, add) in _ACTIONS.items():
        add(actions.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."))


def _bake(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint or one network, in any layout")
    parser.add_argument("loras", nargs="+", metavar=_USE, help=_USE_HELP)
    parser.add_argument("--blocks", metavar="LIST", help=_BLOCKS_HELP)
    parser.add_argument("--allow-unmatched", action="store_true", help="go on if some layers find no target")
    survival = "the share of the update that must outlive the rounding (default: 0.9)"
    parser.add_argument("--min-survival", type=float, metavar="SHARE", help=survival)
    options.add_writing(parser)
    options.set_up(parser, _run_bake, "lora bake flux.safetensors style.safetensors:0.8 -o baked.safetensors")


def _run_bake(args: argparse.Namespace) -> int:
    from weightsmith.jobs.lora_bake import bake_lora

    own = _given(args, "blocks", "allow_unmatched", "min_survival")
    return run_job(args, lambda shared: bake_lora(args.model, args.loras, args.output, **own, **shared))


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


_ACTIONS = {
    "bake": ("add LoRAs to a model's weights", _bake),
}
