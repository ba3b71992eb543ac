"""Pairs whose effect is zero. All their predicates tie, so the views draw no relation for them."""

from collections.abc import Collection

import numpy as np

from workbench.common.ragged import Array, compute_pair_keys
from workbench.decision.decision import Decision
from workbench.decision.effects import CONTRASTS, compute_effect_logits
from workbench.decision.predictions import Predictions
from workbench.evidence.evidence import Evidence
from workbench.views.drawing.causal_graph import format_outcome

MAX_ZERO_LOGIT = 1e-6  # the rounding error of a difference of equal outcomes


def find_zero_effect_pairs(evidence: Evidence, decision: Decision) -> Array:
    """Return the (P,) mask of the pairs for which the effect's two outcomes are equal."""
    if decision.effect not in CONTRASTS:
        return np.zeros(len(evidence.pairs), bool)
    logits = compute_effect_logits(evidence, decision.effect, decision.strength)
    return (logits.abs() <= MAX_ZERO_LOGIT).all(1).numpy()


def remove_zero_effect_pairs(
    predictions: Predictions,
    evidence: Evidence,
    decision: Decision,
    intervened_nodes: Collection[str] = (),
) -> tuple[Predictions, str]:
    """Remove the pairs whose effect is zero from one image's predictions.

    Args:
        predictions: The result of `decision` on `evidence`.
        evidence: The image's evidence.
        decision: The decision.
        intervened_nodes: The nodes, "x" or "z", that the user wiped in `evidence`.

    Returns:
        The other pairs, and an explanation, which is empty if no pair was removed.
    """
    is_zero = find_zero_effect_pairs(evidence, decision)
    if not is_zero.any():
        return predictions, ""
    zero_keys = compute_pair_keys(evidence.pairs[is_zero])
    is_kept = ~np.isin(compute_pair_keys(predictions.pairs), zero_keys)
    formula = " − ".join(map(format_outcome, CONTRASTS[decision.effect]))
    pair_description = "every pair" if is_zero.all() else f"{is_zero.sum():,} pairs"
    cause = "the model's intervention does not change the inputs in which the two terms differ"
    if intervened_nodes:
        nodes = " and ".join(intervened_nodes).upper()
        cause = f"with {nodes} wiped in both terms, the two terms are equal"
    explanation = (
        f"{decision.effect.upper()} = {formula} is zero for {pair_description}: {cause}. All "
        "predicates tie, so no relation is drawn."
    )
    return predictions.select_pairs(np.flatnonzero(is_kept)), explanation
