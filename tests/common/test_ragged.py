"""Ragged-array indexing and box overlap."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.common import ragged
from workbench.common.boxes import compute_iou

fast_settings = settings(max_examples=40, deadline=None, derandomize=True)
small_lists = st.lists(st.integers(0, 4), max_size=8).map(lambda values: np.array(values, int))


@fast_settings
@given(small_lists, small_lists)
def test_match_equal_keys_finds_every_equal_pair(left, right):
    expected = [(i, j) for i, a in enumerate(left) for j, b in enumerate(right) if a == b]
    assert [*zip(*ragged.match_equal_keys(left, right), strict=True)] == expected


@fast_settings
@given(small_lists)
def test_ordered_pairs_stay_within_their_group(counts):
    group = ragged.compute_group_indices(counts)
    rows = range(len(group))
    expected = [[i, j] for i in rows for j in rows if i != j and group[i] == group[j]]
    assert ragged.enumerate_ordered_pairs(counts).tolist() == expected


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3), max_size=20))
@settings(max_examples=30, deadline=None, derandomize=True)
def test_unique_rows_are_sorted_and_distinct(rows):
    actual = ragged.find_unique_rows(np.array(rows, int).reshape(-1, 3))
    assert [*map(tuple, actual.tolist())] == sorted({*rows})


def test_iou_counts_both_corners_as_inside_the_box():
    assert compute_iou(np.array([0.0, 0, 9, 9]), np.array([5.0, 0, 14, 9])) == pytest.approx(
        50 / 150
    )


@pytest.mark.parametrize("bit_count", [3, 40, 52, 53, 62])
def test_stable_order_equals_that_of_numpy(bit_count):
    rng = np.random.default_rng(0)
    keys = rng.choice(rng.integers(1 - (1 << bit_count), 1 << bit_count, 300), 2000)
    assert ragged.argsort_stably(keys).tolist() == np.argsort(keys, kind="stable").tolist()


@fast_settings
@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([0.0, -0.0, 0.5, 1e9])), max_size=12))
def test_distinct_rows_are_numbered_by_first_occurrence(rows):
    distinct_rows = list(dict.fromkeys(rows))
    first_indices, numbers = ragged.index_distinct_rows(*np.reshape(rows, (-1, 2)).T)
    assert first_indices.tolist() == [rows.index(row) for row in distinct_rows]
    assert numbers.tolist() == [distinct_rows.index(row) for row in rows]


def test_rows_with_the_same_hash_stay_distinct():
    bits = np.float64(1).view(np.uint64)
    first_hash = int(bits ^ (bits >> np.uint64(32))) * 0x9E3779B97F4A7C15 % (1 << 64)
    # The second value cancels the hash of the first, as in a row of zeros.
    columns = np.array([0.0, 1.0, 0.0]), np.array([0, first_hash, 0], np.uint64).view(float)
    assert ragged.index_distinct_rows(*columns)[1].tolist() == [0, 1, 0]
