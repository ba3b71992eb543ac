"""The status of each predicted edge and each ground-truth relation of one image."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from workbench.common.boxes import compute_iou
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.decision.predictions import Predictions
from workbench.metrics.matching import MIN_IOU, NO_RANK, Matches, MatchResult
from workbench.metrics.ranking import UNMATCHED, WRONG_PREDICATE, Ranking
from workbench.views.drawing.edges import (
    HIT,
    PREDICTED,
    UNANNOTATED,
    WRONG_LABEL,
    Pair,
    PredictionOrigin,
    build_edge_table,
)

NO_BOX = "no box"
NOT_PROPOSED = "not proposed"  # by Pixels2Graphs, or by a file with only the top pairs


def _compute_iou_matrix(boxes: Array, other_boxes: Array) -> Array:
    return compute_iou(boxes[:, None], other_boxes[None])


def match_boxes(boxes: Array, candidates: Array) -> Array:
    """Return for each of (N, 4) `boxes` the index of the best candidate, or -1 below MIN_IOU."""
    if np.array_equal(boxes, candidates):
        return np.arange(len(boxes))
    if not len(candidates):
        return np.full(len(boxes), -1)
    ious = _compute_iou_matrix(boxes, candidates)
    is_matched = ious.max(1) >= MIN_IOU
    return np.where(is_matched, ious.argmax(1), -1)


@dataclass(frozen=True, eq=False)
class ImageEvaluation:
    """One image's predictions under one decision, matched with its ground truth.

    Attributes:
        origin: The provider of the vocabulary and the zero-shot test.
        targets: The image's ground truth, which may have no relations.
        predictions: Every pair, best first.
        nrf: The NRF threshold, or None.
        top: The number of predictions in the scene graph.
        task: "predcls", "sgcls" or "sgdet".
        zero_effect_note: Why `predictions` lacks the pairs whose effect is zero, if it does.
    """

    origin: PredictionOrigin
    targets: SceneGraphs
    predictions: Predictions
    nrf: float | None
    top: int
    task: str = "predcls"
    zero_effect_note: str = ""

    @cached_property
    def _ranking(self) -> Ranking:
        return Ranking.from_predictions(self.targets, self.predictions, self.task)

    @cached_property
    def _match_result(self) -> MatchResult:
        return self._ranking.apply_threshold(self.nrf)

    @cached_property
    def _top_rows(self) -> Array:
        return np.flatnonzero(self._match_result.prediction_ranks < self.top)

    @cached_property
    def top_graph(self) -> SceneGraphs:
        """The scene graph of the top predictions."""
        return self.predictions.select_pairs(self._top_rows).graphs

    def find_row(self, pair: Pair) -> int | None:
        """Return the row of `pair` in the predictions, or None if it is not proposed."""
        is_pair = (self.predictions.pairs == pair).all(1)
        return int(is_pair.argmax()) if is_pair.any() else None

    def describe_pair(self, pair: Pair) -> str:
        """Describe the predicate and the rank of `pair`, such as "on, rank 2"."""
        row = self.find_row(pair)
        if row is None:
            return "no such pair"
        name = self.origin.vocabulary.predicates[self.predictions.predicates[row]]
        rank = self._match_result.prediction_ranks[row]
        return f"{name}, filtered" if rank == NO_RANK else f"{name}, rank {rank + 1}"

    def build_edges(self, other: "ImageEvaluation", has_same_boxes: bool = False) -> pd.DataFrame:
        """Build the edge table of the top predictions, compared with those of `other`.

        Args:
            other: The other side of the comparison.
            has_same_boxes: Match the two sides' boxes by index and not by IoU, as after an edit.

        Returns:
            The columns of `build_edge_table`, and "rank", "score", "background", "status",
            "changed" (not among the top predictions of `other`) and "otherwise" (the prediction
            of `other` for the pair).
        """
        rows = self._top_rows
        graph = self.top_graph
        other_graph = other.top_graph
        pairs_in_other = graph.relations[:, :2]
        if not has_same_boxes:
            pairs_in_other = match_boxes(graph.boxes, other_graph.boxes)[pairs_in_other]
        keys = np.hstack([pairs_in_other, graph.triplets])
        other_keys = np.hstack([other_graph.relations[:, :2], other_graph.triplets])
        other_key_set = set(map(tuple, other_keys))
        is_changed = [tuple(key) not in other_key_set for key in keys]
        table = build_edge_table(self.origin, graph).assign(
            rank=self._match_result.prediction_ranks[rows] + 1,
            score=self._ranking.scores[rows],
            background=self._ranking.background[rows],
            status=self._classify_edges(),
            changed=np.array(is_changed, bool),
            otherwise=[other.describe_pair(tuple(pair)) for pair in pairs_in_other],
        )
        # A file of an effect's scores may lack the factual background scores.
        return table.drop(columns="background") if table["background"].isna().any() else table

    def _classify_edges(self) -> Array:
        """Return the (edges,) status of the top predictions."""
        rows = self._top_rows
        graph = self.top_graph
        has_same_label = graph.labels[:, None] == self.targets.labels
        is_overlapping = _compute_iou_matrix(graph.boxes, self.targets.boxes) >= MIN_IOU
        is_box_correct = (has_same_label & is_overlapping).any(1)
        pairs = graph.relations[:, :2]
        has_wrong_box = ~is_box_correct[pairs].all(1)
        # With all labels equal, only the boxes decide a match.
        box_matches = Matches.from_graphs(_erase_labels(self.targets), _erase_labels(graph))
        edge_indices = np.arange(len(rows))
        is_localized = np.isin(edge_indices, box_matches.prediction_indices)
        masks = {
            HIT: self._match_result.is_correct[rows],
            WRONG_PREDICATE: np.isin(rows, self._ranking.matches.prediction_indices),
            WRONG_LABEL: is_localized & has_wrong_box,
        }
        default = UNANNOTATED if len(self.targets.relations) else PREDICTED
        return np.select(list(masks.values()), list(masks), default)

    def build_outcome_table(self) -> pd.DataFrame:
        """Build a row per ground-truth relation.

        Returns:
            The columns "outcome" ("found" or the reason for the miss), "said" (the predicted
            predicate) and "rank" (of a correct prediction, from 1).
        """
        ranks = self._match_result.target_ranks
        reasons = self._ranking.classify_targets(ranks, self.top)
        objects = self.predictions.objects
        is_overlapping = _compute_iou_matrix(self.targets.boxes, objects.boxes) >= MIN_IOU
        has_same_label = self.targets.labels[:, None] == objects.labels
        masks = [
            self._find_covered_relations(is_overlapping & has_same_label),
            self._find_covered_relations(is_overlapping),
        ]
        unmatched_reasons = np.select(masks, [NOT_PROPOSED, WRONG_LABEL], NO_BOX)
        names = np.array([None, *self.origin.vocabulary.predicates[1:]], object)
        one_based_ranks = pd.Series(ranks.astype(np.int64) + 1, dtype="Int64")
        columns = {
            "outcome": np.where(reasons == UNMATCHED, unmatched_reasons, reasons),
            "said": names[self._ranking.predicted_predicates],
            "rank": one_based_ranks.mask(ranks == NO_RANK),
        }
        return pd.DataFrame(columns)

    def _find_covered_relations(self, is_match: Array) -> Array:
        """Return (relations,): whether the subject and the object match distinct predicted boxes.

        Args:
            is_match: (ground-truth boxes, predicted boxes) bool.
        """
        subjects, objects, _ = self.targets.relations.T
        subject_matches = is_match[subjects]
        object_matches = is_match[objects]
        match_counts = (subject_matches | object_matches).sum(1)
        has_distinct_boxes = (match_counts > 1) | (subjects == objects)
        return subject_matches.any(1) & object_matches.any(1) & has_distinct_boxes


def _erase_labels(graph: SceneGraphs) -> SceneGraphs:
    return replace(graph, labels=np.ones_like(graph.labels))
