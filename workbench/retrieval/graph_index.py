"""`GraphIndex`: an inverted index that scores images by the objects and relations of a query."""

from typing import NamedTuple

import numpy as np

from workbench.common.ragged import Array
from workbench.retrieval.image_graphs import ScoredGraphs
from workbench.retrieval.text_graph import TextGraph
from workbench.retrieval.word_matching import PredicateWeights, WordMatcher

RELATION_FRACTION = 0.5  # of the score of a query that has relations


class WeightedQuery(NamedTuple):
    """A query graph whose words are weights over a vocabulary.

    Attributes:
        entities: The (C,) class weights of each entity.
        relations: The subject's index, the object's index and the weights of each relation.
    """

    entities: list[Array]
    relations: list[tuple[int, int, PredicateWeights]]

    @classmethod
    def from_text_graph(cls, graph: TextGraph, matcher: WordMatcher) -> "WeightedQuery":
        """Match each word of `graph` to the vocabulary of `matcher`."""
        return cls(
            [matcher.match_entity(name) for name in graph.entities],
            [
                (subject, object_, matcher.match_predicate(name))
                for subject, object_, name in graph.relations
            ],
        )


class GraphIndex:
    """The boxes of a gallery by class, and its edges by pair of classes."""

    def __init__(self, gallery: ScoredGraphs) -> None:
        self.gallery = gallery
        graphs = gallery.graphs
        self._box_rows = group_equal_rows(graphs.labels[:, None])
        self._edge_rows = group_equal_rows(graphs.triplets[:, :2])
        # The geometric mean keeps relations on the scale of objects, whatever the detector.
        self._endpoint_scores = np.sqrt(graphs.scores[graphs.relations[:, :2]].prod(1))

    def score_images(self, query: WeightedQuery) -> Array:
        """Return the (images,) float32 match of each image to `query`, from 0 to 1.

        Each entity and each relation of the query takes its best match in the image. The score is
        a weighted mean of the entities' mean and the relations' mean. An entity that matches no
        class is ignored, with its relations.
        """
        image_count = len(self.gallery.graphs)
        is_known = [weights.any() for weights in query.entities]
        entity_scores = np.zeros(image_count, np.float32)
        for weights in query.entities:
            entity_scores += self._match_entity(weights)
        entity_scores /= max(1, sum(is_known))
        relations = [item for item in query.relations if is_known[item[0]] and is_known[item[1]]]
        if not relations:
            return entity_scores
        relation_scores = np.zeros(image_count, np.float32)
        for subject, object_, predicate_weights in relations:
            subject_weights, object_weights = query.entities[subject], query.entities[object_]
            relation_scores += np.maximum(
                self._match_edges(subject_weights, object_weights, predicate_weights.forward),
                self._match_edges(object_weights, subject_weights, predicate_weights.inverse),
            )
        relation_scores /= len(relations)
        return (1 - RELATION_FRACTION) * entity_scores + RELATION_FRACTION * relation_scores

    def _match_entity(self, class_weights: Array) -> Array:
        graphs = self.gallery.graphs
        best_scores = np.zeros(len(graphs), np.float32)
        for label in np.flatnonzero(class_weights).tolist():
            if (rows := self._box_rows.get((label,))) is not None:
                scores = class_weights[label] * graphs.scores[rows]
                np.maximum.at(best_scores, graphs.box_image_indices[rows], scores)
        return best_scores

    def _match_edges(
        self, subject_weights: Array, object_weights: Array, predicate_weights: Array
    ) -> Array:
        graphs = self.gallery.graphs
        best_scores = np.zeros(len(graphs), np.float32)
        if not predicate_weights.any():
            return best_scores
        object_labels = np.flatnonzero(object_weights).tolist()
        for subject_label in np.flatnonzero(subject_weights).tolist():
            for object_label in object_labels:
                if (rows := self._edge_rows.get((subject_label, object_label))) is not None:
                    scores = self.gallery.score_edges(rows, predicate_weights)
                    scores *= subject_weights[subject_label] * object_weights[object_label]
                    scores *= self._endpoint_scores[rows]
                    np.maximum.at(best_scores, graphs.relation_image_indices[rows], scores)
        return best_scores


def group_equal_rows(keys: Array) -> dict[tuple[int, ...], Array]:
    """Return the row indices of each distinct row of the (n, k) `keys`."""
    order = np.lexsort(keys.T)
    is_first = np.diff(keys[order], axis=0, prepend=-1).any(1)
    groups = np.split(order, np.flatnonzero(is_first))[1:]
    return {tuple(keys[rows[0]].tolist()): rows for rows in groups}
