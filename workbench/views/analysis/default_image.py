"""The choice of the image on which an analysis opens."""

from typing import Any

import numpy as np

from workbench.common.ragged import Array
from workbench.metrics.base import TOP_K
from workbench.metrics.ranking import Ranking
from workbench.views.analysis.side import Side

# Only the first batches are ranked, so that opening takes the same time on a split of any size.
MAX_PAIR_COUNT = 50_000


def select_default_image(baseline: Side, debiased: Side, top: int) -> str:
    """Select an image with 5 to 10 boxes in which `debiased` corrects the most predicates."""
    targets = debiased.source.targets
    _, baseline_predicates = _match_first_relations(baseline)
    ranks, _ = _match_first_relations(debiased)
    relation_count = min(len(baseline_predicates), len(ranks))
    was_wrong = baseline_predicates[:relation_count] != targets.relations[:relation_count, 2]
    relation_weights = (ranks[:relation_count] < top) * (0.1 + was_wrong)
    image_indices = targets.relation_image_indices[:relation_count]
    image_weights = np.bincount(image_indices, relation_weights, minlength=1)
    box_counts = targets.box_counts[: len(image_weights)]
    sort_keys: list[Any] = [image_weights, (box_counts >= 5) & (box_counts <= 10)]
    return targets.ids[np.lexsort(sort_keys)[-1]]


def _match_first_relations(side: Side) -> tuple[Array, Array]:
    """Return the rank and the predicted predicate of the first ground-truth relations."""
    ranks, predicates = [], []
    pair_count = 0
    for targets, predictions in side.source.iterate_predictions(side.decision):
        ranking = Ranking.from_predictions(targets, predictions, side.source.task)
        matches = ranking.apply_threshold(side.decision.nrf)
        ranks.append(matches.target_ranks)
        predicates.append(matches.get_predicted_predicates(TOP_K))
        pair_count += len(predictions.pairs)
        if pair_count >= MAX_PAIR_COUNT:
            break
    return np.concatenate(ranks), np.concatenate(predicates)
