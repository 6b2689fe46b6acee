"""`weightsmith completion`."""

from __future__ import annotations

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish", "powershell"))
    parser.set_defaults(run=run)
    parser.epilog = "example:\n  weightsmith completion bash >> ~/.bashrc"


def run(args: argparse.Namespace) -> int:
    from argcomplete.shell_integration import shellcode

    print(shellcode(["weightsmith"], shell=args.shell))
    return 0
