"""`CaptionVocabulary`: maps the words of caption graphs to indices."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import Vocabulary
from workbench.retrieval.text_graph import TextGraph
from workbench.retrieval.word_matching import WordMatcher

UNKNOWN_TOKEN = "<unknown>"
UNKNOWN_INDEX = 1  # among the entities and among the predicates; 0 is the background


@dataclass(frozen=True)
class CaptionVocabulary:
    """The entity and predicate words that the text encoder has embeddings for."""

    names: Vocabulary

    @classmethod
    def from_graphs(
        cls, graphs: Sequence[TextGraph], min_count: int, required_names: Vocabulary | None = None
    ) -> "CaptionVocabulary":
        """Collect, sorted, the words that occur at least `min_count` times and `required_names`."""
        entity_counts = Counter(name for graph in graphs for name in graph.entities)
        predicate_counts = Counter(name for graph in graphs for *_, name in graph.relations)
        required_entities = required_names.classes[1:] if required_names else ()
        required_predicates = required_names.predicates[1:] if required_names else ()
        return cls(
            Vocabulary.from_names(
                _select_words(entity_counts, min_count, required_entities),
                _select_words(predicate_counts, min_count, required_predicates),
            )
        )

    @cached_property
    def _entity_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names.classes) if index}

    @cached_property
    def _predicate_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names.predicates) if index}

    @cached_property
    def _matcher(self) -> WordMatcher:
        return WordMatcher(self.names)

    def get_entity_index(self, name: str) -> int:
        """Look up `name`, or else its best match: an unknown "pine tree" is "tree"."""
        return self._entity_indices.get(name) or _get_best_index(self._matcher.match_entity(name))

    def get_predicate_index(self, name: str) -> int:
        """Look up `name`, or else its best match: an unknown "perch on" is "on"."""
        return self._predicate_indices.get(name) or _get_best_index(
            self._matcher.match_predicate(name).forward
        )

    def index_graphs(self, graphs: Mapping[str, TextGraph]) -> SceneGraphs:
        """Convert text graphs, given by id, to the encoder's input. All boxes are zero."""
        combined = TextGraph.concat(graphs.values())
        return SceneGraphs.from_arrays(
            ids=list(graphs),
            box_counts=[len(graph.entities) for graph in graphs.values()],
            boxes=np.zeros((len(combined.entities), 4)),
            labels=[self.get_entity_index(name) for name in combined.entities],
            relations=[
                (subject, object_, self.get_predicate_index(name))
                for subject, object_, name in combined.relations
            ],
        )


def _get_best_index(weights: Array) -> int:
    return int(weights.argmax()) or UNKNOWN_INDEX


def _select_words(counts: Counter[str], min_count: int, required_words: Iterable[str]) -> list[str]:
    words = {word for word, count in counts.items() if count >= min_count}.union(required_words)
    return [UNKNOWN_TOKEN, *sorted(words - {UNKNOWN_TOKEN})]
