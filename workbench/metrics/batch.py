"""`MatchedBatch`: the triplets that a protocol ranks in one batch, and their matches."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from workbench.common import ragged
from workbench.common.errors import WorkbenchError
from workbench.data.graphs import SceneGraphs
from workbench.decision.predictions import Predictions
from workbench.decision.relation_nms import assign_predicates
from workbench.metrics.duplicates import group_duplicate_pairs
from workbench.metrics.matching import (
    BoxMatches,
    Matches,
    MatchResult,
    OverlapFunction,
    join_relations,
)
from workbench.metrics.options import ALL_PREDICATES, EvaluationOptions


@dataclass(frozen=True, eq=False)
class MatchedBatch:
    """The ground truth and the predictions of some images. Each matching is computed once.

    Attributes:
        targets: The ground truth.
        predictions: All predictions for the same images.
        task: "predcls", "sgcls" or "sgdet".
        options: The protocol and its options.
        compute_overlaps: Replaces the IoU of boxes, as with that of masks.
    """

    targets: SceneGraphs
    predictions: Predictions
    task: str
    options: EvaluationOptions
    compute_overlaps: OverlapFunction | None = None

    @property
    def has_graph_constraint(self) -> bool:
        """Whether only one triplet of each ordered pair of objects is ranked."""
        limit = self.options.predicate_limit
        if limit is None and self.predictions.is_triplet_list:
            return not self.options.rules.counts_every_listed_triplet
        return limit in (None, 1)

    @cached_property
    def ranked(self) -> Predictions:
        """The predictions that R@K ranks, with one row for each triplet."""
        return self.rank_triplets(self.predictions)

    @cached_property
    def result(self) -> MatchResult:
        """`ranked`, matched to `targets`."""
        return self._resolve_ranks(self._ranked_matcher.match_boxes(self.compute_overlaps))

    @cached_property
    def phrase_result(self) -> MatchResult:
        """`ranked`, matched to `targets` by the union boxes."""
        return self._resolve_ranks(self._ranked_matcher.match_boxes(use_union_boxes=True))

    @cached_property
    def _ranked_matcher(self) -> "_TripletMatcher":
        return _TripletMatcher(self, self.ranked)

    @cached_property
    def box_matches(self) -> BoxMatches:
        """The predicted boxes, matched to those of `targets`."""
        return BoxMatches.from_graphs(self.targets, self.predictions.objects, self.compute_overlaps)

    def rank_triplets(self, predictions: Predictions) -> Predictions:
        """Select the triplets that the options allow, from `predictions` or a subset of it."""
        options = self.options
        limit = options.predicate_limit
        if options.relation_nms:
            predictions = _apply_relation_nms(predictions)
        elif limit == 1:
            predictions = predictions.sort_pairs()  # the graph constraint applies during matching
        elif limit is not None:
            depth = options.rules.max_triplets or options.depth
            predictions = predictions.select_triplets(depth, limit)
        if options.rules.min_score is None:
            return predictions
        ranks = ragged.compute_indices_within_groups(predictions.pair_image_indices)
        is_kept = predictions.triplet_scores > options.rules.min_score
        is_kept &= ranks < (options.rules.max_triplets or len(ranks))
        return predictions if is_kept.all() else predictions.select_pairs(is_kept)

    def match_triplets(self, ranked: Predictions) -> MatchResult:
        """Match the output of `rank_triplets`."""
        return self._resolve_ranks(_TripletMatcher(self, ranked).match_boxes(self.compute_overlaps))

    def match_unconstrained(self) -> MatchResult:
        """Match each image's best triplets, with any number of predicates per pair."""
        if self.options.predicate_limit == ALL_PREDICATES and self.options.rules.min_score is None:
            return self.result
        graphs = self.predictions.build_unconstrained_graphs(self.options.depth)
        return self._resolve_ranks(
            Matches.from_graphs(self.targets, graphs, compute_overlaps=self.compute_overlaps)
        )

    def _resolve_ranks(self, matches: Matches) -> MatchResult:
        return matches.resolve_ranks(is_one_to_one=self.options.rules.is_one_to_one)


class _TripletMatcher:
    """The part of the matching of ranked triplets that every measure of overlap shares."""

    def __init__(self, batch: MatchedBatch, ranked: Predictions) -> None:
        self._targets = batch.targets
        self._graphs = ranked.graphs
        self._predicates = ranked.scored_predicates
        self._candidates = join_relations(self._targets, self._graphs)
        self._pair_groups = None
        if batch.has_graph_constraint:
            self._pair_groups = group_duplicate_pairs(
                self._graphs, batch.task == "sgdet", ranked.is_triplet_list
            )

    def match_boxes(
        self, compute_overlaps: OverlapFunction | None = None, use_union_boxes: bool = False
    ) -> Matches:
        matches = Matches.from_graphs(
            self._targets, self._graphs, use_union_boxes, compute_overlaps, self._candidates
        )
        return replace(matches, predicates=self._predicates, pair_groups=self._pair_groups)


def _apply_relation_nms(predictions: Predictions) -> Predictions:
    """Rank the pairs by the scores of the predicates that the relation NMS assigns to them."""
    if predictions.is_triplet_list:
        raise WorkbenchError(
            "relation_nms needs the scores of all predicates, which a triplet list does not have."
        )
    scores = predictions.predicate_scores
    predicates = assign_predicates(predictions.objects, predictions.pairs, scores)
    return Predictions.from_triplets(
        predictions.objects,
        np.column_stack([predictions.pairs, predicates]),
        scores[np.arange(len(scores)), predicates],
        scores.shape[1],
    ).sort_pairs()
