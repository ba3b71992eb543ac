"""The graphs that represent images in retrieval."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.builders import ON, RIDING, WEARING, build_predictions, build_scene
from workbench.retrieval.image_graphs import build_ground_truth_graphs, build_predicted_graphs
from workbench.retrieval.settings import RetrievalSettings


@pytest.mark.parametrize(
    ("edges", "min_score", "expected"),
    [
        ("top", 0, [(0, 1, ON), (1, 2, RIDING), (2, 0, ON)]),
        ("foreground", 0, [(0, 1, ON), (1, 2, RIDING)]),
        ("top", 0.1, [(0, 1, RIDING), (1, 0, WEARING)]),
        ("foreground", 0.1, [(0, 1, RIDING)]),
    ],
)
def test_edges_and_min_score_select_the_pairs_and_boxes(edges, min_score, expected):
    boxes = replace(build_scene([]), scores=np.float32([0.09, 0.1, 1]))
    pairs = [(0, 1, ON, 0.9), (1, 2, RIDING, 0.8), (2, 0, ON, 0.3), (2, 1, WEARING, 0.2)]
    settings = RetrievalSettings(edges=edges, min_score=min_score)
    scored = build_predicted_graphs(build_predictions(boxes, pairs, background=0.5), settings)
    graph = scored.graphs
    assert scored.predicates[:, 0].tolist() == graph.relations[:, 2].tolist()
    assert [*map(tuple, graph.relations)] == expected
    assert graph.labels.tolist() == ([2, 3] if min_score else [1, 2, 3])


def test_ground_truth_has_no_duplicates_or_self_loops():
    targets = build_ground_truth_graphs(
        build_scene([(1, 2, ON), (0, 0, ON), (0, 1, RIDING), (1, 2, ON)])
    )
    assert targets.relations.tolist() == [[0, 1, RIDING], [1, 2, ON]]
