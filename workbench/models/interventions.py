"""Causal interventions: the inputs that can be replaced, and the hooks that replace them.

A model passes the value at each `InterventionPoint` through an `InterventionHook`. The hook is
`keep_factual_value` for the factual pass, an `Intervention` for the counterfactual pass, and a
`MeanAccumulator` to measure the training means.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from workbench.common import distributed
from workbench.common.errors import WorkbenchError, resolve_choice

# The points that each value of the `intervention` setting replaces. "label" applies only where the
# labels are given.
INTERVENTION_POINT_NAMES = {
    "release": frozenset({"classifier", "edge", "geometry"}),
    "standard": frozenset({"classifier", "edge", "geometry", "label"}),
    "paper": frozenset({"classifier", "edge", "geometry", "label", "encoder"}),
}


class InterventionPoint(nn.Module):
    """An input of the network that an intervention can replace.

    Args:
        name: The name by which an `Intervention` selects the point. Points may share a name.
        width: The width of the input.

    Attributes:
        mean: (width,) buffer with the input's mean over the training set; NaN until measured.
    """

    mean: Tensor

    def __init__(self, name: str, width: int) -> None:
        super().__init__()
        self.name = name
        self.register_buffer("mean", torch.full((width,), torch.nan))
        self._is_measured = False

    @property
    def is_measured(self) -> bool:
        """Whether `mean` is set. A true result is cached, because the check synchronizes."""
        self._is_measured = self._is_measured or not self.mean.isnan().any()
        return self._is_measured


# Maps a point and its factual (rows, width) value to the value that the network uses.
InterventionHook = Callable[[InterventionPoint, Tensor], Tensor]


def keep_factual_value(point: InterventionPoint, value: Tensor) -> Tensor:
    """Return `value` unchanged. This is the hook of the factual pass."""
    return value


@dataclass(frozen=True)
class Intervention:
    """The hook of the counterfactual pass: do(X = x_bar) in Eq. 4 of Tang et al.

    Attributes:
        point_names: The names of the points to replace.
        fill: x_bar: "mean" for each point's training mean, or "zero".
    """

    point_names: frozenset[str]
    fill: str = "mean"

    @classmethod
    def from_name(cls, name: str, fill: str = "mean") -> Self:
        """Create an intervention from the values of the `intervention` and `fill` settings."""
        name = resolve_choice("intervention", name, INTERVENTION_POINT_NAMES)
        return cls(INTERVENTION_POINT_NAMES[name], resolve_choice("fill", fill, ("mean", "zero")))

    def __call__(self, point: InterventionPoint, value: Tensor) -> Tensor:
        """Return x_bar in the shape of `value` if `point` is selected, and else `value`.

        Raises:
            WorkbenchError: If `fill` is "mean" and the point's mean was not measured.
        """
        if point.name not in self.point_names:
            return value
        if self.fill == "zero":
            return torch.zeros_like(value)
        if not point.is_measured:
            hint = (
                "Open the checkpoint with its data set, or use the intervention 'release'."
                if point.name == "label"
                else "It is measured when training ends: resume the run."
            )
            raise WorkbenchError(
                f"The model has no training mean for its {point.name} input, which fill='mean' "
                f"requires. {hint}"
            )
        return point.mean.expand_as(value)


class MeanAccumulator:
    """A hook that changes no value, and sums the rows at each point in float64."""

    def __init__(self) -> None:
        self.totals: dict[nn.Module, tuple[Tensor, int]] = {}

    def __call__(self, point: InterventionPoint, value: Tensor) -> Tensor:
        """Add the rows of `value` to the total of `point`, and return `value`."""
        total, row_count = self.totals.get(point, (0, 0))
        self.totals[point] = total + value.sum(0, dtype=torch.float64), row_count + len(value)
        return value

    def store_means(self, model: nn.Module) -> None:
        """Set the mean of each visited point of `model`, over all ranks. All ranks must call it."""
        local_totals = {}
        for name, module in model.named_modules():
            if module in self.totals:
                total, row_count = self.totals[module]
                local_totals[name] = total.cpu(), row_count
        gathered = distributed.all_gather(local_totals)
        for name in {name for rank_totals in gathered for name in rank_totals}:
            entries = [rank_totals[name] for rank_totals in gathered if name in rank_totals]
            totals, row_counts = zip(*entries, strict=True)
            model.get_buffer(f"{name}.mean")[:] = sum(totals) / max(sum(row_counts), 1)
