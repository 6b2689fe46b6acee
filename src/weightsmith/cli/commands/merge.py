"""`weightsmith merge`."""

from __future__ import annotations

import argparse

from weightsmith.cli import options
from weightsmith.cli.account import run_job
from weightsmith.jobs.merge import merge
from weightsmith.merging.methods import METHODS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="the result takes the first one's names and dtypes")
    group = parser.add_argument_group("merging")
    add = group.add_argument
    add("--method", default="weighted-sum", metavar="NAME", help=f"{', '.join(METHODS)} (default: weighted-sum)")
    alpha = "the second model's share (default: 0.5); with --base, the strength of the differences (default: 1)"
    add("--alpha", type=float, metavar="X", help=alpha)
    add("--weights", metavar="X,Y,...", help="one weight for each model")
    add("--base", metavar="MODEL", help="the model that differences are taken from")
    blocks = "alpha by block or component: a list of 26, 25, 20 or 61 numbers, or names as in IN04=0.2,OUT*=1,vae=0"
    add("--blocks", "--components", action="append", metavar="LIST", help=blocks)
    densities = ", ".join(f"{method.density} for {name}" for name, method in METHODS.items() if method.density)
    add("--density", type=float, metavar="X", help=f"the share of each difference to keep (default: {densities})")
    add("--seed", type=int, metavar="N", help="for the random choices of dare (default: 0)")
    add("--normalize", action="store_true", help="divide the weights by their sum")
    add("--any-sum", action="store_true", help="use weights that do not sum to 1 as they are")
    add("--prediction", metavar="eps|v", help="what to mark the result as, where the inputs disagree")
    add("--lora", action="append", default=[], metavar="FILE[:STRENGTH]", help="bake this into the result (repeatable)")
    options.add_baking(group)
    options.add_writing(parser)
    options.set_up(
        parser,
        run,
        "merge a.safetensors b.safetensors -o mix.safetensors --alpha 0.3",
        "merge a.safetensors b.safetensors -o mix.safetensors --blocks IN00-IN05=0.2,vae=0",
        "merge a.safetensors b.safetensors -o mix.safetensors --method ties --base base.safetensors",
    )


def run(args: argparse.Namespace) -> int:
    return run_job(
        args,
        lambda shared: merge(
            args.models,
            args.output,
            base=args.base,
            loras=args.lora,
            allow_unmatched=args.allow_unmatched,
            min_survival=args.min_survival,
            method=args.method,
            alpha=args.alpha,
            weights=args.weights,
            blocks=args.blocks and ",".join(args.blocks),
            density=args.density,
            seed=args.seed,
            normalize=args.normalize,
            any_sum=args.any_sum,
            prediction=args.prediction,
            **shared,
        ),
    )
