"""The frequency prior: counts, lookups, and the sparse layout of large vocabularies."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support.builders import (
    BOXES,
    HAT,
    HORSE,
    MAN,
    ON,
    RIDING,
    WEARING,
    build_scene,
    generate_dataset,
    generate_scenes,
    record_effect_logits,
)
from tests.support.settings import TINY_SETTINGS
from workbench.common import ragged
from workbench.engine.trainer import Trainer
from workbench.features.base import PaddedGrid
from workbench.models import frequency_prior
from workbench.models.frequency_prior import FrequencyPrior, count_triplets

LAYOUT_SETTINGS = TINY_SETTINGS | {"features": "layout", "word_vectors": None}


def create_dataset(class_count, predicate_count, seed=0):
    names = [f"c{n}" for n in range(class_count)], [f"p{n}" for n in range(predicate_count)]
    return generate_dataset(seed, wb.Vocabulary.from_names(*names))


@pytest.fixture
def priors(monkeypatch):
    """A dense and a sparse prior for 12 classes and 5 predicates, counted on the same images."""
    train = generate_scenes(np.random.default_rng(0), 15, classes=12, predicates=5)
    (dense := FrequencyPrior(13, 6)).initialize_from_counts(train)
    monkeypatch.setattr(frequency_prior, "MAX_DENSE_ENTRIES", 0)
    monkeypatch.setattr(frequency_prior, "MAX_SOFT_LOOKUP_VALUES", 100)
    (sparse := FrequencyPrior(13, 6)).initialize_from_counts(train)
    assert len(sparse.table) == len(np.unique(train.triplets[:, :2], axis=0)) + 1
    return dense, sparse


def look_up_all_pairs(prior):
    return prior(torch.arange(13), torch.cartesian_prod(*[torch.arange(13)] * 2))


def test_prior_is_log_of_probability_plus_epsilon():
    prior = FrequencyPrior(4, 4)
    prior.initialize_from_counts(
        build_scene([(0, 1, RIDING)] * 2, boxes=[[0, 0, 9, 9], [5, 5, 20, 20], BOXES[2]])
    )
    row = prior(torch.tensor([MAN, HORSE]), torch.tensor([[0, 1]]))[0]
    assert row.exp().tolist() == pytest.approx([0.501, 0.001, 0.501, 0.001])


def test_boxes_that_share_only_an_edge_do_not_overlap():
    image = build_scene([(0, 1, ON)], boxes=[[0, 0, 9, 9], [9, 0, 20, 9], BOXES[2]])
    counts = count_triplets(image, 4, 4).reshape(4, 4, 4)
    assert counts[MAN, HORSE].tolist() == [2, 1, 0, 0]
    assert counts[1:, 1:, 0].tolist() == [[1, 2, 2], [2, 1, 2], [2, 2, 1]]


def test_prior_counts_only_overlapping_boxes():
    boxes = [[0, 0, 9, 9], [5, 5, 20, 20], [50, 50, 60, 60]]
    counts = count_triplets(
        build_scene([(0, 1, RIDING), (0, 1, RIDING), (0, 2, WEARING)], boxes=boxes), 4, 4
    ).reshape(4, 4, 4)
    assert counts[MAN, HORSE].tolist() == [2, 0, 2, 0]
    assert counts[HORSE, MAN].tolist() == [2, 0, 0, 0]
    assert counts[MAN, HAT].tolist() == [1, 0, 0, 0]


def test_soft_lookup_is_expectation_of_hard_lookup():
    prior = FrequencyPrior(4, 4)
    prior.initialize_from_counts(generate_scenes(np.random.default_rng(0), 20))
    probabilities = torch.linspace(0, 3, 12).sin().view(3, 4).softmax(1)
    grid = PaddedGrid(torch.tensor([0, 1, 1]), torch.tensor([0, 0, 1]), (2, 2))
    expected = torch.einsum(
        "s,o,sor->r", probabilities[2], probabilities[1], prior.table.view(4, 4, 4)
    )
    torch.testing.assert_close(
        prior.build_soft_lookup(probabilities, grid)(torch.tensor([[2, 1]]))[0], expected
    )


def test_sparse_lookups_equal_dense_lookups(priors):
    dense, sparse = priors
    assert torch.equal(look_up_all_pairs(sparse), dense.table)
    assert torch.equal(sparse.sum_predicates(), dense.sum_predicates())
    probabilities = torch.linspace(0, 90, 5 * 13).sin().mul(3).view(5, 13).softmax(1)
    grid = PaddedGrid(torch.tensor([0, 0, 1, 1, 1]), torch.tensor([0, 1, 0, 1, 2]), (2, 3))
    pairs = torch.tensor(ragged.enumerate_ordered_pairs(np.array([2, 3])))
    for values in probabilities, torch.zeros_like(probabilities):  # as under fill="zero"
        torch.testing.assert_close(*(x.build_soft_lookup(values, grid)(pairs) for x in priors))
        torch.testing.assert_close(*(x.build_constant_soft_lookup(values)(pairs) for x in priors))


def test_sparse_lookups_never_read_a_tensor_on_the_host(priors, monkeypatch):
    monkeypatch.setattr(frequency_prior, "autocast", lambda *_: nullcontext())  # no meta support
    sparse = copy.deepcopy(priors[1]).to("meta")  # where a read or a data-dependent shape raises
    labels, pairs = (torch.zeros(x, dtype=torch.long, device="meta") for x in ((5,), (8, 2)))
    probabilities = torch.zeros(5, 13, device="meta")
    assert sparse(labels, pairs).shape == (8, 6)
    assert sparse.build_soft_lookup(probabilities, None)(pairs).shape == (8, 6)
    assert sparse.build_constant_soft_lookup(probabilities)(pairs).shape == (8, 6)


def test_the_row_of_unseen_label_pairs_is_not_trained(priors):
    look_up_all_pairs(sparse := priors[1]).sum().backward()
    assert sparse.table.grad.sum(1).tolist() == [6] * (len(sparse.table) - 1) + [0]


@pytest.mark.parametrize("model", ["motifs", "vctree", "vtranse", "kern", "freq"])
def test_1600_classes_and_300_predicates_train_and_evaluate(tmp_path, model):
    data = create_dataset(1600, 300)
    run = wb.train(
        data, tmp_path, **LAYOUT_SETTINGS | {"model": model, "epochs": 1, "hidden_width": 2}
    )
    table = run.model.shares if model == "kern" else run.model.prior.table
    assert len(table) <= len(data.stored["train"].relations) + 1
    for effect in run.effects:
        assert np.isfinite(record_effect_logits(run, run.split(), effect)).all()


@pytest.mark.parametrize("model", ["freq", "kern"])
def test_a_counted_prior_gives_the_same_run_in_both_layouts(tmp_path, monkeypatch, model):
    data = create_dataset(12, 5)
    dense = wb.train(data, tmp_path / "dense", **LAYOUT_SETTINGS, model=model)
    monkeypatch.setattr(frequency_prior, "MAX_DENSE_ENTRIES", 0)
    sparse = wb.train(data, tmp_path / "sparse", **LAYOUT_SETTINGS, model=model)
    assert sparse.model.state_dict().keys() > dense.model.state_dict().keys()
    np.testing.assert_array_equal(
        *(record_effect_logits(x, x.split(), "none") for x in (dense, sparse))
    )


@pytest.mark.parametrize("stored_limit", [0, 10**9], ids=["sparse", "dense"])
def test_a_large_table_resumes_in_its_stored_layout(tmp_path, monkeypatch, stored_limit):
    data, train_step = create_dataset(12, 5), Trainer.train_step

    def interrupt_train_step(trainer, batch):
        if trainer.history:
            raise KeyboardInterrupt
        return train_step(trainer, batch)

    monkeypatch.setattr(frequency_prior, "MAX_DENSE_ENTRIES", stored_limit)
    expected = wb.train(data, tmp_path / "whole", **LAYOUT_SETTINGS)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Trainer, "train_step", interrupt_train_step)
        wb.train(data, tmp_path / "resumed", **LAYOUT_SETTINGS)
    monkeypatch.setattr(frequency_prior, "MAX_DENSE_ENTRIES", 0)
    resumed = wb.train(data, tmp_path / "resumed", resume=True)
    assert (resumed.model.prior.label_pairs is None) == bool(stored_limit)
    assert torch.equal(resumed.model.prior.table, expected.model.prior.table)


def test_fine_tuning_trains_rows_for_new_label_pairs(tmp_path, monkeypatch):
    monkeypatch.setattr(frequency_prior, "MAX_DENSE_ENTRIES", 0)
    first = wb.train(create_dataset(12, 5), tmp_path / "first", **LAYOUT_SETTINGS)
    second = wb.train(create_dataset(12, 5, seed=1), tmp_path / "second", init=first.path)
    before, after = (look_up_all_pairs(run.model.prior) for run in (first, second))
    new_keys = np.setdiff1d(second.model.prior.label_pairs, first.model.prior.label_pairs)
    assert len(new_keys) > 0
    assert (before != after)[new_keys].any(1).all()
    assert (before - after).abs().max() < 0.1
