"""Rules that find the entities in spaCy's dependency parse of an English caption.

Increment `GRAMMAR_VERSION` in `parser.py` when a change here alters any output.
"""

from typing import TYPE_CHECKING

from workbench.retrieval import word_classes
from workbench.retrieval.word_matching import is_kind_of

if TYPE_CHECKING:
    from spacy.tokens import Token

type TokenRelation = tuple["Token", "Token", str]  # subject, object, predicate


def get_children(token: "Token", *dependencies: str) -> list["Token"]:
    """Return the children of `token` that have one of `dependencies`."""
    return [child for child in token.children if child.dep_ in dependencies]


def get_lemma(token: "Token") -> str:
    """Return the lower-case lemma, with known errors of spaCy's lemmatizer corrected."""
    corrections = word_classes.LEMMA_CORRECTIONS
    return corrections.get(token.lower_) or corrections.get(token.lemma_, token.lemma_.lower())


def _get_of_complements(noun: "Token") -> list["Token"]:
    """Return each Y in the phrase "`noun` of Y"."""
    return [
        complement
        for child in noun.rights
        if child.lower_ == "of"
        for complement in get_children(child, "pobj")
    ]


def is_locative(noun: "Token") -> bool:
    """Return whether `noun` is part of a preposition, as "top" is in "on top of"."""
    return noun.lemma_ in word_classes.LOCATIVE_NOUNS and noun.dep_ == "pobj"


def is_quantifier(noun: "Token") -> bool:
    """Return whether `noun` only counts its complement, as "group" does in "a group of dogs"."""
    return noun.lemma_ in word_classes.QUANTIFIER_NOUNS and bool(_get_of_complements(noun))


def is_participle(token: "Token") -> bool:
    """Also accept "a zebra standing", where "standing" is tagged as a noun but has a subject."""
    if token.lower_ in word_classes.ING_NOUNS and token.i and token.nbor(-1).pos_ in ("ADP", "DET"):
        return False
    if token.tag_ == "VBG":
        return True
    return token.lower_.endswith("ing") and any(get_children(token, "nsubj"))


def is_animate(noun: "Token") -> bool:
    """Return whether `noun` is a person or an animal."""
    return is_person(noun) or is_kind_of(get_lemma(noun), "animal")


def is_person(noun: "Token") -> bool:
    """Return whether `noun` is a person, or a pronoun for one."""
    return noun.lower_ in word_classes.NOUNS_BY_PRONOUN or is_kind_of(get_lemma(noun), "person")


def is_clothing(noun: "Token") -> bool:
    """Return whether `noun` is something that a person wears."""
    return noun.lower_ in ("glasses", "top", "sunglasses") or is_kind_of(get_lemma(noun), "clothes")


def _ends_fixed_compound(token: "Token") -> bool:
    if not token.i:
        return False
    return f"{token.nbor(-1).lower_} {get_lemma(token)}" in word_classes.FIXED_COMPOUNDS


def _starts_fixed_compound(token: "Token") -> bool:
    return token.i + 1 < len(token.doc) and _ends_fixed_compound(token.nbor())


def is_entity(token: "Token") -> bool:
    """Return whether `token` is the head of a noun phrase that names an object."""
    if token.lower_ in word_classes.NOUNS_BY_PRONOUN:
        return token.lower_ == "someone" or find_antecedent(token) is None
    if _starts_fixed_compound(token):
        return False
    if _ends_fixed_compound(token):
        return token.dep_ != "compound"
    if token.lower_ in word_classes.COLOR_WORDS and token.lower_ != "orange":
        return False
    # In "street signs on a post", "signs" is often tagged as a verb.
    is_mistagged = token.tag_ in ("VBZ", "VBP", "VB") and bool(get_children(token, "compound"))
    is_mistagged |= token.lower_ in word_classes.ING_NOUNS
    is_mistagged |= token.pos_ == "ADJ" and is_animate(token)  # "a kitten sleeping"
    # In "a hammer and wrench", "wrench" is tagged as a verb.
    is_conjunct = token.dep_ == "conj" and token.head.pos_ == "NOUN"
    is_mistagged |= is_conjunct and token.tag_ in ("VB", "VBP") and not get_children(token, "dobj")
    has_letters = any(map(str.isalpha, token.text))
    if not ((token.pos_ in ("NOUN", "PROPN") or is_mistagged) and has_letters):
        return False
    is_participle_subject = (
        token.dep_ == "compound" and token.head.tag_ == "VBG" and token.head.i == token.i + 1
    )
    if token.dep_ in ("compound", "amod", "nmod", "acomp") and not is_participle_subject:
        return False  # a modifier
    return not (is_locative(token) or is_quantifier(token) or is_participle(token))


def find_antecedent(pronoun: "Token") -> "Token | None":
    """Return the first person before "he" or "her", or else the first animal."""
    nouns = [token for token in pronoun.doc[: pronoun.i] if token.pos_ in ("NOUN", "PROPN")]
    candidates = [*filter(is_person, nouns), *filter(is_animate, nouns)]
    return next((noun for noun in candidates if _is_noun_entity(noun)), None)


def _is_noun_entity(token: "Token") -> bool:
    return token.lower_ not in word_classes.NOUNS_BY_PRONOUN and is_entity(token)


def get_entity_name(noun: "Token") -> str:
    """Return the lemma with its compound word, as in "fire hydrant", but without attributes."""
    if noun.lower_ in word_classes.NOUNS_BY_PRONOUN:
        return word_classes.NOUNS_BY_PRONOUN[noun.lower_]
    if _ends_fixed_compound(noun):
        return f"{noun.nbor(-1).lower_} {get_lemma(noun)}"
    prefixes = [
        child.lower_
        for child in get_children(noun, "compound")
        if child.i == noun.i - 1
        and child.pos_ != "ADJ"
        and child.lower_ not in word_classes.ATTRIBUTE_WORDS
    ]
    return " ".join([*prefixes, get_lemma(noun)])


def find_entities(token: "Token") -> list["Token"]:
    """Return the entities of a phrase: "cats and a group of dogs" gives "cats" and "dogs"."""
    entities = []
    if is_quantifier(token):
        for complement in _get_of_complements(token):
            entities += find_entities(complement)
    elif is_entity(token):
        entities.append(token)
    elif _starts_fixed_compound(token):
        entities += filter(is_entity, [token.nbor()])
    elif token.lower_ in ("he", "she", "they") and (antecedent := find_antecedent(token)):
        entities.append(antecedent)
    for conjunct in get_children(token, "conj"):
        entities += find_entities(conjunct)
    return entities
