"""Threshold sweeps and error analysis: pairs are matched once, and each threshold is a mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.decision.predictions import Predictions, compute_nrf_mask
from workbench.metrics.matching import NO_RANK, Matches, MatchResult

# The categories of `Ranking.classify_targets`, as the views display them.
FOUND = "found"
UNMATCHED = "wrong label, or no such pair"
WRONG_PREDICATE = "wrong predicate"
FILTERED = "filtered"
RANKED_TOO_LOW = "ranked too low"


@dataclass(frozen=True, eq=False)
class Ranking:
    """All P pairs of some images under one effect, in rank order within each image.

    Attributes:
        matches: The links to the T ground-truth relations.
        scores: (P,) triplet scores.
        background: (P,) factual background scores.
    """

    matches: Matches
    scores: Array
    background: Array

    @classmethod
    def from_predictions(
        cls, targets: SceneGraphs, predictions: Predictions, task: str
    ) -> "Ranking":
        """Match sorted, unfiltered predictions that have background scores."""
        assert predictions.background is not None, "a ranking needs factual background scores"
        matches = Matches.from_predictions(targets, predictions, task)
        return cls(matches, predictions.triplet_scores, predictions.background)

    @classmethod
    def concat(cls, targets: SceneGraphs, parts: Sequence["Ranking"]) -> "Ranking":
        """Concatenate consecutive batches. `targets` holds the images of all of them."""
        return cls(
            Matches.concat(targets, [part.matches for part in parts]),
            np.concatenate([part.scores for part in parts]),
            np.concatenate([part.background for part in parts]),
        )

    def apply_threshold(self, nrf: float | None) -> MatchResult:
        """Rank the pairs that pass the NRF threshold `nrf`, or all pairs if it is None."""
        is_kept = None if nrf is None else compute_nrf_mask(self.background, nrf)
        return self.matches.resolve_ranks(is_kept)

    @cached_property
    def predicted_predicates(self) -> Array:
        """(T,) predicate predicted for each relation's pair at any rank, or 0 without a pair."""
        return self.apply_threshold(None).get_predicted_predicates(NO_RANK)

    def classify_targets(
        self, target_ranks: Array, top: int, rows: Array | slice = slice(None)
    ) -> Array:
        """Classify each selected ground-truth relation as found, or by why it was missed.

        Args:
            target_ranks: (T,) `MatchResult.target_ranks` under some threshold.
            top: The rank cutoff K.
            rows: The relations to classify.

        Returns:
            An object array of this module's category strings.
        """
        ranks = target_ranks[rows]
        predicates = self.predicted_predicates[rows]
        conditions = {  # the first that holds applies
            FOUND: ranks < top,
            UNMATCHED: predicates == 0,
            WRONG_PREDICATE: predicates != self.matches.targets.relations[rows, 2],
            FILTERED: ranks == NO_RANK,
            RANKED_TOO_LOW: ranks >= top,
        }
        return np.array(list(conditions), object)[np.argmax(list(conditions.values()), axis=0)]
