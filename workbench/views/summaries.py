"""Notebook tables and charts that summarize a dataset, a training run or several methods."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from workbench.common.boxes import compute_box_centers, compute_box_sizes
from workbench.common.errors import WorkbenchError
from workbench.data.dataset import Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import Vocabulary
from workbench.metrics.dataset_statistics import compute_class_pair_statistics, count_predicates
from workbench.metrics.directions import get_metric_sign
from workbench.metrics.results import compare, group_rows
from workbench.metrics.scores import Scores
from workbench.views import colors
from workbench.views.drawing.image_overlay import ImageBackground, get_box_outline
from workbench.views.drawing.routing import position_box_labels
from workbench.views.drawing.shapes import Drawing, Label, Stroke, combine_figures
from workbench.views.glossary import render_collapsed_definitions
from workbench.views.markup import Html, render_note
from workbench.views.tables.table import Table, TableHtml, format_seed_mean
from workbench.views.theme import (
    Figure,
    build_axis,
    build_category_axis,
    build_figure,
    build_notice,
    escape_plotly_text,
)

if TYPE_CHECKING:
    from workbench.runs.run import Run

GALLERY_HEIGHT = 370  # in screen pixels
MARKERS = ("circle", "square", "diamond", "triangle-up", "x", "star", "triangle-down", "cross")


def results_table(results: Iterable[Scores], metrics: Sequence[str] | None = None) -> TableHtml:
    """Render `compare(results, metrics)`, with deviations over seeds and bold best values."""
    results = list(results)
    means = compare(results, metrics)
    cells = [
        [format_seed_mean([x[name] for x in seeds if name in x]) for name in means.columns]
        for seeds in group_rows(results)
    ]
    frame = pd.DataFrame(cells, means.index, means.columns)
    notes = list(means.attrs["notes"])
    if any("±" in cell for row in cells for cell in row):
        notes.insert(0, "± is the standard deviation over seeds.")
    title = f"Percent, measured here on {means.attrs['data']}."
    signs = {name: get_metric_sign(name) for name in means.columns}
    table = Table("results", title, frame, notes, ranked_columns=signs)
    labels = " ".join(cell for row in table.list_rows() for cell in row)
    return TableHtml.from_table(table, render_collapsed_definitions(labels))


def truth_table(results: Sequence[Scores]) -> Html:
    """Render scores against the complete ground truth of generated data.

    Real data has no such ground truth. For empty `results`, a note says so.
    """
    if not results:
        return render_note("Only generated data has a known ground truth. See the report on demo.")
    return results_table(results, ["R@20", "R@100", "mR@20", "mR@100", "precision", "F1"])


def record_table(record: Mapping[str, object], *notes: str) -> TableHtml:
    """Render a table with the keys of `record` as its header and the values as its only row."""
    return TableHtml.from_table(Table.from_frame(pd.DataFrame([record]), notes=notes))


def run_table(run: "Run") -> TableHtml:
    """Render the main settings and the parameter count of `run`."""
    names = ["task", "model", "fusion", "loss", "features", "backbone", "epochs", "seed"]
    record = {name: getattr(run.settings, name) for name in names}
    if not run.settings.has_frozen_backbone:
        del record["backbone"]
    record["fusion"] = run.model.fusion or "none"
    parameter_count = sum(parameter.numel() for parameter in run.model.parameters())
    record["parameters"] = f"{parameter_count:,}"
    return record_table(record, run.metadata.reason)


def by_method(
    results: Iterable[Scores], *methods: str, skip_missing: bool = False
) -> dict[str, Scores]:
    """Select the first result of each of `methods`, in the form that the charts take.

    If the first result is trained with a method such as Resample, "baseline" selects that result,
    and "TDE" selects "Resample+TDE".

    Args:
        results: The evaluations.
        *methods: Names such as "baseline" or "CSL+NRF".
        skip_missing: Whether to omit a method that has no result, instead of raising an error.

    Returns:
        The scores by their own method's name.
    """
    first_results: dict[str, Scores] = {}
    for scores in results:
        first_results.setdefault(scores.about["method"], scores)
    shared_parts = {"baseline", *next(iter(first_results), "").split("+")}
    selected = {}
    for method in methods:
        parts = set(method.split("+")) - {"baseline"}
        matches = (name for name in first_results if set(name.split("+")) - shared_parts == parts)
        if name := method if method in first_results else next(matches, None):
            selected[name] = first_results[name]
        elif not skip_missing:
            raise WorkbenchError(
                f"No result has the method {method!r}. They have: {', '.join(first_results)}."
            )
    return selected


def split_table(dataset: Dataset) -> TableHtml:
    """Render the image, box and relation counts of each split."""
    stats = dataset.stats()
    table = pd.DataFrame(stats["used"]).T.rename_axis("split").map("{:,}".format)
    title = "{dataset}: {classes} classes and {predicates} predicates.".format(**stats)
    return TableHtml.from_table(Table("splits", title, table, stats["notes"]))


def long_tail(dataset: Dataset) -> Figure:
    """Plot the training relations per predicate, and for generated data the true counts too."""
    annotated_counts = count_predicates(dataset)
    series = {"annotated": annotated_counts}
    if dataset.truth:
        series["true"] = count_predicates(dataset.truth)
    bars = [
        {
            "type": "bar",
            "name": name,
            "x": [escape_plotly_text(predicate) for predicate in counts.index],
            "y": counts.tolist(),
        }
        for name, counts in series.items()
    ]
    head_fraction = annotated_counts.head(3).sum() / annotated_counts.sum()
    dataset_name = escape_plotly_text(dataset.title)
    return build_figure(
        bars,
        f"Three predicates are {head_fraction:.0%} of the training relations of {dataset_name}",
        height=400,
        xaxis=build_category_axis(len(annotated_counts)),
        yaxis=build_axis("relations (log scale)", type="log", dtick=1),
    )


def label_shortcuts(dataset: Dataset, rows: int = 8) -> TableHtml:
    """Render the `rows` most frequent class pairs, and how well they predict the predicate."""
    pairs, accuracy = compute_class_pair_statistics(dataset, rows)
    cells = []
    for pair in pairs:
        top_predicates = list(pair.predicate_fractions.items())[:3]
        text = ", ".join(f"{name} {fraction:.0%}" for name, fraction in top_predicates)
        cells.append((pair.subject_class, pair.object_class, pair.relation_count, text))
    header = ["subject", "object", "relations", "commonest predicates"]
    caption = f"{dataset.title}, train split. The commonest predicate is right for {accuracy:.0%}."
    return TableHtml.from_table(Table("class-pairs", caption, pd.DataFrame(cells, columns=header)))


def legible(graphs: SceneGraphs, count: int) -> SceneGraphs:
    """Select `count` images for `gallery`: about five boxes, four relations and no small box."""
    shorter_sides = compute_box_sizes(graphs.boxes).min(1)
    image_extents = graphs.box_extents.max(1)
    relative_sizes = shorter_sides / image_extents[graphs.box_image_indices]
    smallest_sizes = np.minimum.reduceat(relative_sizes, graphs.box_offsets)
    count_distances = np.abs(graphs.box_counts - 5) + np.abs(graphs.relation_counts - 4)
    order = np.lexsort([-smallest_sizes, count_distances])
    return graphs[order[:count]]


def gallery(graphs: SceneGraphs, vocabulary: Vocabulary) -> Figure:
    """Draw a few images in a row, with their boxes and an arrow for each relation."""
    columns = [[_build_annotation_figure(image, vocabulary)] for image in graphs]
    return combine_figures(columns, [1] * len(graphs))


def learning_curves(history: Sequence[Mapping[str, float]], title: str) -> Figure:
    """Plot each loss term and each validation metric of a run's `history` against the epoch."""
    if not history:
        axis = {"visible": False}
        notice = build_notice("No training step was run, so there is no learning curve.")
        return build_figure(
            [], height=60, xaxis=axis, yaxis=axis, annotations=[notice], margin={"t": 0, "b": 0}
        )
    table = pd.DataFrame(history).set_index("epoch").drop(columns=["step", "rate"])
    lines = []
    for name in table:
        line = {
            "type": "scatter",
            "name": name.removeprefix("loss/"),
            "x": table.index.tolist(),
            "y": table[name].tolist(),
            "mode": "lines+markers",
        }
        if "/" not in name:  # a validation metric
            line |= {"xaxis": "x2", "yaxis": "y2", "legend": "legend2"}
        lines.append(line)
    return build_figure(
        lines,
        escape_plotly_text(title),
        xaxis=build_axis("epoch", domain=[0, 0.46]),
        yaxis=build_axis("training loss", rangemode="tozero"),
        xaxis2=build_axis("epoch", domain=[0.55, 1], anchor="y2"),
        yaxis2=build_axis("validation (%)", anchor="x2", rangemode="tozero"),
        legend2={"orientation": "h", "x": 0.55, "y": 1, "yanchor": "bottom"},
    )


def trade_off(results: Iterable[Scores], x: str = "R@100", y: str = "mR@100") -> Figure:
    """Plot the metric `y` against `x` with a point per method. Equal points are merged."""
    table = compare(results, [x, y])
    groups = table.round(2).reset_index().groupby([x, y], sort=False)
    names_by_point = groups["method"].agg(" = ".join)
    traces = [
        {
            "type": "scatter",
            "mode": "markers",
            "name": escape_plotly_text(name),
            "x": [x_value],
            "y": [y_value],
            "marker": {"size": 13, "symbol": symbol},
        }
        for (x_value, y_value), name, symbol in zip(
            names_by_point.index, names_by_point, cycle(MARKERS)
        )
    ]
    return build_figure(
        traces,
        f"{y} against {x} on {escape_plotly_text(table.attrs['data'])}",
        height=400,
        xaxis=build_axis(f"{x} (%)", rangemode="tozero"),
        yaxis=build_axis(f"{y} (%)", rangemode="tozero"),
    )


def _build_annotation_figure(image: SceneGraphs, vocabulary: Vocabulary) -> Figure:
    background = ImageBackground.from_image(image)
    scale = GALLERY_HEIGHT / background.size[1]
    drawing = Drawing(*background.size, scale=scale)
    for box in image.boxes:
        drawing.strokes.append(Stroke(get_box_outline(box), colors.BLUE, has_arrowhead=False))
    centers = compute_box_centers(image.boxes)
    arrows = centers[image.relations[:, :2]]
    drawing.strokes += [Stroke(endpoints, colors.ORANGE, 2) for endpoints in arrows]

    texts = [vocabulary.predicates[predicate] for predicate in image.relations[:, 2]]
    texts += [vocabulary.classes[label] for label in image.labels]
    # A predicate is positioned as the label of an empty box at the midpoint of its arrow.
    midpoint_boxes = np.tile(arrows.mean(1), 2)
    boxes = np.vstack([midpoint_boxes, image.boxes])
    display_size = np.array(background.size) * scale
    labels = position_box_labels(dict(enumerate(texts)), boxes * scale, display_size)
    for index, (text, position) in labels.items():
        if text != texts[index]:  # the name did not fit, and the gallery does not number boxes
            continue
        is_predicate = index < len(arrows)
        fill = colors.ORANGE if is_predicate else colors.BLUE
        text_color = colors.DARK if is_predicate else colors.WHITE
        drawing.labels.append(Label(position / scale, text, fill, text_color, size=10))
    return background.build_figure(drawing)
