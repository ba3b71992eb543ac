"""Logit adjustment and foreground ranking: two additions that neither reproduced paper has."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.common.errors import WorkbenchError
from workbench.common.ragged import Array


def adjust_logits_by_prior(
    logits: Tensor,
    predicate_counts: Array | None,
    tau: float,
    knee: float | None = None,
    smoothing: float = 0,
) -> Tensor:
    """Subtract `tau` times each predicate's log prior from its logit (Menon et al. 2021).

    A correct prediction adds 1 to recall and about 1 / prior to mean recall. A `knee` balances the
    two, as the F metric does.

    Args:
        logits: (P, R) predicate logits, with the background in column 0.
        predicate_counts: (R,) training relations of each predicate.
        tau: The exponent of the prior.
        knee: Predicates much more frequent than this multiple of the mean frequency all get the
            same adjustment. None gives plain logit adjustment.
        smoothing: A pseudocount that is added to each predicate's count. It limits the adjustment
            of predicates with a few training examples, whose logits are the least reliable.

    Returns:
        (P, R) logits. The background logit is unchanged.

    Raises:
        WorkbenchError: `predicate_counts` is None.
    """
    if predicate_counts is None:
        raise WorkbenchError(
            f"tau={tau} needs the predicates' training counts, which this checkpoint does not "
            "store. Open it with the dataset that it was trained on."
        )
    counts = predicate_counts[1:].clip(min=1)
    prior = counts / counts.sum()
    smoothed = (counts + smoothing) / counts.sum()
    factors = (1 / smoothed if knee is None else 1 + knee / (len(prior) * smoothed)) ** tau
    factors /= prior @ factors  # a pair that follows the prior keeps its foreground odds
    return logits + torch.tensor(np.log([1, *factors]), dtype=logits.dtype)


def rescale_by_foreground(scores: Array, background_scores: Array, weight: float) -> Array:
    """Rescale each pair's scores so that the maximum becomes max^(1 - weight) x foreground^weight.

    Args:
        scores: (P, R) float32 predicate scores, with the background in column 0.
        background_scores: (P,) factual background scores. The foreground score is 1 minus this.
        weight: From 0 (rank by the best predicate's score) to 1 (rank by the foreground score).

    Returns:
        (P, R) scores, with `background_scores` in column 0.
    """
    factors = compute_foreground_factors(scores[:, 1:].max(1), background_scores, weight)
    rescaled = scores * factors[:, None]
    rescaled[:, 0] = background_scores
    return rescaled


def compute_foreground_factors(best_scores: Any, background_scores: Any, weight: float) -> Any:
    """Return the (P,) factors of `rescale_by_foreground`, for (P,) float32 arrays or tensors."""
    # No factor is 0, so that a pair whose background score rounds to 1 keeps its predicate.
    foreground_scores = (1 - background_scores).clip(min=1e-7)
    return (foreground_scores / best_scores.clip(min=1e-30)) ** float(weight)
