"""The result of a search, and the matching of a query's words to a retrieved graph."""

from typing import Any, NamedTuple

import numpy as np

from workbench.common.errors import format_list
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import Vocabulary
from workbench.retrieval.graph_index import WeightedQuery
from workbench.retrieval.image_graphs import ScoredGraphs
from workbench.retrieval.text_graph import TextGraph, Triplet
from workbench.retrieval.word_matching import HYPONYM_WEIGHT

# How much of a relation the query mentions.
TRIPLET_MATCH = "triplet"
PAIR_MATCH = "pair"
NO_MATCH = "none"
MATCH_ORDER = (TRIPLET_MATCH, PAIR_MATCH, NO_MATCH)
SCORE_FORMATS = {TRIPLET_MATCH: " {:.2f}", PAIR_MATCH: " (query: {:.2f})", NO_MATCH: ""}


class MatchedRelation(NamedTuple):
    """A relation of a retrieved graph.

    Attributes:
        triplet: The subject, predicate and object, as the dataset names them.
        match: One of `MATCH_ORDER`.
        box_indices: The subject's and the object's box in the image.
        score: The model's score of the query's predicate for this pair, from 0 to 1.
    """

    triplet: Triplet
    match: str
    box_indices: tuple[int, int]
    score: float


class SearchHit(NamedTuple):
    """One retrieved image.

    Attributes:
        image: The graph that was searched.
        distance: 1 minus the similarity to the query.
        objects: The class name of each box that the query mentions, by box index.
        edges: All relations, with the best matches first.
        captions: The image's captions, for display. The search does not use them.
    """

    image: SceneGraphs
    distance: float
    objects: dict[int, str]
    edges: list[MatchedRelation]
    captions: list[str]

    @property
    def id(self) -> str:
        """The image id."""
        return self.image.ids[0]

    def describe_edges(self) -> list[tuple[str, str]]:
        """Return the text and the match of each distinct triplet, with its score if it matches."""
        descriptions: dict[Triplet, tuple[str, str]] = {}
        for edge in self.edges:
            score = SCORE_FORMATS[edge.match].format(edge.score)
            descriptions.setdefault(edge.triplet, (" ".join(edge.triplet) + score, edge.match))
        return list(descriptions.values())


class SearchResult(NamedTuple):
    """The result of `Retriever.search`.

    Attributes:
        method: The method whose graphs were searched, such as "TDE".
        query: The parsed sentence.
        unknown_words: The query's entities and predicates that are not in the vocabulary.
        hits: The retrieved images, nearest first.
    """

    method: str
    query: TextGraph
    unknown_words: list[str]
    hits: list[SearchHit]

    @property
    def note(self) -> str:
        """A message about unknown words or an empty result; otherwise an empty string."""
        if not self.query.entities:
            return "The query names no object. Describe a scene, such as: a man riding a horse."
        sentences = []
        if self.unknown_words:
            sentences.append(f"Not in the vocabulary: {format_list(self.unknown_words)}.")
        if not self.hits:
            sentences.append("No known object is left to search for.")
        return " ".join(sentences)

    def to_dict(self) -> dict[str, Any]:
        """Convert to JSON types."""
        hits = [
            {
                "id": hit.id,
                "distance": hit.distance,
                "objects": list(hit.objects.values()),
                "relations": [
                    {"triplet": edge.triplet, "match": edge.match, "score": edge.score}
                    for edge in hit.edges
                ],
            }
            for hit in self.hits
        ]
        return {
            "method": self.method,
            "unknown": self.unknown_words,
            "note": self.note,
            "hits": hits,
        }


def match_query(
    image: ScoredGraphs, query: WeightedQuery, vocabulary: Vocabulary
) -> tuple[dict[int, str], list[MatchedRelation]]:
    """Find the objects and relations of one image that `query` mentions.

    Args:
        image: One image's graph.
        query: The parsed sentence.
        vocabulary: The names of the graph's classes and predicates.

    Returns:
        The `objects` and the `edges` of a `SearchHit`.
    """
    labels = image.graphs.labels.tolist()
    class_names = [vocabulary.classes[label] for label in labels]
    relations = []
    for row, (subject, object_, predicate) in enumerate(image.graphs.relations.tolist()):
        weights = _get_predicate_weights(query, labels[subject], labels[object_])
        match, score = NO_MATCH, 0.0
        if weights is not None:
            match = TRIPLET_MATCH if weights[predicate] >= HYPONYM_WEIGHT else PAIR_MATCH
            score = image.score_edges(np.array([row]), weights).item()
        names = class_names[subject], vocabulary.predicates[predicate], class_names[object_]
        relations.append(MatchedRelation(names, match, (subject, object_), score))
    objects = {
        index: class_names[index]
        for index, label in enumerate(labels)
        if any(weights[label] for weights in query.entities)
    }
    relations.sort(key=lambda relation: (MATCH_ORDER.index(relation.match), -relation.score))
    return objects, relations


def _get_predicate_weights(
    query: WeightedQuery, subject_label: int, object_label: int
) -> Array | None:
    """Return the (R,) weights for an edge between two classes, or None if `query` has none."""
    candidates = []
    for subject, object_, weights in query.relations:
        subject_weights, object_weights = query.entities[subject], query.entities[object_]
        if subject_weights[subject_label] and object_weights[object_label]:
            candidates.append(weights.forward)
        if subject_weights[object_label] and object_weights[subject_label] and any(weights.inverse):
            candidates.append(weights.inverse)
    return np.max(candidates, 0) if candidates else None
