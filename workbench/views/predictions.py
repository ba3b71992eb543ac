"""`predict` and its results: scene graphs of images, for a notebook and as files."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import resources
from itertools import chain, islice
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from workbench.common.devices import Device
from workbench.common.errors import WorkbenchError
from workbench.common.files import PathLike, resolve_path
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.outputs import check_output_paths, stage_output_file
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.data.images.files import IMAGE_SUFFIXES
from workbench.data.vocabulary import Vocabulary
from workbench.decision.decision import Decision, check_decisions
from workbench.decision.effects import format_effect_name
from workbench.decision.formats.json_format import write_predictions
from workbench.decision.predictions import Predictions
from workbench.metrics.zero_shot import ZeroShot
from workbench.runs.calibration import CANDIDATE_PAIR_COUNT, find_calibration
from workbench.runs.displayed_graph import DisplayedGraph, GraphFilter
from workbench.runs.image_inputs import ImageInputs
from workbench.runs.inference import ImageInference, open_run
from workbench.runs.input_protection import check_prediction_outputs
from workbench.runs.run import DEFAULT_DECISION, Run
from workbench.runs.storage.checkpoints import SHIPPED_MODEL_PATH
from workbench.runs.user_boxes import BoxesLike
from workbench.views import markup
from workbench.views.base import StaticPart, View
from workbench.views.drawing.causal_graph import EFFECT_DESCRIPTIONS
from workbench.views.drawing.edges import PREDICTED, PredictionOrigin, build_edge_table
from workbench.views.drawing.graph import MAX_EDGES
from workbench.views.drawing.image_overlay import (
    OVERLAY_WIDTH,
    ImageBackground,
    build_overlay_drawing,
    build_overlay_figure,
)
from workbench.views.drawing.layout import GRAPH_WIDTH, MAX_RING_NODES, Layout, compute_layout
from workbench.views.drawing.shapes import combine_figures
from workbench.views.export.base import FIGURE_FORMATS, get_file_format
from workbench.views.export.panels import Panel
from workbench.views.graph import Graph
from workbench.views.markup import Html
from workbench.views.sources.runs import get_known_zero_shot
from workbench.views.tables.published_results import TASK_NAMES, format_model_name
from workbench.views.tables.table import render_frame
from workbench.views.theme import Figure

# Both apply unless the decision has a `top`.
DEFAULT_PAIR_COUNT = 100
DEFAULT_DRAWN_COUNT = 10
MAX_DISPLAYED_IMAGES = 4  # in a notebook
MAX_TITLE_LENGTH = 48
EXPORT_OVERLAY_SIZE = 540, 460  # in screen pixels
HTML_DPI = 144
OMITTED_MESSAGE = "No pair clears the threshold."  # also where the weak boxes are not drawn
SINGLE_IMAGE_FORMATS = (*FIGURE_FORMATS, "graphml")
PAGE_CSS = f"body {{ font-family: {markup.FONT_FAMILY}; max-width: 1120px; margin: 1em auto }}"


def predict(
    *photos: ImageInputs,
    checkpoint: Run | PathLike = SHIPPED_MODEL_PATH,
    decision: Decision = DEFAULT_DECISION,
    boxes: BoxesLike | None = None,
    categories: PathLike | None = None,
    task: str | None = None,
    frame_interval: float | None = None,
    unfiltered: bool = False,
    device: Device = None,
    **settings: Any,
) -> "PredictedImages":
    """Predict the scene graphs of images and of video frames.

    Args:
        *photos: Image files, directories of them, video files, PIL images, arrays, tensors, or
            lists of these. An array or tensor is RGB, as uint8 or as floats from 0 to 1, with the
            channels first or last. It is a batch if it has four dimensions.
        checkpoint: A run or its path. The default is the shipped model.
        decision: How logits become predictions. Without a `top`, each image keeps 100 pairs.
        boxes: Boxes to use instead of a detector: a file, or the content of a JSON file.
        categories: The COCO file that names the category ids of `boxes`.
        task: "predcls", "sgcls" or "sgdet". By default it follows from `boxes`.
        frame_interval: The seconds between a video's sampled frames: 1 by default, 0 for all.
        unfiltered: Whether figures, pages and tables show the raw ranking, with its duplicate
            boxes, inverse relations and weak relations.
        device: Where the model runs, as for `Run`.
        **settings: Setting overrides, as for `Run`.

    Returns:
        A lazy sequence of the images' predictions.
    """
    run = open_run(checkpoint, device, **settings)
    inference = ImageInference(run, photos, boxes, categories, task, frame_interval)
    input_paths = [path for path in (boxes, categories) if isinstance(path, str | os.PathLike)]
    return PredictedImages(
        inference.run,
        inference.images,
        inference.task,
        decision,
        inference.predict,
        inference.read_errors,
        input_paths,
        warnings=inference.run.check_model(),
        unfiltered=unfiltered,
    )


def sample_photo() -> Path:
    """Return the path of a sample image: the US Navy's public-domain portrait of Grace Hopper."""
    return Path(str(resources.files("matplotlib") / "mpl-data/sample_data/grace_hopper.jpg"))


@dataclass(frozen=True, eq=False, repr=False)
class Subgraph(Graph):
    """A graph of some of an image's boxes, whose names keep their indices among all of them."""

    box_indices: Array = field(kw_only=True)

    def get_box_number(self, box: int) -> int:
        """Return the index of `box` in the image's predictions."""
        return int(self.box_indices[box])


@dataclass(frozen=True, eq=False, repr=False)
class PredictedImage(View):
    """The predictions of one image.

    Attributes:
        origin: The provider of the vocabulary and the zero-shot test.
        predictions: All boxes and the ranked pairs, as JSON and graph exports hold them.
        displayed: The part of the predictions that tables and figures show.
        drawn_count: The maximum number of relations in a figure.
        is_filtered: Whether a threshold was applied to `displayed`.
    """

    origin: PredictionOrigin
    predictions: Predictions
    displayed: DisplayedGraph
    drawn_count: int
    is_filtered: bool

    def __repr__(self) -> str:
        return repr(self._displayed_graph)

    @property
    def id(self) -> str:
        """The image id."""
        return self.predictions.objects.ids[0]

    @cached_property
    def _full_graph(self) -> Graph:
        return self._build_graph(DisplayedGraph.from_predictions(self.predictions))

    @cached_property
    def _displayed_graph(self) -> Graph:
        return self._build_graph(self.displayed)

    def _build_graph(self, displayed: DisplayedGraph) -> Graph:
        predictions, scores, box_indices = displayed
        image = predictions.objects
        columns = (values[box_indices] for values in (image.boxes, image.labels, image.scores))
        objects = image.replace_boxes([len(box_indices)], *columns)
        pairs = np.searchsorted(box_indices, predictions.pairs)
        graphs = replace(objects, relations=np.column_stack([pairs, predictions.predicates]))
        edges = build_edge_table(self.origin, graphs).assign(
            rank=np.arange(len(pairs)) + 1, score=scores, status=PREDICTED
        )
        title = self.id
        if len(title) > MAX_TITLE_LENGTH:
            title = "…" + title[1 - MAX_TITLE_LENGTH :]
        classes = self.origin.vocabulary.classes
        layout = _compute_layout(objects.boxes, pairs[: min(self.drawn_count, MAX_EDGES)])
        message = OMITTED_MESSAGE if self.is_filtered and len(image.boxes) > 1 else ""
        return Subgraph(
            title,
            objects,
            classes,
            edges,
            layout,
            self.is_filtered,
            message,
            box_indices=box_indices,
        )

    @cached_property
    def _drawn_graph(self) -> Graph:
        return replace(self._displayed_graph, edges=self._displayed_graph.edges[: self.drawn_count])

    @cached_property
    def _background(self) -> ImageBackground:
        return ImageBackground.from_image(self.predictions.objects)

    def table(self) -> pd.DataFrame:
        """Return a row per displayed relation, indexed by rank."""
        columns = ["subject", "predicate", "object", "score", "zero_shot"]
        return self._displayed_graph.table().set_index("rank")[columns]

    def to_networkx(self) -> nx.MultiDiGraph:
        """Return all of `predictions`: a node per box, in image pixels, and an edge per pair."""
        return self._full_graph.to_networkx()

    def figure(self) -> Figure:
        """Draw the image with its boxes, beside the scene graph."""
        overlay = build_overlay_figure(self._background, self._drawn_graph)
        diagram = self._drawn_graph.figure()
        return combine_figures([[overlay], [diagram]], [OVERLAY_WIDTH, GRAPH_WIDTH])

    def render_static(self) -> list[StaticPart]:
        """Return the figure and the table of the drawn relations."""
        return [self.figure(), self._render_table()]

    def _render_table(self) -> Html:
        table = self.table()[: self.drawn_count].drop(columns="zero_shot")
        return render_frame(table.assign(score=[f"{score:.2g}" for score in table["score"]]))

    def render_html(self) -> Html:
        """Render a self-contained HTML fragment without scripts."""
        uri = markup.encode_data_uri(self.render_file("jpeg", HTML_DPI), "jpeg")
        image = f'<img src="{uri}" alt="The image and its scene graph" style="width:100%">'
        return Html(f"<h2>{markup.escape_text(self.id)}</h2>{image}{self._render_table()}")

    def save(self, path: PathLike) -> Path:
        """Write an .svg, .pdf, .png or .graphml file, and return its path."""
        if get_file_format(path, SINGLE_IMAGE_FORMATS) == "graphml":
            return self._full_graph.save(path)
        return super().save(path)

    def build_panels(self) -> list[list[Panel]]:
        """Return the image with its boxes, beside the scene graph."""
        graph = self._drawn_graph
        overlay = build_overlay_drawing(self._background, graph, max_size=EXPORT_OVERLAY_SIZE)
        return [[overlay.build_figure(), graph.figure()]]


@dataclass(frozen=True, eq=False, repr=False)
class PredictedImages(View):
    """A sequence of `PredictedImage`, indexed by position or id. The model runs on each access.

    Attributes:
        run: The model.
        images: The input images.
        task: "predcls", "sgcls" or "sgdet".
        decision: How logits become predictions.
        predict: Yields batches of predictions for some of `images`.
        unreadable: The error message of each image that could not be read so far, by id.
        input_paths: Input files other than the images and the run, which `save` never replaces.
        keep_all_pairs: Whether to keep every pair by default, as A@K needs on annotated boxes.
        warnings: Caveats, which a JSON file stores.
        unfiltered: Whether figures, pages and tables show the raw ranking.
    """

    run: Run
    images: SceneGraphs
    task: str
    decision: Decision
    predict: Callable[[SceneGraphs, Decision], Iterator[Predictions]]
    unreadable: dict[str, str] = field(default_factory=dict)
    input_paths: Sequence[PathLike] = ()
    keep_all_pairs: bool = False
    warnings: Sequence[str] = ()
    unfiltered: bool = False

    def __post_init__(self) -> None:
        check_decisions([self.decision])
        self.decision.get_required_branches(self.run.model.fusion)  # rejects an unsupported effect

    def __repr__(self) -> str:
        return f"Predicted({len(self):,} images, {self.task}, {self.decision.format_name()})"

    def __len__(self) -> int:
        return len(self.images)

    def __iter__(self) -> Iterator[PredictedImage]:
        return self._iterate_images(self.images)

    def __getitem__(self, key: int | str) -> PredictedImage:
        [image] = self._iterate_images(self.images[key])
        return image

    @property
    def vocabulary(self) -> Vocabulary:
        """The model's class and predicate names."""
        return self.run.vocabulary

    @property
    def zero_shot(self) -> ZeroShot:
        """The test for triplets that were not seen in training."""
        return get_known_zero_shot(self.run)

    @property
    def description(self) -> str:
        """The model, its run, the task, the decision and the meaning of scores, as sentences."""
        run, decision = self.run, self.decision
        source = "the shipped model" if run.path == SHIPPED_MODEL_PATH else run.path.name
        effect = "none"
        if decision.effect != "none":
            effect_description = EFFECT_DESCRIPTIONS.get(decision.effect, "a registered rule")
            effect = f"{format_effect_name(decision.effect)} ({effect_description})"
        return (
            f"Model: {format_model_name(run.model_name)} ({source}). "
            f"Task: {TASK_NAMES[self.task]}. Effect: {effect}. "
            f"Method: {decision.format_name(run.settings.training_label)}."
            + (f" {self._graph_filter.describe_scores()}" if self._graph_filter else "")
        )

    @cached_property
    def _graph_filter(self) -> GraphFilter | None:
        if self.unfiltered:
            return None
        calibration = find_calibration(self.run, self.task, self.decision)
        return GraphFilter(self.task, self.vocabulary.classes, calibration)

    @property
    def _pair_count(self) -> int | None:
        return self.decision.top or (None if self.keep_all_pairs else DEFAULT_PAIR_COUNT)

    def _iterate_images(self, images: SceneGraphs) -> Iterator[PredictedImage]:
        top, graph_filter = self._pair_count, self._graph_filter
        drawn_count = self.decision.top or DEFAULT_DRAWN_COUNT
        is_filtered = self.decision.nrf is not None or graph_filter is not None
        # `top` limits the relations that remain after filtering.
        decision = replace(self.decision, top=top and max(top, CANDIDATE_PAIR_COUNT))
        for candidates in chain.from_iterable(self.predict(images, decision)):
            predictions = candidates.filter_pairs(top=top)
            displayed = (
                graph_filter(candidates, top)
                if graph_filter
                else DisplayedGraph.from_predictions(predictions)
            )
            yield PredictedImage(self, predictions, displayed, drawn_count, is_filtered)

    def render_static(self) -> list[StaticPart]:
        """Return the figures and tables of the first few images."""
        parts: list[StaticPart] = []
        for image in islice(self, MAX_DISPLAYED_IMAGES):
            parts += image.render_static()
        if len(self) > MAX_DISPLAYED_IMAGES:
            parts.append(markup.render_note(f"And {len(self) - MAX_DISPLAYED_IMAGES:,} more."))
        return [*parts, markup.render_note(self.description)]

    def save(self, path: PathLike) -> list[Path]:  # type: ignore[override]
        """Write the predictions. A file that the user wrote or edited is never replaced.

        Args:
            path: The output file. The suffixes .html, .svg, .pdf, .png and .graphml select those
                formats, and any other gives JSON. The last four hold one image each, so with
                several images, graph.svg becomes graph-<id>.svg.

        Returns:
            The paths of the written files.
        """
        path = Path(path).expanduser()
        suffix = path.suffix.lower()
        is_single_image_format = suffix.removeprefix(".") in SINGLE_IMAGE_FORMATS
        if not is_single_image_format and suffix in IMAGE_SUFFIXES:
            raise WorkbenchError(
                f"{path}: {suffix} is not supported. A figure can be .svg, .pdf, .png, .html or "
                ".graphml."
            )
        if is_single_image_format and len(self) > 1:
            output_paths = _create_output_paths(path, self.images.ids)
        else:
            output_paths = {self.images.ids[0]: path}
        check_prediction_outputs(output_paths.values(), self.run, self.images, self.input_paths)
        if is_single_image_format:
            names = [output_path.name for output_path in output_paths.values()]
            check_output_paths(resolve_path(path.parent), names)
            return [image.save(output_paths[image.id]) for image in self]
        with stage_output_file(path) as temporary_path:
            if suffix in (".html", ".htm"):
                self._write_html(temporary_path)
            else:
                self._write_json(temporary_path)
        return [path]

    def _write_html(self, path: Path) -> None:
        with path.open("w", encoding="utf-8") as file:
            file.write(markup.render_page_head("Scene graphs", PAGE_CSS))
            file.write(f"<h1>Scene graphs</h1>{markup.render_paragraph(self.description)}\n")
            file.writelines(map(markup.render_note, self.warnings))
            file.writelines(f"{image.render_html()}\n" for image in self)

    def _write_json(self, path: Path) -> None:
        write_predictions(
            path,
            self.predict(self.images, replace(self.decision, top=self._pair_count)),
            self.vocabulary,
            self.task,
            self.decision.effect,
            self.decision.format_name(self.run.settings.training_label),
            warnings=self.warnings,
        )


def _compute_layout(boxes: Array, pairs: Array) -> Layout:
    # Of many boxes, only those with an edge are drawn, so only they are laid out.
    nodes = np.unique(pairs) if len(boxes) > MAX_RING_NODES else np.arange(len(boxes))
    edge_weights = np.zeros((len(boxes), len(boxes)))
    edge_weights[*pairs.T] = 1
    node_grid = np.ix_(nodes, nodes)
    layout = compute_layout(boxes[nodes], edge_weights[node_grid])
    positions = np.zeros((len(boxes), 2))
    positions[nodes] = layout.positions
    return Layout(positions, layout.height)


def _create_output_paths(path: Path, image_ids: Iterable[str]) -> dict[str, Path]:
    """Derive a distinct file name per id. Ids may be paths, and may differ only in letter case."""
    paths = {}
    used_names = set()
    for image_id in image_ids:
        name = re.sub(r"[^\w.-]+", "_", image_id)[-100:]
        if name.casefold() in used_names:
            name += f"-{compute_fingerprint(image_id)[:8]}"
        used_names.add(name.casefold())
        paths[image_id] = path.with_name(f"{path.stem}-{name}{path.suffix}")
    return paths
