"""Resuming from a checkpoint of version 0.2.0, which lacks the parameters of a loss module."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def add_loss_parameters(
    checkpoint: dict[str, Any], optimizer: Optimizer, average_weights: Sequence[Tensor]
) -> None:
    """Give the parameters that `checkpoint` lacks their initial optimizer state and average.

    Args:
        checkpoint: The content of checkpoint.pt, which is modified in place.
        optimizer: A new optimizer. In each group, the loss's parameters follow the model's.
        average_weights: The initial averaged weights, in which they also come last.
    """
    stored = checkpoint["optimizer"]
    initial = optimizer.state_dict()
    for stored_group, group in zip(stored["param_groups"], initial["param_groups"], strict=True):
        for stored_index, index in zip(stored_group["params"], group["params"], strict=False):
            if stored_index in stored["state"]:
                initial["state"][index] = stored["state"][stored_index]
        stored_group["params"] = group["params"]
    stored["state"] = initial["state"]
    stored_average = checkpoint.get("average", [])
    checkpoint["average"] = [*stored_average, *average_weights[len(stored_average) :]]
