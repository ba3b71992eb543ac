"""Precision and expected calibration error (eCE), from a histogram of the triplet scores."""

from typing import Self

import numpy as np

from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.decision.predictions import Predictions
from workbench.metrics.base import METRICS, TOP_K, Metric, MetricConfig
from workbench.metrics.matching import MatchResult

CALIBRATION_BIN_COUNT = 15


def compute_calibration_bins(scores: Array, is_correct: Array) -> Array:
    """Histogram predictions in equal-width bins of their score.

    Args:
        scores: (P,) triplet scores from 0 to 1.
        is_correct: (P,) bool.

    Returns:
        (3, CALIBRATION_BIN_COUNT) float64. The rows are the number of predictions, the number of
        correct ones, and the sum of the scores.
    """
    indices = np.minimum(
        (scores * CALIBRATION_BIN_COUNT).astype(np.intp), CALIBRATION_BIN_COUNT - 1
    )
    counts = np.bincount(indices, minlength=CALIBRATION_BIN_COUNT)
    correct_counts = np.bincount(indices[is_correct], minlength=CALIBRATION_BIN_COUNT)
    score_sums = np.bincount(indices, scores, CALIBRATION_BIN_COUNT)
    return np.stack([counts, correct_counts, score_sums])


def compute_precision(bins: Array) -> float:
    """Compute the percentage of correct predictions in the output of `compute_calibration_bins`.

    It is pooled over images, which is this project's reading of Sarullo & Mu, section III-C.
    """
    counts, correct_counts, _ = bins
    return 100 * float(correct_counts.sum() / max(counts.sum(), 1))


def compute_calibration_error(bins: Array) -> float:
    """Compute eCE in percent (Sarullo & Mu, section III-A).

    It is the mean over bins of |accuracy - mean score|, weighted by each bin's prediction count.
    """
    counts, correct_counts, score_sums = bins
    return 100 * float(np.abs(correct_counts - score_sums).sum() / max(counts.sum(), 1))


@METRICS.register_entry("precision")
class PrecisionMetric(Metric):
    """Accumulates the histogram of the first `TOP_K` predictions of each image."""

    def __init__(self, config: MetricConfig) -> None:
        super().__init__(config)
        self.bins = np.zeros((3, CALIBRATION_BIN_COUNT))
        # The numbers of predictions and of correct predictions of each predicate.
        self.predicate_counts = np.zeros((2, len(config.vocabulary.predicates)), np.int64)

    def update(self, targets: SceneGraphs, predictions: Predictions, matches: MatchResult) -> None:
        """Add one batch to the histogram."""
        self.update_bins(matches, predictions.triplet_scores)

    def update_bins(self, matches: MatchResult, triplet_scores: Array) -> None:
        """Add one batch, given only the (P,) triplet scores of its predictions."""
        rows = np.flatnonzero(matches.prediction_ranks < TOP_K)
        is_correct = matches.is_correct[rows]
        self.bins += compute_calibration_bins(triplet_scores[rows], is_correct)
        predicates = matches.matches.predicates[rows]
        for counts, selected in zip(
            self.predicate_counts, (predicates, predicates[is_correct]), strict=True
        ):
            counts += np.bincount(selected, minlength=len(counts))

    def merge_state(self, other: Self) -> None:
        """Add the histogram of `other`."""
        self.bins += other.bins
        self.predicate_counts += other.predicate_counts

    def compute_predicate_precisions(self) -> Array:
        """Compute each predicate's (R,) precision in percent; NaN if it is never predicted."""
        counts, correct_counts = self.predicate_counts
        return 100 * correct_counts / np.where(counts > 0, counts, np.nan)

    def compute(self) -> dict[str, float]:
        """Compute "precision" and "eCE" in percent."""
        return {
            "precision": compute_precision(self.bins),
            "eCE": compute_calibration_error(self.bins),
        }
