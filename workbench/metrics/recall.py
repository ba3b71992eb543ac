"""The recall metrics: R@K, mR@K, F@K, zR@K, their variants, pair recall, A@K and mPCR.

`RecallMetric` records the rank at which each ground-truth relation is found. `RelationRanks`
computes every recall from those ranks, so `Scores` can recompute one for any K or any subset.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from workbench.common import ragged
from workbench.common.accumulator import ChunkedAccumulator
from workbench.common.ragged import Array
from workbench.metrics.base import METRICS, TOP_K, BatchMetric, MetricConfig
from workbench.metrics.batch import MatchedBatch
from workbench.metrics.frequency_groups import GROUP_NAMES
from workbench.metrics.matching import MatchResult
from workbench.metrics.options import RECALL_CUTOFFS

# The rank column behind each family of recalls, in the order in which they are reported.
COLUMN_BY_FAMILY = {
    "R": "R",
    "mR": "R",
    "F": "R",
    "ngR": "ngR",
    "ngmR": "ngR",
    "zR": "R",
    "ngzR": "ngR",
    **{name: name for name in ("A", "phraseR", "predicateR", "pair_R")},
    **{f"{group}_mR": "R" for group in GROUP_NAMES},
}
ALL_ROWS = slice(None)


def compute_harmonic_mean[Number: (float, Array)](first: Number, second: Number) -> Number:
    """Compute the elementwise harmonic mean, which is 0 where both values are 0."""
    return 2 * first * second / (first + second + (first + second == 0))


def compute_group_weights(groups: Array) -> Array:
    """Return 1 / group size for each item, so that a weighted mean is a mean of group means."""
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return 1 / group_sizes[group_indices]


@dataclass(frozen=True, eq=False)
class RelationRanks:
    """The result for each of T ground-truth relations, and the recall formulas over them.

    Attributes:
        columns: (T,) arrays. "image" is the image index, "predicate" the ground-truth predicate,
            "zero_shot" a mask, and "said" the predicate predicted for the pair within `TOP_K`, or
            0. The others hold the 0-based rank of the first correct prediction, or `NO_RANK`: "R"
            under the protocol, "ngR" without a limit per pair, "A" among the annotated pairs,
            "pair_R" with any predicate, and "phraseR" and "predicateR" for VRD's phrase and
            predicate detection.
        predicate_count: R, including the background.
        is_pooled: Whether every recall is pooled over all relations, or is a mean over images.
        predicate_groups: The output of `assign_frequency_groups`.
    """

    columns: dict[str, Array]
    predicate_count: int
    is_pooled: bool
    predicate_groups: tuple[str, ...] = ()

    @cached_property
    def support(self) -> Array:
        """(R,) number of ground-truth relations of each predicate."""
        return np.bincount(self.columns["predicate"], minlength=self.predicate_count)

    @cached_property
    def _image_predicate_weights(self) -> Array:
        groups = self.columns["image"] * self.predicate_count + self.columns["predicate"]
        return compute_group_weights(groups)

    @cached_property
    def _predicate_weight_sums(self) -> Array:
        predicates = self.columns["predicate"]
        return np.bincount(predicates, self._image_predicate_weights, self.predicate_count)

    @cached_property
    def _image_weights(self) -> Array:
        return compute_group_weights(self.columns["image"])

    def compute_weights(
        self, is_per_predicate: bool, is_pooled: bool = False, rows: Array | slice = ALL_ROWS
    ) -> Array:
        """Return the weight of each selected relation in a recall.

        Args:
            is_per_predicate: Whether to average within each image and predicate, as mR@K does,
                and not within each image.
            is_pooled: Whether all relations have the same weight under any protocol.
            rows: The relations to include.
        """
        image_indices = self.columns["image"][rows]
        if is_pooled or self.is_pooled:
            return np.ones(len(image_indices))
        if is_per_predicate:
            return self._image_predicate_weights[rows]
        return self._image_weights if rows is ALL_ROWS else compute_group_weights(image_indices)

    def compute_recall(self, k: int, column: str = "R", rows: Array | slice = ALL_ROWS) -> float:
        """Compute R@K in percent (Tang et al., section 5.2), or NaN if `rows` selects nothing.

        With the zero-shot mask as `rows`, this is zR@K. The column "A" is always pooled.
        """
        is_found = self.columns[column][rows] < k
        if not len(is_found):
            return np.nan
        weights = self.compute_weights(False, is_pooled=column == "A", rows=rows)
        return 100 * float(np.average(is_found, weights=weights))

    def compute_predicate_recalls(
        self, k: int, column: str = "R", is_pooled: bool = False
    ) -> Array:
        """Compute the (R,) recall of each predicate in percent, with NaN for an absent one."""
        predicates = self.columns["predicate"]
        weights = self.compute_weights(True, is_pooled)
        rows = np.flatnonzero(self.columns[column] < k)
        found = np.bincount(predicates[rows], weights[rows], self.predicate_count)
        totals = self.support if is_pooled or self.is_pooled else self._predicate_weight_sums
        return 100 * found / np.where(self.support > 0, totals, np.nan)

    def compute_mean_recall(self, k: int, column: str = "R", is_pooled: bool = False) -> float:
        """Compute mR@K (Tang et al., section 5.2), or if pooled mPCR (Sarullo & Mu, III-C)."""
        return float(np.nanmean(self.compute_predicate_recalls(k, column, is_pooled)))

    def compute_group_recall(self, k: int, group: str) -> float:
        """Compute mR@K over one frequency group, or NaN if none of its predicates occurs."""
        is_member = (np.array(self.predicate_groups) == group) & (self.support > 0)
        if not is_member.any():
            return np.nan
        return float(self.compute_predicate_recalls(k)[is_member].mean())

    def list_families(self) -> list[str]:
        """List the recalls that the recorded columns allow, without their "@K"."""
        return [
            family
            for family, column in COLUMN_BY_FAMILY.items()
            if column in self.columns and (self.predicate_groups or not family.endswith("_mR"))
        ]

    def compute_family(self, family: str, k: int) -> float:
        """Compute the recall named `family`@`k` in percent, for one of `list_families`."""
        column = COLUMN_BY_FAMILY[family]
        if family == "F":
            return compute_harmonic_mean(self.compute_recall(k), self.compute_mean_recall(k))
        if family.endswith("_mR"):
            return self.compute_group_recall(k, family.removesuffix("_mR"))
        if family.endswith("mR"):
            return self.compute_mean_recall(k, column)
        rows = self.columns["zero_shot"] if family.endswith("zR") else ALL_ROWS
        return self.compute_recall(k, column, rows)

    def compute_metrics(self, cutoffs: Sequence[int] = RECALL_CUTOFFS) -> dict[str, float]:
        """Compute every recall whose column was recorded at each of `cutoffs`, in percent."""
        metrics = {
            f"{family}@{k}": self.compute_family(family, k)
            for family in self.list_families()
            for k in cutoffs
        }
        pooled_recalls = self.compute_predicate_recalls(TOP_K, is_pooled=True)
        metrics["mPCR"] = float(np.nanmean(pooled_recalls))
        metrics["zero_recall"] = 100 * float((pooled_recalls[self.support > 0] == 0).mean())
        return metrics


@METRICS.register_entry("recall")
class RecallMetric(BatchMetric):
    """Accumulates the columns of `RelationRanks`."""

    def __init__(self, config: MetricConfig) -> None:
        super().__init__(config)
        self.image_count = 0
        self.columns: dict[str, ChunkedAccumulator[Array]] = defaultdict(ChunkedAccumulator)

    def update_batch(self, batch: MatchedBatch) -> None:
        """Record the ranks under the protocol, and each variant that applies."""
        self.update_constrained(batch.result)
        predictions = batch.predictions
        is_vrd = self.config.protocol == "vrd"

        self._record_ranks("ngR", batch.match_unconstrained())
        if is_vrd:
            self._record_ranks("phraseR", batch.phrase_result)
        if batch.task == "sgdet" or predictions.is_triplet_list:
            return  # the predicted boxes are not indexed as the annotated ones
        _, annotated_rows = ragged.match_equal_keys(
            ragged.compute_pair_keys(batch.targets.relations),
            ragged.compute_pair_keys(predictions.pairs),
        )
        annotated = batch.rank_triplets(predictions.select_pairs(np.unique(annotated_rows)))
        self._record_ranks("A", batch.match_triplets(annotated))
        if is_vrd and batch.task == "predcls":
            if batch.has_graph_constraint and not batch.options.relation_nms:
                # One prediction for each ground-truth relation.
                annotated = batch.rank_triplets(predictions.select_pairs(np.sort(annotated_rows)))
            self._record_ranks("predicateR", batch.match_triplets(annotated))

    def update_constrained(self, matches: MatchResult) -> None:
        """Record only the columns that need no further matching."""
        targets = matches.matches.targets
        columns = {
            "image": targets.relation_image_indices + self.image_count,
            "predicate": targets.relations[:, 2],
            "zero_shot": self.config.zero_shot(targets.triplets),
            "said": matches.get_predicted_predicates(TOP_K),
            "R": matches.target_ranks,
            "pair_R": matches.target_pair_ranks,
        }
        for name, values in columns.items():
            self.columns[name].extend([values])
        self.image_count += len(targets)

    def _record_ranks(self, column: str, result: MatchResult) -> None:
        self.columns[column].extend([result.target_ranks])

    def merge_state(self, other: Self) -> None:
        """Append the relations of `other`, and offset its image indices."""
        for name, column in other.columns.items():
            chunks = column.chunks
            if name == "image":
                chunks = [chunk + self.image_count for chunk in chunks]
            self.columns[name].extend(chunks)
        self.image_count += other.image_count

    def concatenate_columns(self) -> dict[str, Array]:
        """Return the columns of `RelationRanks`."""
        return {name: column.concatenate() for name, column in self.columns.items()}

    def compute(self) -> dict[str, float]:
        """Compute every recall in percent. `Scores` calls `RelationRanks` directly instead."""
        options = self.config.options
        predicate_count = len(self.config.vocabulary.predicates)
        ranks = RelationRanks(self.concatenate_columns(), predicate_count, options.rules.is_pooled)
        return ranks.compute_metrics(options.cutoffs)
