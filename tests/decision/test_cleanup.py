import numpy as np
import pytest

import workbench as wb
from workbench.decision.cleanup import find_distinct_boxes, remove_duplicates

CLASSES = "background", "person", "shirt", "tree", "trees", "road", "street", "glass", "glasses"
WHOLE, UPPER_THIRD, ADJACENT = [0, 0, 99, 299], [0, 0, 99, 99], [60, 0, 159, 299]


def create_image(boxes, names, scores):
    labels = [CLASSES.index(name) for name in names]
    return wb.SceneGraphs.from_arrays(["a"], [len(boxes)], boxes, labels, scores=scores)


@pytest.mark.parametrize(
    ("box", "names", "is_duplicate"),
    [
        (UPPER_THIRD, ("person", "person"), True),
        (UPPER_THIRD, ("trees", "tree"), True),
        (UPPER_THIRD, ("road", "street"), True),
        (UPPER_THIRD, ("person", "shirt"), False),
        (UPPER_THIRD, ("glass", "glasses"), False),
        (ADJACENT, ("person", "person"), False),
        ([0, 0, 99, 279], ("person", "tree"), True),
    ],
)
@pytest.mark.parametrize("scores", [(0.9, 0.5), (0.5, 0.9)])
def test_only_the_better_of_two_duplicates_is_kept(box, names, is_duplicate, scores):
    is_kept = find_distinct_boxes(create_image([WHOLE, box], names, scores), CLASSES)
    assert is_kept.tolist() == [score == 0.9 or not is_duplicate for score in scores]


def test_suppressed_group_box_does_not_suppress_its_other_members():
    boxes = [WHOLE, [0, 0, 299, 299], [200, 0, 299, 299]]
    image = create_image(boxes, ["person"] * 3, [0.9, 0.8, 0.7])
    assert find_distinct_boxes(image, CLASSES).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("task", "expected"), [("sgdet", [[2, 0]]), ("predcls", [[1, 2], [2, 0], [0, 1]])]
)
def test_each_pair_keeps_its_best_direction_and_given_boxes_are_not_merged(task, expected):
    image = create_image([WHOLE, WHOLE, ADJACENT], ["person"] * 3, [0.9, 0.8, 0.7])
    pairs = np.array([[1, 2], [2, 0], [0, 2], [0, 1], [2, 1], [1, 0]])
    predictions = wb.Predictions(image, pairs, np.full((6, 2), 0.5, np.float32), None)
    assert remove_duplicates(predictions, task, CLASSES)[0].pairs.tolist() == expected
