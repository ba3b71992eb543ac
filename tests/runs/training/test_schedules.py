"""The learning-rate schedules and weight averaging that the settings select."""

import pytest
import torch

import workbench as wb
from workbench.engine.averaging import WeightAverage
from workbench.engine.optimization import PlateauState, compute_lr_factor


def test_paper_presets_have_the_published_schedules():
    relation, detector = (
        wb.Settings.create(preset="paper"),
        wb.DetectorSettings.create(preset="paper"),
    )
    assert (
        relation.learning_rate,
        wb.Settings.create(preset="paper", task="sgdet").learning_rate,
    ) == (0.12, 0.08)
    factors = [
        compute_lr_factor(detector, step, 50_000, PlateauState())
        for step in (0, 250, 500, 30_000, 40_000)
    ]
    assert factors == pytest.approx([0.1, 0.55, 1, 0.1, 0.01])
    plateau = PlateauState()
    for result in 50, 50.05, 51, 51, 51.09, 40:
        plateau.update(result)
    assert compute_lr_factor(relation, 9000, 50_000, plateau) == pytest.approx(0.1)


def test_cosine_schedule_and_sigmoid_warmup():
    small = wb.Settings.create(warmup_steps=0)
    factors = [compute_lr_factor(small, step, 60, PlateauState()) for step in (0, 20, 30, 60)]
    assert factors == pytest.approx([1, 0.75, 0.5, 0])
    px2graph = wb.Settings.create(
        model="px2graph", optimizer="sgd", schedule="plateau", warmup_steps=5000
    )
    rates = [
        0.003 * compute_lr_factor(px2graph, step, 10**6, PlateauState()) for step in (5000, 50_000)
    ]
    assert rates == pytest.approx([(0.0002 + 0.003) / 2, 0.003])


@pytest.mark.parametrize(("fraction", "mean"), [(0, 3), (1, 2), (0.5, 7 / 3)])
def test_weight_average_weights_steps_by_fraction(fraction, mean):
    """A fraction of 1 weights all steps equally, and 0.5 weights each by its step number."""
    weight = torch.zeros(())
    average = WeightAverage([weight], fraction)
    for step in 1, 2, 3:
        weight.fill_(step)
        average.update(step)
    with average.swap_parameters():
        assert weight.item() == pytest.approx(mean)
    assert weight.item() == 3
