"""Quality and speed targets of retrieval on real captions."""

import csv
import re
import time

import numpy as np
import pytest

import workbench as wb
from tests.support.markers import requires_parser
from workbench.retrieval import parser
from workbench.retrieval.triplets import (
    compute_average_precision,
    evaluate_triplet_retrieval,
    select_queries,
)

pytestmark = [pytest.mark.quality, requires_parser]


def singularize_triplets(triplets):
    """Lemmatize the nouns with spaCy, since FACTUAL keeps plurals."""
    nouns = tuple({noun for subject, _, object_ in triplets for noun in (subject, object_)})
    lemma = dict(
        zip(nouns, parser.lemmatize_vocabulary(wb.Vocabulary(nouns, ())).classes, strict=True)
    )
    return {(lemma[subject], predicate, lemma[object_]) for subject, predicate, object_ in triplets}


# dev.csv has only 12 captions of 14 words or more, so those come from train.csv.
@pytest.mark.parametrize(
    ("split", "min_word_count", "minimum_f1"), [("dev", 1, 68), ("dev", 10, 45), ("train", 14, 35)]
)
def test_parser_f1_on_factual(real_data, split, min_word_count, minimum_f1):
    with (real_data("factual") / f"{split}.csv").open(encoding="utf-8") as file:
        rows = [
            row for row in csv.DictReader(file) if len(row["caption"].split()) >= min_word_count
        ]
    parsed = parser.parse_captions([row["caption"] for row in rows])
    correct_count = predicted_count = target_count = 0
    for row in rows:
        facts = [
            re.split(r"\s*,\s*", fact)
            for fact in re.findall(r"\(\s*(.*?)\s*\)", row["scene_graph"])
        ]
        # "v:" marks a verb and "pv:" a passive one. "is" gives an attribute.
        relations = [
            (fact[0], fact[1].split(":")[-1], fact[2])
            for fact in facts
            if len(fact) == 3 and fact[1] != "is"
        ]
        targets = singularize_triplets(relations)
        extracted = singularize_triplets(parsed[row["caption"]].triplets)
        correct_count += len(targets & extracted)
        predicted_count += len(extracted)
        target_count += len(targets)
    f1 = 200 * correct_count / (predicted_count + target_count)
    precision, recall = correct_count / predicted_count, correct_count / target_count
    print(f"Precision {precision:.1%}, recall {recall:.1%}, F1 {f1:.1f}")
    assert f1 >= minimum_f1


@pytest.fixture(scope="module")
def run(real_data, tmp_path_factory):
    return wb.train(real_data("vg-5k"), tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize("graphs", ["none", "tde"])
def test_captions_retrieve_their_images_in_visual_genome(run, graphs):
    start_time = time.process_time()
    retriever = wb.train_retriever(run, graphs)
    seconds = time.process_time() - start_time
    (result,) = retriever.evaluate()
    print(f"{retriever.method}: {result.metrics}, trained in {seconds:.1f} CPU seconds")
    assert len(result.ranks) == 491
    assert result["R@20"] >= 20
    assert seconds < 120


def test_a_query_over_5000_images_takes_under_50_ms(run):
    retriever = wb.train_retriever(run)
    large = retriever.over(retriever.gallery[np.arange(5000) % len(retriever.gallery)])
    seconds = []
    for noun in "horse", "bike", "wave", "bus", "skateboard", "elephant", "train":
        start_time = time.perf_counter()
        assert len(large.search(f"a man in a red hat riding a {noun} near a tree").hits) == 5
        seconds.append(time.perf_counter() - start_time)
    print(f"A query takes {1000 * np.median(seconds):.1f} ms")
    assert np.median(seconds) < 0.05


@pytest.fixture(scope="module")
def v_coco_runs(real_data, tmp_path_factory):
    return [
        wb.train(real_data("v-coco"), tmp_path_factory.mktemp("run"), features="layout", seed=seed)
        for seed in range(3)
    ]


def test_relations_raise_triplet_retrieval_by_10_points_on_v_coco(v_coco_runs):
    seeds = [evaluate_triplet_retrieval(run, ["none", "objects only"]) for run in v_coco_runs]
    baseline, control = np.mean([[scores["retrieval_mAP"] for scores in seed] for seed in seeds], 0)
    print(f"mAP {baseline:.1f}, and {control:.1f} for objects only")
    assert baseline - control >= 10


def describe_v_coco_triplet(vocabulary, triplet):
    """Write a triplet such as (person, knife, "cut instr") as a sentence."""
    phrases = {
        "sit instr": "sitting on",
        "lay instr": "lying on",
        "look obj": "looking at",
        "talk_on_phone instr": "talking on",
        "work_on_computer instr": "working on",
        "ride instr": "riding",
        "hit obj": "hitting",
        "hit instr": "hitting with",
        "cut obj": "cutting",
        "cut instr": "cutting with",
        "eat instr": "eating with",
        "drink instr": "drinking from",
    }
    predicate = vocabulary.predicates[triplet[2]]
    verb, role = predicate.split()
    phrase = phrases.get(predicate, f"{verb}ing on" if role == "instr" else f"{verb}ing")
    return f"a person {phrase} a {vocabulary.classes[triplet[1]]}"


def test_relations_raise_search_by_sentence_by_10_points_on_v_coco(v_coco_runs):
    queries = select_queries(v_coco_runs[0].split("test"))

    def compute_map(run, graphs):
        retriever = wb.train_retriever(run, graphs)
        precisions = []
        for triplet, relevant_indices in queries.items():
            sentence = describe_v_coco_triplet(run.vocabulary, triplet)
            distances = np.empty(len(retriever.gallery))
            for hit in retriever.search(sentence, top=len(distances)).hits:
                distances[retriever.gallery.index_by_id[hit.id]] = hit.distance
            precisions.append(compute_average_precision(-distances, relevant_indices))
        return 100 * np.mean(precisions)

    baseline = np.mean([compute_map(run, "none") for run in v_coco_runs])
    control = compute_map(v_coco_runs[0], "objects only")  # the same for every seed
    print(f"mAP {baseline:.1f}, and {control:.1f} for objects only")
    assert baseline - control >= 10
