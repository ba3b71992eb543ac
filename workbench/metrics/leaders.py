"""The best method on a metric, and its lead, from the rows of a results file."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from workbench.common.ragged import Array
from workbench.metrics.directions import get_metric_sign
from workbench.metrics.significance import compute_seed_margin

TIE_TOLERANCE = 1e-4  # results files are rounded to this


class MethodValues(NamedTuple):
    """One model and method, with the (seeds,) `values` of a metric."""

    model: str
    method: str
    values: Array


class Difference(NamedTuple):
    """A difference of two means over seeds.

    Attributes:
        value: The first mean minus the second.
        margin: The half-width of Welch's 95% interval over the seeds. None if a side has fewer
            than two seeds.
    """

    value: float
    margin: float | None

    @property
    def is_beyond_seeds(self) -> bool | None:
        """Whether the interval excludes 0; None without an interval."""
        return None if self.margin is None else abs(self.value) > max(self.margin, TIE_TOLERANCE)


class Standings(NamedTuple):
    """The methods that a summary names for one metric.

    Attributes:
        winners: The methods with the best mean; several if they tie.
        runner_up: The best of the other methods, if there is one.
        baseline: The method "baseline" of the first winner's model, unless that is a winner.
    """

    winners: list[MethodValues]
    runner_up: MethodValues | None
    baseline: MethodValues | None


def compute_difference(first: MethodValues, second: MethodValues) -> Difference:
    """Subtract the mean of `second` from that of `first`, and compare with the seeds' variation."""
    value = float(first.values.mean() - second.values.mean())
    if min(len(first.values), len(second.values)) < 2:
        return Difference(value, None)
    return Difference(value, compute_seed_margin(first.values, second.values))


def list_method_values(rows: pd.DataFrame, metric: str) -> list[MethodValues]:
    """Collect `metric` for each model and method of `rows`, which are as in results.csv."""
    groups = rows[rows["metric"] == metric].groupby(["model", "method"], sort=False)["value"]
    return [
        MethodValues(str(model), str(method), np.asarray(values, float))
        for (model, method), values in groups
    ]


def compute_standings(rows: pd.DataFrame, metric: str) -> Standings | None:
    """Rank the methods of `rows` on `metric`. Return None if fewer than two have it."""
    sign = get_metric_sign(metric)
    methods = sorted(list_method_values(rows, metric), key=lambda x: -sign * x.values.mean())
    if len(methods) < 2:
        return None
    best_mean = methods[0].values.mean()
    winners = [x for x in methods if abs(x.values.mean() - best_mean) <= TIE_TOLERANCE]
    others = methods[len(winners) :]
    baselines = (x for x in others if (x.model, x.method) == (winners[0].model, "baseline"))
    return Standings(winners, next(iter(others), None), next(baselines, None))
