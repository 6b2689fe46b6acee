"""`weightsmith convert`."""

from __future__ import annotations

import argparse

from weightsmith.cli import options
from weightsmith.cli.account import run_job
from weightsmith.jobs.convert import convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a weight file, an index of shards, a folder or a URL")
    options.add_writing(parser)
    options.set_up(parser, run, "convert model.ckpt -o model.safetensors --dtype f16")


def run(args: argparse.Namespace) -> int:
    return run_job(args, lambda shared: convert(args.source, args.output, **shared))
