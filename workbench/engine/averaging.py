"""Weight averaging: validation and the saved model use a moving average of the parameters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


class WeightAverage:
    """A moving average of parameters, whose window grows with the step count.

    torch's `AveragedModel` would copy the whole model, including a frozen detector and its caches.

    Args:
        parameters: The tensors to average.
        fraction: Approximately the fraction of all steps so far that the average spans. 1 weights
            all steps equally, and 0 disables averaging.
    """

    def __init__(self, parameters: Sequence[Tensor], fraction: float) -> None:
        self.fraction = fraction
        self.parameters = [tensor.detach() for tensor in parameters] if fraction else []
        self.weights = [tensor.clone() for tensor in self.parameters]

    def update(self, step: int) -> None:
        """Add the current parameters, which are the result of `step` optimizer steps."""
        if self.fraction:
            weight = 1 / (1 + self.fraction * (step - 1))
            torch._foreach_lerp_(self.weights, self.parameters, weight)

    def load_weights(self, weights: Sequence[Tensor]) -> None:
        """Replace the averages with those of a checkpoint."""
        _copy_tensors(self.weights, weights)

    @contextmanager
    def swap_parameters(self) -> Iterator[None]:
        """Give the parameters their averages within the block."""
        current_values = [tensor.clone() for tensor in self.parameters]
        _copy_tensors(self.parameters, self.weights)
        try:
            yield
        finally:
            _copy_tensors(self.parameters, current_values)


def _copy_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
