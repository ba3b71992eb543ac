"""The sampling of training pairs."""

import math
from collections import Counter

import numpy as np
import pytest

from tests.support.builders import BOXES, HAT, HORSE, MAN, ON, RIDING, build_scene, generate_scenes
from workbench.common import ragged
from workbench.models.sampling import RandomPairSampler, count_training_examples, find_related_pairs


def test_a_sample_has_at_most_256_related_pairs():
    pairs = ragged.enumerate_ordered_pairs(np.array([20]))
    targets = build_scene(
        [(*pair, ON) for pair in pairs[:300]], boxes=[BOXES[0]] * 20, labels=[MAN] * 20
    )
    sample = RandomPairSampler(False).sample_pairs(targets, targets, np.random.default_rng(0))
    assert np.bincount(sample[:, 2]).tolist() == [80, 256]


def test_matched_detection_requires_label_and_iou_and_is_sampled_by_iou():
    men = [*[BOXES[0]] * 4, [0, 0, 5, 9], [0, 0, 4, 9]]  # IoU 1, 0.6 and 0.5
    detections = build_scene([], boxes=[*men, BOXES[0], BOXES[1]], labels=[MAN] * 6 + [HAT, HORSE])
    targets, rng, draw_counts = build_scene([(0, 1, ON)]), np.random.default_rng(0), Counter()
    for _ in range(400):
        sample = RandomPairSampler(True).sample_pairs(detections, targets, rng)
        draw_counts.update(sample[sample[:, 2] == ON, 0].tolist())
    assert sorted(draw_counts) == [0, 1, 2, 3, 4]
    omission_probability = math.prod(
        remaining / (remaining + 0.6) for remaining in (4, 3, 2, 1)
    )  # 0.35; 0.2 if uniform
    assert 1 - draw_counts[4] / 400 == pytest.approx(omission_probability, abs=0.06)


def test_sample_has_one_predicate_per_pair_and_all_background_pairs():
    targets = build_scene([(0, 1, ON), (0, 1, RIDING), (2, 2, ON)])
    draws = [
        RandomPairSampler(False).sample_pairs(targets, targets, np.random.default_rng(seed))
        for seed in range(12)
    ]
    assert {tuple(draw[0]) for draw in draws} == {(0, 1, ON), (0, 1, RIDING)}
    assert sorted(draws[0][1:].tolist()) == [[0, 2, 0], [1, 0, 0], [1, 2, 0], [2, 0, 0], [2, 1, 0]]


def test_background_count_equals_sampled_background_pairs():
    rng = np.random.default_rng(0)
    targets = generate_scenes(rng, 12, boxes=(2, 60))
    sample = RandomPairSampler(False).sample_pairs(targets, targets, rng)
    assert targets.count_pairs(sample).max() == 1024
    assert count_training_examples(targets, 4)[0] == (sample[:, 2] == 0).sum()


def test_detections_are_matched_to_annotated_boxes():
    targets = build_scene([(0, 1, RIDING)])
    boxes = [BOXES[0]] * 3 + [BOXES[1]] * 2 + [[90, 90, 99, 99]]
    detections = build_scene([], boxes=boxes, labels=[MAN] * 3 + [HORSE] * 2 + [0])
    sample = RandomPairSampler(True).sample_pairs(detections, targets, np.random.default_rng(0))
    related = find_related_pairs(detections, targets, match_detections=True)
    matching = {(man, horse) for man in (0, 1, 2) for horse in (3, 4)}
    positives, negatives = (
        {*map(tuple, sample[sample[:, 2] == predicate, :2].tolist())} for predicate in (RIDING, 0)
    )
    assert {*map(tuple, related.tolist())} == matching
    assert len(positives) == 4
    assert positives < matching
    assert negatives == {(a, b) for a in range(5) for b in range(5) if a != b} - matching


@pytest.mark.parametrize(("limit", "background"), [(1024, 4), (5, 3), (1, 2)])
def test_max_pairs_limits_only_background_pairs(limit, background):
    targets = build_scene([(0, 1, ON), (1, 2, RIDING)])
    sample = RandomPairSampler(False, limit).sample_pairs(
        targets, targets, np.random.default_rng(0)
    )
    assert np.bincount(sample[:, 2]).tolist() == [background, 1, 1]
    assert count_training_examples(targets, 3, limit).tolist() == [background, 1, 1]
