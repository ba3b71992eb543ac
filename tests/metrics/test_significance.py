"""Bootstrap intervals and Welch's test."""

import math

import numpy as np
import pytest

import workbench as wb
from tests.support.builders import (
    HORSE,
    MAN,
    ON,
    RIDING,
    build_predictions,
    build_scene,
    evaluate_images,
)
from workbench.metrics.significance import compute_welch_p_value


def evaluate_predicates(target_predicates, predicted, seen=()):
    """Score one-relation images, given their ground-truth and predicted predicates."""
    images = [
        build_scene([(0, 1, predicate)], id=str(index))
        for index, predicate in enumerate(target_predicates)
    ]
    predictions = [
        build_predictions(image, [(0, 1, predicate, 0.9)])
        for image, predicate in zip(images, predicted, strict=True)
    ]
    return evaluate_images(*zip(images, predictions, strict=True), seen=seen)


def test_interval_is_unbounded_if_a_method_has_one_seed():
    correct, wrong = (
        evaluate_predicates([ON] * 4, [ON] * 4),
        evaluate_predicates([ON] * 4, [RIDING] * 4),
    )
    assert wb.paired_gain([correct, wrong], wrong, "R@20") == (50, -math.inf, math.inf)


def test_zero_shot_gain_uses_only_unseen_triplets():
    target_predicates, seen = [ON, ON, RIDING, RIDING], [(MAN, HORSE, ON)]
    improved, baseline = (
        evaluate_predicates(target_predicates, [ON, ON, RIDING, ON], seen),
        evaluate_predicates(target_predicates, [ON] * 4, seen),
    )
    assert wb.paired_gain(improved, baseline, "zR@20").value == 50


def test_interval_is_not_biased_by_samples_without_a_rare_predicate():
    target_predicates = [ON] * 29 + [RIDING]
    gain = wb.paired_gain(
        evaluate_predicates(target_predicates, target_predicates),
        evaluate_predicates(target_predicates, [ON] * 30),
        "mR@20",
    )
    mean = 50 * (1 - (29 / 30) ** 30)  # a sample gains 50 if it has the rare image, otherwise 0
    assert gain == pytest.approx((50, 50 - mean, 100 - mean), abs=2)


def test_welch_test_does_not_pool_the_variances():
    # One side has no variance, so t = 3 has one degree of freedom: Cauchy's distribution.
    p_value = compute_welch_p_value([{"F1": 0}, {"F1": 2}], [{"F1": 4}, {"F1": 4}], "F1")
    assert p_value == pytest.approx(1 - 2 * math.atan(3) / math.pi)


def evaluate_hits(hits):
    """Score one-relation images, whose prediction is correct where `hits` is true."""
    images = [build_scene([(0, 1, ON)], id=str(index)) for index in range(len(hits))]
    predicted = [[(0, 1, ON if hit else ON + 1, 0.9)] for hit in hits]
    return evaluate_images(
        *(
            (image, build_predictions(image, triplets))
            for image, triplets in zip(images, predicted, strict=True)
        )
    )


def test_paired_interval_is_binomial_in_the_images_that_differ():
    indices = np.arange(200)
    gain = wb.paired_gain(evaluate_hits(indices < 140), evaluate_hits(indices < 100), "R@100")
    margin = 196 * np.sqrt(0.2 * 0.8 / 200)  # 5.5; unpaired, it would be 9.4
    assert gain == pytest.approx((20, 20 - margin, 20 + margin), abs=0.7)


@pytest.mark.parametrize("protocol", ["release", "vrd"])
@pytest.mark.parametrize("metric", ["R@20", "mR@50", "F@100", "mPCR"])
def test_a_gain_is_the_difference_of_the_scores(tiny_run, metric, protocol):
    tde, baseline = tiny_run().compare([wb.Decision("tde"), wb.Decision()], protocol=protocol)
    gain = wb.paired_gain(tde, baseline, metric)
    assert gain.value == pytest.approx(tde[metric] - baseline[metric], abs=1e-3)
    assert gain.low < gain.value < gain.high
    assert wb.paired_gain(tde, tde, metric) == (0, 0, 0)


def test_a_gain_needs_the_same_images():
    with pytest.raises(wb.WorkbenchError, match="same images"):
        wb.paired_gain(evaluate_hits([1, 0]), evaluate_hits([1, 0, 1]))


def test_welch_test_of_a_worked_example():
    # Equal variances of 2 and two seeds a side: t = 3 / sqrt(2) on 2 degrees of freedom, where
    # the two-sided p is 1 - t / sqrt(t^2 + 2).
    low, high = [{"F1": 0}, {"F1": 2}], [{"F1": 3}, {"F1": 5}]
    assert compute_welch_p_value(low, high, "F1") == pytest.approx(1 - np.sqrt(4.5 / 6.5))
    assert np.isnan(compute_welch_p_value(low[:1], high, "F1"))
