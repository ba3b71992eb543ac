"""The qualitative figure: images beside their ground-truth, baseline and debiased graphs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.common.errors import WorkbenchError, check_count, resolve_choice
from workbench.metrics.annotated_frame import AnnotatedFrame
from workbench.metrics.ranking import FOUND
from workbench.views import colors, markup
from workbench.views.analysis.analysis import Analysis
from workbench.views.analysis.scene import Scene
from workbench.views.analysis.side import BASELINE, DEBIASED
from workbench.views.base import StaticPart, View
from workbench.views.drawing.edges import UNANNOTATED
from workbench.views.drawing.graph_excerpt import (
    ENDPOINT_COLUMNS,
    GraphExcerpt,
    build_excerpts,
    match_nodes,
)
from workbench.views.drawing.image_overlay import ImageBackground, build_overlay_drawing
from workbench.views.drawing.shapes import COLUMN_GAP, Drawing, combine_figures
from workbench.views.export.panels import Panel
from workbench.views.sources.loading import SourceLike
from workbench.views.theme import Figure

SELECTIONS = {
    "helped": "in which {method} gains the most true relations over the baseline",
    "hurt": "in which {method} loses the most true relations of the baseline",
    "zero-shot": "in which {method} gains the most zero-shot relations over the baseline",
}
SIDE_NAMES = (BASELINE, DEBIASED)
MAX_IMAGES = 20
MAX_NODES = 6
# In screen pixels. Four panels across a printed page then have text of about 5 points.
IMAGE_SIZE = 250, 215
GRAPH_SIZE = 290, 225
UNANNOTATED_GRAPH_SIZE = 310, 270


class Example(NamedTuple):
    """One row of the figure.

    Attributes:
        image: The image id.
        background: The image's pixels.
        graphs: The excerpts of the ground-truth, baseline and debiased graphs.
        counts: The image's "relations", and the numbers of them "gained" and "lost".
    """

    image: str
    background: ImageBackground
    graphs: list[GraphExcerpt]
    counts: dict[str, int]

    def build_drawings(self) -> list[Drawing]:
        """Draw the image with the boxes of the nodes, and each graph."""
        overlay = build_overlay_drawing(
            self.background, self.graphs[0], max_size=IMAGE_SIZE, box_colors=colors.BOX_COLORS
        )
        return [overlay, *(graph.build_drawing() for graph in self.graphs)]


@dataclass(frozen=True, eq=False, repr=False)
class QualitativeFigure(View):
    """A row for each image. `save` writes it as SVG, PDF or PNG.

    Attributes:
        examples: The rows.
        caption: How the images were selected, and what the graphs show.
    """

    examples: list[Example]
    caption: str

    def __repr__(self) -> str:
        return f"QualitativeFigure({', '.join(example.image for example in self.examples)})"

    @property
    def file_stem(self) -> str:
        """The name of a downloaded file, without its suffix."""
        return "qualitative"

    def table(self) -> pd.DataFrame:
        """Return each image's number of true relations, and of those gained and lost."""
        index = pd.Index([example.image for example in self.examples], name="image")
        return AnnotatedFrame([example.counts for example in self.examples], index)

    def figures(self) -> list[Figure]:
        """Draw each row."""
        figures = []
        for example in self.examples:
            drawings = example.build_drawings()
            widths = [IMAGE_SIZE[0], *(drawing.width for drawing in drawings[1:])]
            figure = combine_figures([[drawing.build_figure()] for drawing in drawings], widths)
            # The same for every row, so that the columns align whatever the image's shape.
            figure.layout.meta = {"export_width": sum(widths) / (1 - COLUMN_GAP * len(widths))}
            figures.append(figure)
        return figures

    def build_panels(self) -> list[list[Panel]]:
        """Return a row for each image."""
        if not self.examples:
            raise WorkbenchError(f"{self.caption} So there is no figure to save.")
        return [[figure] for figure in self.figures()]

    def render_static(self) -> list[StaticPart]:
        """Return the rows and the caption."""
        return [*self.figures(), markup.render_note(self.caption)]


def plot_qualitative(
    run: SourceLike | Analysis,
    *other_runs: SourceLike,
    images: str | Sequence[str] | None = None,
    select: str = "helped",
    count: int = 3,
    unannotated: bool = False,
    **controls: Any,
) -> QualitativeFigure:
    """Draw images with their boxes, beside the ground-truth, baseline and debiased graphs.

    A row has at most six objects, and those of the gained and lost relations come first.

    Args:
        run: The baseline's run or stored predictions; or an `Analysis`, with its controls.
        *other_runs: The debiased side, if it is another run or other predictions.
        images: The ids of the images to draw. They replace `select` and `count`.
        select: "helped" or "hurt" for the images with the largest net gain or loss of true
            relations in the top K, or "zero-shot" for the largest net gain of zero-shot ones.
        count: The maximum number of selected images.
        unannotated: Whether to draw the predictions on pairs without an annotated relation too.
        **controls: Arguments of `Analysis`, such as effect, nrf, tau, top (K), split and
            baseline. The default effect is TDE for one run that has it, and otherwise none.

    Raises:
        WorkbenchError: An argument is invalid, or the images have no annotated relations.
    """
    select = resolve_choice("selection", select, SELECTIONS)
    if isinstance(images, str | int):
        images = [str(images)]
    row_count = check_count("count", count) if images is None else len(images)
    if not 1 <= row_count <= MAX_IMAGES:
        raise WorkbenchError(f"A figure has from 1 to {MAX_IMAGES} images; got {row_count}.")
    if not isinstance(run, Analysis):
        if other_runs and not controls.get("effect"):
            controls["effect"] = "none"
        analysis = Analysis(run, *other_runs, **controls)
    elif other_runs:
        raise WorkbenchError("An Analysis already has its runs. Pass it without other runs.")
    else:
        analysis = run.choose(**controls)
    if not analysis.is_annotated:
        raise WorkbenchError(
            "These images have no annotated relations to compare with. To draw predictions alone, "
            "use wb.predict."
        )
    selection = "Chosen images"
    if images is None:
        images = _select_images(analysis, select, count)
        criterion = SELECTIONS[select].format(method=analysis.name)
        if not images:
            return QualitativeFigure([], f"There is no image {criterion.replace(' the most', '')}.")
        selection = f"The images {criterion}"
    examples = [_build_example(analysis.choose(image=image), unannotated) for image in images]
    scope = "" if unannotated else " on annotated pairs"
    caption = (
        f"{selection} ({analysis.source.title}; from the top: "
        f"{', '.join(example.image for example in examples)}). The graphs show each side's top "
        f"{analysis.top} predictions{scope} among at most {MAX_NODES} objects. A hit matches the "
        "ground truth, and ★ marks a zero-shot triplet."
    )
    return QualitativeFigure(examples, caption)


def _select_images(analysis: Analysis, selection: str, count: int) -> list[str]:
    """Return the ids with the largest positive net change. Of equals, fewer boxes come first."""
    changes = analysis.dashboard().changes
    relations, targets = changes.debiased.relations, changes.ranking.matches.targets
    signs = -changes.signs if selection == "hurt" else changes.signs
    if selection == "zero-shot":
        signs = signs * relations["zero_shot"]
    net_changes = np.bincount(relations["image"], signs, len(targets))
    order = np.lexsort([targets.box_counts, -net_changes])[:count]
    return [targets.ids[index] for index in order if net_changes[index] > 0]


def _build_example(analysis: Analysis, show_unannotated: bool) -> Example:
    scene = analysis.scene(truth=True)
    truth = scene.graphs["truth"]
    if not len(truth.edges):
        raise WorkbenchError(f"Image {scene.image} has no annotated relation to compare with.")
    was_found, is_found = (
        (scene.outcome_tables[name]["outcome"] == FOUND).to_numpy() for name in SIDE_NAMES
    )
    order = np.lexsort([~is_found, was_found == is_found])
    boxes = _select_boxes(scene, order.tolist(), show_unannotated)
    baseline_title = analysis.baseline_name
    if baseline_title == "baseline":  # stored predictions keep their file's name
        source = analysis.sides[BASELINE].source
        baseline_title = "Baseline" if source.has_model else source.label
    titles = baseline_title, analysis.name
    predictions = [
        replace(scene.graphs[name], title=title)
        for name, title in zip(SIDE_NAMES, titles, strict=True)
    ]
    size = UNANNOTATED_GRAPH_SIZE if show_unannotated else GRAPH_SIZE
    graphs = build_excerpts(truth, predictions, boxes, size, show_unannotated)
    counts = {
        "relations": len(truth.edges),
        "gained": int((is_found & ~was_found).sum()),
        "lost": int((was_found & ~is_found).sum()),
    }
    return Example(scene.image, scene.background, graphs, counts)


def _select_boxes(scene: Scene, relation_order: list[int], show_unannotated: bool) -> list[int]:
    """Select at most MAX_NODES true boxes: both of each pair that fits, in order of priority."""
    truth = scene.graphs["truth"]
    pairs = truth.edges[ENDPOINT_COLUMNS].to_numpy()[relation_order].tolist()
    for name in SIDE_NAMES if show_unannotated else ():
        graph = scene.graphs[name]
        edges = graph.edges[graph.edges["status"] == UNANNOTATED]
        true_boxes = match_nodes(graph.objects, truth.objects, np.unique(pairs).tolist())
        pairs += true_boxes[edges[ENDPOINT_COLUMNS].to_numpy(int)].tolist()
    boxes: set[int] = set()
    for pair in pairs:
        if min(pair) >= 0 and len(boxes.union(pair)) <= MAX_NODES:
            boxes.update(pair)
    return sorted(boxes)
