"""The queries and the metric of triplet retrieval."""

from itertools import permutations

import numpy as np
import pytest

import workbench as wb
from tests.support.builders import ON, RIDING, WEARING, build_scene
from workbench.retrieval.triplets import compute_average_precision, select_queries


@pytest.mark.parametrize("seed", range(10))
def test_average_precision_is_the_mean_over_all_orders_of_the_ties(seed):
    rng = np.random.default_rng(seed)
    scores = rng.integers(3, size=6)
    relevant_indices = rng.permutation(6)[: rng.integers(1, 5)]
    precisions = []
    for order in map(np.array, permutations(range(6))):
        if (np.diff(scores[order]) <= 0).all():
            ranks = np.flatnonzero(np.isin(order, relevant_indices)) + 1
            precisions.append(np.mean(np.arange(1, len(ranks) + 1) / ranks))
    assert compute_average_precision(scores, relevant_indices) == pytest.approx(np.mean(precisions))


def test_queries_are_the_triplets_of_class_pairs_with_several_predicates():
    relations = [[(0, 1, ON), (0, 2, WEARING)], [(0, 1, RIDING), (0, 1, ON)], [(1, 0, ON)]]
    queries = select_queries(wb.SceneGraphs.concat(list(map(build_scene, relations))))
    assert {triplet: indices.tolist() for triplet, indices in queries.items()} == {
        (1, 2, ON): [0, 1],
        (1, 2, RIDING): [1],
    }
    assert select_queries(build_scene([])) == {}
