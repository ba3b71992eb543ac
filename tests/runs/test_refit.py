"""The rescoring of open-vocabulary detections, and the fitting of its weights."""

import numpy as np
import pytest

import workbench as wb
from workbench.detection import rescoring
from workbench.runs import refit

RIDER, HORSE, HAT = [60, 10, 120, 70], [30, 40, 170, 99], [80, 8, 104, 18]


def test_rescoring_prefers_large_common_and_first_boxes():
    def get_order(boxes, labels, class_frequencies=(0, 0.5, 0.5)):
        detections = {"boxes": np.array(boxes, np.float32), "labels": np.array(labels)}
        detections |= {"scores": np.linspace(0.11, 0.1, len(labels)), "row": np.arange(len(labels))}
        return rescoring.rescore_detections(detections, np.array(class_frequencies))["row"].tolist()

    left, right = [0, 0, 49, 49], [50, 0, 99, 49]
    assert get_order([left, right], [1, 2]) == [0, 1]
    assert get_order([[0, 0, 9, 9], right], [1, 2]) == [1, 0]
    assert get_order([left, right], [1, 2], (0, 0.1, 0.9)) == [1, 0]
    assert get_order([left, [0, 0, 49, 48], right], [1, 1, 2]) == [0, 2, 1]


def test_each_target_box_matches_only_its_best_detection():
    targets = wb.SceneGraphs.single("a", [RIDER, HORSE, HORSE], [1, 2, 2])
    detections = wb.SceneGraphs.single(
        "a", [HAT, RIDER, RIDER, RIDER, HORSE, HORSE], [1, 3, 1, 1, 2, 2]
    )
    assert refit.match_detections(detections, targets).tolist() == [
        False,
        False,
        True,
        False,
        True,
        True,
    ]


def test_the_regression_gives_the_log_odds_of_two_groups():
    inputs, targets = np.repeat([[0], [1]], 4, axis=0), np.array([1, 0, 0, 0, 1, 1, 1, 0])
    assert refit.fit_logistic_regression(inputs, targets) == pytest.approx(
        [np.log(9), -np.log(3)], abs=1e-3
    )
