"""Matching of ranked predicted triplets to ground-truth relations, which every metric uses.

P is the number of predictions, T of ground-truth relations, and L of links between the two.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from workbench.common import ragged
from workbench.common.boxes import compute_iou, compute_union_boxes
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.decision.predictions import Predictions
from workbench.metrics.duplicates import UNIQUE_PAIR, find_repeated_pairs, group_duplicate_pairs

MIN_IOU = 0.5
NO_RANK = np.iinfo(np.int32).max  # the rank of a dropped prediction, or of a missed relation
# Takes rows of the ground-truth boxes and of the predicted boxes, and returns the IoU of each two.
OverlapFunction = Callable[[Array, Array], Array]


def _compute_overlaps(
    targets: SceneGraphs,
    target_rows: Array,
    predicted: SceneGraphs,
    predicted_rows: Array,
    compute_overlaps: OverlapFunction | None,
) -> Array:
    if compute_overlaps:
        return compute_overlaps(target_rows, predicted_rows)
    return compute_iou(_take_boxes(targets, target_rows), _take_boxes(predicted, predicted_rows))


def _take_boxes(graphs: SceneGraphs, rows: Array) -> Array:
    """Return `graphs.boxes[rows]` with each coordinate contiguous, which NumPy can vectorize."""
    return np.moveaxis(graphs.boxes.T.take(rows, 1), 0, -1)


def _take_union_boxes(graphs: SceneGraphs, relation_rows: Array) -> Array:
    return compute_union_boxes(*_take_boxes(graphs, _take_pairs(graphs, relation_rows)))


def _take_pairs(graphs: SceneGraphs, relation_rows: Array) -> Array:
    """Return the (2, L) subject and object rows of some relations."""
    return graphs.relations.take(relation_rows, 0).T[:2]


def join_boxes(targets: SceneGraphs, predicted: SceneGraphs) -> tuple[Array, Array]:
    """Return the rows of each ground-truth and predicted box with the same image and label."""
    return ragged.match_equal_keys(
        ragged.compute_pair_keys(np.column_stack([targets.box_image_indices, targets.labels])),
        ragged.compute_pair_keys(np.column_stack([predicted.box_image_indices, predicted.labels])),
    )


def join_relations(targets: SceneGraphs, predicted: SceneGraphs) -> tuple[Array, Array]:
    """Return the rows of each two relations with the same image, subject class and object class."""
    class_count = max(targets.labels.max(initial=0), predicted.labels.max(initial=0)) + 1

    def compute_keys(graphs: SceneGraphs) -> Array:
        subject_keys = (graphs.box_image_indices * class_count + graphs.labels) * class_count
        return subject_keys[graphs.relations[:, 0]] + graphs.labels[graphs.relations[:, 1]]

    return ragged.match_equal_keys(compute_keys(targets), compute_keys(predicted))


def assign_greedily(prediction_indices: Array, target_indices: Array) -> Array:
    """Accept each of L links in turn, unless its prediction or its target has an accepted link.

    Returns:
        The indices of the accepted links, in ascending order.
    """
    is_accepted = np.zeros(len(prediction_indices), bool)
    links = np.arange(len(prediction_indices))
    ends = prediction_indices, target_indices
    while len(links):
        # No other link can displace one that is first for both its prediction and its target.
        is_first = np.ones(len(links), bool)
        for indices in ends:
            first_links = np.full(indices.max() + 1, len(is_accepted))
            np.minimum.at(first_links, indices[links], links)
            is_first &= first_links[indices[links]] == links
        is_accepted[links[is_first]] = True
        for indices in ends:
            is_taken = np.zeros(indices.max() + 1, bool)
            is_taken[indices[is_accepted]] = True
            links = links[~is_taken[indices[links]]]
    return np.flatnonzero(is_accepted)


@dataclass(frozen=True, eq=False)
class BoxMatches:
    """The links between boxes with equal labels and an IoU of at least `MIN_IOU`.

    Attributes:
        target_rows: (L,) the ground-truth box of each link.
        best_target_rows: (N,) the linked box that each predicted box overlaps most, or -1.
    """

    target_rows: Array
    best_target_rows: Array

    @classmethod
    def from_graphs(
        cls,
        targets: SceneGraphs,
        predicted: SceneGraphs,
        compute_overlaps: OverlapFunction | None = None,
    ) -> "BoxMatches":
        """Match the boxes of the same images. `compute_overlaps` replaces the IoU of boxes."""
        target_rows, predicted_rows = join_boxes(targets, predicted)
        ious = _compute_overlaps(targets, target_rows, predicted, predicted_rows, compute_overlaps)
        links = np.flatnonzero(ious >= MIN_IOU)
        best_links = links[ragged.select_top_per_group(predicted_rows[links], ious[links], 1)]
        best_target_rows = np.full(len(predicted.boxes), -1)
        best_target_rows[predicted_rows[best_links]] = target_rows[best_links]
        return cls(target_rows[links], best_target_rows)


@dataclass(frozen=True, eq=False)
class Matches:
    """Candidate links between predictions and ground-truth relations, whatever the predicate.

    A link needs equal subject and object labels, and an IoU of at least `MIN_IOU` for both boxes.
    Links are sorted by prediction and then by descending IoU. They do not depend on which
    predictions are kept, so one instance serves every threshold.

    Attributes:
        targets: The ground truth.
        image_indices: (P,) int32. Each image's predictions are in rank order.
        predicates: (P,) int32, with 0 for a pair that predicts nothing and so gets no rank.
        prediction_indices: (L,) the prediction of each link.
        target_indices: (L,) the row of `targets.relations` of each link.
        ious: (L,) the smaller of the subject's and the object's IoU, or that of the union boxes.
        pair_groups: (P,) the output of `group_duplicate_pairs`.
    """

    targets: SceneGraphs
    image_indices: Array
    predicates: Array
    prediction_indices: Array
    target_indices: Array
    ious: Array
    pair_groups: Array | None = None

    @classmethod
    def from_predictions(
        cls,
        targets: SceneGraphs,
        predictions: Predictions,
        task: str,
    ) -> "Matches":
        """Match under the graph constraint: one predicate for each ordered pair of objects.

        Args:
            targets: The ground truth of the images of `predictions`.
            predictions: Pairs in rank order.
            task: In "sgdet", duplicate boxes are one object.
        """
        graphs = predictions.graphs
        return replace(
            cls.from_graphs(targets, graphs),
            predicates=predictions.scored_predicates,
            pair_groups=group_duplicate_pairs(graphs, task == "sgdet", predictions.is_triplet_list),
        )

    @classmethod
    def from_graphs(
        cls,
        targets: SceneGraphs,
        predicted: SceneGraphs,
        use_union_boxes: bool = False,
        compute_overlaps: OverlapFunction | None = None,
        candidates: tuple[Array, Array] | None = None,
    ) -> "Matches":
        """Match any ranked relations, without the graph constraint.

        Args:
            targets: The ground truth.
            predicted: The same images, with each one's relations in rank order.
            use_union_boxes: Whether only the union boxes must overlap, as in phrase detection.
            compute_overlaps: Replaces the IoU of the subjects' and of the objects' boxes.
            candidates: The rows of the relations that may match, sorted by the ground truth's. The
                default is the result of `join_relations`.
        """
        target_indices, prediction_indices = candidates or join_relations(targets, predicted)
        if use_union_boxes:
            ious = compute_iou(
                _take_union_boxes(targets, target_indices),
                _take_union_boxes(predicted, prediction_indices),
            )
        else:
            target_rows = _take_pairs(targets, target_indices)
            predicted_rows = _take_pairs(predicted, prediction_indices)
            ious = np.minimum(
                *_compute_overlaps(
                    targets, target_rows, predicted, predicted_rows, compute_overlaps
                )
            )
        links = np.flatnonzero(ious >= MIN_IOU)
        links = links[ragged.argsort_by_group_and_score(prediction_indices[links], ious[links])]
        return cls(
            targets,
            predicted.relation_image_indices.astype(np.int32),
            predicted.relations[:, 2].astype(np.int32),
            prediction_indices[links],
            target_indices[links],
            ious[links],
        )

    @classmethod
    def concat(cls, targets: SceneGraphs, parts: Sequence["Matches"]) -> "Matches":
        """Concatenate consecutive batches. `targets` holds the images of all of them."""

        def concat_indices(name: str, sizes: list[int]) -> Array:
            offsets = ragged.compute_offsets(np.array(sizes)).tolist()
            return np.concatenate(
                [getattr(part, name) + offset for part, offset in zip(parts, offsets, strict=True)]
            )

        def get_pair_groups(part: Matches) -> Array:
            if part.pair_groups is None:
                return np.full_like(part.image_indices, UNIQUE_PAIR)
            return part.pair_groups

        pair_groups = None
        if any(part.pair_groups is not None for part in parts):
            pair_groups = np.concatenate([get_pair_groups(part) for part in parts])
        return cls(
            targets,
            concat_indices("image_indices", [len(part.targets) for part in parts]),
            np.concatenate([part.predicates for part in parts]),
            concat_indices("prediction_indices", [len(part.image_indices) for part in parts]),
            concat_indices("target_indices", [len(part.targets.relations) for part in parts]),
            np.concatenate([part.ious for part in parts]),
            pair_groups,
        )

    def resolve_ranks(
        self, is_kept: Array | None = None, is_one_to_one: bool = False
    ) -> "MatchResult":
        """Rank the kept predictions, and select the links that count as correct.

        Args:
            is_kept: (P,) bool. By default, every prediction is kept.
            is_one_to_one: Whether a prediction can match at most one ground-truth relation.
        """
        is_ranked = self.predicates > 0
        if is_kept is not None:
            is_ranked &= is_kept
        duplicate_count = 0
        if self.pair_groups is not None:
            repeated_rows = find_repeated_pairs(self.image_indices, self.pair_groups, is_ranked)
            is_ranked[repeated_rows] = False
            duplicate_count = len(repeated_rows)
        ranks = np.full(len(is_ranked), NO_RANK, np.int32)
        ranks[is_ranked] = ragged.compute_indices_within_groups(self.image_indices[is_ranked])
        kept_links = np.flatnonzero(is_ranked[self.prediction_indices])
        correct_links = kept_links[self.is_predicate_correct[kept_links]]
        if is_one_to_one:
            ends = self.prediction_indices[correct_links], self.target_indices[correct_links]
            correct_links = correct_links[assign_greedily(*ends)]
        return MatchResult(self, ranks, kept_links, correct_links, duplicate_count)

    @cached_property
    def is_predicate_correct(self) -> Array:
        """(L,) bool: whether each link's prediction has the ground-truth predicate."""
        target_predicates = self.targets.relations[self.target_indices, 2]
        return self.predicates[self.prediction_indices] == target_predicates


@dataclass(frozen=True, eq=False)
class MatchResult:
    """The ranks and the correct predictions, after filtering.

    Attributes:
        matches: The candidate links.
        prediction_ranks: (P,) int32 0-based rank within the image, or `NO_RANK` if dropped.
        kept_links: The indices of the links whose prediction is kept.
        correct_links: Those of `kept_links` that count as correct.
        duplicate_count: The number of pairs that were dropped as repetitions of an earlier pair.
    """

    matches: Matches
    prediction_ranks: Array
    kept_links: Array
    correct_links: Array
    duplicate_count: int

    @cached_property
    def target_ranks(self) -> Array:
        """(T,) int32 rank of each relation's first correct prediction, or `NO_RANK`."""
        return self._gather_first(self.correct_links, self.prediction_ranks, NO_RANK)

    @property
    def target_pair_ranks(self) -> Array:
        """(T,) int32 rank of each relation's first prediction with any predicate, or `NO_RANK`."""
        return self._gather_first(self.kept_links, self.prediction_ranks, NO_RANK)

    @property
    def is_correct(self) -> Array:
        """(P,) bool: whether each prediction matches a ground-truth relation."""
        is_correct = np.zeros(len(self.prediction_ranks), bool)
        is_correct[self.matches.prediction_indices[self.correct_links]] = True
        return is_correct

    def get_predicted_predicates(self, top: int) -> Array:
        """Return the (T,) predicate predicted for each relation's pair within rank `top`, or 0."""
        matches = self.matches
        link_ranks = self.prediction_ranks[matches.prediction_indices[self.kept_links]]
        links = self.kept_links[link_ranks < top]
        # A correct predicate whose prediction was assigned to another relation is still a miss.
        wrong_links = links[~matches.is_predicate_correct[links]]
        wrong_predicates = self._gather_first(wrong_links, matches.predicates, 0)
        return np.where(self.target_ranks < top, matches.targets.relations[:, 2], wrong_predicates)

    def _gather_first(self, links: Array, prediction_values: Array, default: int) -> Array:
        """Return, for each relation, the value of the first prediction that `links` gives it."""
        matches = self.matches
        result = np.full(len(matches.targets.relations), default, np.int32)
        target_indices, first_rows = np.unique(matches.target_indices[links], return_index=True)
        prediction_indices = matches.prediction_indices[links[first_rows]]
        result[target_indices] = prediction_values[prediction_indices]
        return result
