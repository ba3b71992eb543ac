"""The what-if view: the predictions before and after edits to one image."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from workbench.common.errors import resolve_choice
from workbench.metrics.annotated_frame import AnnotatedFrame
from workbench.runs.edits import Edits
from workbench.views import markup
from workbench.views.analysis.causal import TOP_PREDICATE_COUNT
from workbench.views.analysis.image_evaluation import ImageEvaluation
from workbench.views.base import StaticPart, View
from workbench.views.drawing.edges import Pair
from workbench.views.drawing.image_overlay import (
    OVERLAY_WIDTH,
    ImageBackground,
    build_overlay_figure,
)
from workbench.views.drawing.layout import GRAPH_WIDTH
from workbench.views.drawing.shapes import combine_figures
from workbench.views.export.panels import Panel, TablePanel
from workbench.views.graph import Graph
from workbench.views.markup import Html
from workbench.views.theme import build_axis, build_figure, escape_plotly_text


@dataclass(frozen=True, eq=False, repr=False)
class WhatIf(View):
    """The effect of edits on one image's predictions.

    Attributes:
        background: The image's pixels.
        graphs: The graphs "before" and "after".
        sides: The evaluations "before" and "after".
        edits: The edits.
        pair: The box indices of the pair whose scores are plotted.
        notes: Remarks on how to read the result.
    """

    background: ImageBackground
    graphs: dict[str, Graph]
    sides: dict[str, ImageEvaluation]
    edits: Edits
    pair: Pair
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return f"WhatIf({self._describe_edits() or 'no edits'})"

    @property
    def file_stem(self) -> str:
        """The name of a downloaded file, without its suffix."""
        return f"what-if-{self.sides['before'].targets.ids[0]}"

    def graph(self, name: str = "after") -> Graph:
        """Return the graph "before" or "after"."""
        return self.graphs[resolve_choice("graph", name, self.graphs)]

    def _describe_edits(self) -> str:
        graph = self.graphs["before"]
        return ", ".join(self.edits.describe_edits(graph.box_names, graph.classes))

    def table(self) -> pd.DataFrame:
        """Return each pair's predicate and triplet score before and after, ranked as before."""
        box_names = np.array(self.graphs["before"].box_names, object)
        frames = []
        for name, side in self.sides.items():
            predictions = side.predictions
            predicate_names = np.array(side.origin.vocabulary.predicates)
            pair_names = list(box_names[predictions.pairs.T])
            index = pd.MultiIndex.from_arrays(pair_names, names=["subject", "object"])
            columns = {
                name: predicate_names[predictions.predicates],
                f"{name}_score": predictions.triplet_scores,
            }
            frames.append(pd.DataFrame(columns, index))
        return AnnotatedFrame(pd.concat(frames, axis=1).reset_index())

    def build_image_figure(self, movable_box: int | None = None) -> go.Figure:
        """Draw the image with the edited boxes. In a widget, `movable_box` can be dragged."""
        return build_overlay_figure(
            self.background, self.graphs["after"], self.pair, movable_box, self.edits.removed
        )

    def figure(self) -> go.Figure:
        """Draw the edited image beside the two graphs."""
        diagrams = [graph.figure(self.pair) for graph in self.graphs.values()]
        overlay = self.build_image_figure()
        return combine_figures([[overlay], diagrams], [OVERLAY_WIDTH, GRAPH_WIDTH])

    def scores(self) -> go.Figure:
        """Plot the scores of the pair's top predicates, before and after."""
        scores_by_side = {}
        for name, side in self.sides.items():
            row = side.find_row(self.pair)
            if row is not None:
                scores_by_side[name] = side.predictions.predicate_scores[row, 1:]
        max_scores = np.zeros(0)
        if scores_by_side:
            max_scores = np.max(list(scores_by_side.values()), axis=0)
        top_predicates = np.argsort(-max_scores, kind="stable")[:TOP_PREDICATE_COUNT]
        predicate_names = self.sides["before"].origin.vocabulary.predicates[1:]
        bars = [
            {
                "type": "bar",
                "orientation": "h",
                "name": name,
                "x": scores[top_predicates],
                "y": [escape_plotly_text(predicate_names[index]) for index in top_predicates],
                "hovertemplate": "%{y}: %{x:.3f}<extra></extra>",
            }
            for name, scores in scores_by_side.items()
        ]
        box_names = self.graphs["after"].box_names
        title = " → ".join(escape_plotly_text(box_names[box]) for box in self.pair)
        if "after" not in scores_by_side:
            is_removed = any(box in self.edits.removed for box in self.pair)
            reason = "zero effect" if self.sides["after"].zero_effect_note else "not proposed"
            title += f" ({'removed' if is_removed else reason})"
        return build_figure(
            bars,
            title,
            height=270,
            xaxis=build_axis("predicate score", rangemode="nonnegative"),
            yaxis={"type": "category", "autorange": "reversed"},
            showlegend=True,
        )

    def render_summary(self) -> Html:
        """Render the edits, the number of pairs whose predicate they change, and the notes."""
        if description := self._describe_edits():
            table = self.table().dropna()
            changed_count = (table["before"] != table["after"]).sum()
            result = f": {changed_count:,} of {len(table):,} pairs change their predicate."
            summary = markup.render_paragraph(
                markup.render_bold(description), result if len(table) else "."
            )
        else:
            summary = markup.render_paragraph("Nothing is edited yet.")
        return markup.join_html(summary, *map(markup.render_note, self.notes))

    def build_panels(self) -> list[list[Panel]]:
        """Return the description of the edits, the figure and the score chart."""
        caption = TablePanel(title=self._describe_edits() or "No edits", notes=self.notes)
        return [[caption], [self.figure()], [self.scores()]]

    def render_static(self) -> list[StaticPart]:
        """Return the summary, the figure and the score chart."""
        return [self.render_summary(), self.figure(), self.scores()]
