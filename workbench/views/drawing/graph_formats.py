"""Conversion of a scene graph to networkx, and its JSON and GraphML writers."""

import re
from pathlib import Path

import networkx as nx
import pandas as pd

from workbench.common.files import write_atomically, write_json
from workbench.data.graphs import SceneGraphs

INVALID_XML_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def build_networkx_graph(
    title: str, objects: SceneGraphs, classes: tuple[str, ...], edges: pd.DataFrame
) -> nx.MultiDiGraph:
    """Build a node per box of one image and an edge per row, with its columns as attributes."""
    graph = nx.MultiDiGraph(image=objects.ids[0], title=title)
    for box, (x1, y1, x2, y2) in enumerate(objects.boxes.tolist()):
        label = classes[objects.labels[box]]
        score = float(objects.scores[box])
        graph.add_node(box, label=label, score=score, x1=x1, y1=y1, x2=x2, y2=y2)
    for key, attributes in enumerate(edges.to_dict("records")):
        subject = attributes.pop("subject")
        object_ = attributes.pop("object")
        graph.add_edges_from([(subject, object_, key, attributes)])
    return graph


def _write_json(graph: nx.MultiDiGraph, path: Path) -> None:
    write_json(path, nx.node_link_data(graph, edges="edges"))


def _write_graphml(graph: nx.MultiDiGraph, path: Path) -> None:
    """Write GraphML. Characters that XML cannot represent become U+FFFD, in `graph` too."""
    edge_attributes = [attributes for _, _, attributes in graph.edges(data=True)]
    for attributes in graph.graph, *graph.nodes.values(), *edge_attributes:
        for name, value in attributes.items():
            if isinstance(value, str):
                attributes[name] = INVALID_XML_CHARACTER.sub("\ufffd", value)
    with write_atomically(path) as temporary_path:
        nx.write_graphml(graph, temporary_path)


GRAPH_WRITERS = {"json": _write_json, "graphml": _write_graphml}
