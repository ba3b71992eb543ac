"""The scene view: one image's baseline and debiased graphs, and the reason for each miss."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd
import plotly.graph_objects as go

from workbench.common.errors import resolve_choice
from workbench.metrics.ranking import FOUND, RANKED_TOO_LOW, WRONG_PREDICATE
from workbench.views import markup
from workbench.views.analysis.image_evaluation import ImageEvaluation, match_boxes
from workbench.views.base import StaticPart, View
from workbench.views.drawing.edges import EDGE_STYLES, HIT, UNANNOTATED, Pair
from workbench.views.drawing.graph import Edge
from workbench.views.drawing.image_overlay import (
    OVERLAY_WIDTH,
    ImageBackground,
    build_overlay_figure,
)
from workbench.views.drawing.layout import GRAPH_WIDTH
from workbench.views.drawing.shapes import combine_figures
from workbench.views.graph import Graph
from workbench.views.markup import Html
from workbench.views.tables.renderers import render_html_table


class PairSelection(NamedTuple):
    """Two box indices in the named graph. Under SGDet, each graph has different boxes."""

    graph: str
    subject: int
    object: int


@dataclass(frozen=True, eq=False, repr=False)
class Scene(View):
    """The scene graphs of one image.

    Attributes:
        image: The image id.
        caption: The description of the image.
        background: The image's pixels.
        graphs: "baseline", "debiased" and, for an annotated image, "truth".
        sides: The evaluations of "baseline" and "debiased".
        show_ground_truth: Whether `figure` includes the graph "truth".
        requested_selection: The pair to highlight, or None for `default_selection`.
    """

    image: str
    caption: str
    background: ImageBackground
    graphs: dict[str, Graph]
    sides: dict[str, ImageEvaluation]
    show_ground_truth: bool = False
    requested_selection: PairSelection | None = None

    def __repr__(self) -> str:
        return f"Scene({self.caption})"

    @property
    def file_stem(self) -> str:
        """The name of a downloaded file, without its suffix."""
        return f"scene-{self.image}"

    @property
    def notes(self) -> list[str]:
        """For each side whose effect is zero, the reason."""
        notes = dict.fromkeys(side.zero_effect_note for side in self.sides.values())
        return [note for note in notes if note]

    def graph(self, name: str = "debiased") -> Graph:
        """Return the graph "baseline", "debiased" or "truth"."""
        return self.graphs[resolve_choice("graph", name, self.graphs)]

    @cached_property
    def outcome_tables(self) -> dict[str, pd.DataFrame]:
        """The outcome of each ground-truth relation, by side."""
        return {name: side.build_outcome_table() for name, side in self.sides.items()}

    def table(self) -> pd.DataFrame:
        """Return a row per ground-truth relation, with "found" or the miss's reason for each side.

        For an image without annotations, return the edges of the debiased graph.
        """
        if "truth" not in self.graphs:
            return self.graph().table()
        tables = [self.graphs["truth"].table().drop(columns="status")]
        for name, outcomes in self.outcome_tables.items():
            tables.append(outcomes.add_prefix(f"{name}_").rename(columns={f"{name}_outcome": name}))
        return pd.concat(tables, axis=1)

    @cached_property
    def default_selection(self) -> PairSelection | None:
        """A relation that debiasing gains, else one it loses or keeps, else the top prediction."""
        if "truth" in self.graphs:
            baseline_outcomes = self.outcome_tables["baseline"]["outcome"]
            was_found = baseline_outcomes == FOUND
            is_found = self.outcome_tables["debiased"]["outcome"] == FOUND
            is_corrected = is_found & (baseline_outcomes == WRONG_PREDICATE)
            for mask in is_corrected, is_found & ~was_found, was_found & ~is_found, is_found:
                for edge in self.graphs["truth"].edges[mask].to_dict("records"):
                    selection = PairSelection("truth", edge["subject"], edge["object"])
                    if pair := self.resolve_pair(selection):
                        return PairSelection("debiased", *pair)
        pairs = self.sides["debiased"].predictions.pairs
        return PairSelection("debiased", *pairs[0].tolist()) if len(pairs) else None

    @property
    def selection(self) -> PairSelection | None:
        """The highlighted pair."""
        return self.requested_selection or self.default_selection

    def find_pair(self, graph_name: str = "debiased") -> Pair | None:
        """Return the selection in a graph's boxes; else another pair; or None if it has none."""
        for selection in self.selection, self.default_selection:
            if pair := self.resolve_pair(selection, graph_name):
                return pair
        return (0, 1) if len(self.graph(graph_name).box_names) > 1 else None

    def resolve_pair(
        self, selection: PairSelection | None, graph_name: str = "debiased"
    ) -> Pair | None:
        """Return the indices of the selected boxes in a graph, or None if it lacks either."""
        if selection is None:
            return None
        boxes = self.graphs[selection.graph].objects.boxes
        matched_indices = match_boxes(boxes, self.graphs[graph_name].objects.boxes)
        subject, object_ = matched_indices[[selection.subject, selection.object]].tolist()
        if min(subject, object_) < 0 or subject == object_:
            return None
        return subject, object_

    def build_image_figure(self, selection: PairSelection | None = None) -> go.Figure:
        """Draw the image with the boxes of the selection's graph."""
        if selection is None:
            return build_overlay_figure(self.background, self.graphs["debiased"])
        pair = selection.subject, selection.object
        return build_overlay_figure(self.background, self.graphs[selection.graph], pair)

    def build_graph_figure(self, name: str, selection: PairSelection | None = None) -> go.Figure:
        """Draw the named graph, with the selection highlighted."""
        return self.graph(name).figure(self.resolve_pair(selection, name))

    def figure(self) -> go.Figure:
        """Draw the image beside the graphs."""
        names = self.graphs.keys() if self.show_ground_truth else self.sides.keys()
        diagrams = [self.build_graph_figure(name, self.selection) for name in names]
        overlay = self.build_image_figure(self.selection)
        return combine_figures([[overlay], diagrams], [OVERLAY_WIDTH, GRAPH_WIDTH])

    @property
    def listed_graph_name(self) -> str:
        """The name of the graph whose edges are the rows of `table`."""
        return "truth" if "truth" in self.graphs else "debiased"

    def render_relation_table(self, selection: PairSelection | None = None) -> Html:
        """Render `table` as HTML. A row's key is its two box indices in the listed graph."""
        graph = self.graphs[self.listed_graph_name]
        columns: list[list[Any]] = [
            [_render_triplet(edge) for edge in graph.table().to_dict("records")]
        ]
        if self.listed_graph_name == "truth":
            header = ["True relation", "Baseline", "Debiased"]
            for table in self.outcome_tables.values():
                cells = map(_render_outcome, table["outcome"], table["said"], table["rank"])
                columns.append(list(cells))
        else:
            header = ["Relation", "Score", "In the baseline"]
            columns.append([f"{score:.2g}" for score in graph.edges["score"]])
            columns.append(list(graph.edges["otherwise"]))
        pairs = graph.edges[["subject", "object"]].to_numpy()
        keys = [f"{subject} {object_}" for subject, object_ in pairs]
        pair = self.resolve_pair(selection, self.listed_graph_name)
        selected_keys = [f"{pair[0]} {pair[1]}"] if pair else []
        return render_html_table(header, zip(*columns, strict=True), keys, selected_keys)

    def render_static(self) -> list[StaticPart]:
        """Return the caption, the figure and the relation table."""
        caption = markup.join_html(
            markup.render_paragraph(self.caption), *map(markup.render_note, self.notes)
        )
        return [caption, self.figure(), self.render_relation_table()]


def _render_triplet(edge: Edge) -> Html:
    suffix = " ★" if edge["zero_shot"] else ""
    return markup.join_html(
        markup.render_nowrap(edge["subject"]),
        markup.render_bold(f" {edge['predicate']} "),
        markup.render_nowrap(edge["object"] + suffix),
    )


def _render_outcome(outcome: str, predicted_name: str, rank: int) -> Html:
    style = EDGE_STYLES.get(HIT if outcome == FOUND else outcome, EDGE_STYLES[UNANNOTATED])
    details = ""
    if outcome in (FOUND, RANKED_TOO_LOW):
        details = f"rank {rank}"
    elif outcome == WRONG_PREDICATE:
        details = f"“{predicted_name}”"
    return markup.join_html(markup.render_badge(outcome, style.fill), markup.render_note(details))
