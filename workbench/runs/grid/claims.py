"""The findings of Tang et al. and Sarullo & Mu, and the statistical test of each."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from workbench.metrics.score_tables import average_metric
from workbench.metrics.scores import Scores
from workbench.metrics.significance import (
    BOOTSTRAP_METRIC_PATTERN,
    Gain,
    compute_welch_p_value,
    paired_gain,
)
from workbench.runs.grid.grid import MODEL_VARIANTS, SARULLO_MODELS

TANG = "Tang et al."
SARULLO = "Sarullo & Mu"
EQUIVALENCE_MARGIN = 1  # in points; a smaller difference counts as "about the same"
SIGNIFICANCE_LEVEL = 0.05
NOT_MEASURED = "not measured"


class Claim(NamedTuple):
    """On `metric`, `method` is higher than (`sign` 1), lower than (-1) or equal to (0) `other`."""

    paper: str
    metric: str
    method: str
    sign: int
    other: str = "baseline"
    model: str = "motifs"
    task: str = "predcls"

    def __str__(self) -> str:
        direction = {1: "higher", -1: "lower", 0: "about the same"}[self.sign]
        conjunction = "than" if self.sign else "as"
        other = "the baseline" if self.other == "baseline" else self.other
        return f"{self.method} has {direction} {self.metric} {conjunction} {other}"


class ClaimResult(NamedTuple):
    """The outcome of testing a claim.

    Attributes:
        verdict: "holds", "does not hold", "unclear", "untested" or "not measured".
        difference: `method` minus `other` in points, averaged over the seeds.
        gain: The difference with its interval, for a metric that supports the bootstrap.
        p_value: Welch's two-sided p-value, for any other metric. NaN with a single seed.
    """

    verdict: str
    difference: float
    gain: Gain | None = None
    p_value: float | None = None


_DEBIASING_METHODS = ("Reweight", "Resample", "X2Y", "X2Y-Tr")
CLAIMS = [
    *(Claim(TANG, "mR@100", "TDE", 1, model=model) for model in ("motifs", *MODEL_VARIANTS)),
    *(Claim(TANG, "mR@100", "TDE", 1, task=task) for task in ("sgcls", "sgdet")),
    Claim(TANG, "R@100", "TDE", -1),
    *(Claim(TANG, "mR@100", "TDE", 1, method) for method in _DEBIASING_METHODS),
    *(Claim(TANG, "mR@100", method, 1) for method in _DEBIASING_METHODS),
    Claim(TANG, "mR@100", "Focal", 0),
    Claim(TANG, "mR@100", "TE", 0, "TDE"),
    Claim(TANG, "mR@100", "NIE", -1),
    Claim(TANG, "zR@100", "TDE", 1),
    Claim(TANG, "zR@100", "Reweight", -1),
    *(Claim(SARULLO, "mPCR", "CSL", 1, model=model) for model in SARULLO_MODELS),
    *(Claim(SARULLO, "zero_recall", "CSL", -1, model=model) for model in SARULLO_MODELS),
    *(Claim(SARULLO, "R@100", "CSL", -1, model=model) for model in SARULLO_MODELS[1:]),
    *(Claim(SARULLO, "F1", "CSL+NRF", 1, model=model) for model in SARULLO_MODELS),
    *(Claim(SARULLO, "R@100", "CSL+NRF", -1, "CSL", model) for model in SARULLO_MODELS),
    *(Claim(SARULLO, "eCE", "BCE", -1, model=model) for model in SARULLO_MODELS[1:]),
]


def verify_claim(
    claim: Claim, seeds: Sequence[Scores], other_seeds: Sequence[Scores]
) -> ClaimResult:
    """Test `claim` on the scores of its two methods. A verdict needs two seeds of each."""
    if BOOTSTRAP_METRIC_PATTERN.fullmatch(claim.metric):
        gain = paired_gain(seeds, other_seeds, claim.metric)
        if math.isnan(gain.value):  # the split has no zero-shot triplet
            verdict = NOT_MEASURED
        elif gain.is_significant is None:
            verdict = "untested"
        else:
            verdict = _classify_interval(claim.sign, gain.low, gain.high)
        return ClaimResult(verdict, gain.value, gain=gain)
    difference = average_metric(seeds, claim.metric) - average_metric(other_seeds, claim.metric)
    p_value = compute_welch_p_value(seeds, other_seeds, claim.metric)
    if math.isnan(p_value):
        verdict = "untested"
    elif p_value < SIGNIFICANCE_LEVEL:
        verdict = _classify_interval(claim.sign, difference, difference)
    else:
        verdict = "unclear"
    return ClaimResult(verdict, difference, p_value=p_value)


def _classify_interval(sign: int, low: float, high: float) -> str:
    """Return whether the interval is inside the range that `sign` allows, outside, or neither."""
    bounds = {1: (0, math.inf), -1: (-math.inf, 0), 0: (-EQUIVALENCE_MARGIN, EQUIVALENCE_MARGIN)}
    minimum, maximum = bounds[sign]
    if minimum < low and high < maximum:
        return "holds"
    return "does not hold" if high < minimum or low > maximum else "unclear"
