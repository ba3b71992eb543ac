"""The search for the decision with the best F@100 on validation data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.ndimage import gaussian_filter1d

from workbench.common import ragged
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.decision.decision import Decision
from workbench.decision.effects import CONTRASTS, EFFECTS
from workbench.evidence.evidence import Evidence
from workbench.metrics.base import TOP_K
from workbench.metrics.evaluator import Evaluator
from workbench.metrics.matching import Matches
from workbench.metrics.recall import compute_harmonic_mean
from workbench.runs.evaluation import SplitScorer

# The best tau is about 1 for a calibrated model, and up to 3 where three fused branches each learn
# the prior.
TAUS = (0, 0.3, 0.6, 0.8, 1, 1.2, 1.4, 1.7, 2, 2.4, 2.8, 3.2)
# Tuning these two would fit the noise of a small split.
KNEE = 3  # (R / mR)^2 maximizes F
SMOOTHING = 5
TAU_STEP = 0.1  # the resolution of the selected tau
TAU_BANDWIDTH = 0.4  # the standard deviation of the kernel that smooths F@100 over tau
STRENGTHS = (0.5, 0.75, 1)
RANKINGS = ((1, None), (0.5, None), (0, None), (0, 0.99), (0, 0.9), (0, 0.5))  # foreground, nrf
# Part of the key of stored results.
SEARCH_SPACE = TAUS, KNEE, SMOOTHING, TAU_STEP, TAU_BANDWIDTH, STRENGTHS, RANKINGS


def search_decisions(scorer: SplitScorer, effect_groups: Sequence[Sequence[str]]) -> list[Decision]:
    """Find the decision with the best F@100 for each group of effects, in two model passes.

    The first pass selects what determines the predicates: effect, strength and tau. The second
    selects the ranking of pairs, and compares the result with the unadjusted effects.

    Args:
        scorer: The model and its validation images.
        effect_groups: For each result, the names of the effects that it may use.
    """
    effect_names = dict.fromkeys(effect for effects in effect_groups for effect in effects)
    candidates = [
        Decision(effect, strength=strength)
        for effect in effect_names
        for strength in (STRENGTHS if effect in CONTRASTS else [1])
    ]
    frontiers = compute_frontiers(scorer, candidates)
    taus, smoothed = smooth_f_scores(compute_harmonic_mean(frontiers[..., 0], frontiers[..., 1]))

    top_decision_groups = []
    for effects in effect_groups:
        is_allowed = np.array([candidate.effect in effects for candidate in candidates])
        masked = np.where(is_allowed[:, None], smoothed, -1)
        candidate_index, tau_index = np.unravel_index(masked.argmax(), masked.shape)
        best = set_tau(candidates[candidate_index], taus[tau_index])
        ranked = [replace(best, foreground=weight, nrf=nrf) for weight, nrf in RANKINGS]
        top_decision_groups.append([*ranked, *map(Decision, effects)])
    top_decisions = list(
        dict.fromkeys(decision for group in top_decision_groups for decision in group)
    )
    scores = dict(
        zip(top_decisions, scorer.score_decisions(top_decisions, brief=True), strict=True)
    )
    return [
        max(group, key=lambda decision: scores[decision]["F@100"]) for group in top_decision_groups
    ]


def set_tau(decision: Decision, tau: float) -> Decision:
    """Return `decision` with this `tau`, and with the knee and the smoothing of the search."""
    if not tau:
        return replace(decision, tau=0, knee=None, smoothing=0)
    return replace(decision, tau=tau, knee=KNEE, smoothing=SMOOTHING)


def smooth_f_scores(f_scores: Array) -> tuple[list[float], Array]:
    """Interpolate F@100 between the values of `TAUS`, and smooth it with a Gaussian kernel.

    One relation of a rare predicate can change the validation F@100 by a point, so the maximum of
    the raw values is mostly noise.

    Args:
        f_scores: (decisions, taus) F@100 at the first values of `TAUS`.

    Returns:
        The T multiples of `TAU_STEP` in the measured range, and the (decisions, T) smoothed scores.
    """
    measured_taus = TAUS[: f_scores.shape[1]]
    taus = np.arange(0, measured_taus[-1] + TAU_STEP / 2, TAU_STEP).round(6)
    interpolated = np.array([np.interp(taus, measured_taus, row) for row in f_scores])
    smoothed = gaussian_filter1d(interpolated, TAU_BANDWIDTH / TAU_STEP, mode="nearest")
    return taus.tolist(), smoothed


def compute_frontiers(scorer: SplitScorer, decisions: Sequence[Decision]) -> Array:
    """Compute each decision's recall and mean recall over `TAUS`, with pairs ranked by foreground.

    Returns:
        (decisions, taus, 2) R@100 and mR@100 in percent. A model without predicate counts has
        only the first tau, which is 0.
    """
    taus = TAUS if scorer.predictor.model.predicate_counts is not None else TAUS[:1]
    variants = [
        replace(set_tau(decision, tau), foreground=1, nrf=None)
        for decision in decisions
        for tau in taus
    ]
    # A registered rule may compare a pair with the others of its image, so it requires them all.
    is_builtin = all(decision.effect in EFFECTS.builtin_entries for decision in decisions)
    results = scorer.score_decisions(
        variants, brief=True, filter_evidence=_select_matching_pairs if is_builtin else None
    )
    points = [
        (scores.compute_recall(TOP_K), scores.compute_mean_recall(TOP_K)) for scores in results
    ]
    return np.reshape(points, (len(decisions), len(taus), 2))


def _select_matching_pairs(
    targets: SceneGraphs, evidence: Evidence, evaluator: Evaluator
) -> Evidence:
    """Keep the top 100 pairs that match a target pair. All decisions share that ranking."""
    top = evaluator.prepare_predictions(targets, Decision(top=TOP_K, foreground=1)(evidence))
    matched_pairs = top.pairs[Matches.from_graphs(targets, top.graphs).prediction_indices]
    pair_keys = ragged.compute_pair_keys(evidence.pairs)
    return evidence.select_pairs(np.isin(pair_keys, ragged.compute_pair_keys(matched_pairs)))
