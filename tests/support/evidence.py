"""Random `Evidence`."""

import numpy as np
import torch

import workbench as wb
from workbench.common import ragged
from workbench.evidence.evidence import ALL_BRANCHES


def generate_evidence(seed, fusion, sigmoid=False):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 5, 3)
    objects = wb.SceneGraphs.from_arrays(
        "abc", counts, np.ones((counts.sum(), 4)), np.ones(counts.sum())
    )
    pairs = ragged.enumerate_ordered_pairs(counts)
    names = sorted(ALL_BRANCHES | {"gate", "wiped_gate"})
    branches = {name: torch.tensor(rng.normal(0, 3, (len(pairs), 5))).float() for name in names}
    return wb.Evidence(objects, pairs, branches, fusion, sigmoid, np.zeros(5, bool))
