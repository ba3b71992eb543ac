"""`TextGraph`: the entities and relations of a caption."""

from collections.abc import Iterable
from typing import NamedTuple

Triplet = tuple[str, str, str]


class TextGraph(NamedTuple):
    """A graph whose nodes and edges are words.

    Attributes:
        entities: Lemmatized nouns.
        relations: The subject's index, the object's index and the predicate of each relation.
    """

    entities: tuple[str, ...] = ()
    relations: tuple[tuple[int, int, str], ...] = ()

    @classmethod
    def concat(cls, graphs: Iterable["TextGraph"]) -> "TextGraph":
        """Return the disjoint union, which is how the paper combines an image's captions."""
        entities: list[str] = []
        relations = []
        for graph in graphs:
            offset = len(entities)
            for subject, object_, predicate in graph.relations:
                relations.append((subject + offset, object_ + offset, predicate))
            entities += graph.entities
        return cls(tuple(entities), tuple(relations))

    @property
    def triplets(self) -> list[Triplet]:
        """The subject, predicate and object of each relation, as words."""
        return [
            (self.entities[subject], predicate, self.entities[object_])
            for subject, object_, predicate in self.relations
        ]
