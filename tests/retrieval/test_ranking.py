"""Retrieval ranks, galleries, and the grouping of seeds."""

import numpy as np
import pytest
from scipy.stats import rankdata, ttest_rel

from tests.support.builders import VOCABULARY, generate_scenes
from workbench.retrieval import ranking
from workbench.retrieval.encoder import GraphEncoder
from workbench.retrieval.ranking import (
    CaptionImagePairs,
    Ranks,
    compute_target_ranks,
    select_galleries,
)
from workbench.retrieval.settings import RetrievalSettings
from workbench.retrieval.statistics import compute_gain_interval, group_seeds


def test_a_gain_of_equal_seeds_has_the_interval_of_a_paired_t_test():
    ranks = np.random.default_rng(0).integers(1, 40, (2, 50))  # method, query
    gain, margin = compute_gain_interval(*([Ranks(method, {})] * 2 for method in ranks))
    expected = ttest_rel(*100 * (ranks <= 20)).confidence_interval()
    assert (gain - margin, gain + margin) == pytest.approx(tuple(expected))


def test_validation_compares_each_caption_with_a_bounded_gallery(monkeypatch):
    scenes = generate_scenes(np.random.default_rng(0), 25)
    encoder = GraphEncoder(VOCABULARY, VOCABULARY, RetrievalSettings(width=8))
    expected = ranking.rank_pairs(encoder, CaptionImagePairs(scenes[1::3], scenes[1::3]))
    shapes = []

    def record_shape(similarities, target_indices):
        shapes.append(similarities.shape)
        return compute_target_ranks(similarities, target_indices)

    monkeypatch.setattr(ranking, "VALIDATION_GALLERY_SIZE", 10)
    monkeypatch.setattr(ranking, "compute_target_ranks", record_shape)
    ranks = ranking.rank_pairs(encoder, CaptionImagePairs(scenes, scenes))
    assert shapes == [(9, 9), (8, 8), (8, 8)]
    assert ranks[1::3].tolist() == expected.tolist()


def test_ties_get_the_worst_rank():
    similarities = np.random.default_rng(0).integers(4, size=(60, 60)) / 4
    expected = rankdata(-similarities, "max", axis=1).diagonal()
    assert compute_target_ranks(similarities, np.arange(60)).tolist() == expected.tolist()
    for constant in np.zeros((30, 30)), np.full((30, 30), np.nan):
        assert {*compute_target_ranks(constant, np.arange(30))} == {30}
    assert Ranks(np.array([1, 20, 21, 101]), {}).metrics == {"R@20": 50, "R@100": 75, "Med": 20.5}


@pytest.mark.parametrize(
    ("count", "sizes"), [(491, [491]), (1000, [1000]), (1200, [1000, 1200]), (6000, [1000, 5000])]
)
def test_galleries_depend_on_the_ids_and_not_on_their_order(count, sizes):
    ids = np.arange(count).astype(str).astype(object)
    forward, backward = (
        [{*ordered_ids[rows]} for rows in select_galleries(ordered_ids)]
        for ordered_ids in (ids, ids[::-1])
    )
    assert [*map(len, forward)] == sizes
    assert forward == backward


def build_ranks(seed, rank, gallery_size=3, **configuration):
    return Ranks(np.full(gallery_size, rank), {"seed": seed}, {"epochs": 1} | configuration)


def test_only_seeds_of_equal_configurations_are_grouped():
    seeds = [build_ranks(seed, 1, size) for seed in (0, 1) for size in (3, 5)]
    assert group_seeds(seeds) == {"": seeds}
    other = build_ranks(2, 1, epochs=6)
    assert group_seeds([*seeds, other]) == {" (epochs=1)": seeds, " (epochs=6)": [other]}


def test_one_seed_counts_once_in_a_group():
    first, repeated, different = build_ranks(0, 1), build_ranks(0, 1), build_ranks(0, 2)
    assert group_seeds([first, repeated, different]) == {"": [first], " (2)": [different]}
