"""The plot of a sweep: one panel per searched setting, and the course of an Optuna search."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from workbench.runs.sweeps.search import SweepSearch
from workbench.runs.sweeps.space import Range, format_value, format_values
from workbench.runs.sweeps.trials import Trial
from workbench.views import colors
from workbench.views.theme import Figure, PlotlySpec, build_axis, build_figure, escape_plotly_text

MAX_COLUMNS = 3
ROW_HEIGHT = 250  # in pixels, as is the next
ROW_GAP = 75
COLUMN_GAP = 0.1  # as a fraction of the width
TRIAL_AXIS = "trial"  # no setting has this name


def plot_trials(search: SweepSearch, best: Trial, title: str) -> Figure:
    """Plot the finished trials' means, and with several seeds the value of each seed."""
    trials = [trial for trial in search.trials if trial.value is not None]
    metric = search.criterion.metric
    names = [
        name
        for name in search.space.dimensions
        if any(name in trial.configuration.values for trial in trials)
    ]
    names += [TRIAL_AXIS] * search.uses_optuna
    traces: list[PlotlySpec] = []
    layout: PlotlySpec = {}
    for index, name in enumerate(names):
        positions, x_axis = _compute_positions(search, trials, name)
        points = [(trial, positions[trial.number]) for trial in trials if trial.number in positions]
        panel_traces = _build_traces(points, best, metric)
        if name == TRIAL_AXIS:
            panel_traces.insert(0, _build_progress_trace(trials, search.criterion.is_minimized))
        suffix = str(index + 1) if index else ""
        for trace in panel_traces:
            is_first = all(other["name"] != trace["name"] for other in traces)
            axes = {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"}
            traces.append(trace | axes | {"legendgroup": trace["name"], "showlegend": is_first})
        x_domain, y_domain = _compute_domains(index, len(names))
        layout[f"xaxis{suffix}"] = build_axis(
            escape_plotly_text(name), domain=x_domain, anchor=f"y{suffix}", zeroline=False, **x_axis
        )
        layout[f"yaxis{suffix}"] = build_axis(
            "" if x_domain[0] else escape_plotly_text(f"validation {metric}"),
            domain=y_domain,
            anchor=f"x{suffix}",
            range=_compute_value_range(trials, metric),
        )
    height = 100 + ROW_HEIGHT * math.ceil(len(names) / MAX_COLUMNS)
    return build_figure(traces, escape_plotly_text(title), height, **layout)


def _compute_positions(
    search: SweepSearch, trials: Sequence[Trial], name: str
) -> tuple[dict[int, float], PlotlySpec]:
    """Return the x coordinate of each trial that uses the setting, and the axis options."""
    if name == TRIAL_AXIS:
        step = math.ceil(len(search.trials) / 6)
        tick_values = [*range(step, len(search.trials) + 1, step)]
        return {trial.number: trial.number for trial in trials}, {"tickvals": tick_values}
    values = {
        trial.number: trial.configuration.values[name]
        for trial in trials
        if name in trial.configuration.values
    }
    dimension = search.space.dimensions[name]
    if isinstance(dimension, Range):
        return values, _build_range_axis(dimension)
    distinct_values: list[Any] = [*values.values()]
    if all(isinstance(value, int | float) for value in distinct_values):
        distinct_values.sort()
    labels = [*dict.fromkeys(map(format_value, distinct_values))]
    axis = {
        "tickvals": [*range(len(labels))],
        "ticktext": [*map(escape_plotly_text, labels)],
        "range": [-0.5, len(labels) - 0.5],
    }
    return {number: labels.index(format_value(value)) for number, value in values.items()}, axis


def _build_range_axis(dimension: Range) -> PlotlySpec:
    """Show the whole range, with ticks at its bounds and its center."""
    bounds = np.array([dimension.low, dimension.high], float)
    low, high = np.log10(bounds) if dimension.is_logarithmic else bounds
    center = 10 ** ((low + high) / 2) if dimension.is_logarithmic else (low + high) / 2
    ticks = [dimension.low, dimension.round_value(float(center)), dimension.high]
    margin = 0.06 * (high - low)
    return {
        "type": "log" if dimension.is_logarithmic else "linear",
        "range": [float(low - margin), float(high + margin)],
        "tickvals": ticks,
        "ticktext": [f"{tick:g}" for tick in ticks],
    }


def _build_traces(
    points: Sequence[tuple[Trial, float]], best: Trial, metric: str
) -> list[PlotlySpec]:
    series: dict[str, tuple[list[Any], PlotlySpec]] = {
        "seed": (
            [(t, x, s[metric]) for t, x in points for s in t.scores.values() if len(t.scores) > 1],
            {"color": colors.add_opacity(colors.GRAY, 0.6), "size": 4},
        ),
        "trial": (
            [(trial, x, trial.value) for trial, x in points if trial is not best],
            {"color": colors.BLUE, "size": 7},
        ),
        "best trial": (
            [(trial, x, trial.value) for trial, x in points if trial is best],
            {"color": colors.VERMILION, "size": 10, "symbol": "diamond"},
        ),
    }
    return [
        {
            "type": "scatter",
            "name": name,
            "mode": "markers",
            "marker": marker,
            "x": [x for _, x, _ in markers],
            "y": [y for _, _, y in markers],
            "hovertext": [_describe_trial(trial) for trial, _, _ in markers],
            "hovertemplate": "%{y:.1f}<br>%{hovertext}<extra></extra>",
        }
        for name, (markers, marker) in series.items()
        if markers
    ]


def _describe_trial(trial: Trial) -> str:
    return escape_plotly_text(f"Trial {trial.number}: {format_values(trial.configuration.values)}")


def _build_progress_trace(trials: Sequence[Trial], is_minimized: bool) -> PlotlySpec:
    values = [trial.value or 0.0 for trial in trials]
    return {
        "type": "scatter",
        "name": "best so far",
        "mode": "lines",
        "line": {"color": colors.VERMILION, "width": 1},
        "x": [trial.number for trial in trials],
        "y": [*accumulate(values, min if is_minimized else max)],
        "hoverinfo": "skip",
    }


def _compute_value_range(trials: Sequence[Trial], metric: str) -> list[float]:
    values = [scores[metric] for trial in trials for scores in trial.scores.values()]
    margin = 0.08 * (max(values) - min(values)) or 1
    return [min(values) - margin, max(values) + margin]


def _compute_domains(index: int, panel_count: int) -> tuple[list[float], list[float]]:
    """Return a panel's horizontal and vertical extent, as fractions of the plot area."""
    row_count = math.ceil(panel_count / MAX_COLUMNS)
    column_count = math.ceil(panel_count / row_count)
    row, column = divmod(index, column_count)
    row_gap = ROW_GAP / (ROW_HEIGHT * row_count)
    width, height = (1 + COLUMN_GAP) / column_count, (1 + row_gap) / row_count
    x_domain = [column * width, min(1.0, (column + 1) * width - COLUMN_GAP)]
    return x_domain, [max(0.0, 1 - (row + 1) * height + row_gap), 1 - row * height]
