"""`Graph`: one scene graph as a figure, a table, a networkx graph or a file."""

from pathlib import Path

import networkx as nx
import pandas as pd

from workbench.common.files import PathLike
from workbench.common.outputs import stage_output_file
from workbench.metrics.annotated_frame import AnnotatedFrame
from workbench.views.base import StaticPart, View
from workbench.views.drawing.edges import Pair
from workbench.views.drawing.graph import GraphDiagram
from workbench.views.drawing.graph_formats import GRAPH_WRITERS, build_networkx_graph
from workbench.views.export.base import FIGURE_FORMATS, get_file_format
from workbench.views.tables.table import render_frame
from workbench.views.theme import Figure

FILE_FORMATS = ("json", "graphml", *FIGURE_FORMATS)


class Graph(GraphDiagram, View):
    """A scene graph that displays in a notebook and can be exported."""

    def __repr__(self) -> str:
        return f"Graph({self.title}: {len(self.box_names)} boxes, {len(self.edges)} relations)"

    def table(self) -> pd.DataFrame:
        """Return a row per edge, with the names of its subject and object."""
        name_columns = {
            role: [self.box_names[box] for box in self.edges[role]]
            for role in ("subject", "object")
        }
        return AnnotatedFrame(self.edges.assign(**name_columns))

    def figure(self, chosen: Pair | None = None) -> Figure:
        """Draw the graph, and highlight the subject and object box indices in `chosen`."""
        return self.build_drawing(chosen).build_figure()

    def render_static(self) -> list[StaticPart]:
        """Return the diagram and the edge table."""
        table = render_frame(self.table().set_index("subject"))
        return [self.figure().update_layout(width=self.layout.width), table]

    def to_networkx(self) -> nx.MultiDiGraph:
        """Return a node per box, with x1, y1, x2, y2 in image pixels, and an edge per relation."""
        return build_networkx_graph(self.title, self.objects, self.classes, self.edges)

    def save(self, path: PathLike) -> Path:
        """Write an .svg, .pdf, .png, .graphml or .json (networkx node-link) file."""
        file_format = get_file_format(path, FILE_FORMATS)
        if file_format in FIGURE_FORMATS:
            return super().save(path)
        with stage_output_file(path) as temporary_path:
            GRAPH_WRITERS[file_format](self.to_networkx(), temporary_path)
        return Path(path).expanduser()
