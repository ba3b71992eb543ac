"""Predictions that must not count: pairs repeated through duplicate boxes, and scores of 0."""

import json

import numpy as np
import pytest

import workbench as wb
from tests.support.builders import (
    BOXES,
    HORSE,
    MAN,
    ON,
    RIDING,
    build_predictions,
    build_scene,
    evaluate_images,
)
from tests.support.paths import CASES_DIRECTORY
from workbench.common.boxes import compute_iou
from workbench.metrics.duplicates import merge_duplicate_boxes

DUPLICATES = CASES_DIRECTORY / "duplicate-detections"


def read_expected_metrics(directory):
    return json.loads((directory / "expected.json").read_text())["metrics"]


@pytest.mark.parametrize(
    ("case", "file_name", "has_duplicates"),
    [
        ("duplicate-detections", "original.json", False),
        ("duplicate-detections", "repeated.json", True),
        ("duplicate-detections", "shifted.json", True),
        ("zero-score-hits", "predictions.json", False),
    ],
)
def test_field_cases_have_the_expected_metrics(cli, case, file_name, has_duplicates):
    options = {
        "data": CASES_DIRECTORY / case / "data",
        "predictions": CASES_DIRECTORY / case / file_name,
    }
    result = json.loads(cli("evaluate", "--json", **options))
    expected = read_expected_metrics(CASES_DIRECTORY / case)
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=0.01)
    assert ["duplicate" in warning for warning in result["warnings"]] == [True] * has_duplicates
    assert ("Warning: Pairs left out" in cli("evaluate", **options)) == has_duplicates


def test_dashboard_drops_the_same_duplicates_as_the_evaluator():
    dashboard = wb.Analysis(DUPLICATES / "shifted.json", data=DUPLICATES / "data").dashboard()
    assert dashboard.debiased["R@100"] == pytest.approx(read_expected_metrics(DUPLICATES)["R@100"])
    assert "duplicate boxes" in dashboard.render_headline()


@pytest.mark.parametrize("max_candidates", [100, 100_000])
def test_merged_boxes_are_the_connected_components_of_all_overlaps(monkeypatch, max_candidates):
    monkeypatch.setattr("workbench.metrics.duplicates.MAX_CANDIDATES", max_candidates)
    rng = np.random.default_rng(0)
    boxes = np.array([10, 20, 210, 120]) + rng.uniform(-6, 6, (300, 4))
    graphs = wb.SceneGraphs.from_arrays("abc", [100] * 3, boxes, rng.integers(1, 3, 300))
    groups = graphs.box_image_indices * 10 + graphs.labels
    is_linked = (compute_iou(graphs.boxes[:, None], graphs.boxes) >= 0.95) & (
        groups[:, None] == groups
    )
    expected = np.linalg.matrix_power(is_linked, 128)
    assert len(boxes) < is_linked.sum() < expected.sum() < (groups[:, None] == groups).sum()
    objects = merge_duplicate_boxes(graphs)
    np.testing.assert_array_equal(objects[:, None] == objects, expected)


@pytest.mark.parametrize(("left", "recall"), [(5, 0), (6, 100)])
def test_an_iou_of_exactly_the_threshold_is_a_duplicate(left, recall):
    man, horse = [0, 0, 99, 9], [200, 0, 299, 9]
    targets = build_scene([(0, 1, ON)], boxes=[man, horse], labels=[MAN, HORSE])
    detections = build_scene([], boxes=[man, horse, [left, 0, 99, 9]], labels=[MAN, HORSE, MAN])
    predictions = build_predictions(detections, [(0, 1, RIDING, 0.9), (2, 1, ON, 0.8)])
    scores = evaluate_images((targets, predictions), task="sgdet", protocol="vrd")
    assert (scores["R@20"], scores["phraseR@20"], scores["ngR@20"]) == (recall, recall, 100)


def test_dropped_pairs_are_not_ranked():
    targets = build_scene([(1, 0, ON)], boxes=BOXES[:2], labels=[MAN, HORSE])
    detections = build_scene([], boxes=[*BOXES[:2], BOXES[0]], labels=[MAN, HORSE, MAN])
    triplets = [(0, 2, ON, 0.9), (0, 1, ON, 0.8), (2, 1, ON, 0.7), (1, 2, ON, 0.6)]
    scores = evaluate_images((targets, build_predictions(detections, triplets)), task="sgdet")
    assert (scores.relations["R"].tolist(), scores["precision"]) == ([1], 50)


def test_annotated_boxes_are_never_merged():
    targets = build_scene(
        [(0, 1, ON), (2, 1, RIDING)], boxes=[*BOXES[:2], BOXES[0]], labels=[1, 2, 1]
    )
    predictions = build_predictions(targets, [(0, 1, ON, 0.9), (2, 1, RIDING, 0.8)])
    scores = evaluate_images((targets, predictions), task="sgcls")
    assert (scores["R@20"], scores.warnings) == (100, [])


@pytest.mark.parametrize(("predicate_score", "recall"), [(0, 0), (1e-6, 100)])
def test_pair_whose_predicates_all_score_zero_is_not_a_match(predicate_score, recall):
    targets = build_scene([(0, 1, ON)])
    scores = evaluate_images(
        (targets, build_predictions(targets, [(0, 1, ON, predicate_score)])), protocol="vrd"
    )
    names = "R", "ngR", "A", "phraseR", "predicateR"
    assert [scores[f"{name}@20"] for name in names] == [recall] * len(names)
