"""Print-quality charts for the paper tables and for `Comparison`."""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure

from workbench.common.ragged import Array
from workbench.views import colors
from workbench.views.export.files import RC_PARAMS, ExportedFigure

TITLE_LINE_LENGTH = 145  # in characters
MAX_SLICE_COUNT = 6  # the next color of the palette is gray, for the rest
MIN_SLICE_PERCENTAGE = 3  # the labels of smaller slices would overlap
MAX_LOSS_BAR_COUNT = 16
SERIES_COLORS = (*colors.PALETTE[:7], colors.DARK)


def _create_subplots(
    title: str, row_count: int, column_count: int, row_height_inches: float
) -> tuple[Figure, Any]:
    figure = Figure(figsize=(10, row_height_inches * row_count), layout="constrained")
    figure.suptitle(
        textwrap.fill(title, TITLE_LINE_LENGTH), x=0.005, ha="left", fontsize=9, color=colors.TEXT
    )
    return figure, figure.subplots(row_count, column_count, squeeze=False).flatten()


@rc_context(RC_PARAMS)
def plot_bars(
    title: str, panels: Mapping[str, pd.DataFrame], x_label: str, y_label: str
) -> ExportedFigure:
    """Plot a subplot per frame, with a group of bars per row and a color per column."""
    figure, subplots = _create_subplots(title, len(panels), 1, 3.2)
    for axes, (name, frame) in zip(subplots, panels.items(), strict=True):
        positions = np.arange(len(frame))
        bar_width = 0.8 / frame.shape[1]
        for index, (column, color) in enumerate(zip(frame, SERIES_COLORS, strict=False)):
            centers = positions - 0.4 + (index + 0.5) * bar_width
            axes.bar(centers, frame[column], bar_width, color=color)
        axes.set_xticks(positions, frame.index, rotation=50, ha="right", rotation_mode="anchor")
        axes.set(xlabel=x_label, ylabel=y_label, xlim=(-0.6, len(frame) - 0.4))
        axes.set_title(name, loc="left")
        # Explicit labels, because an automatic legend omits those that start with an underscore.
        axes.legend(
            axes.containers,
            list(frame)[: len(SERIES_COLORS)],
            ncols=min(frame.shape[1], 4),
            loc="lower right",
            bbox_to_anchor=(1, 0.97),
        )
    return ExportedFigure(figure)


@rc_context(RC_PARAMS)
def plot_confusion_matrices(title: str, panels: Mapping[str, pd.DataFrame]) -> ExportedFigure:
    """Plot confusion matrices side by side. Each frame is in percent of its rows."""
    figure, subplots = _create_subplots(title, 1, len(panels), 5.2)
    for axes, (name, frame) in zip(subplots, panels.items(), strict=True):
        heatmap = axes.imshow(frame, cmap="Blues", vmin=0, vmax=100)
        axes.set_xticks(range(frame.shape[1]), frame.columns, rotation=90, fontsize=7)
        axes.set_yticks(range(len(frame)), frame.index, fontsize=7)
        axes.set(title=name, xlabel="predicted", ylabel="true")
        axes.tick_params(length=0)
    figure.colorbar(heatmap, ax=subplots, label="% of the row", shrink=0.5)
    return ExportedFigure(figure)


@rc_context(RC_PARAMS)
def plot_lost_relations(title: str, percentages: pd.Series, method: str) -> ExportedFigure:
    """Plot a pie of the true predicates of lost relations, beside what `method` predicts instead.

    Args:
        title: The figure's title.
        percentages: Percent of the lost relations by true and predicted predicate, largest first.
        method: The name of the debiasing method.
    """
    figure, (pie_axes, bar_axes) = _create_subplots(title, 1, 2, 4.2)
    totals = percentages.groupby(level=0).sum().sort_values(ascending=False, kind="stable")
    slices = totals[totals >= MIN_SLICE_PERCENTAGE].iloc[:MAX_SLICE_COUNT]
    color_by_predicate = dict(zip(slices.index, colors.PALETTE, strict=False))
    sizes, names = list(slices), list(slices.index)
    if len(slices) < len(totals):
        sizes.append(totals.sum() - slices.sum())
        names.append(f"{len(totals) - len(slices)} others")
    pie_axes.pie(
        sizes,
        labels=[f"{name} {size:.0f}%" for name, size in zip(names, sizes, strict=True)],
        colors=[*color_by_predicate.values(), colors.GRAY],
        startangle=90,
        counterclock=False,
        wedgeprops={"edgecolor": "white"},
    )
    pie_axes.set_title("The true predicate")
    bars = percentages.iloc[:MAX_LOSS_BAR_COUNT]
    bar_colors = [color_by_predicate.get(true_name, colors.GRAY) for true_name, _ in bars.index]
    bar_axes.barh(range(len(bars)), bars, color=bar_colors)
    bar_axes.set_yticks(range(len(bars)), [" → ".join(pair) for pair in bars.index])
    bar_axes.invert_yaxis()
    bar_axes.set(title=f"What {method} predicts instead", xlabel="% of the lost relations")
    return ExportedFigure(figure)


@rc_context(RC_PARAMS)
def plot_frontier(
    title: str, curves: Mapping[str, Array], untuned_points: Mapping[str, Sequence[float]]
) -> ExportedFigure:
    """Plot mR@100 against R@100, over the contours of their harmonic mean F.

    Args:
        title: The figure's title.
        curves: For each method, (points, 2) R@100 and mR@100 in percent.
        untuned_points: For some of those methods, the same two values without tuning.
    """
    figure, (axes,) = _create_subplots(title, 1, 1, 6)
    line_styles = ["-"] * len(SERIES_COLORS) + ["--"] * len(curves)
    styles = zip(cycle(SERIES_COLORS), cycle("osD^vP"), line_styles)
    for (name, points), (color, marker, line_style) in zip(curves.items(), styles, strict=False):
        axes.plot(*points.T, line_style, color=color, marker=marker, markersize=3.5, label=name)
        if name in untuned_points:
            point = untuned_points[name]
            axes.plot(*point, marker, color=color, markersize=10, markerfacecolor="none")
    axes.set(xlabel="R@100 (%)", ylabel="mR@100 (%)")
    x_limits, y_limits = np.clip([axes.get_xlim(), axes.get_ylim()], 0.1, 100)
    recall, mean_recall = np.meshgrid(np.linspace(*x_limits), np.linspace(*y_limits))
    f_score = 2 / (1 / recall + 1 / mean_recall)
    contours = axes.contour(
        recall, mean_recall, f_score, range(5, 100, 5), colors="0.8", linewidths=0.6
    )
    axes.clabel(contours, fmt="F %d", fontsize=8, colors="0.5")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return ExportedFigure(figure)
