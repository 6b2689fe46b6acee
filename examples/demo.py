"""Write the samples to `demo/`, and run the main jobs on them."""

import shlex
import subprocess
import sys
from pathlib import Path

from samples import write_samples

COMMANDS = (
    "inspect style.safetensors",
    "convert model.ckpt -o pruned.safetensors --drop ema --dtype f16 --force",
    "lora bake flux.safetensors style.safetensors:0.8 detail.safetensors -o flux.gguf --dtype q8_0 --force",
    "check pruned.safetensors flux.gguf",
)


def main(folder):
    write_samples(folder)
    for command in COMMANDS:
        print(f"\n$ weightsmith {command}", flush=True)
        subprocess.run([sys.executable, "-m", "weightsmith", *shlex.split(command)], cwd=folder, check=True)
    print(f"\nThe files are in {folder}. Activate .venv to run `weightsmith` yourself.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo"))
