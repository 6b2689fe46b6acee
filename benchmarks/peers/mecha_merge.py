"""mecha_merge.py METHOD OUT A B [BASE]: the same merges with sd-mecha, in float32. `pip install sd-mecha` first."""

import sys

import sd_mecha
import torch

ALPHA = 0.3


def ties(a, b, base):
    add = sd_mecha.extensions.merge_methods.resolve("add_difference")  # Its wrapper fails on a sum of deltas.
    return add(base, sd_mecha.ties_sum(a - base, b - base, k=0.2, vote_sgn=True), alpha=ALPHA)


METHODS = {
    "weighted-sum": lambda a, b: sd_mecha.weighted_sum(a, b, alpha=ALPHA),
    "add-difference": lambda a, b, base: sd_mecha.add_difference(a, b, base, alpha=ALPHA),
    "slerp": lambda a, b: sd_mecha.slerp(a, b, alpha=ALPHA),
    "ties": ties,
    "dare": lambda a, b, base: sd_mecha.dropout(base, a, b, probability=0.5, alpha=ALPHA, seed=0),
}

recipe = METHODS[sys.argv[1]](*map(sd_mecha.model, sys.argv[3:]))
sd_mecha.merge(recipe, output=sys.argv[2], merge_dtype=torch.float32, output_dtype=torch.float16)
