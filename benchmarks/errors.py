"""Print each block type's relative error on a safetensors file, beside ggml's. GGML_LIBRARY names libggml-base.

python -m benchmarks.errors FILE
"""

import sys

import gguf
import numpy as np

import weightsmith as ws
from benchmarks.jobs.quantise import GOALS
from benchmarks.peers import ggml_quantise


def errors(path, dtype):
    kind, sums = gguf.GGMLQuantizationType[dtype.upper()], np.zeros(3)
    with ws.open(path) as model:
        ours = model.apply(ws.Cast(None, rules={"*block*": dtype}))
        for name, matrix in ggml_quantise.matrices(path):
            theirs = ggml_quantise.quantise(matrix, kind)
            blocks = np.frombuffer(ours[name].tobytes(), np.uint8).reshape(theirs.shape), theirs
            values = np.array(matrix, np.float32)
            misses = [gguf.dequantize(each, kind) - values for each in blocks]
            sums += [np.square(each).sum(dtype=np.float64) for each in (*misses, values)]
    return np.sqrt(sums[:2] / sums[2])


if __name__ == "__main__":
    print("| Type | Our error | ggml's | Ratio |\n|---|---|---|---|")
    for dtype in GOALS:
        ours, theirs = errors(sys.argv[1], dtype)
        print(f"| {dtype} | {ours:.5f} | {theirs:.5f} | {ours / theirs:.4f} |", flush=True)
