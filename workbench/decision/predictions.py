"""`Predictions`: object pairs with their predicate scores, and their ranking and filtering."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from workbench.common import ragged
from workbench.common.errors import WorkbenchError
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs

ARGMAX_ROW_COUNT = 1024  # argmax copies a sliced matrix, and a copy of this size stays in the cache


def check_nrf_threshold(nrf: float | None) -> None:
    """Raise `WorkbenchError` unless `nrf` is None or from 0 to 1."""
    if nrf is not None and not 0 <= nrf <= 1:
        raise WorkbenchError(f"nrf, the NRF threshold, must be a score from 0 to 1; got {nrf}.")


def compute_nrf_mask(background_scores: Array, threshold: float) -> Array:
    """Return True for each pair that NRF keeps (Sarullo & Mu, section III-B).

    NRF drops a pair whose background score is at least `threshold`.
    """
    return background_scores < np.float32(threshold)


@dataclass(frozen=True, eq=False)
class Predictions:
    """The predicted scene graphs of some images, with the score of every predicate.

    Attributes:
        objects: The boxes, labels and label scores of each image.
        pairs: (P, 2) subject and object rows of `objects.boxes`, grouped by image. Within an
            image, the order is the ranking.
        predicate_scores: (P, R) float32, with the background in column 0.
        background: (P,) factual background scores, or None if they are unknown.
        is_triplet_list: Whether each row is one triplet, with a score for its predicate only. A
            pair may then have several rows.
    """

    objects: SceneGraphs
    pairs: Array
    predicate_scores: Array
    background: Array | None
    is_triplet_list: bool = False

    @classmethod
    def from_triplets(
        cls, objects: SceneGraphs, relations: Array, scores: Array, predicate_count: int
    ) -> "Predictions":
        """Build a triplet list.

        Args:
            objects: The boxes, labels and label scores.
            relations: (P, 3) subject row, object row and predicate, in rank order in each image.
            scores: (P,) predicate scores from 0 to 1.
            predicate_count: R, including the background.
        """
        predicate_scores = np.zeros((len(relations), predicate_count), np.float32)
        predicate_scores[np.arange(len(relations)), relations[:, 2]] = scores
        triplets = cls(objects, relations[:, :2], predicate_scores, None, is_triplet_list=True)
        # Filling the cached properties saves a search of every row.
        is_scored = (relations[:, 2] > 0) & (np.asarray(scores, np.float32) > 0)
        vars(triplets)["predicates"] = np.where(is_scored, relations[:, 2], 1)
        vars(triplets)["best_predicate_scores"] = np.where(is_scored, scores, 0).astype(np.float32)
        return triplets

    @classmethod
    def concat(cls, parts: Sequence["Predictions"]) -> "Predictions":
        """Concatenate one or more batches."""
        box_offsets = ragged.compute_offsets(np.array([len(part.objects.boxes) for part in parts]))
        pairs = [part.pairs + offset for part, offset in zip(parts, box_offsets, strict=True)]
        backgrounds = [part.background for part in parts if part.background is not None]
        return cls(
            SceneGraphs.concat([part.objects for part in parts]),
            np.concatenate(pairs),
            np.concatenate([part.predicate_scores for part in parts]),
            np.concatenate(backgrounds) if len(backgrounds) == len(parts) else None,
            any(part.is_triplet_list for part in parts),
        )

    def __getitem__(self, key: int | str | slice | Sequence[int] | Array) -> "Predictions":
        """Select images by index, id, slice, list of indices or mask."""
        image_indices = self.objects.resolve_indices(key)
        pairs, rows = self.objects.select_pairs(self.pairs, image_indices)
        return replace(self.select_pairs(rows), objects=self.objects[image_indices], pairs=pairs)

    def __iter__(self) -> Iterator["Predictions"]:
        """Yield the predictions of each image."""
        offsets = np.searchsorted(self.pair_image_indices, np.arange(len(self.objects) + 1))
        for index, objects in enumerate(self.objects):
            image = self.select_pairs(np.arange(offsets[index], offsets[index + 1]))
            yield replace(
                image, objects=objects, pairs=image.pairs - self.objects.box_offsets[index]
            )

    def select_pairs(self, rows: Array) -> "Predictions":
        """Select pairs by row indices or by a (P,) mask. All boxes are kept."""
        rows = np.asarray(rows)
        if rows.dtype == bool or not rows.size:
            rows = np.flatnonzero(rows)
        selected = replace(
            self,
            pairs=self.pairs.take(rows, 0),
            predicate_scores=self.predicate_scores.take(rows, 0),
            background=None if self.background is None else self.background[rows],
        )
        for name in vars(self).keys() & {"predicates", "best_predicate_scores"}:  # cached already
            vars(selected)[name] = vars(self)[name][rows]
        return selected

    def sort_pairs(self) -> "Predictions":
        """Return a copy with each image's pairs in descending order of triplet score."""
        return self.select_pairs(
            ragged.argsort_by_group_and_score(self.pair_image_indices, self.triplet_scores)
        )

    def filter_pairs(self, nrf: float | None = None, top: int | None = None) -> "Predictions":
        """Keep the pairs that pass NRF, and of those the first `top` of each image.

        Raises:
            WorkbenchError: `nrf` is out of range, or is given without background scores.
        """
        check_nrf_threshold(nrf)
        kept = self
        if nrf is not None:
            if self.background is None and self.is_triplet_list:
                raise WorkbenchError(
                    f"nrf={nrf} needs background scores, which a triplet list does not have."
                )
            if self.background is None:
                raise WorkbenchError(
                    f"nrf={nrf} needs factual background scores, and these predictions hold only "
                    "an effect's scores. Predict again with --nrf."
                )
            kept = self.select_pairs(compute_nrf_mask(self.background, nrf))
        if top is None:
            return kept
        return kept.select_pairs(
            ragged.compute_indices_within_groups(kept.pair_image_indices) < top
        )

    @cached_property
    def pair_image_indices(self) -> Array:
        """(P,) image index of each pair."""
        return self.objects.box_image_indices[self.pairs[:, 0]]

    @cached_property
    def predicates(self) -> Array:
        """(P,) highest-scoring predicate of each pair, which is never the background."""
        predicates = np.empty(len(self.pairs), np.intp)
        for start in range(0, len(predicates), ARGMAX_ROW_COUNT):
            rows = slice(start, start + ARGMAX_ROW_COUNT)
            self.predicate_scores[rows, 1:].argmax(1, out=predicates[rows])
        return predicates + 1

    @cached_property
    def pair_scores(self) -> Array:
        """(P,) product of the subject's and the object's label scores."""
        return self.objects.scores[self.pairs[:, 0]] * self.objects.scores[self.pairs[:, 1]]

    @cached_property
    def triplet_scores(self) -> Array:
        """(P,) ranking scores: the product of both label scores and the best predicate's score."""
        return self.pair_scores * self.best_predicate_scores

    @cached_property
    def best_predicate_scores(self) -> Array:
        """(P,) scores of `predicates`."""
        return self.predicate_scores[np.arange(len(self.pairs)), self.predicates]

    @property
    def scored_predicates(self) -> Array:
        """(P,) int32 `predicates`, with 0 for a pair whose predicates all have a score of 0."""
        return np.where(self.best_predicate_scores > 0, self.predicates, 0).astype(np.int32)

    @property
    def graphs(self) -> SceneGraphs:
        """The scene graphs with the best predicate of each row of `pairs`, in rank order."""
        return replace(self.objects, relations=np.column_stack([self.pairs, self.predicates]))

    def build_unconstrained_graphs(self, top: int) -> SceneGraphs:
        """Return the `top` best triplets of each image, with any number of predicates per pair.

        A predicate with a score of exactly 0 is not a prediction.
        """
        pair_rows, predicates = self.rank_triplets(top)
        return replace(self.objects, relations=np.column_stack([self.pairs[pair_rows], predicates]))

    def select_triplets(self, top: int, predicates_per_pair: int | None = None) -> "Predictions":
        """Return the `top` best triplets of each image as a triplet list.

        Args:
            top: The maximum number of triplets per image.
            predicates_per_pair: The maximum number of triplets per pair. None sets no limit.
        """
        pair_rows, predicates = self.rank_triplets(top, predicates_per_pair)
        return Predictions.from_triplets(
            self.objects,
            np.column_stack([self.pairs[pair_rows], predicates]),
            self.predicate_scores[pair_rows, predicates],
            self.predicate_scores.shape[1],
        )

    def rank_triplets(
        self, top: int, predicates_per_pair: int | None = None
    ) -> tuple[Array, Array]:
        """Return the row of `pairs` and the predicate of each triplet of `select_triplets`."""
        if self.is_triplet_list:
            rows = np.flatnonzero(self.best_predicate_scores > 0)
            if predicates_per_pair is not None:
                _, pair_indices = np.unique(
                    ragged.compute_pair_keys(self.pairs[rows]), return_inverse=True
                )
                first_rows = ragged.select_top_per_group(
                    pair_indices, np.zeros(len(rows)), predicates_per_pair
                )
                rows = rows[np.sort(first_rows)]
            rows = rows[ragged.compute_indices_within_groups(self.pair_image_indices[rows]) < top]
            return rows, self.predicates[rows]

        # The best `top` triplets are among those of the best `top` pairs.
        pair_rows = ragged.select_top_per_group(self.pair_image_indices, self.triplet_scores, top)
        image_indices = self.pair_image_indices[pair_rows]
        scores = self.predicate_scores.take(pair_rows, 0)
        best_predicates = None
        if predicates_per_pair is not None and predicates_per_pair < scores.shape[1] - 1:
            best_predicates, scores = _pop_best_predicates(
                scores, self.predicates[pair_rows], predicates_per_pair
            )
        scores *= self.pair_scores[pair_rows, None]
        if best_predicates is None:
            scores[:, 0] = -1  # the background

        # Finding each image's cutoff score by partitioning is much faster than a full sort.
        column_count = scores.shape[1]
        offsets = np.searchsorted(image_indices, np.arange(len(self.objects) + 1)) * column_count
        flat_scores = scores.ravel()
        is_candidate = np.empty(len(flat_scores), bool)
        for start, end in pairwise(offsets.tolist()):
            image_scores = flat_scores[start:end]
            cutoff = 0
            if end - start > top:
                partitioned = image_scores.copy()
                partitioned.partition(-top)
                cutoff = max(partitioned[-top], 0)
            np.greater_equal(image_scores, cutoff, is_candidate[start:end])
        cells = np.flatnonzero(is_candidate)
        rows = cells // column_count
        predicates = (
            cells - rows * column_count if best_predicates is None else best_predicates.take(cells)
        )
        cell_scores = flat_scores[cells]
        if not cell_scores.all():  # a label score of 0 leaves the triplet a prediction
            is_predicted = self.predicate_scores[pair_rows[rows], predicates] > 0
            rows, predicates = rows[is_predicted], predicates[is_predicted]
            cell_scores = cell_scores[is_predicted]
        best = ragged.select_top_per_group(image_indices[rows], cell_scores, top)
        return pair_rows[rows[best]], predicates[best]


def _pop_best_predicates(scores: Array, first_predicates: Array, count: int) -> tuple[Array, Array]:
    """Return the (P, count) best predicates of each row and their scores, and overwrite `scores`.

    Repeated `argmax` is several times as fast as sorting for the usual counts. Its first result,
    `first_predicates`, is known already.
    """
    predicates = np.empty((len(scores), count), np.intp)
    values = np.empty((len(scores), count), scores.dtype)
    row_offsets = np.arange(len(scores)) * scores.shape[1]
    scores[:, 0] = -1  # the background
    for rank in range(count):
        predicates[:, rank] = best = scores.argmax(1) if rank else first_predicates
        values[:, rank] = scores.take(row_offsets + best)
        scores.put(row_offsets + best, -1)
    return predicates, values
