"""The built-in predicate losses, against worked examples."""

import math

import numpy as np
import pytest
import torch

from workbench.models.losses import (
    build_predicate_loss,
    compute_expected_costs,
    compute_focal_loss,
    compute_misclassification_costs,
)

COUNTS = torch.tensor([1000.0, 100, 10])


def test_csl_matches_worked_example():
    costs = [[0, 1, 1], [3.3219, 0, 1], [6.6439, 3.3219, 0]]
    np.testing.assert_allclose(compute_misclassification_costs(COUNTS), costs, atol=1e-4)
    np.testing.assert_allclose(compute_expected_costs(COUNTS), [1, 3.2989, 6.3419], atol=1e-4)
    loss = build_predicate_loss("csl", COUNTS)(torch.zeros(1, 3), torch.tensor([2]))
    assert loss.item() == pytest.approx(11.3036, abs=1e-4)


def test_csl_equals_bce_on_balanced_data_and_is_finite_without_examples():
    logits, targets = torch.linspace(-9, 9, 12).view(4, 3), torch.tensor([0, 1, 2, 1])
    expected = -torch.where(torch.eye(3)[targets] == 1, logits, -logits).sigmoid().log().sum() / 4
    assert build_predicate_loss("bce", COUNTS)(logits, targets) == pytest.approx(expected)
    assert build_predicate_loss("csl", torch.full((3,), 5))(logits, targets) == pytest.approx(
        expected
    )
    assert build_predicate_loss("csl", torch.tensor([9, 0, 4]))(logits, targets).isfinite()


def test_reweighting_counts_the_background_as_half_of_the_relations():
    logits = torch.tensor([[0.5, 0.25, 0.25]] * 2).log()
    loss = build_predicate_loss("reweight", torch.tensor([500, 9, 1]))(logits, torch.tensor([0, 2]))
    assert loss.item() == pytest.approx((2 * np.log(2) + 10 * np.log(4)) / 12)


def test_reweighting_gives_each_predicate_equal_total_weight():
    loss = build_predicate_loss("reweight", torch.tensor([500, 9, 1]))
    logits = torch.tensor([[1.0, 2, 0]]).expand(10, 3)
    cross_entropies = -logits[0].log_softmax(0)
    assert loss(logits, torch.tensor([1] * 9 + [2])) == pytest.approx(cross_entropies[1:].mean())


def test_focal_loss_matches_worked_example():
    logits = torch.tensor([[0.75, 0.25], [0.5, 0.5]]).log()
    expected = (0.75 * 0.25**2 * -math.log(0.75) + 0.25 * 0.5**2 * -math.log(0.5)) / 2
    assert compute_focal_loss(logits, torch.tensor([0, 1])).item() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["ce", "bce", "focal", "reweight", "csl"])
def test_a_built_in_loss_adds_nothing_to_the_state_dict(name):
    assert not build_predicate_loss(name, torch.tensor([9, 3, 1])).state_dict()


def test_weighted_losses_have_the_weights_of_their_papers():
    counts = torch.tensor([100, 1, 2, 4])
    logits, targets = torch.zeros(2, 4), torch.tensor([0, 1])
    rwt = build_predicate_loss("rwt", counts)
    assert rwt.weights.tolist() == [1, 2, 1, 0.5]
    assert rwt(logits, targets) == pytest.approx(1.5 * math.log(4))
    balanced = build_predicate_loss("class_balanced", counts, {"class_balanced": {"beta": 0.5}})
    assert balanced.weights.tolist() == pytest.approx([0.8, 1.5, 1, 0.8])
