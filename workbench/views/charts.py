"""Charts of `Scores`, used by the dashboard and the notebooks."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np

from workbench.metrics.base import TOP_K
from workbench.metrics.score_tables import (
    build_bin_table,
    build_confusion_table,
    build_recall_table,
    build_threshold_table,
)
from workbench.metrics.scores import Scores
from workbench.views import colors
from workbench.views.theme import (
    Figure,
    build_axis,
    build_category_axis,
    build_figure,
    build_notice,
    escape_plotly_text,
)

# The legend entry, color and dash pattern of each metric of the threshold curve.
CURVE_STYLES = {
    "precision": ("precision", colors.PURPLE, "dash"),
    "R@100": ("recall (R@100)", colors.SKY_BLUE, "dot"),
    "F1": ("F1", colors.GREEN, "solid"),
}
NO_PREDICTIONS_MESSAGE = "No prediction clears the threshold."


def recall_by_predicate(results: Mapping[str, Scores], k: int = 100) -> Figure:
    """Plot R@k of each predicate as bars, most frequent predicate first.

    Args:
        results: The scores of each method, by legend entry.
        k: The recall cutoff.
    """
    table = build_recall_table(results, k)
    bars = [
        {
            "type": "bar",
            "name": escape_plotly_text(name),
            "x": [escape_plotly_text(predicate) for predicate in table.index],
            "y": table[name].to_numpy(),
            "customdata": table["relations"].to_numpy(),
            "hovertemplate": "%{y:.1f}% of %{customdata:,} relations",
        }
        for name in results
    ]
    return build_figure(
        bars,
        f"Recall@{k} of each predicate, commonest first",
        xaxis=build_category_axis(len(table)),
        yaxis=build_axis("recall (%)", range=[0, 102]),
        hovermode="x unified",
        showlegend=True,
    )


def threshold_curve(
    results: Mapping[Any, Scores | Mapping[str, float]], current: float | None = None
) -> Figure:
    """Plot precision, R@100 and F1 against the NRF threshold.

    Args:
        results: The scores, or their `metrics`, at each threshold. None is no filter, and is
            plotted at 1.
        current: A threshold to mark.
    """
    table = build_threshold_table({1.0 if nrf is None else nrf: x for nrf, x in results.items()})
    x_title = "threshold θ on the background score"
    if None in results:
        x_title += " (the last point has no filter)"
    marker_sizes = np.where(table.index == current, 12, 4)
    lines = [
        {
            "type": "scatter",
            "mode": "lines+markers",
            "name": name,
            "x": table.index.to_numpy(),
            "y": table[metric].to_numpy(),
            "line": {"color": color, "dash": dash},
            "marker": {"size": marker_sizes, "opacity": 1, "line": {"width": 0}},
            "hovertemplate": "%{y:.1f}%",
        }
        for metric, (name, color, dash) in CURVE_STYLES.items()
    ]
    vertical_line = {
        "type": "line",
        "x0": current,
        "x1": current,
        "yref": "y domain",
        "y0": 0,
        "y1": 1,
        "line": {"color": colors.GRAY, "width": 1},
    }
    return build_figure(
        lines,
        "Precision and recall along the NRF threshold",
        xaxis=build_axis(x_title, range=[-0.03, 1.03]),
        yaxis=build_axis("%", range=[-3, 103]),
        shapes=[] if current is None else [vertical_line],
        hovermode="x unified",
    )


def confusion_matrix(scores: Scores) -> Figure:
    """Plot the predicate confusion matrix, in percent of each true predicate's relations."""
    table = build_confusion_table(scores)
    counts = table.to_numpy()
    percentages = 100 * counts / counts.sum(1, keepdims=True)
    heatmap = {
        "type": "heatmap",
        "x": [escape_plotly_text(name) for name in table.columns],
        "y": [escape_plotly_text(name) for name in table.index],
        "z": percentages.astype(np.float32),
        "customdata": counts,
        "zmin": 0,
        "zmax": 100,
        "colorscale": colors.HEATMAP_SCALE,
        "colorbar": {
            "title": {"text": "% of row"},
            "thickness": 10,
            "lenmode": "pixels",
            "len": 220,
            "y": 1,
            "yanchor": "top",
            "outlinewidth": 0,
        },
        "xgap": 1,
        "ygap": 1,
        "hovertemplate": "%{y} → %{x}<br>%{customdata:,} relations, %{z:.1f}%<extra></extra>",
    }
    return build_figure(
        [heatmap],
        f"Confusion: what each true predicate is called in the top {TOP_K}",
        height=max(400, 160 + 12 * len(table)),
        xaxis=build_category_axis(len(table.columns), "predicted"),
        yaxis=build_category_axis(len(table), "true") | {"autorange": "reversed", "tickangle": 0},
        margin={"t": 40},
    )


def score_histogram(scores: Scores) -> Figure:
    """Plot the triplet score distributions of the correct and of the other predictions."""
    table = build_bin_table(scores)
    groups = {
        "correct": (table["correct"], colors.GREEN),
        "wrong or unannotated": (table["predictions"] - table["correct"], colors.GRAY),
    }
    bars = [
        {
            "type": "bar",
            "name": f"{name} ({counts.sum():,})",
            "x": table.index.to_numpy(),
            "y": 100 * counts.to_numpy() / max(counts.sum(), 1),
            "customdata": counts.to_numpy(),
            "marker": {"color": color},
            "hovertemplate": "%{customdata:,} predictions scored near %{x:.2f}<extra></extra>",
        }
        for name, (counts, color) in groups.items()
    ]
    return build_figure(
        bars,
        "Scores of the predictions",
        xaxis=build_axis("triplet score", range=[0, 1]),
        yaxis=build_axis("% of the group", rangemode="nonnegative"),
        annotations=[] if scores.bins.any() else [build_notice(NO_PREDICTIONS_MESSAGE)],
    )


def reliability(results: Mapping[str, Scores]) -> Figure:
    """Plot a reliability diagram: the fraction of correct predictions against their mean score.

    Args:
        results: The scores of each method, by legend entry. A calibrated one is on the diagonal.
    """
    lines = []
    for (name, scores), symbol in zip(results.items(), cycle(["circle", "square", "diamond"])):
        table = build_bin_table(scores).dropna()
        lines.append(
            {
                "type": "scatter",
                "mode": "lines+markers",
                "name": f"{escape_plotly_text(name)} (eCE {scores.calibration_error:.1f})",
                "x": table["mean score"].to_numpy(),
                "y": table["share correct"].to_numpy(),
                "customdata": table["predictions"].to_numpy(),
                "marker": {"symbol": symbol},
                "hovertemplate": "%{y:.1%} of %{customdata:,} are correct<extra></extra>",
            }
        )
    diagonal = {"type": "line", "x0": 0, "y0": 0, "x1": 1, "y1": 1, "layer": "below"}
    has_predictions = any(scores.bins.any() for scores in results.values())
    return build_figure(
        lines,
        "Reliability (the diagonal is calibrated)",
        xaxis=build_axis("mean triplet score", range=[0, 1]),
        yaxis=build_axis("fraction correct", range=[-0.03, 1.03]),
        shapes=[diagonal | {"line": {"color": colors.GRAY, "width": 1, "dash": "dot"}}],
        annotations=[] if has_predictions else [build_notice(NO_PREDICTIONS_MESSAGE)],
        showlegend=True,
    )
