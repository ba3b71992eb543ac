"""Parameter groups, the plateau schedule and weight averaging."""

import pytest
import torch
from torch import nn

import workbench as wb
from workbench.engine.averaging import WeightAverage
from workbench.engine.optimization import PlateauState, build_optimizer


def test_biases_and_priors_have_no_weight_decay_and_double_detector_learning_rate():
    module = nn.ParameterDict({name: torch.ones(1) for name in ("weight", "bias", "prior")})
    groups = build_optimizer(module, wb.DetectorSettings.create(preset="paper")).param_groups
    actual = [(len(group["params"]), group["weight_decay"], group["peak"]) for group in groups]
    assert actual == [(1, 1e-4, 0.008), (2, 0, 0.016)]


def test_second_consecutive_plateau_reduces_learning_rate():
    plateau, cuts = PlateauState(), []
    for score in 50, 40, 60, 40, 40, 40, 40:
        plateau.update(score)
        cuts.append(plateau.cuts)
    assert cuts == [0, 0, 0, 0, 1, 1, 2]


def test_full_weight_average_is_mean_and_restores_parameters():
    weight = torch.zeros(1)
    average = WeightAverage([weight], fraction=1)
    for step, value in enumerate([3, 6, 12], start=1):
        weight.fill_(value)
        average.update(step)
    with average.swap_parameters():
        assert weight.item() == pytest.approx(7)
    assert weight.item() == 12
