"""`WordMatcher`: weights with which a query's words match the names of a vocabulary."""

from functools import cache
from typing import NamedTuple

import numpy as np

from workbench.common.ragged import Array
from workbench.data.vocabulary import Vocabulary
from workbench.retrieval import lexicon

SYNONYM_WEIGHT = 0.9
HYPONYM_WEIGHT = 0.8  # the name is more specific than the query: "man" for "person"
HYPERNYM_WEIGHT = 0.5  # the name is more general than the query: "on" for "riding"
SAME_VERB_WEIGHT = 0.3  # "stand behind" for "stand on"
INEXACT_DISCOUNT = 0.25  # of the last three, if the vocabulary has the predicate or a synonym
ROLE_SUFFIXES = ("obj", "instr")  # V-COCO's predicates are "hit obj" and "hit instr"


class PredicateWeights(NamedTuple):
    """The weight of each of R predicates for a relation of a query.

    Attributes:
        forward: (R,) float32, for an edge from the query's subject to its object.
        inverse: (R,) float32, for an edge in the opposite direction: "under" for "above".
    """

    forward: Array
    inverse: Array


class WordMatcher:
    """Matches words to the names of a vocabulary, through synonyms, hypernyms and inverses.

    Args:
        lemmas: The lemmatized names. Index 0, the background, matches nothing.
    """

    def __init__(self, lemmas: Vocabulary) -> None:
        self.lemmas = lemmas
        self._class_weights: dict[str, Array] = {}
        self._predicate_weights: dict[str, PredicateWeights] = {}

    def match_entity(self, word: str) -> Array:
        """Return the (C,) float32 weight of each class. The maximum is 1, or 0 without a match.

        The first of these that matches a class applies: `word`; its last word ("pine tree" is a
        "tree"); and the last word of each class ("racket" is a "tennis racket").
        """
        if word not in self._class_weights:
            names = self.lemmas.classes[1:]
            head = _get_last_word(word)
            heads = tuple(map(_get_last_word, names))
            for query_noun, nouns in (word, names), (head, names), (head, heads):
                weights = np.array([0, *(_compare_nouns(query_noun, noun) for noun in nouns)], "f")
                if weights.any():
                    weights /= weights.max()
                    break
            self._class_weights[word] = weights
        return self._class_weights[word]

    def match_predicate(self, word: str) -> PredicateWeights:
        """Return the weight of each predicate, from 0 to 1, in both directions."""
        if word not in self._predicate_weights:
            names = self.lemmas.predicates[1:]
            forward = np.array([0, *(_compare_predicates(word, name) for name in names)], "f")
            inverse = np.array([0, *(_compare_inverse(word, name) for name in names)], "f")
            if forward.max() >= SYNONYM_WEIGHT:
                for weights in forward, inverse:
                    weights[weights < SYNONYM_WEIGHT] *= INEXACT_DISCOUNT
            self._predicate_weights[word] = PredicateWeights(forward, inverse)
        return self._predicate_weights[word]


def is_kind_of(noun: str, hypernym: str) -> bool:
    """Return whether the lexicon lists the lemma `noun` as `hypernym`, or as a kind of it."""
    return hypernym in _list_noun_generalizations(noun)


def _get_last_word(phrase: str) -> str:
    return phrase.rpartition(" ")[2]


@cache
def _list_noun_generalizations(noun: str) -> tuple[str, ...]:
    """Return the canonical synonym of `noun`, followed by its hypernyms: man, person."""
    nouns = [lexicon.NOUN_SYNONYMS.get(noun, noun)]
    while nouns[-1] in lexicon.NOUN_HYPERNYMS:
        nouns.append(lexicon.NOUN_HYPERNYMS[nouns[-1]])
    return tuple(nouns)


def _compare_nouns(query_noun: str, noun: str) -> float:
    if query_noun.replace(" ", "") == noun.replace(" ", ""):
        return 1
    query_nouns, nouns = _list_noun_generalizations(query_noun), _list_noun_generalizations(noun)
    if query_nouns[0] == nouns[0]:
        return SYNONYM_WEIGHT
    if query_nouns[0] in nouns:
        return HYPONYM_WEIGHT
    if nouns[0] in query_nouns:
        return HYPERNYM_WEIGHT ** query_nouns.index(nouns[0])
    return 0


class _Predicate(NamedTuple):
    """A predicate's canonical verb and preposition. Either may be empty."""

    verb: str
    preposition: str

    @property
    def generalizations(self) -> list[str]:
        """The canonical verbs and prepositions that the predicate implies."""
        if self.verb and self.preposition:
            return [self.preposition]
        phrases = [self.verb or self.preposition]
        while phrases[-1] in lexicon.PREDICATE_HYPERNYMS:
            phrases.append(lexicon.PREDICATE_HYPERNYMS[phrases[-1]])
        return phrases[1:]

    def __str__(self) -> str:
        return f"{self.verb} {self.preposition}".strip()


@cache
def _parse_predicate(phrase: str) -> _Predicate:
    synonyms = lexicon.PREDICATE_SYNONYMS
    first_word, *other_words = synonyms.get(phrase, phrase).split() or [""]
    if other_words and other_words[-1] in ROLE_SUFFIXES:
        other_words.pop()
    if first_word in lexicon.PREPOSITIONS or first_word in ("left", "right"):
        return _Predicate("", " ".join([first_word, *other_words]))
    verb = "ride" if first_word == "rid" else first_word  # some datasets stem "riding" so
    preposition = " ".join(other_words)
    return _Predicate(synonyms.get(verb, verb), synonyms.get(preposition, preposition))


def _compare_predicates(query_phrase: str, phrase: str) -> float:
    if query_phrase == phrase:
        return 1
    query, predicate = _parse_predicate(query_phrase), _parse_predicate(phrase)
    is_same_verb = bool(query.verb) and query.verb == predicate.verb
    shorter, longer = sorted([query.preposition.split(), predicate.preposition.split()], key=len)
    # "look at" is "look", and "talk on" is "talk on phone".
    if query == predicate or (is_same_verb and longer[: len(shorter)] == shorter):
        return SYNONYM_WEIGHT
    if str(query) in predicate.generalizations:
        return HYPONYM_WEIGHT
    if str(predicate) in query.generalizations:
        return HYPERNYM_WEIGHT
    return SAME_VERB_WEIGHT if is_same_verb else 0


def _compare_inverse(query_phrase: str, phrase: str) -> float:
    query, predicate = _parse_predicate(query_phrase), _parse_predicate(phrase)
    if lexicon.PREDICATE_INVERSES.get(str(query)) == str(predicate):
        return SYNONYM_WEIGHT
    inverses = [lexicon.PREDICATE_INVERSES.get(general) for general in query.generalizations[:1]]
    return HYPERNYM_WEIGHT * SYNONYM_WEIGHT if str(predicate) in inverses else 0
