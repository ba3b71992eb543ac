"""A few objects of a scene graph, at positions that the graphs of one image share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from workbench.common.boxes import compute_iou
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.metrics.matching import MIN_IOU
from workbench.views.drawing.edges import HIT, UNANNOTATED
from workbench.views.drawing.graph import GraphDiagram
from workbench.views.drawing.layout import compute_layout

ENDPOINT_COLUMNS = ["subject", "object"]


@dataclass(frozen=True, eq=False, repr=False)
class GraphExcerpt(GraphDiagram):
    """A diagram of some of a graph's edges, whose nodes are numbered only if classes repeat.

    Attributes:
        total_edge_count: The number of edges of the whole graph.
    """

    total_edge_count: int = 0

    @cached_property
    def box_names(self) -> list[str]:
        """The class name of each box, with its number if another box has that class."""
        names = [self.classes[label] for label in self.objects.labels]
        return [
            f"{name} {box}" if names.count(name) > 1 else name for box, name in enumerate(names)
        ]

    def _format_short_name(self, box: int) -> str:
        class_name = self.classes[self.objects.labels[box]]
        return self._truncate_name(class_name) + self.box_names[box].removeprefix(class_name)

    def _list_omissions(self, node_count: int) -> list[str]:
        drawn_count = len(self.drawn_edges)
        is_complete = drawn_count == self.total_edge_count
        return [] if is_complete else [f"{drawn_count} of {self.total_edge_count} edges"]


def match_nodes(
    objects: SceneGraphs, targets: SceneGraphs, preferred_boxes: Sequence[int]
) -> Array:
    """Return for each box of `objects` the index of a box of `targets`, or -1 below MIN_IOU.

    A box of the same class has priority. Among those, one of `preferred_boxes` has priority, since
    annotations often repeat an object, and a prediction on either copy is correct.
    """
    ious = compute_iou(objects.boxes[:, None], targets.boxes[None])
    has_same_class = objects.labels[:, None] == targets.labels[None]
    is_preferred = np.isin(np.arange(len(targets.boxes)), preferred_boxes)
    priorities = (ious + has_same_class * (2 + is_preferred)) * (ious >= MIN_IOU)
    return np.where(priorities.any(1), priorities.argmax(1), -1)


def build_excerpts(
    truth: GraphDiagram,
    predictions: Sequence[GraphDiagram],
    boxes: Sequence[int],
    size: tuple[int, int],
    show_unannotated: bool,
) -> list[GraphExcerpt]:
    """Restrict an image's graphs to the same objects, and give them one layout.

    Args:
        truth: The ground-truth graph.
        predictions: Predicted graphs. Under SGDet, their boxes are matched with the true ones.
        boxes: The indices of the true boxes to draw.
        size: The width and height of each diagram, in screen pixels.
        show_unannotated: Whether to keep the predictions on pairs without an annotated relation.

    Returns:
        The excerpt of `truth`, followed by that of each of `predictions`.
    """
    node_by_box = np.full(len(truth.objects.boxes) + 1, -1)  # the last entry is for the index -1
    node_by_box[list(boxes)] = np.arange(len(boxes))
    true_boxes, true_labels = truth.objects.boxes[list(boxes)], truth.objects.labels[list(boxes)]
    edge_tables = [_renumber_edges(truth.edges, node_by_box)]
    node_labels = [true_labels]
    for graph in predictions:
        edges = graph.edges.sort_values("status", key=lambda status: status != HIT, kind="stable")
        if not show_unannotated:
            edges = edges[edges["status"] != UNANNOTATED]
        nodes = node_by_box[match_nodes(graph.objects, truth.objects, boxes)]
        renumbered = _renumber_edges(edges, nodes)
        edge_tables.append(renumbered)
        # A node has the predicted class of the box that its first edge uses.
        labels = true_labels.copy()
        for box in edges.loc[renumbered.index, ENDPOINT_COLUMNS].to_numpy().flatten()[::-1]:
            labels[nodes[box]] = graph.objects.labels[box]
        node_labels.append(labels)

    edge_weights = np.zeros((len(boxes), len(boxes)))
    for edges in edge_tables:
        edge_weights[edges["subject"], edges["object"]] = 1
    layout = compute_layout(true_boxes, edge_weights).resize(*size)
    return [
        GraphExcerpt(
            graph.title,
            SceneGraphs.single(truth.objects.ids[0], true_boxes, labels),
            graph.classes,
            edges.drop(columns="changed", errors="ignore").reset_index(drop=True),
            layout,
            empty_message="No relation",
            total_edge_count=len(graph.edges),
        )
        for graph, edges, labels in zip(
            [truth, *predictions], edge_tables, node_labels, strict=True
        )
    ]


def _renumber_edges(edges: pd.DataFrame, node_by_box: Array) -> pd.DataFrame:
    """Replace box indices by node indices, and drop the edges that then repeat or lack a node."""
    columns = {name: node_by_box[edges[name].to_numpy(int)] for name in ENDPOINT_COLUMNS}
    renumbered = edges.assign(**columns)
    has_nodes = (renumbered[ENDPOINT_COLUMNS] >= 0).all(axis=1)
    return renumbered[has_nodes].drop_duplicates([*ENDPOINT_COLUMNS, "predicate"])
