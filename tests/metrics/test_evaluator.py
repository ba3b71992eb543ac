"""Worked examples of the recall and precision metrics, through `Evaluator`."""

import tracemalloc

import numpy as np
import pytest

import workbench as wb
from tests.support.builders import (
    BOXES,
    HORSE,
    MAN,
    ON,
    RIDING,
    VOCABULARY,
    WEARING,
    build_predictions,
    build_scene,
    evaluate_images,
    generate_scenes,
)
from workbench.common import ragged


@pytest.fixture
def two_images():
    first, second = (
        build_scene([(0, 1, RIDING), (0, 2, WEARING), (2, 0, ON)]),
        build_scene([(0, 1, ON)], "b"),
    )
    return (
        (first, build_predictions(first, [(0, 1, ON, 0.9), (0, 2, WEARING, 0.9), (1, 2, ON, 0.3)])),
        (second, build_predictions(second, [(0, 1, ON, 0.3)], background=0.6)),
    )


def test_all_metrics_of_a_worked_example(two_images):
    scores = evaluate_images(*two_images, seen=[(MAN, HORSE, ON), (MAN, HORSE, RIDING)])
    recall, mean_recall = 100 * (1 / 3 + 1) / 2, 100 * (1 / 2 + 0 + 1) / 3
    assert scores.metrics == pytest.approx(
        scores.metrics
        | {
            "R@20": recall,
            "mR@20": mean_recall,
            "F@20": 2 * recall * mean_recall / (recall + mean_recall),
            "zR@20": 50,
            "A@20": 50,
            "mPCR": 50,
            "precision": 50,
            "F1": 2 * 50 * recall / (50 + recall),
            "zero_recall": 100 / 3,
            "eCE": 100 * (0.5 * abs(0.5 - 0.9) + 0.5 * abs(0.5 - 0.3)),
        }
    )
    assert scores.confusion().to_numpy().tolist() == [[1, 1, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]]
    assert scores.per_predicate()["recall"].to_dict() == {"on": 50, "riding": 0, "wearing": 100}


def test_mpcr_pools_relations_where_mr_averages_images():
    three_relations, one_relation = (
        build_scene([(0, 1, ON), (0, 2, ON), (1, 2, ON)]),
        build_scene([(0, 1, ON)], "b"),
    )
    scores = evaluate_images(
        (three_relations, build_predictions(three_relations, [])),
        (one_relation, build_predictions(one_relation, [(0, 1, ON, 1)])),
    )
    assert (scores["mR@100"], scores["mPCR"]) == (50, 25)


def test_image_without_pairs_after_filtering_scores_zero(two_images):
    scores = evaluate_images(
        *((targets, predicted.filter_pairs(nrf=0.6)) for targets, predicted in two_images)
    )
    assert scores["R@100"] == pytest.approx(100 / 3 / 2)
    assert scores.about["images"] == 2
    all_filtered = evaluate_images(
        *((targets, predicted.filter_pairs(nrf=0)) for targets, predicted in two_images)
    )
    assert all_filtered["R@100"] == all_filtered["F1"] == all_filtered["precision"] == 0


def test_absent_predicate_is_listed_and_excluded_from_means(two_images):
    scores = evaluate_images(two_images[1])
    assert (scores["mR@100"], scores["zero_recall"]) == (100, 0)
    assert scores.to_dict()["absent_predicates"] == ["riding", "wearing"]


def test_vrd_protocol_pools_relations_and_matches_one_to_one():
    targets, other = (
        build_scene([(0, 1, ON), (0, 1, ON), (0, 2, WEARING)]),
        build_scene([(0, 1, ON)], "b"),
    )
    images = (
        (targets, build_predictions(targets, [(0, 1, ON, 1)])),
        (other, build_predictions(other, [(0, 1, ON, 1)])),
    )
    assert evaluate_images(*images)["R@50"] == pytest.approx(100 * (2 / 3 + 1) / 2)
    vrd = evaluate_images(*images, protocol="vrd")
    assert (vrd["R@50"], vrd["predicateR@50"]) == (50, 75)


def test_phrase_detection_matches_only_the_union_box():
    targets = build_scene([(0, 1, ON)])
    swapped = build_scene([], boxes=[BOXES[1], BOXES[0], BOXES[2]])
    scores = evaluate_images(
        (targets, build_predictions(swapped, [(0, 1, ON, 1)])), task="sgdet", protocol="vrd"
    )
    assert (scores["R@50"], scores["phraseR@50"]) == (0, 100)


def test_sgdet_evaluator_keeps_no_per_pair_state():
    rng = np.random.default_rng(0)
    targets, detections = generate_scenes(rng, 1), generate_scenes(rng, 1, boxes=(80, 81))
    pairs = ragged.enumerate_ordered_pairs(detections.box_counts)
    evaluator = wb.Evaluator(VOCABULARY, "sgdet", wb.ZeroShot(targets.triplets))
    tracemalloc.start()
    for _ in range(50):
        scores = rng.random((len(pairs), 4), np.float32)
        evaluator.update(targets, wb.Predictions(detections[0], pairs.copy(), scores, None))
    del scores
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert allocated_bytes / 50 < 2 * len(pairs)  # under two bytes a pair


def test_precision_and_per_class_metrics_use_the_top_100():
    boxes = [[20 * index, 0, 20 * index + 9, 9] for index in range(11)]
    pairs = ragged.enumerate_ordered_pairs(np.array([11])).tolist()
    predicates_by_rank = {30: ON, 99: RIDING, 100: WEARING}  # by rank, from 0
    targets = build_scene(
        [(*pairs[index], predicate) for index, predicate in predicates_by_rank.items()],
        boxes=boxes,
        labels=[MAN] * 11,
    )
    predicted = [
        (*pair, predicates_by_rank.get(index, ON), 0.5) for index, pair in enumerate(pairs)
    ]
    scores, recall = evaluate_images((targets, build_predictions(targets, predicted))), 200 / 3
    assert [scores[name] for name in ("precision", "mPCR", "zero_recall", "F1")] == pytest.approx(
        [2, recall, 100 / 3, 2 * 2 * recall / (2 + recall)]
    )
    assert scores.confusion()["(none)"].tolist() == [0, 0, 1]


def test_calibration_has_a_bin_edge_at_one_third():
    targets = build_scene([(0, 1, ON)])
    scores = evaluate_images(
        (targets, build_predictions(targets, [(0, 1, ON, 0.34), (1, 0, ON, 0.33)]))
    )
    assert scores["eCE"] == pytest.approx(100 * ((1 - 0.34) + 0.33) / 2)


def test_vrd_protocol_matches_one_to_one_in_every_recall():
    targets = build_scene([(0, 1, ON), (0, 1, ON)])
    scores = evaluate_images((targets, build_predictions(targets, [(0, 1, ON, 1)])), protocol="vrd")
    assert [scores[f"{name}@50"] for name in ("R", "ngR", "phraseR", "A")] == [50] * 4
