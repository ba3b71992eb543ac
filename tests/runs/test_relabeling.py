"""IETrans: both transfers on worked examples, and as a transform of any model."""

import ast
import inspect
from dataclasses import replace

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support.builders import generate_dataset
from tests.support.runs import assert_same_weights, interrupt_at_step
from tests.support.settings import TINY_SETTINGS
from workbench.runs import relabeling

SETTINGS = TINY_SETTINGS | {"word_vectors": None}
MAN, HORSE, CUP = 1, 2, 3
ON, RIDING, NEAR = 1, 2, 3


def build_example(general_count=10):
    """(man, on, horse) is a small fraction of "on", and (man, riding, horse) is 4 of 8."""
    rows = [(MAN, HORSE, ON)] * general_count + [(MAN, HORSE, RIDING)] * 4
    rows += [(CUP, CUP, ON)] * 990 + [(MAN, CUP, RIDING)] * 4
    probabilities = np.zeros((len(rows), 4))
    probabilities[:, RIDING] = 0.3
    probabilities[:general_count, RIDING] = np.linspace(0.1, 0.2, general_count)
    probabilities[:, ON] = 1 - probabilities[:, RIDING]
    return np.array(rows), probabilities


@pytest.mark.parametrize(("general_count", "moved_count"), [(10, 7), (90, 63)])
def test_internal_transfer_moves_the_most_probable_general_relations(general_count, moved_count):
    triplets, probabilities = build_example(general_count)
    expected = triplets[:, 2].copy()
    expected[general_count - moved_count : general_count] = RIDING
    assert relabeling.transfer_internally(triplets, probabilities, 0.7).tolist() == [*expected]


def test_internal_transfer_requires_a_confusion():
    triplets, probabilities = build_example()
    probabilities[10:14, [ON, RIDING]] = 0.4, 0.6
    assert (relabeling.transfer_internally(triplets, probabilities, 1) == triplets[:, 2]).all()


def test_the_most_attractive_target_wins_and_transfers_do_not_chain():
    triplets, probabilities = build_example()
    triplets = np.vstack([triplets, (MAN, HORSE, NEAR)])  # its attraction is 1
    probabilities = np.vstack([probabilities, (0, 0.7, 0.1, 0.2)])  # only "on" outranks it
    actual = relabeling.transfer_internally(triplets, probabilities, 1)
    assert actual[:14].tolist() == [NEAR] * 10 + [RIDING] * 4


def test_external_transfer_discards_frequent_predicates_and_ranks_by_background():
    pairs = np.array([[0, 1], [1, 0], [0, 2], [2, 0]])
    logits = torch.tensor([[0.0, 2, 1, 0], [0, 9, 1, 0], [3, 0, 0, 1], [0, 9, 9, 9]])
    is_permitted = np.array([[0, 1, 1, 0], [0, 0, 1, 1], [0, 0, 0, 1], [0, 0, 0, 0]], bool)
    candidates = relabeling.label_candidates(pairs, logits, is_permitted)
    e = np.e
    expected = [1 / (1 + e**2 + e), 1 / (2 + e), e**3 / (e**3 + e)]
    np.testing.assert_allclose(candidates.background_probabilities, expected, rtol=1e-6)
    counts = np.array([0, 100, 5, 1])
    select = relabeling.transfer_externally
    assert select(candidates, counts, 1, 0.34).tolist() == [[1, 0, RIDING], [0, 2, NEAR]]
    assert select(candidates, counts, 0.67, 0.34).tolist() == [[1, 0, RIDING]]


def test_new_relations_are_unannotated_overlapping_and_seen_with_any_teacher_indices(tmp_path):
    dataset = generate_dataset()
    vocabulary, train = dataset.vocabulary, dataset.split("train")
    train = replace(train, relations=np.vstack([(0, 0, ON), train.relations]))
    teacher = wb.train(dataset, tmp_path, **SETTINGS)

    def transform(graphs, names):
        ietrans = relabeling.IETrans(teacher.settings, teacher.device, teacher=tmp_path, frequent=0)
        return ietrans.transform_graphs(graphs, names)

    result = transform(train, vocabulary)
    annotated = {*map(tuple, train.relations[:, :2])}
    seen = {*map(tuple, train.triplets)}
    expected = {
        (subject, other)
        for subject, image_index in enumerate(train.box_image_indices)
        for other in np.flatnonzero(train.box_image_indices == image_index)
        if subject != other
        and (train.boxes[subject, :2] <= train.boxes[other, 2:]).all()
        and (train.boxes[other, :2] <= train.boxes[subject, 2:]).all()
        and tuple(train.labels[[subject, other]]) in {triplet[:2] for triplet in seen}
    }
    assert {*map(tuple, result.relations[:, :2])} == annotated | expected
    assert len(result.relations) == len(train.relations) + len(expected - annotated)
    assert {*map(tuple, result.triplets)} <= seen

    reversed_names = wb.Vocabulary.from_names(
        vocabulary.classes[:0:-1], vocabulary.predicates[:0:-1]
    )
    maps = vocabulary.compute_index_maps(reversed_names, "")
    other = transform(train.remap_labels(*maps), reversed_names)
    np.testing.assert_array_equal(other.relations, result.remap_labels(*maps).relations)


def test_the_result_does_not_depend_on_the_inference_batches(monkeypatch):
    dataset = generate_dataset()
    ietrans = relabeling.IETrans(wb.Settings.create(**SETTINGS), torch.device("cpu"))
    expected = ietrans.transform_graphs(dataset.split("train"), dataset.vocabulary)
    monkeypatch.setattr(wb.FeatureExtractor, "images_per_pass", 4)
    actual = ietrans.transform_graphs(dataset.split("train"), dataset.vocabulary)
    np.testing.assert_array_equal(actual.relations, expected.relations)


@pytest.mark.parametrize("model", ["motifs", "penet", "freq"])
def test_a_model_trains_on_the_relabeled_data(tmp_path, model):
    dataset = generate_dataset()
    run = wb.train(dataset, tmp_path, model=model, transforms="ietrans", **SETTINGS)
    assert run.model.predicate_counts.sum() > len(dataset.split("train").relations)
    assert run.evaluate().about["method"] == "IETrans"
    assert run.dataset.compute_fingerprint() == generate_dataset().compute_fingerprint()


def test_a_run_resumes_exactly_with_a_new_or_a_cached_teacher(tmp_path, monkeypatch):
    settings = SETTINGS | {"transforms": "ietrans", "loss": "rwt", "seed": 17}
    wb.train(generate_dataset(), tmp_path / "whole", **settings)
    interrupt_at_step(monkeypatch, 5)
    with pytest.raises(KeyboardInterrupt):
        wb.train(generate_dataset(), tmp_path / "resumed", **settings)
    wb.train(generate_dataset(), tmp_path / "resumed", resume=True)
    assert_same_weights(tmp_path / "whole", tmp_path / "resumed")


def test_the_module_imports_only_public_names():
    for node in ast.walk(ast.parse(inspect.getsource(relabeling))):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("workbench") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("workbench"):
            for alias in node.names:
                assert getattr(wb, alias.name) is getattr(relabeling, alias.name)
