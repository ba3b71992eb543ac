"""The matching of a query to a retrieved graph."""

import workbench as wb
from tests.support.builders import ON, RIDING, VOCABULARY, WEARING, build_scene
from workbench.retrieval.graph_index import WeightedQuery
from workbench.retrieval.image_graphs import ScoredGraphs
from workbench.retrieval.search_results import match_query
from workbench.retrieval.text_graph import TextGraph
from workbench.retrieval.word_matching import WordMatcher


def match_text_graph(image, query, names, lemmas):
    weighted_query = WeightedQuery.from_text_graph(query, WordMatcher(lemmas))
    return match_query(ScoredGraphs.from_graphs(image), weighted_query, names)


def test_query_triplets_are_matched():
    lemmas = wb.Vocabulary(VOCABULARY.classes, ("background", "on", "ride", "wear"))
    query = TextGraph(("man", "race horse"), ((0, 1, "ride"),))
    image = build_scene([(0, 2, WEARING), (1, 0, RIDING), (0, 1, ON), (0, 1, RIDING)])
    objects, edges = match_text_graph(image, query, VOCABULARY, lemmas)
    assert objects == {0: "man", 1: "horse"}
    assert [(" ".join(edge.triplet), edge.match) for edge in edges] == [
        ("man riding horse", "triplet"),
        ("man on horse", "pair"),
        ("man wearing hat", "none"),
        ("horse riding man", "none"),
    ]


def test_of_matches_the_inverse_of_have():
    names = wb.Vocabulary(VOCABULARY.classes, ("background", "of"))
    query = TextGraph(("man", "hat"), ((0, 1, "have"),))
    _, edges = match_text_graph(build_scene([(0, 2, 1), (2, 0, 1)]), query, names, names)
    assert [(edge.triplet[0], edge.match) for edge in edges] == [
        ("hat", "triplet"),
        ("man", "pair"),
    ]
