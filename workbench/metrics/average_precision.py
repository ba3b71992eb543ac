"""PASCAL VOC's all-point average precision (AP) of triplets, and each predicate's AP."""

from typing import Self

import numpy as np

from workbench.common import ragged
from workbench.common.accumulator import ChunkedAccumulator
from workbench.common.ragged import Array
from workbench.metrics.base import METRICS, TOP_K, BatchMetric, MetricConfig
from workbench.metrics.batch import MatchedBatch
from workbench.metrics.matching import MIN_IOU, Matches, MatchResult


class AveragePrecision:
    """Accumulates scored detections of several categories, in eight bytes each.

    Detections with equal scores pass a threshold together, so their order has no effect.
    """

    def __init__(self) -> None:
        self._target_categories: ChunkedAccumulator[Array] = ChunkedAccumulator()
        self._true_keys: ChunkedAccumulator[Array] = ChunkedAccumulator()
        self._all_keys: ChunkedAccumulator[Array] = ChunkedAccumulator()

    def add_detections(
        self, target_categories: Array, categories: Array, scores: Array, is_true: Array
    ) -> None:
        """Add one batch.

        Args:
            target_categories: (T,) category of each ground-truth relation.
            categories: (P,) category of each detection.
            scores: (P,) non-negative scores.
            is_true: (P,) bool: whether each detection is a true positive.
        """
        keys = ragged.compute_ranking_keys(categories, scores)
        self._target_categories.extend([target_categories.astype(np.int64)])
        self._true_keys.extend([keys[is_true]])
        self._all_keys.extend([keys])

    def add_matches(
        self, result: MatchResult, scores: Array, top: int, requires_higher_iou: bool = False
    ) -> None:
        """Add each image's first `top` predictions, with their predicates as the categories.

        Args:
            result: The matches of P predictions.
            scores: (P,) triplet scores.
            top: The rank cutoff.
            requires_higher_iou: As for `find_true_positives`.
        """
        matches = result.matches
        is_top = result.prediction_ranks < top
        is_true = find_true_positives(result, requires_higher_iou)
        self.add_detections(
            matches.targets.relations[:, 2],
            matches.predicates[is_top],
            scores[is_top],
            is_true[is_top],
        )

    def merge_state(self, other: Self) -> None:
        """Add the detections and the ground truth of `other`."""
        self._target_categories.extend(other._target_categories.chunks)
        self._true_keys.extend(other._true_keys.chunks)
        self._all_keys.extend(other._all_keys.chunks)

    def compute(self, category_count: int = 0) -> tuple[Array, Array]:
        """Return each category's AP in percent (NaN without ground truth) and its target count."""
        target_counts = np.bincount(self._target_categories.concatenate(), minlength=category_count)
        true_keys = np.sort(self._true_keys.concatenate())
        all_keys = self._all_keys.concatenate()
        all_keys.sort()
        # A category's keys lie between that of an infinite score and that of a score of 0.
        boundaries = ragged.compute_ranking_keys(
            np.arange(len(target_counts) + 1), np.full(len(target_counts) + 1, np.inf)
        )
        true_starts = np.searchsorted(true_keys, boundaries)
        all_starts = np.searchsorted(all_keys, boundaries)
        true_ends = np.searchsorted(true_keys, true_keys, "right")
        all_ends = np.searchsorted(all_keys, true_keys, "right")
        areas = np.zeros(len(target_counts))
        for category in np.flatnonzero(np.diff(true_starts)):
            rows = slice(true_starts[category], true_starts[category + 1])
            true_counts = true_ends[rows] - true_starts[category]
            precisions = true_counts / (all_ends[rows] - all_starts[category])
            areas[category] = np.maximum.accumulate(precisions[::-1]).sum()
        return 100 * areas / np.where(target_counts > 0, target_counts, np.nan), target_counts


def find_true_positives(result: MatchResult, requires_higher_iou: bool = False) -> Array:
    """Return the (P,) mask of the predictions that PASCAL VOC's rule counts as correct.

    Each prediction claims the relation with its three labels that it overlaps most. It is correct
    unless an earlier prediction has claimed that relation; no other relation is tried.

    Args:
        result: The matches of P predictions.
        requires_higher_iou: Whether an IoU of exactly `MIN_IOU` is too low.
    """
    matches = result.matches
    links = result.kept_links[matches.is_predicate_correct[result.kept_links]]
    if requires_higher_iou:
        links = links[matches.ious[links] > MIN_IOU]
    return mark_first_claims(matches, links)


def mark_first_claims(matches: Matches, links: Array) -> Array:
    """Return the (P,) mask of `find_true_positives`, given the indices of the valid links."""
    best_links = links[np.diff(matches.prediction_indices[links], prepend=-1) > 0]
    _, first_rows = np.unique(matches.target_indices[best_links], return_index=True)
    is_true = np.zeros(len(matches.predicates), bool)
    is_true[matches.prediction_indices[best_links[first_rows]]] = True
    return is_true


@METRICS.register_entry("average_precision")
class PredicateAveragePrecisionMetric(BatchMetric):
    """Each predicate's AP over the first `TOP_K` predictions of all images."""

    def __init__(self, config: MetricConfig) -> None:
        super().__init__(config)
        self.detections = AveragePrecision()

    def update_batch(self, batch: MatchedBatch) -> None:
        """Add the detections of one batch. Open Images requires an IoU above `MIN_IOU`."""
        is_open_images = self.config.protocol == "oi"
        self.detections.add_matches(
            batch.result, batch.ranked.triplet_scores, TOP_K, is_open_images
        )

    def merge_state(self, other: Self) -> None:
        """Add the detections of `other`."""
        self.detections.merge_state(other.detections)

    def compute(self) -> dict[str, float]:
        """Return no value, since the metric has one for each predicate."""
        return {}

    def compute_per_predicate(self) -> dict[str, Array]:
        """Compute "average_precision" in percent."""
        values, _ = self.detections.compute(len(self.config.vocabulary.predicates))
        return {"average_precision": values}
