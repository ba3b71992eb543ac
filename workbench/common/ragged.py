"""Index arithmetic for ragged arrays: groups of rows, usually images, in one flat array.

With G groups and N rows, `counts` is the (G,) row count of each group, and `groups` is the (N,)
group index of each row.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
MIN_PACKED_SORT_SIZE = 1000  # below this, packing the keys takes longer than it saves


def compute_offsets(counts: Array) -> Array:
    """Return the (G,) index of each group's first row."""
    return np.cumsum(counts) - counts


def compute_group_indices(counts: Array) -> Array:
    """Return the (N,) group index of each row."""
    return np.repeat(np.arange(len(counts)), counts)


def concatenate_ranges(starts: Array, counts: Array) -> Array:
    """Return the concatenation of `arange(start, start + count)` for each start and count."""
    shifts = np.repeat(starts - compute_offsets(counts), counts)
    return shifts + np.arange(counts.sum())


def compute_indices_within_groups(groups: Array) -> Array:
    """Return the (N,) index of each row within its group. `groups` must be sorted."""
    is_first = np.ones(len(groups), bool)
    np.not_equal(groups[1:], groups[:-1], out=is_first[1:])
    offsets = np.flatnonzero(is_first)
    # Each row adds 1, and the first row of a group cancels the sum of the previous group.
    indices = np.ones(len(groups), np.intp)
    indices[offsets] = 1 - np.diff(offsets, prepend=-1)
    return indices.cumsum(out=indices)


def argsort_stably(keys: Array) -> Array:
    """Return the (N,) stable order of `keys`.

    NumPy vectorizes only its unstable sort, which is several times as fast. It gives the stable
    order if each int64 key has room for its index in the low bits.
    """
    if len(keys) >= MIN_PACKED_SORT_SIZE and keys.dtype == np.int64:
        index_bits = len(keys).bit_length()
        if max(int(keys.max()), -int(keys.min())).bit_length() + index_bits < 64:
            packed = keys << index_bits
            packed |= np.arange(len(keys))
            packed.sort()
            return packed & ((1 << index_bits) - 1)
    return np.argsort(keys, kind="stable")


def compute_ranking_keys(groups: Array, scores: Array) -> Array:
    """Return (N,) int64 keys that sort by group, then by descending score, which must be >= 0."""
    # Non-negative floats sort like their bit patterns, so one integer key encodes both criteria.
    score_bits = scores.astype(np.float32).view(np.int32)
    return (groups.astype(np.int64) << 32) - score_bits


def argsort_by_group_and_score(groups: Array, scores: Array) -> Array:
    """Return the (N,) stable order by group, then by descending score, which must be >= 0."""
    return argsort_stably(compute_ranking_keys(groups, scores))


def select_top_per_group(groups: Array, scores: Array, limit: int | Array) -> Array:
    """Select the rows with the highest scores in each group.

    Args:
        groups: (N,) group index of each row.
        scores: (N,) non-negative scores.
        limit: The maximum row count per group: one value, or (G,) values.

    Returns:
        The selected row indices, ordered by group and then by descending score.
    """
    order = argsort_by_group_and_score(groups, scores)
    sorted_groups = groups[order]
    limits = limit[sorted_groups] if isinstance(limit, np.ndarray) else limit
    ranks = compute_indices_within_groups(sorted_groups)
    return order[ranks < limits]


def match_equal_keys(left: Array, right: Array) -> tuple[Array, Array]:
    """Return the arrays i and j of an inner join, `left[i] == right[j]`, sorted by i and then j."""
    order = argsort_stably(right)
    sorted_keys = right[order]
    starts = np.searchsorted(sorted_keys, left)
    counts = np.searchsorted(sorted_keys, left, side="right") - starts
    return compute_group_indices(counts), order[concatenate_ranges(starts, counts)]


def enumerate_ordered_pairs(counts: Array) -> Array:
    """Return all (P, 2) pairs of two different rows of one group, sorted by subject and object."""
    groups = compute_group_indices(counts)
    group_sizes = counts[groups]
    group_offsets = compute_offsets(counts)[groups]
    subjects = compute_group_indices(group_sizes)
    objects = concatenate_ranges(group_offsets, group_sizes)
    pairs = np.stack([subjects, objects], axis=1)
    return pairs[subjects != objects]


def sort_by_group(groups: Array, relations: Array) -> tuple[Array, Array]:
    """Sort rows by group, and renumber the relations between them.

    Args:
        groups: (N,) group index of each row, in any order.
        relations: (M, 3) subject row, object row and predicate.

    Returns:
        The (N,) stable order of the rows, and a copy of `relations` that refers to the sorted rows
        and is itself sorted by group.
    """
    order = np.argsort(groups, kind="stable")
    subject_groups = groups[relations[:, 0]]
    relation_order = np.argsort(subject_groups, kind="stable")
    relations = relations[relation_order]
    new_indices = np.empty_like(order)
    new_indices[order] = np.arange(len(order))
    relations[:, :2] = new_indices[relations[:, :2]]
    return order, relations


def find_unique_rows(rows: Array) -> Array:
    """Return `np.unique(rows, axis=0)` for a few columns of indices, using one key per row."""
    shape = rows.max(0, initial=0) + 1
    keys = np.ravel_multi_index(tuple(rows.T), shape)
    sorted_keys = np.sort(keys)
    is_first = np.diff(sorted_keys, prepend=-1) > 0
    columns = np.unravel_index(sorted_keys[is_first], shape)
    return np.column_stack(columns)


def index_distinct_rows(*columns: Array) -> tuple[Array, Array]:
    """Number the distinct rows of a table in the order of their first occurrence.

    Args:
        *columns: (N,) finite numbers each. Integers must be below 2**53.

    Returns:
        The (D,) index of each distinct row's first occurrence, and the (N,) number of each row.
    """
    # Adding 0.0 converts to float64 and replaces -0.0, so that equal values have equal bits.
    bit_columns = [np.add(column, 0.0, dtype=float).view(np.uint64) for column in columns]
    hashes = np.zeros(len(columns[0]), np.uint64)
    for bits in bit_columns:
        hashes ^= bits
        hashes ^= hashes >> np.uint64(32)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
    order = np.argsort(hashes)
    is_first = np.diff(hashes[order], prepend=~hashes[order[:1]]) != 0
    first_rows = np.empty_like(order)
    first_rows[order] = np.minimum.reduceat(order, np.flatnonzero(is_first))[is_first.cumsum() - 1]
    if not all(np.array_equal(bits, bits[first_rows]) for bits in bit_columns):  # a hash collision
        _, rows, inverse = np.unique(
            np.column_stack(bit_columns), return_index=True, return_inverse=True, axis=0
        )
        first_rows = rows[inverse]
    is_distinct = first_rows == np.arange(len(order))
    return np.flatnonzero(is_distinct), (is_distinct.cumsum() - 1)[first_rows]


def compute_pair_keys(pairs: Array) -> Array:
    """Return one int64 key for each row of (P, 2) subject and object indices."""
    return (pairs[:, 0].astype(np.int64) << 32) + pairs[:, 1]


def pad_groups(rows: Array, counts: Array, fill_value: float = 0) -> tuple[Array, Array]:
    """Pad all groups to the largest row count, L.

    Args:
        rows: (N, ...) rows, sorted by group.
        counts: (G,) row count of each group.
        fill_value: The value of the padding.

    Returns:
        The (G, L, ...) padded rows, and a (G, L) mask that is False for padding.
    """
    mask = np.arange(counts.max(initial=0)) < counts[:, None]
    padded = np.full((*mask.shape, *rows.shape[1:]), fill_value, rows.dtype)
    padded[mask] = rows
    return padded, mask
