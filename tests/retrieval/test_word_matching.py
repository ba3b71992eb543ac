"""The matching of a query's words to a vocabulary."""

import pytest

import workbench as wb
from workbench.retrieval import lexicon
from workbench.retrieval.word_matching import WordMatcher


def list_matches(names, weights):
    return [names[index - 1] for index in (-weights).argsort(kind="stable") if weights[index]]


@pytest.mark.parametrize(
    ("word", "classes", "expected"),
    [
        ("man", "horse,person", "person"),
        ("man", "person,woman,guy,man", "man,guy,person"),
        ("person", "dog,boy,woman", "boy,woman"),
        ("sofa", "chair,couch", "couch"),
        ("cellphone", "cell phone,laptop", "cell phone"),
        ("pine tree", "tree,bench", "tree"),
        ("racket", "tennis racket", "tennis racket"),
        ("dog", "hot dog,dog,cat", "dog"),
        ("yak", "cow", ""),
    ],
)
def test_entities(word, classes, expected):
    names = classes.split(",")
    weights = WordMatcher(wb.Vocabulary.from_names(names, ["on"])).match_entity(word)
    assert ",".join(list_matches(names, weights)) == expected


@pytest.mark.parametrize(
    ("word", "predicates", "forward", "inverse"),
    [
        ("ride", "on,rid,wear", "rid,on", ""),
        ("on", "sit on,on,under", "on,sit on", ""),
        ("perch on", "in,on", "on", ""),
        ("look at", "hold obj,look obj", "look obj", ""),
        ("talk on", "talk on phone instr,lay instr", "talk on phone instr", ""),
        ("lie on", "sit instr,lay instr", "lay instr", ""),
        ("under", "above,on", "", "above"),
        ("beside", "next to,on", "next to", "next to"),
        ("stand behind", "in front of,behind", "behind", "in front of"),
    ],
)
def test_predicates(word, predicates, forward, inverse):
    names = predicates.split(",")
    weights = WordMatcher(wb.Vocabulary.from_names(["cup"], names)).match_predicate(word)
    assert [",".join(list_matches(names, row)) for row in weights] == [forward, inverse]


@pytest.mark.parametrize(
    ("synonyms", "table"),
    [
        (lexicon.NOUN_SYNONYMS, lexicon.NOUN_HYPERNYMS),
        (lexicon.PREDICATE_SYNONYMS, lexicon.PREDICATE_HYPERNYMS),
        (lexicon.PREDICATE_SYNONYMS, lexicon.PREDICATE_INVERSES),
    ],
)
def test_the_tables_use_canonical_synonyms(synonyms, table):
    assert [word for word in (*table, *table.values()) if synonyms.get(word, word) != word] == []
