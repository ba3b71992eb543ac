"""Rules for phrases that refer back to an earlier entity: "a tray with a spoon on it".

Increment `GRAMMAR_VERSION` in `parser.py` when a change here alters any output.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from workbench.retrieval import word_classes
from workbench.retrieval.entities import (
    TokenRelation,
    find_antecedent,
    get_lemma,
    is_animate,
    is_entity,
    is_locative,
)

if TYPE_CHECKING:
    from spacy.tokens import Doc, Token

OBJECT_PRONOUNS = ("it", "them", "him", "her", "each")
POSSESSIVE_PRONOUNS = ("his", "her", "its", "their")
POSSESSION_LEMMAS = ("with", "have")


def resolve_back_references(doc: "Doc", relations: list[TokenRelation]) -> list[TokenRelation]:
    """Return `relations`, corrected for each pronoun and each locative that lacks its object.

    The parser attaches these phrases almost at random, so the rules use the word order.
    """
    entities = [token for token in doc if is_entity(token)]
    for token in doc:
        earlier_entities = [entity for entity in entities if entity.i < token.i]
        if token.lower_ in POSSESSIVE_PRONOUNS and token.dep_ == "poss":
            relations = _resolve_possessive(token, earlier_entities, relations)
        elif len(earlier_entities) > 1 and (phrase := _read_referring_phrase(token)):
            relations = _resolve_phrase(token, phrase, earlier_entities, relations)
    return [*relations, *_extract_fronted_object(doc, entities)]


def _extract_fronted_object(doc: "Doc", entities: Sequence["Token"]) -> Iterator[TokenRelation]:
    """Handle a caption that ends in a verb whose object came first: "the hat a man is wearing"."""
    words = [token for token in doc if not token.is_punct]
    prepositions = [words.pop().lower_] if words and words[-1].pos_ == "ADP" else []
    if len(entities) < 2 or len(words) < 2 or is_animate(entities[0]):
        return
    verb, agent = words[-1], next(filter(is_animate, entities), None)
    if agent is not None and verb.tag_ == "VBG" and words[-2].lemma_ == "be":
        between = doc[entities[0].i : agent.i]
        if prepositions or not any(token.pos_ == "CCONJ" for token in between):
            yield agent, entities[0], " ".join([get_lemma(verb), *prepositions])


def _resolve_possessive(
    pronoun: "Token", entities: Sequence["Token"], relations: list[TokenRelation]
) -> list[TokenRelation]:
    """Rewrite "a child with a kite in her hand" as a child who has a hand that the kite is in."""
    part = pronoun.head
    if not (entities and is_entity(part) and get_lemma(part) in word_classes.BODY_PARTS):
        return relations
    owner = find_antecedent(pronoun) or entities[0]
    located = [subject for subject, object_, _ in relations if object_ == part]
    kept = [
        (subject, object_, predicate)
        for subject, object_, predicate in relations
        if not (subject == owner and predicate == "with" and object_ in (*located, part))
    ]
    return [*kept, (owner, part, "have")]


def _read_referring_phrase(end: "Token") -> str | None:
    """Return the predicate of a phrase such as "lying on it" or "on top"."""
    doc = end.doc
    is_phrase_end = end.i + 1 == len(doc) or end.nbor().pos_ in ("PUNCT", "CCONJ")
    if end.lower_ in OBJECT_PRONOUNS and end.dep_ == "pobj":
        words = []
    elif end.lower_ == "top" and is_locative(end) and is_phrase_end:
        words = ["top", "of"]
    elif end.lower_ in ("inside", "underneath", "below", "above") and is_phrase_end:
        words = [end.lower_]
    else:
        return None
    start = end.i
    while start and _is_preposition_part(doc[start - 1]):
        start -= 1
    preposition = " ".join([*_list_preposition_words(doc[start : end.i]), *words])
    if not preposition or preposition in ("of", "top of"):
        return None
    preposition = word_classes.SYNONYMS.get(preposition, preposition)
    if start and doc[start - 1].pos_ == "VERB" and not is_entity(doc[start - 1]):
        verb = get_lemma(doc[start - 1])
        if verb not in word_classes.LIGHT_VERBS:
            return f"{verb} {preposition}"
    return preposition


def _is_preposition_part(token: "Token") -> bool:
    return (
        token.pos_ in ("ADP", "DET")
        or token.lower_ in word_classes.PREPOSITION_PREFIXES
        or token.lower_ in ("to", "all")
        or (token.lemma_ in word_classes.LOCATIVE_NOUNS and not is_entity(token))
    )


def _list_preposition_words(tokens: Iterable["Token"]) -> Iterator[str]:
    for token in tokens:
        if token.pos_ != "DET" and token.lower_ != "all":
            yield token.lemma_.lower()


def _resolve_phrase(
    end: "Token", predicate: str, entities: Sequence["Token"], relations: list[TokenRelation]
) -> list[TokenRelation]:
    """Relate the entities before a referring phrase to the entity that it refers to."""
    doc = end.doc
    openers = [
        token for token in doc[entities[0].i : entities[-1].i] if token.lemma_ in POSSESSION_LEMMAS
    ]
    subjects = [entities[-1]]
    antecedent = entities[0]
    if openers:
        opener = openers[-1]
        before = [entity for entity in entities if entity.i < opener.i]
        after = entities[len(before) :]
        subjects = [after[0], *(entity for entity in after[1:] if entity.dep_ in ("conj", "appos"))]
        if before and opener.lemma_ == "with" and not _ends_locative_phrase(before[-1]):
            antecedent = before[-1]
    if end.lower_ in ("him", "her"):
        antecedent = next(filter(is_animate, entities), antecedent)
    kept = [
        (subject, object_, name)
        for subject, object_, name in relations
        if not (object_ in subjects and name.rpartition(" ")[2] in POSSESSION_LEMMAS)
    ]
    return [*kept, *((subject, antecedent, predicate) for subject in subjects)]


def _ends_locative_phrase(noun: "Token") -> bool:
    """In "a ladder against a shed with a bucket on it", "it" is the ladder."""
    return noun.dep_ == "pobj" and noun.head.lower_ not in ("of", "with")
