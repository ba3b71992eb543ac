"""Rules that extract the relations from spaCy's dependency parse of an English caption.

Increment `GRAMMAR_VERSION` in `parser.py` when a change here alters any output.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

from workbench.retrieval import word_classes
from workbench.retrieval.back_references import resolve_back_references
from workbench.retrieval.entities import (
    TokenRelation,
    find_entities,
    get_children,
    get_entity_name,
    get_lemma,
    is_animate,
    is_clothing,
    is_entity,
    is_locative,
    is_participle,
    is_person,
    is_quantifier,
)
from workbench.retrieval.text_graph import TextGraph

if TYPE_CHECKING:
    from spacy.tokens import Doc, Token

NON_PREDICATE_DEPENDENCIES = ("amod", "aux", "auxpass")  # such a verb expresses no relation
# After another phrase, these are not part of the verb: "sitting on a bench in a park".
ADJUNCT_PREPOSITIONS = ("in", "on", "at", "with")
PROXIMITY_PREPOSITIONS = ("next to", "near", "beside", "by")
SUBJECT_DEPENDENCIES = ("nsubj", "nsubjpass")
OBJECT_DEPENDENCIES = ("dobj", "attr", "npadvmod", "oprd")


def _get_omitted_word(previous: "Token", word: "Token") -> str:
    """Return the word, with a trailing space, to insert before `word`; or an empty string."""
    if word.lower_.endswith("ing") and len(word) > 4 and word.lower_ not in word_classes.ING_NOUNS:
        is_mistagged = word.pos_ != "VERB" or word.dep_ in ("compound", "amod")
        return "is " if is_mistagged and previous.pos_ in ("NOUN", "PROPN") else ""
    # "riding skateboard" is tagged like "riding forward".
    is_mistagged = word.lower_ in ("skateboard", "surfboard", "snowboard") and word.pos_ == "ADV"
    return "a " if is_mistagged and previous.pos_ in ("VERB", "ADP") else ""


def insert_omitted_words(doc: "Doc") -> str:
    """Return the text with "is" or "a" inserted where their omission caused a tagging error.

    For example, "a zebra grazing" is tagged as a compound noun, and "a zebra is grazing" is not.
    """
    return doc[0].text_with_ws + "".join(
        _get_omitted_word(previous, word) + word.text_with_ws for previous, word in pairwise(doc)
    )


def _find_conjuncts_before(noun: "Token", end: "Token") -> list["Token"]:
    """Return the entities that are coordinated with `noun` and precede `end`.

    In "pots and pans on a rack" both are on the rack, whichever the parser attached "on" to.
    """
    while noun.dep_ == "conj" and is_entity(noun.head):
        noun = noun.head
    return [entity for entity in find_entities(noun) if entity.i < end.i]


def _find_phrase_head(noun: "Token") -> "Token":
    """Go up from "hat" to "man" in "a man in a hat", since a following clause is about the man."""
    while noun.dep_ == "pobj" and noun.head.lower_ in ("in", "with") and is_entity(noun.head.head):
        noun = noun.head.head
    return noun


def _find_wearer(entity: "Token") -> "Token":
    """Return the person who wears `entity`, if it is clothing or a body part; otherwise itself."""
    if is_clothing(entity) or get_lemma(entity) in word_classes.BODY_PARTS:
        for token in reversed(entity.doc[: entity.i]):
            if is_entity(token) and is_animate(token):
                return token
    return entity


def _find_agents(verb: "Token") -> list["Token"]:
    """Return the subjects of a verb. In "a man in a hat and boots watching", it is the man."""
    subjects = _find_subjects(verb)
    if verb.tag_ == "VBN":
        return subjects
    if verb.tag_ == "VBG" and verb.i and is_entity(verb.nbor(-1)) and is_animate(verb.nbor(-1)):
        return _find_conjuncts_before(verb.nbor(-1), verb)  # "the hat of a woman sitting"
    if verb.tag_ == "VBG" or get_lemma(verb) in word_classes.ANIMATE_VERBS:
        subjects = list(dict.fromkeys(map(_find_wearer, subjects)))
    if get_lemma(verb) in word_classes.ANIMATE_VERBS and not any(map(is_animate, subjects)):
        agents = [token for token in verb.doc[: verb.i] if is_entity(token) and is_animate(token)]
        return agents[:1] or subjects
    return subjects


def _find_subjects(word: "Token") -> list["Token"]:
    """Return the entities that a verb, an adjective or a preposition is predicated of."""
    candidates = get_children(word, *SUBJECT_DEPENDENCIES, "compound")
    if not candidates and word.lemma_ == "be":  # "there is a cat"
        candidates = get_children(word, "attr")
    for candidate in candidates:
        if entities := find_entities(candidate):
            return entities
    head = word.head
    if head == word:
        return [token for token in word.doc[: word.i] if is_entity(token)][:1]
    if is_entity(head) or is_quantifier(head):
        return _find_conjuncts_before(_find_phrase_head(head) if word.tag_ == "VBG" else head, word)
    return _find_subjects(head)


def _find_prepositional_phrases(word: "Token", prefix: str = "") -> Iterator[tuple[str, "Token"]]:
    """Yield each complete preposition ("next to", "on top of") under `word`, and its object."""
    for child in word.rights:
        if is_locative(word) and child.lower_ != "of":  # "on the right in a hat"
            prefix = ""
        if child.dep_ == "pobj" and prefix:
            if is_locative(child):
                sides = [token.lemma_ for token in child.lefts if token.lower_ in ("left", "right")]
                location = [*sides, child.lemma_][0].replace("leave", "left")
                yield from _find_prepositional_phrases(child, f"{prefix} {location}")
            else:
                preposition = prefix.strip()
                yield word_classes.SYNONYMS.get(preposition, preposition), child
        elif child.dep_ in ("prep", "agent", "dative", "prt", "pcomp") and child.pos_ != "VERB":
            yield from _find_prepositional_phrases(child, f"{prefix} {child.lower_}")
        elif child.dep_ in ("advmod", "amod", "acomp") and not is_entity(child):
            is_prefix = child.lower_ in word_classes.PREPOSITION_PREFIXES
            extension = f" {child.lower_}" if is_prefix else ""
            yield from _find_prepositional_phrases(child, prefix + extension)


def _relate_by_preposition(subject: "Token", object_: "Token", preposition: str) -> TokenRelation:
    """Replace "of", and "in" or "with" before clothing or a body part, by the verb they imply."""
    if preposition == "of":
        if containment := word_classes.CONTAINER_PREPOSITIONS.get(subject.lemma_):
            return object_, subject, containment
        return object_, subject, "have"
    if preposition in ("in", "with") and is_clothing(object_):
        wearer = _find_wearer(subject)
        if is_person(wearer) or (preposition == "in" and object_.lower_ != "glasses"):
            return wearer, object_, "wear"
    if preposition == "with" and get_lemma(object_) in word_classes.BODY_PARTS:
        return subject, object_, "have"
    return subject, object_, preposition


def _extract_verb_relations(verb: "Token") -> Iterator[TokenRelation]:
    action = "" if verb.lemma_ in word_classes.LIGHT_VERBS else get_lemma(verb)
    is_passive = verb.tag_ in ("VBN", "VBD") and action not in ("", *word_classes.STATIVE_VERBS)
    direct_objects = []
    if action:
        for child in get_children(verb, *OBJECT_DEPENDENCIES):
            direct_objects += find_entities(child)
    particles = [child.lower_ for child in get_children(verb, "prt") if child.lower_ != "up"]
    phrases = list(_find_prepositional_phrases(verb))
    is_consumed = bool(phrases) and phrases[0][1].pos_ == "PRON"  # by "swimming in it"
    for subject in _find_agents(verb):
        for object_ in direct_objects:
            if action == "have" and is_person(subject) and is_clothing(object_):
                yield subject, object_, "wear"
            else:
                yield subject, object_, " ".join([action, *particles])
        for phrase_index, (preposition, phrase) in enumerate(phrases):
            predicate = f"{action} {preposition}".strip()
            is_adjunct = phrase_index > 0 and (is_consumed or preposition in ADJUNCT_PREPOSITIONS)
            for object_ in find_entities(phrase):
                is_agent = preposition == "by" or predicate in word_classes.AGENTIVE_PASSIVES
                if is_passive and is_agent:
                    yield object_, subject, action
                elif direct_objects:
                    # In "holding a bat in a hand", the phrase locates the bat.
                    locates_object = (
                        action == "have"
                        or get_lemma(object_) in word_classes.BODY_PARTS
                        or (action in ("wear", "hold") and preposition == "with")
                    )
                    located = direct_objects[-1] if locates_object else subject
                    yield _relate_by_preposition(located, object_, preposition)
                elif is_adjunct or (is_clothing(object_) and preposition in ("in", "with")):
                    yield _relate_by_preposition(subject, object_, preposition)
                else:
                    yield subject, object_, word_classes.SYNONYMS.get(predicate, predicate)


def _extract_noun_relations(noun: "Token") -> Iterator[TokenRelation]:
    for entity in find_entities(noun)[:1]:
        for owner in get_children(noun, "poss"):
            if is_entity(owner):
                yield owner, entity, "have"
    for preposition, phrase in _find_prepositional_phrases(noun):
        for subject in _find_phrase_subjects(noun, preposition, phrase):
            for object_ in find_entities(phrase):
                yield _relate_by_preposition(subject, object_, preposition)


def _find_phrase_subjects(noun: "Token", preposition: str, phrase: "Token") -> list["Token"]:
    """Return the entities that a prepositional phrase under `noun` describes."""
    if preposition == "of":
        return [entity for entity in find_entities(noun) if entity.i < phrase.i]
    subjects = _find_conjuncts_before(noun, phrase)
    if noun.dep_ == "pobj" and preposition in PROXIMITY_PREPOSITIONS:
        # In "a cat on a cushion next to a radiator", the cat is next to the radiator.
        return _find_subjects(noun.head) or subjects
    if preposition != "with" and not any(map(is_clothing, find_entities(phrase))):
        return (
            list(dict.fromkeys(map(_find_wearer, subjects)))
            if noun.head.lower_ == "in"
            else subjects
        )
    return subjects


def _extract_relative_clause_relations(verb: "Token") -> Iterator[TokenRelation]:
    """Handle a clause whose object precedes it, as in "the couch that a cat is sitting on"."""
    if verb.dep_ != "relcl" or not is_entity(verb.head) or get_children(verb, "attr", "acomp"):
        return
    stranded_prepositions = [
        child.lower_ for child in verb.rights if child.pos_ in ("ADP", "ADV") and not child.n_rights
    ]
    if verb.n_rights and not stranded_prepositions:
        return
    words = [] if verb.lemma_ == "be" else [get_lemma(verb)]
    words += stranded_prepositions[:1]
    if words:
        for subject in _find_subjects(verb):
            yield subject, verb.head, " ".join(words)


def extract_text_graph(doc: "Doc") -> TextGraph:
    """Extract the entities and the distinct relations of a parsed caption."""
    entities = [token for token in doc if is_entity(token)]
    entity_indices = {token.i: index for index, token in enumerate(entities)}
    token_relations: list[TokenRelation] = []
    for token in doc:
        if is_entity(token) or is_quantifier(token):
            token_relations += _extract_noun_relations(token)
        elif token.dep_ in NON_PREDICATE_DEPENDENCIES:
            continue
        elif is_participle(token) or token.pos_ in ("VERB", "AUX"):
            token_relations += _extract_verb_relations(token)
            token_relations += _extract_relative_clause_relations(token)
    relations = [
        (entity_indices[subject.i], entity_indices[object_.i], predicate)
        for subject, object_, predicate in resolve_back_references(doc, token_relations)
        if subject != object_
    ]
    return TextGraph(tuple(map(get_entity_name, entities)), tuple(dict.fromkeys(relations)))
