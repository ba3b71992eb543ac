"""Precision and recall of one ranking at many NRF thresholds, without ranking it again."""

from collections.abc import Iterable

import numpy as np

from workbench.common.ragged import Array
from workbench.decision.predictions import compute_nrf_mask
from workbench.metrics.base import TOP_K
from workbench.metrics.duplicates import find_repeated_pairs
from workbench.metrics.ranking import Ranking
from workbench.metrics.recall import compute_group_weights, compute_harmonic_mean

WORD_BITS = 64


class PrefixCounter:
    """Counts the true values of a mask before fixed indices, from the mask's packed bits."""

    def __init__(self, indices: Array) -> None:
        self._word_indices, bit_indices = np.divmod(indices, WORD_BITS)
        self._low_bits = (np.uint64(1) << bit_indices.astype(np.uint64)) - np.uint64(1)

    def count_before(self, mask: Array) -> Array:
        """Return `mask[:index].sum()` for each index, which is at most `len(mask)`."""
        words = np.zeros(len(mask) // WORD_BITS + 1, "<u8")
        packed = np.packbits(mask, bitorder="little")
        words.view(np.uint8)[: len(packed)] = packed
        word_counts = np.bitwise_count(words).astype(np.int64)
        earlier_counts = word_counts.cumsum() - word_counts
        partial_counts = np.bitwise_count(words[self._word_indices] & self._low_bits)
        return earlier_counts[self._word_indices] + partial_counts


def compute_threshold_curve(
    ranking: Ranking, thresholds: Iterable[float | None]
) -> dict[float, dict[str, float]]:
    """Compute "precision", "R@100" and "F1" in percent, under the "release" protocol.

    Args:
        ranking: The unfiltered pairs.
        thresholds: NRF thresholds. None keeps every pair, and has the key 1 in the result.
    """
    matches = ranking.matches
    targets = matches.targets
    links = np.flatnonzero(matches.is_predicate_correct)
    correct_rows, link_rows = np.unique(matches.prediction_indices[links], return_inverse=True)
    link_targets = matches.target_indices[links]
    correct_images = matches.image_indices[correct_rows]
    image_bounds = np.searchsorted(matches.image_indices, np.arange(len(targets) + 1, dtype="i4"))
    counter = PrefixCounter(np.concatenate([image_bounds, correct_rows]))
    target_weights = compute_group_weights(targets.relation_image_indices)
    has_predicate = matches.predicates > 0

    curve = {}
    for nrf in thresholds:
        is_kept = has_predicate & (nrf is None or compute_nrf_mask(ranking.background, nrf))
        if matches.pair_groups is not None:
            is_kept[find_repeated_pairs(matches.image_indices, matches.pair_groups, is_kept)] = 0
        image_offsets, row_offsets = np.split(counter.count_before(is_kept), [len(image_bounds)])
        is_hit = is_kept[correct_rows] & (row_offsets - image_offsets[correct_images] < TOP_K)
        is_found = np.zeros(len(target_weights), bool)
        is_found[link_targets[is_hit[link_rows]]] = True
        prediction_count = np.diff(image_offsets).clip(max=TOP_K).sum()
        precision = 100 * float(is_hit.sum() / max(prediction_count, 1))
        recall = 100 * float(np.average(is_found, weights=target_weights))
        f1 = compute_harmonic_mean(precision, recall)
        curve[1.0 if nrf is None else nrf] = {"precision": precision, "R@100": recall, "F1": f1}
    return curve
