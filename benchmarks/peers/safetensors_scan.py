"""safetensors_scan.py FOLDER: read the metadata and every tensor's shape of each file."""

import sys
from pathlib import Path

from safetensors import safe_open

for path in Path(sys.argv[1]).rglob("*.safetensors"):
    with safe_open(path, "numpy") as file:
        names = file.keys()
        print(path, len(file.metadata() or ()), len({name: file.get_slice(name).get_shape() for name in names}))
