"""The caption parser, its cache, and the caption vocabulary."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import workbench as wb
from tests.support.markers import requires_parser
from workbench.data.readers.captions import load_captions
from workbench.data.synthetic.demo import COARSE_PREDICATES
from workbench.retrieval import parser
from workbench.retrieval.text_graph import TextGraph
from workbench.retrieval.vocabulary import UNKNOWN_TOKEN, CaptionVocabulary


@requires_parser
@pytest.mark.parametrize(
    ("sentence", "entities", "triplets"),
    [
        ("", "", ""),
        (" ?! ", "", ""),
        ("dogs", "dog", ""),
        ("a man riding a horse", "man,horse", "man/ride/horse"),
        ("MAN RIDING\nHORSE", "man,horse", "man/ride/horse"),
        ("man riding skateboard", "man,skateboard", "man/ride/skateboard"),
        ("a zebra grazing in a field", "zebra,field", "zebra/graze in/field"),
        ("a man skiing", "man", ""),
        ("an office building near a road", "office building,road", "office building/near/road"),
        ("Two women are sitting on a wooden bench.", "woman,bench", "woman/sit on/bench"),
        ("the cat is on top of the car", "cat,car", "cat/on top of/car"),
        ("a dog next to a red fire hydrant", "dog,fire hydrant", "dog/next to/fire hydrant"),
        ("there is a lamp beneath the window", "lamp,window", "lamp/under/window"),
        ("a cart pulled by a horse", "cart,horse", "horse/pull/cart"),
        ("a car parked by a tree", "car,tree", "car/park by/tree"),
        ("the elephant\u2019s ear.\0", "elephant,ear", "elephant/have/ear"),
        ("\udce9 the elephant's ear", "elephant,ear", "elephant/have/ear"),
        ("the elephant's ear", "elephant,ear", "elephant/have/ear"),
        ("a group of people flying kites", "people,kite", "people/fly/kite"),
        ("a cup and a plate on a table", "cup,plate,table", "cup/on/table,plate/on/table"),
        ("a boy in a hat holding a bat", "boy,hat,bat", "boy/wear/hat,boy/hold/bat"),
        ("the couch that a cat is sitting on", "couch,cat", "cat/sit on/couch"),
        ("A bus stops. A girl eats a pizza.", "bus,girl,pizza", "girl/eat/pizza"),
        ("a bowl with a fork and a lemon in it", "bowl,fork,lemon", "fork/in/bowl,lemon/in/bowl"),
        ("a cake with a candle on top", "cake,candle", "candle/on top of/cake"),
        ("a boy smiles as he throws a ball", "boy,ball", "boy/throw/ball"),
        (
            "a girl holding a cup in her hand",
            "girl,cup,hand",
            "girl/hold/cup,cup/in/hand,girl/have/hand",
        ),
        ("a red, white and blue kite above a pile of rocks", "kite,rock", "kite/above/rock"),
        ("a man with a blue shirt", "man,shirt", "man/wear/shirt"),
        ("a tree to the left of a house", "tree,house", "tree/at the left of/house"),
        ("a door on the right", "door", ""),
        ("a person eating a hot dog", "person,hot dog", "person/eat/hot dog"),
        ("fire hydrant near the street", "fire hydrant,street", "fire hydrant/near/street"),
        ("a horse riding a person", "horse,person", "horse/ride/person"),
    ],
)
def test_a_sentence_becomes_a_graph(sentence, entities, triplets):
    graph = parser.parse_caption(sentence)
    assert ",".join(graph.entities) == entities
    assert ",".join(map("/".join, graph.triplets)) == triplets


@requires_parser
def test_dataset_names_are_lemmatized_as_by_the_parser():
    names = wb.Vocabulary.from_names(
        ["Traffic_Lights", "bus", "glass", "building"], ["sitting on", "has", "wears a", "is below"]
    )
    assert parser.lemmatize_vocabulary(names) == wb.Vocabulary.from_names(
        ["traffic light", "bus", "glass", "building"], ["sit on", "have", "wear", "under"]
    )


@requires_parser
def test_parses_are_cached_and_a_corrupt_cache_is_rebuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    expected = {"a cup on a table": TextGraph(("cup", "table"), ((0, 1, "on"),))}
    assert parser.parse_captions([*expected]) == expected
    (cache_path,) = tmp_path.glob("captions/*.json")
    for corrupt_text in "{", cache_path.read_text().replace('"on"', '"in"'):
        cache_path.write_text(corrupt_text)
        assert parser.parse_captions([*expected]) == expected
    monkeypatch.setattr(parser, "load_pipeline", None)
    assert parser.parse_captions([*expected] * 2) == expected


@requires_parser
def test_another_grammar_version_does_not_read_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    parser.parse_captions(["a cup on a table"])
    monkeypatch.setattr(parser, "GRAMMAR_VERSION", parser.GRAMMAR_VERSION + 1)
    monkeypatch.setattr(parser, "extract_text_graph", lambda _: TextGraph(("new",)))
    assert parser.parse_captions(["a cup on a table"]) == {"a cup on a table": TextGraph(("new",))}


@requires_parser
def test_long_captions():
    case = json.loads(Path(__file__).with_name("long_captions.json").read_text(encoding="utf-8"))
    expected = {
        (caption, *triplet)
        for caption, triplets in case["triplets"].items()
        for triplet in triplets
    }
    extracted = {
        (caption, *triplet)
        for caption in case["triplets"]
        for triplet in parser.parse_caption(caption).triplets
    }
    assert 200 * len(expected & extracted) / (len(expected) + len(extracted)) >= case["minimum_F1"]


def test_rare_words_are_unknown_unless_a_part_of_them_is_known():
    common, rare = TextGraph(("man", "tree"), ((0, 1, "on"),)), TextGraph(("yak",))
    vocabulary = CaptionVocabulary.from_graphs([common, common, rare], min_count=2)
    assert vocabulary.names == wb.Vocabulary.from_names(
        [UNKNOWN_TOKEN, "man", "tree"], [UNKNOWN_TOKEN, "on"]
    )
    query = TextGraph(("yak", "pine tree"), ((0, 1, "perch on"), (1, 0, "shade")))
    indexed = vocabulary.index_graphs({"empty": TextGraph(), "a": common, "b": query})
    assert indexed.triplets.tolist() == [[2, 3, 2], [1, 3, 2], [3, 1, 1]]
    assert vocabulary.get_entity_index("guy") == vocabulary.get_entity_index("man")


@requires_parser
def test_demo_captions_describe_the_complete_ground_truth(small_demo):
    targets, names = (
        small_demo.truth.split("train"),
        parser.lemmatize_vocabulary(small_demo.vocabulary),
    )
    captions = load_captions(small_demo)["train"]
    correct_count = 0
    for image, (sentence,) in captions.items():
        triplets = targets[image].triplets
        expected = {
            (names.classes[subject], names.predicates[predicate], names.classes[object_])
            for subject, object_, predicate in triplets
        }
        correct_count += bool(expected & {*parser.parse_caption(sentence).triplets})
    assert correct_count >= 0.9 * len(captions)
    fine_predicate_counts = [
        sum(
            predicate in text
            for predicate in COARSE_PREDICATES
            for (text,) in captions_by_id.values()
        )
        for captions_by_id in (captions, load_captions(replace(small_demo, truth=None))["train"])
    ]
    assert fine_predicate_counts[0] > fine_predicate_counts[1]
