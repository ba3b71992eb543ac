"""Predicate rank (Lorenz et al. 2024): how many predicates precede the true one on its pair."""

from typing import Self

import numpy as np

from workbench.common import ragged
from workbench.common.accumulator import ChunkedAccumulator
from workbench.common.ragged import Array
from workbench.metrics.base import METRICS, BatchMetric, MetricConfig
from workbench.metrics.batch import MatchedBatch

MIN_WEIGHT = float(np.finfo(np.float32).tiny)  # a label score of 0 leaves the triplet a prediction


@METRICS.register_entry("predicate_rank")
class PredicateRankMetric(BatchMetric):
    """The mean rank within each image and predicate, averaged over those combinations.

    A relation is omitted if no prediction gives its pair its predicate.
    """

    def __init__(self, config: MetricConfig) -> None:
        super().__init__(config)
        self.mean_ranks: ChunkedAccumulator[Array] = ChunkedAccumulator()

    def update_batch(self, batch: MatchedBatch) -> None:
        """Add the mean rank of each image and predicate of one batch."""
        predictions = batch.predictions
        relations = ragged.find_unique_rows(batch.targets.relations)
        pairs = predictions.pairs
        if predictions.objects is not batch.targets:
            pairs = batch.box_matches.best_target_rows[pairs]  # -1 gives a key of no relation
        target_rows, pair_rows = ragged.match_equal_keys(
            ragged.compute_pair_keys(relations), ragged.compute_pair_keys(pairs)
        )
        # Of the predicted pairs that map to one annotated pair, each predicate's best score counts.
        scores = predictions.predicate_scores[pair_rows, 1:]
        starts = np.flatnonzero(np.diff(target_rows, prepend=-1))
        if len(starts) < len(target_rows):
            # A positive float64 factor keeps a pair's order, so the batch does not affect a rank.
            weights = np.maximum(predictions.pair_scores[pair_rows, None], MIN_WEIGHT, dtype=float)
            scores = np.maximum.reduceat(scores * weights, starts)
        subjects, _, predicates = relations[target_rows[starts]].T
        true_scores = scores[np.arange(len(scores)), predicates - 1][:, None]
        is_earlier = np.arange(1, scores.shape[1] + 1) < predicates[:, None]  # wins a tie
        ranks = np.where(is_earlier, scores >= true_scores, scores > true_scores).sum(1)

        is_listed = true_scores[:, 0] > 0
        groups = np.column_stack([batch.targets.box_image_indices[subjects], predicates])
        _, group_indices = np.unique(
            ragged.compute_pair_keys(groups[is_listed]), return_inverse=True
        )
        rank_sums = np.bincount(group_indices, ranks[is_listed])
        self.mean_ranks.extend([rank_sums / np.bincount(group_indices)])

    def merge_state(self, other: Self) -> None:
        """Append the ranks of `other`."""
        self.mean_ranks.extend(other.mean_ranks.chunks)

    def compute(self) -> dict[str, float]:
        """Compute "predicate_rank", which is not a percentage: 0 is best."""
        ranks = self.mean_ranks.concatenate()
        return {"predicate_rank": float(ranks.mean()) if len(ranks) else np.nan}
