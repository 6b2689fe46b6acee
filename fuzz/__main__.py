"""Fuzz each parser in turn with atheris (`pip install atheris`; Linux and macOS), under caps on memory and time.

    python -m fuzz [TARGET...] [--seconds 600] [--corpus FOLDER]

The corpus grows from run to run. Each fault leaves its input and its traceback there as `fault-*`.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from fuzz.targets import TARGETS

ROOT = Path(__file__).parents[1]


def main():
    parser = argparse.ArgumentParser("fuzz", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"{', '.join(TARGETS)} (default: all)")
    parser.add_argument("--seconds", type=float, default=600, help="CPU time for each target")
    parser.add_argument("--corpus", type=Path, default=ROOT / "fuzz/corpus")
    args = parser.parse_args()
    if unknown := set(args.targets) - TARGETS.keys():
        parser.error(f"unknown targets: {', '.join(sorted(unknown))}")
    paths = [str(ROOT), str(ROOT / "examples"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OPENBLAS_NUM_THREADS": "1"}
    # The seeds need torch, which would take most of a worker's memory.
    if not all((args.corpus / target).is_dir() for target in TARGETS):
        subprocess.run([sys.executable, "-m", "fuzz.seeds", args.corpus], env=environment, check=True)
    failed = []
    for target in args.targets or TARGETS:
        with (args.corpus / f"{target}.log").open("w") as log:
            command = [sys.executable, "-m", "fuzz.worker", target, args.corpus, str(args.seconds)]
            if subprocess.call(command, env=environment, stderr=log):
                failed.append(target)
    return f"Faults in {', '.join(failed)}: see {args.corpus}" if failed else 0


sys.exit(main())
