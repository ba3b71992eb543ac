"""Ranking of one batch under many decisions, with the matching computed once."""

from dataclasses import replace

import numpy as np
import torch

from workbench.common import ragged
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.decision.adjustments import rescale_by_foreground
from workbench.decision.decision import Decision
from workbench.decision.effects import compute_effect_logits
from workbench.decision.predictions import Predictions
from workbench.evidence.evidence import Evidence
from workbench.metrics.evaluator import Evaluator
from workbench.metrics.matching import Matches
from workbench.metrics.ranking import Ranking

SCORE_BITS = 31  # of a non-negative float32
BLOCK_VALUE_COUNT = 1 << 20  # the logits that are adjusted at once


class AdjustableLogits:
    """One effect's logits of P pairs, in a form that makes logit adjustment fast.

    The adjustment adds one offset per predicate, which multiplies a softmax's exponentials. They
    are computed once and stored as (R, pairs) blocks, so that each reduction runs over whole rows.
    """

    def __init__(self, evidence: Evidence, decision: Decision) -> None:
        logits = compute_effect_logits(evidence, decision.effect, decision.strength)
        self._predicate_count = logits.shape[1]
        self._blocks = []
        for block in logits.split(BLOCK_VALUE_COUNT // self._predicate_count + 1):
            values = torch.from_numpy(block.numpy().T.copy())
            values[torch.from_numpy(evidence.untrained)] = -torch.inf
            if not evidence.sigmoid:
                values.sub_(values.amax(0)).exp_()
            self._blocks.append(values.numpy())
        self._is_sigmoid = evidence.sigmoid
        # A view would keep the whole memory-mapped file resident.
        self._predicate_counts = None if evidence.counts is None else evidence.counts.copy()

    def compute_offsets(self, decision: Decision) -> Array:
        """Return the (R,) float32 offsets that the decision's logit adjustment adds."""
        offsets = torch.zeros(self._predicate_count)
        return decision.adjust_logits(offsets, self._predicate_counts).numpy()

    def find_best_predicates(self, offsets: Array) -> tuple[Array, Array]:
        """Return each pair's best foreground predicate and its score, after adding `offsets`.

        The scores equal those of `Decision.score_pairs` up to float32 rounding.
        """
        results = [self._find_best_in_block(block, offsets[:, None]) for block in self._blocks]
        predicates, scores = map(np.concatenate, zip(*results, strict=True))
        return predicates, scores

    def _find_best_in_block(self, block: Array, offsets: Array) -> tuple[Array, Array]:
        adjusted = block + offsets if self._is_sigmoid else block * np.exp(offsets)
        best_values = adjusted[1:].max(0)
        # An argmax over rows is several times slower than this maximum of small integers.
        row_count = len(adjusted)
        reversed_rows = np.arange(row_count - 1, 0, -1, dtype=np.min_scalar_type(row_count))
        marked_rows = (adjusted[1:] == best_values).view(np.uint8) * reversed_rows[:, None]
        predicates = row_count - marked_rows.max(0).astype(np.int32)
        if self._is_sigmoid:
            return predicates, torch.from_numpy(best_values).sigmoid().numpy()
        return predicates, best_values / adjusted.sum(0)


class BatchRanker:
    """Ranks the pairs of a batch. Its links and background scores serve every decision.

    A result equals `Ranking.from_predictions` of the decision's predictions, but the predicate
    scores are not sorted and the boxes are matched only once.

    Args:
        evaluator: Gives the predictions the boxes and labels that are scored.
        targets: The batch's ground truth.
        evidence: The batch's evidence. No reference to its logits is kept.
    """

    def __init__(self, evaluator: Evaluator, targets: SceneGraphs, evidence: Evidence) -> None:
        placeholder_scores = np.ones((len(evidence.pairs), 2), np.float32)
        predictions = Predictions(evidence.objects, evidence.pairs, placeholder_scores, None)
        prepared = evaluator.prepare_predictions(targets, predictions)
        self._matches = Matches.from_predictions(targets, prepared, evaluator.task)
        self._background_scores = evidence.background_scores
        self._pair_scores = prepared.pair_scores
        # Pairs are ranked with the model's label scores, which PredCls replaces in `prepared`.
        self._sort_pair_scores = predictions.pair_scores

    def rank_evidence(self, evidence: Evidence, decision: Decision) -> Ranking:
        """Rank every pair under `decision`, from the batch's evidence."""
        vars(evidence)["background_scores"] = self._background_scores  # fills its cached property
        predictions = decision.score_pairs(evidence)
        return self._rank_pairs(predictions.scored_predicates, predictions.best_predicate_scores)

    def rank_adjusted(self, logits: AdjustableLogits, offsets: Array, foreground: float) -> Ranking:
        """Rank every pair from the batch's `logits`, with the given adjustment and foreground."""
        predicates, scores = logits.find_best_predicates(offsets)
        if foreground:
            score_columns = np.stack([scores, scores]).T  # the background and the best predicate
            scores = rescale_by_foreground(score_columns, self._background_scores, foreground)[:, 1]
        return self._rank_pairs(predicates * (scores > 0), scores)

    def _rank_pairs(self, predicates: Array, predicate_scores: Array) -> Ranking:
        matches = self._matches
        order = _argsort_pairs(matches, self._sort_pair_scores * predicate_scores)
        new_indices = np.empty_like(order)
        new_indices[order] = np.arange(len(order))
        prediction_indices = new_indices[matches.prediction_indices]
        link_order = np.argsort(prediction_indices, kind="stable")
        sorted_matches = replace(
            matches,
            predicates=predicates.take(order),
            prediction_indices=prediction_indices[link_order],
            target_indices=matches.target_indices[link_order],
            ious=matches.ious[link_order],
            pair_groups=None if matches.pair_groups is None else matches.pair_groups[order],
        )
        triplet_scores = (self._pair_scores * predicate_scores).take(order)
        return Ranking(sorted_matches, triplet_scores, self._background_scores.take(order))


def _argsort_pairs(matches: Matches, scores: Array) -> Array:
    """Do `argsort_by_group_and_score` with a sort of packed keys, which NumPy vectorizes."""
    index_bits = len(scores).bit_length()
    if len(matches.targets).bit_length() + SCORE_BITS + index_bits > 63:
        return ragged.argsort_by_group_and_score(matches.image_indices, scores)
    keys = matches.image_indices.astype(np.int64) << SCORE_BITS
    keys -= scores.astype(np.float32, copy=False).view(np.int32)
    keys <<= index_bits
    keys += np.arange(len(scores))
    keys.sort()
    return keys & ((1 << index_bits) - 1)
