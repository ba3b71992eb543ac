"""PE-Net's relation NMS, against a worked example and a literal per-image implementation."""

import numpy as np
import pytest

import workbench as wb
from tests.support.builders import generate_scenes
from workbench.common import ragged
from workbench.common.boxes import compute_iou
from workbench.decision.relation_nms import assign_predicates


def assign_sequentially(image, pairs, scores):
    is_duplicate = compute_iou(image.boxes[:, None], image.boxes) >= 0.6
    is_duplicate &= image.labels[:, None] == image.labels
    scores = np.column_stack([np.zeros(len(pairs)), scores[:, 1:]])
    predicates = np.zeros(len(pairs), int)
    for _ in pairs:
        row, predicate = np.unravel_index(scores.argmax(), scores.shape)
        predicates[row] = predicates[row] or (predicate if scores[row, predicate] > 0 else 0)
        conflicts = is_duplicate[pairs[row], pairs].all(1)
        scores[conflicts, predicate] = 0
        scores[row] = -1
    return predicates


@pytest.mark.parametrize(
    ("third_box", "third_label", "expected"),
    [([20, 0, 25, 9], 2, [1, 2]), ([20, 0, 24, 9], 2, [1, 1]), ([20, 0, 29, 9], 3, [1, 1])],
    ids=["IoU 0.6", "IoU 0.5", "other label"],
)
def test_a_duplicate_pair_gets_its_second_predicate(third_box, third_label, expected):
    boxes = [[0, 0, 9, 9], [20, 0, 29, 9], third_box]
    image = wb.SceneGraphs.single("a", boxes, [1, 2, third_label])
    scores = np.array([[0.1, 0.6, 0.3], [0.1, 0.5, 0.4]], np.float32)
    assert assign_predicates(image, np.array([[0, 1], [0, 2]]), scores).tolist() == expected
    assert scores[1, 1] == 0.5


@pytest.mark.parametrize("predicate_count", [2, 12])
def test_a_batch_equals_the_sequential_algorithm(predicate_count):
    rng = np.random.default_rng(0)
    images = generate_scenes(rng, 30, classes=1, boxes=(2, 14))
    pairs = ragged.enumerate_ordered_pairs(images.box_counts)
    scores = rng.integers(0, 20, (len(pairs), predicate_count + 1)).astype(np.float32)  # has ties
    expected = [
        assign_sequentially(image.objects, image.pairs, image.predicate_scores)
        for image in wb.Predictions(images, pairs, scores, None)
    ]
    actual = assign_predicates(images, pairs, scores)
    np.testing.assert_array_equal(actual, np.concatenate(expected))
    assert (actual != scores[:, 1:].argmax(1) + 1).any()


def test_an_image_without_boxes_has_no_predicates():
    image = wb.SceneGraphs.single("a")
    assert assign_predicates(image, np.zeros((0, 2), int), np.zeros((0, 4))).shape == (0,)
