"""The node-link diagram of one scene graph."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from workbench.data.graphs import SceneGraphs
from workbench.views import colors
from workbench.views.drawing.edges import EDGE_STYLES, HIT, UNANNOTATED, Pair
from workbench.views.drawing.layout import (
    FOOTER_HEIGHT,
    HEADER_HEIGHT,
    MAX_RING_NODES,
    Layout,
)
from workbench.views.drawing.routing import estimate_half_size, route_edges
from workbench.views.drawing.shapes import Drawing, Label, Stroke

Edge = dict[Any, Any]  # a row of the edge table

SELECTION_COLOR = colors.add_opacity(colors.YELLOW, 0.6)
MAX_EDGES = 20  # more are unreadable


def get_highlight_colors(selected_pair: Pair | None) -> dict[int, str]:
    """Return the highlight color of the selected subject and object, by box index."""
    return dict(zip(selected_pair, colors.HIGHLIGHT_COLORS, strict=True)) if selected_pair else {}


@dataclass(frozen=True, eq=False, repr=False)
class GraphDiagram:
    """One image's scene graph with a node layout.

    Attributes:
        title: The text above the diagram.
        objects: The image's boxes and labels.
        classes: The class names.
        edges: The result of `build_edge_table`, best first, with the column "status".
        layout: The position of each box's node.
        has_proposals: Whether the model proposed any pair, before the threshold.
        empty_message: Replaces the default explanation of a graph without edges.
    """

    title: str
    objects: SceneGraphs
    classes: tuple[str, ...]
    edges: pd.DataFrame
    layout: Layout
    has_proposals: bool = True
    empty_message: str = ""

    @cached_property
    def box_names(self) -> list[str]:
        """The class name and index of each box, such as "horse 1"."""
        labels = enumerate(self.objects.labels)
        return [f"{self.classes[label]} {self.get_box_number(box)}" for box, label in labels]

    def get_box_number(self, box: int) -> int:
        """Return the number in the name of the box with the index `box`."""
        return box

    @cached_property
    def drawn_edges(self) -> list[Edge]:
        """At most MAX_EDGES edges: hits, then other annotated pairs, then the rest by rank."""
        edges = self.edges.to_dict("records")
        edges.sort(key=lambda edge: (edge["status"] != HIT, edge["status"] == UNANNOTATED))
        return edges[:MAX_EDGES]

    @property
    def connected_boxes(self) -> set[int]:
        """The indices of the subjects and objects of the drawn edges."""
        return {edge[role] for edge in self.drawn_edges for role in ("subject", "object")}

    def build_drawing(self, selected_pair: Pair | None = None) -> Drawing:
        """Draw the graph, and highlight the nodes and edges of `selected_pair`."""
        drawing = Drawing(self.layout.width, self.layout.height)
        highlights = get_highlight_colors(selected_pair)
        boxes = list(range(len(self.box_names)))
        if len(boxes) > MAX_RING_NODES:
            boxes = sorted(self.connected_boxes | set(highlights))
        node_texts = {box: self._format_short_name(box) for box in boxes}
        unlabelled_count = self._draw_edges(drawing, node_texts, selected_pair)
        self._draw_nodes(drawing, node_texts, highlights)
        self._draw_header(drawing, len(node_texts), unlabelled_count)
        self._draw_legend(drawing)
        return drawing

    def _draw_edges(
        self, drawing: Drawing, node_texts: dict[int, str], selected_pair: Pair | None
    ) -> int:
        """Add the edges, and return the number of edges whose label did not fit."""
        labelled_pairs = [
            (edge["subject"], edge["object"], _format_edge_label(edge)) for edge in self.drawn_edges
        ]
        routes = route_edges(self.layout, node_texts, labelled_pairs)
        for edge, route in zip(self.drawn_edges, routes, strict=True):
            color, dash, width, fill = EDGE_STYLES[edge["status"]]
            key = f"{edge['subject']} {edge['object']}"
            hover = self._format_hover_text(edge)
            if (edge["subject"], edge["object"]) == selected_pair:
                highlight = Stroke(route.points, SELECTION_COLOR, 9, has_arrowhead=False)
                drawing.strokes.insert(0, highlight)
            drawing.strokes.append(Stroke(route.points, color, width, dash, key=key, hover=hover))
            if route.label_position is not None:
                text = _format_edge_label(edge)
                drawing.labels.append(
                    Label(
                        route.label_position, text, fill, colors.DARK, color, key=key, hover=hover
                    )
                )
        return sum(route.label_position is None for route in routes)

    def _draw_nodes(
        self, drawing: Drawing, node_texts: dict[int, str], highlights: dict[int, str]
    ) -> None:
        connected_boxes = self.connected_boxes
        for box, text in node_texts.items():
            position = self.layout.positions[box]
            if box in highlights or box in connected_boxes:
                fill = highlights.get(box, colors.DARK)
                text_color = colors.DARK if box in highlights else colors.WHITE
                hover = self.box_names[box]
                label = Label(position, text, fill, text_color, colors.GRAY, hover=hover)
            else:
                label = Label(position, text, text_color=colors.GRAY)
            drawing.labels.append(label)

    def _draw_header(self, drawing: Drawing, node_count: int, unlabelled_count: int) -> None:
        """Add the title, the counts of what is omitted, and a message for an empty graph."""
        box_count = len(self.box_names)
        notes = self._list_omissions(node_count)
        if unlabelled_count:
            notes.append(f"{unlabelled_count} unlabelled")
        drawing.labels += [
            Label((5, HEADER_HEIGHT / 2), self.title, size=12, is_bold=True, anchor="left"),
            Label(
                (drawing.width - 5, HEADER_HEIGHT / 2), ", ".join(notes), size=10, anchor="right"
            ),
        ]
        if len(self.edges):
            return
        if self.empty_message:
            message = self.empty_message
        elif box_count < 2:
            message = "There is no pair of boxes."
        elif self.has_proposals:
            message = "No pair clears the threshold."
        else:
            message = "No pair is proposed."
        drawing.labels.append(Label((drawing.width / 2, drawing.height / 2), message, size=13))

    def _list_omissions(self, node_count: int) -> list[str]:
        notes = []
        if node_count < len(self.box_names):
            notes.append(f"{node_count} of {len(self.box_names)} boxes")
        if len(self.drawn_edges) < len(self.edges):
            notes.append(f"{len(self.drawn_edges)} of {len(self.edges)} edges")
        return notes

    def _draw_legend(self, drawing: Drawing) -> None:
        """Add the counts of the edges of each status, and of the changed and zero-shot edges."""
        x = 5.0
        y = drawing.height - FOOTER_HEIGHT / 2
        for status, style in EDGE_STYLES.items():
            if count := (self.edges["status"] == status).sum():
                text = f"{count} {status}"
                drawing.labels.append(
                    Label((x, y), text, style.fill, colors.DARK, style.color, 10, anchor="left")
                )
                x += 1.8 * estimate_half_size(text)[0] + 5
        entries = []
        for column, template in ("changed", "Δ {} changed"), ("zero_shot", "★ {} zero-shot"):
            if column in self.edges and (count := self.edges[column].sum()):
                entries.append(template.format(count))
        legend = "   ".join(entries)
        if x + 1.5 * estimate_half_size(legend)[0] < drawing.width:
            drawing.labels.append(Label((drawing.width - 5, y), legend, size=10, anchor="right"))

    def _format_short_name(self, box: int) -> str:
        name = self._truncate_name(self.classes[self.objects.labels[box]])
        return f"{name} {self.get_box_number(box)}"

    def _truncate_name(self, name: str) -> str:
        max_length = 13 if len(self.box_names) <= MAX_RING_NODES else 11
        return name[: max_length - 1] + "…" if len(name) > max_length else name

    def _format_hover_text(self, edge: Edge) -> str:
        subject = self.box_names[edge["subject"]]
        object_ = self.box_names[edge["object"]]
        lines = [f"{subject} → {edge['predicate']} → {object_}"]
        if "rank" in edge:
            details = f"{edge['status']}, rank {edge['rank']}, score {edge['score']:.2g}"
            if "background" in edge:
                details += f", background {edge['background']:.4f}"
            lines.append(details)
        if "otherwise" in edge:
            lines.append(f"in the other graph: {edge['otherwise']}")
        return "\n".join(lines)


def _format_edge_label(edge: Edge) -> str:
    prefix = "Δ " if edge.get("changed") else ""
    suffix = " ★" if edge["zero_shot"] else ""
    return f"{prefix}{edge['predicate']}{suffix}"
