"""The vectorized matcher, against a reference loop."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.builders import (
    HORSE,
    MAN,
    ON,
    build_predictions,
    build_scene,
    evaluate_images,
    generate_scenes,
)
from workbench.common import ragged
from workbench.common.boxes import compute_iou
from workbench.metrics.matching import NO_RANK, Matches


def compute_reference_ranks(targets, predicted, is_one_to_one):
    ranks = np.full(len(targets.relations), NO_RANK)
    for rank, (relation, triplet) in enumerate(
        zip(predicted.relations, predicted.triplets, strict=True)
    ):
        overlaps = compute_iou(
            targets.boxes[targets.relations[:, :2]], predicted.boxes[relation[:2]]
        ).min(1)
        overlaps *= (targets.triplets == triplet).all(1) & (ranks == NO_RANK)
        rows = [overlaps.argmax()] if is_one_to_one else range(len(ranks))
        ranks[[row for row in rows if overlaps[row] >= 0.5]] = rank
    return ranks


@pytest.mark.parametrize("is_one_to_one", [False, True])
def test_matcher_agrees_with_a_reference_loop(is_one_to_one):
    rng = np.random.default_rng(0)
    targets = generate_scenes(rng, 40, classes=1, predicates=2, boxes=(4, 12))
    pairs = ragged.enumerate_ordered_pairs(targets.box_counts)
    predicted = replace(targets, relations=np.column_stack([pairs, rng.integers(1, 3, len(pairs))]))
    expected = np.concatenate(
        [
            compute_reference_ranks(*image_pair, is_one_to_one)
            for image_pair in zip(targets, predicted, strict=True)
        ]
    )
    np.testing.assert_array_equal(
        Matches.from_graphs(targets, predicted).resolve_ranks(None, is_one_to_one).target_ranks,
        expected,
    )


@pytest.mark.parametrize(("x2", "recall", "precision"), [(4, 100, 100), (3.9, 0, 50)])
def test_iou_threshold_is_inclusive(x2, recall, precision):
    targets = build_scene([(0, 1, ON)], boxes=[[0, 0, 9, 9], [20, 0, 29, 9]], labels=[MAN, HORSE])
    detections = build_scene([], boxes=[[0, 0, x2, 9], [20, 0, 29, 9]], labels=[MAN, HORSE])
    scores = evaluate_images(
        (targets, build_predictions(detections, [(0, 1, ON, 1)])), task="sgdet"
    )
    assert (scores["R@20"], scores["mAP"]) == pytest.approx((recall, precision))
