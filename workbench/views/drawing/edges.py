"""The edge table of a scene graph, and the style of each edge status."""

from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import Vocabulary
from workbench.metrics.ranking import WRONG_PREDICATE
from workbench.metrics.zero_shot import ZeroShot
from workbench.views import colors

Pair = tuple[int, int]  # the box indices of a subject and an object

HIT = "hit"
WRONG_LABEL = "wrong label"
UNANNOTATED = "unannotated"
ANNOTATED = "annotated"
PREDICTED = "predicted"  # in an image without annotations


class EdgeStyle(NamedTuple):
    """The line and the label fill of an edge. The dash pattern is readable without color."""

    color: str
    dash: str
    width: float
    fill: str


EDGE_STYLES = {
    HIT: EdgeStyle(colors.GREEN, "solid", 2.4, colors.LIGHT_GREEN),
    WRONG_PREDICATE: EdgeStyle(colors.VERMILION, "dash", 1.8, "#FAD3B8"),
    WRONG_LABEL: EdgeStyle(colors.PURPLE, "dashdot", 1.8, "#F3D5E6"),
    UNANNOTATED: EdgeStyle(colors.GRAY, "dot", 1.3, colors.LIGHT_GRAY),
    ANNOTATED: EdgeStyle(colors.BLUE, "solid", 1.8, colors.LIGHT_BLUE),
    PREDICTED: EdgeStyle(colors.BLUE, "solid", 1.8, colors.LIGHT_BLUE),
}


class PredictionOrigin(Protocol):
    """The producer of some predictions, such as a `Run`."""

    @property
    def vocabulary(self) -> Vocabulary:
        """The names of the classes and predicates."""

    @property
    def zero_shot(self) -> ZeroShot:
        """The test for triplets that were not seen in training."""


def build_edge_table(origin: PredictionOrigin, graph: SceneGraphs) -> pd.DataFrame:
    """Build a row per relation of one image, with box indices as its subject and object."""
    predicate_names = np.array(origin.vocabulary.predicates, object)
    subjects, objects, predicates = graph.relations.T
    columns = {
        "subject": subjects,
        "predicate": predicate_names[predicates],
        "object": objects,
        "zero_shot": origin.zero_shot(graph.triplets),
    }
    return pd.DataFrame(columns)
