"""Optimizers and learning-rate schedules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from workbench.common.optimization_settings import OptimizationSettings
from workbench.common.settings import DetectorSettings, Settings

DECAY_FACTOR = 0.1
MILESTONE_FRACTIONS = (0.6, 0.8)  # 30,000 and 40,000 of 50,000 steps (Tang et al., section 5.3)
MIN_IMPROVEMENT = 0.1  # in points of the validation metric


def _is_px2graph_sgd(settings: OptimizationSettings) -> bool:
    """Return whether to use the sigmoid warm-up and elementwise clipping of Pixels2Graphs."""
    is_px2graph = isinstance(settings, Settings) and settings.model == "px2graph"
    return is_px2graph and settings.optimizer == "sgd"


def build_optimizer(module: nn.Module, settings: OptimizationSettings) -> torch.optim.Optimizer:
    """Build the optimizer of the parameters of `module` that require a gradient.

    Returns:
        An optimizer with two groups: the weights, and the biases and priors, which have no weight
        decay. Each group's "peak" is the learning rate that the schedule scales. A detector that
        is trained with SGD has twice the rate for its biases, as in the paper.
    """
    weights: list[nn.Parameter] = []
    biases: list[nn.Parameter] = []
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            group = biases if "bias" in name or "prior" in name else weights
            group.append(parameter)
    bias_factor = 2 if isinstance(settings, DetectorSettings) and settings.optimizer == "sgd" else 1
    groups = [
        {"params": weights, "weight_decay": settings.weight_decay, "peak": settings.learning_rate},
        {"params": biases, "weight_decay": 0, "peak": settings.learning_rate * bias_factor},
    ]
    if _is_px2graph_sgd(settings):
        # Not fused: a fused step receives gradients that are still scaled for float16.
        optimizer = torch.optim.SGD(groups, momentum=0.9)
        optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(weights + biases, 1))
        return optimizer
    if settings.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=0.9, fused=True)
        # A fused step fails on a parameter that had no gradient in the first step.
        for parameter in weights + biases:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer
    return torch.optim.AdamW(groups, fused=True)


@dataclass
class PlateauState:
    """The state of `schedule="plateau"`: two validations without improvement reduce the rate.

    `ReduceLROnPlateau` does not count its reductions, and would overwrite the warm-up's rate.
    The field names are keys of checkpoint.pt.

    Attributes:
        best: The best validation score.
        failures: The consecutive validations without improvement since the last reduction.
        cuts: The number of reductions.
    """

    best: float = -math.inf
    failures: int = 0
    cuts: int = 0

    def update(self, score: float) -> None:
        """Record a validation score, for which higher is better."""
        if score > self.best + MIN_IMPROVEMENT:
            self.best = score
            self.failures = 0
        else:
            reduction_count, self.failures = divmod(self.failures + 1, 2)
            self.cuts += reduction_count


def _compute_warmup_factor(settings: OptimizationSettings, step: int) -> float:
    if not settings.warmup_steps:
        return 1
    if _is_px2graph_sgd(settings):  # from 0.0002 to 0.003 along σ((step - 5000) / 1000)
        return (1 + 14 / (1 + math.exp(5 - 5 * step / settings.warmup_steps))) / 15
    return min(1, 0.1 + 0.9 * step / settings.warmup_steps)


def compute_lr_factor(
    settings: OptimizationSettings,
    step: int,
    step_count: int,
    plateau: PlateauState,
    milestones: Sequence[float] | None = None,
) -> float:
    """Compute the learning rate of a step, as a fraction of the peak rate.

    Args:
        settings: The schedule and the warm-up.
        step: The number of completed steps.
        step_count: The total number of steps.
        plateau: The state of `schedule="plateau"`.
        milestones: The steps at which `schedule="steps"` reduces the rate. None means
            `MILESTONE_FRACTIONS` of `step_count`.
    """
    warmup_factor = _compute_warmup_factor(settings, step)
    if settings.schedule == "cosine":
        return warmup_factor * (1 + math.cos(math.pi * step / step_count)) / 2
    if settings.schedule == "plateau":
        return warmup_factor * DECAY_FACTOR**plateau.cuts
    if milestones is None:
        milestones = [fraction * step_count for fraction in MILESTONE_FRACTIONS]
    return warmup_factor * DECAY_FACTOR ** sum(step >= milestone for milestone in milestones)
