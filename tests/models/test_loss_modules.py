"""A registered loss that is a torch module, with parameters and state."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb
from tests.support.builders import generate_dataset
from tests.support.settings import TINY_SETTINGS
from workbench.common import registry
from workbench.engine.trainer import Trainer
from workbench.models import losses

SETTINGS = TINY_SETTINGS | {"features": "layout", "word_vectors": None, "loss": "scaled"}


class ScaledLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.bias = nn.Parameter(torch.ones(())), nn.Parameter(torch.zeros(()))

    def forward(self, logits, targets, counts):
        return F.cross_entropy(logits * self.scale, targets) + (self.bias - 1).square()


class StatefulLoss(ScaledLoss):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(()))
        self.call_count, self.previous_loss = 0, torch.ones(())

    def forward(self, logits, targets, counts):
        loss = super().forward(logits, targets, counts)
        weight = (1 + 1 / (1 + self.call_count)) * (1 + self.running_mean) / self.previous_loss
        self.call_count, self.previous_loss = self.call_count + 1, loss.detach()
        self.running_mean.lerp_(loss.detach(), 0.1)
        return weight * loss


@pytest.fixture(autouse=True)
def _empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "_user_components", {})


@pytest.fixture
def trained_losses(monkeypatch):
    """Record the loss module of each training run, in order."""
    recorded_losses, run_fit = [], Trainer.fit
    monkeypatch.setattr(
        Trainer,
        "fit",
        lambda trainer: recorded_losses.append(trainer.objective.loss) or run_fit(trainer),
    )
    return recorded_losses


def train_until_first_validation(monkeypatch, *arguments, **settings):
    train_step = Trainer.train_step

    def interrupt_train_step(trainer, batch):
        if trainer.history:
            raise KeyboardInterrupt
        return train_step(trainer, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_step", interrupt_train_step)
        with pytest.raises(KeyboardInterrupt):
            wb.train(*arguments, **settings)


@pytest.mark.parametrize(
    "settings", [{}, {"model": "px2graph", "features": "hourglass", "input_side": 32, "steps": 2}]
)
def test_each_run_trains_its_own_copy(tmp_path, small_demo, trained_losses, settings):
    module = wb.register_loss("scaled")(StatefulLoss())
    for name in "ab":
        wb.train(small_demo, tmp_path / name, **SETTINGS | {"epochs": 1} | settings)
    first, second = (loss.module for loss in trained_losses)
    assert first.scale.item() == second.scale.item() != 1
    assert (module.scale.item(), module.scale.grad, module.call_count) == (1, None, 0)
    registry._user_components.clear()
    assert wb.Run(tmp_path / "a", small_demo).settings.loss == "scaled"


def test_the_state_resumes_with_the_model(tmp_path, monkeypatch, trained_losses):
    data = generate_dataset()
    wb.register_loss("scaled")(StatefulLoss())
    expected = wb.train(data, tmp_path / "whole", **SETTINGS)
    train_until_first_validation(monkeypatch, data, tmp_path / "resumed", **SETTINGS)
    assert wb.train(data, tmp_path / "resumed", resume=True).history == expected.history
    uninterrupted, _, resumed = (loss.module for loss in trained_losses)
    assert (resumed.scale.item(), resumed.call_count) == (
        uninterrupted.scale.item(),
        uninterrupted.call_count,
    )


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_checkpoint_without_the_loss_resumes(tmp_path, monkeypatch, trained_losses, optimizer):
    data, settings = generate_dataset(), SETTINGS | {"optimizer": optimizer}
    wb.register_loss("scaled")(ScaledLoss())
    with monkeypatch.context() as patch:  # version 0.2.0 called the module as a plain function
        patch.setattr(
            losses,
            "RegisteredModuleLoss",
            lambda component, counts: (
                lambda *arguments: component.implementation(*arguments, counts)
            ),
        )
        train_until_first_validation(monkeypatch, data, tmp_path, **settings)
    assert len(wb.train(data, tmp_path, resume=True).history) == 2
    assert trained_losses[-1].module.scale.item() != 1


def test_module_with_wrong_signature_is_rejected():
    with pytest.raises(wb.WorkbenchError, match=r"must take \(logits, targets, counts\)"):
        wb.register_loss("plain")(nn.CrossEntropyLoss())


def test_function_that_closes_over_a_parameter_is_rejected():
    scale = nn.Parameter(torch.ones(()))

    @wb.register_loss("scaled")
    def compute_scaled_loss(logits, targets, counts):
        return F.cross_entropy(logits.add_(counts.log()) * scale, targets)

    loss = losses.build_predicate_loss("scaled", torch.ones(3))
    logits, targets = nn.Linear(2, 3)(torch.ones(2, 2)), torch.tensor([0, 1])
    with pytest.raises(wb.WorkbenchError, match=r"'scaled'.*Register an nn\.Module"):
        loss(logits, targets)

    scale.requires_grad_(False)  # the model's parameters, upstream of the logits, are accepted
    assert loss(logits, targets).requires_grad
