"""VCTree's tree loss and initialization."""

import math

import pytest
import torch

from tests.support.builders import HAT, MAN
from tests.support.untrained_models import build_untrained_model
from workbench.features.base import PaddedGrid
from workbench.models.contexts.vctree import compute_tree_loss

LN3 = math.log(3)


def test_tree_loss_is_mean_over_images_with_symmetric_targets():
    grid = PaddedGrid(torch.tensor([0, 0, 1, 1, 1]), torch.tensor([0, 1, 0, 1, 2]), (2, 3))
    loss = compute_tree_loss(torch.full((2, 3, 3), LN3), torch.tensor([[0, 1], [4, 2]]), grid)
    hit, miss = -math.log(3 / 4), -math.log(1 / 4)
    assert loss == pytest.approx(((2 * hit + 2 * miss) / 4 + (2 * hit + 7 * miss) / 9) / 2)


def test_scorer_prior_is_initialized_from_both_directions():
    model, _, _ = build_untrained_model(model="vctree")
    table, prior = model.prior.table.view(4, 4, 4), model.context.scorer.prior.view(4, 4)
    torch.testing.assert_close(prior[MAN, HAT], table[MAN, HAT].sum() + table[HAT, MAN].sum())
