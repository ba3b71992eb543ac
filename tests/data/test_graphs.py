"""Indexing, concatenation and validation of `SceneGraphs`."""

import numpy as np
import pytest

import workbench as wb
from tests.support.builders import BOXES, VOCABULARY, build_scene, generate_scenes


def test_indexing_and_concatenation_round_trip():
    graphs = generate_scenes(np.random.default_rng(0), 9)
    assert wb.SceneGraphs.concat([*graphs]).compute_fingerprint() == graphs.compute_fingerprint()
    assert graphs[[7, 2]][1].compute_fingerprint() == graphs["2"].compute_fingerprint()
    np.testing.assert_array_equal(
        graphs[4].triplets, graphs.triplets[graphs.relation_image_indices == 4]
    )
    assert len(graphs[:0]) == len(wb.SceneGraphs.create_empty()) == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"boxes": [[5, 0, 4, 9], *BOXES[1:]]}, "Image a has a box whose width"),
        ({"boxes": [[np.nan, 0, 4, 9], *BOXES[1:]]}, "not finite"),
        ({"boxes": [[0, 0, 4]] * 3}, "4 numbers"),
        ({"labels": [1, 2]}, "3 boxes, 2 labels"),
        ({"relations": [(0, 3, 1)]}, "does not exist"),
        ({"relations": [(0, 1, 0)]}, "predicate below 1"),
        ({"boxes": BOXES * 400, "labels": [1] * 1200}, "limit of 1,000"),
    ],
)
def test_a_malformed_graph_is_rejected(overrides, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        build_scene(**{"relations": []} | overrides)


def test_a_label_outside_the_vocabulary_is_rejected():
    with pytest.raises(wb.WorkbenchError, match="Image a of the test split has a class"):
        wb.Dataset("x", VOCABULARY, {"test": build_scene([], labels=[1, 2, 4])})
