"""Confidence intervals and significance tests for the difference between two methods."""

import math
import re
import warnings
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.ragged import Array
from workbench.metrics.base import TOP_K
from workbench.metrics.grouping import get_model_key, group_seeds
from workbench.metrics.recall import compute_harmonic_mean
from workbench.metrics.scores import Scores

BOOTSTRAP_METRIC_PATTERN = re.compile(r"(R|mR|F|zR)@(\d+)|mPCR")
BOOTSTRAP_SAMPLE_COUNT = 1000


class Gain(NamedTuple):
    """A difference in percentage points, and its 95% confidence interval.

    This class is for two decisions of one model: the interval covers the sampling of the images
    only. `SeedGain` and `UntestedGain` are for different models.
    """

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:+.1f} [{self.low:+.1f}, {self.high:+.1f}]"

    @property
    def is_significant(self) -> bool | None:
        """Whether the gain differs from 0 at the 5% level; None without two seeds on each side."""
        return None

    @property
    def basis(self) -> str:
        """What the interval covers, as a sentence for a caption."""
        return (
            "With one seed the variance over seeds is unmeasured, so there is no verdict: the 95% "
            "interval between two decisions of one model covers only the sampling of the images."
        )

    def to_dict(self) -> dict[str, Any]:
        """Convert to JSON types. A bound that is not finite becomes None."""
        values = {
            name: value if np.isfinite(value) else None for name, value in self._asdict().items()
        }
        return values | {"significant": self.is_significant, "basis": self.basis}


class UntestedGain(Gain):
    """A gain between different models with one seed on a side. Its interval is unbounded."""

    def __str__(self) -> str:
        return f"{self.value:+.1f}"

    @property
    def basis(self) -> str:
        """Why there is no interval, as a sentence for a caption."""
        return (
            "With one seed on a side the variance over seeds is unmeasured, so a gain between "
            "different models has no interval and no verdict."
        )


class SeedGain(Gain):
    """A gain between the means of at least two seeds on each side."""

    @property
    def is_significant(self) -> bool:
        """Whether the interval excludes 0."""
        return self.low > 0 or self.high < 0

    @property
    def basis(self) -> str:
        """What the interval covers, as a sentence for a caption."""
        return (
            "With two or more seeds on each side, the 95% interval covers the variance over seeds "
            "(t-test) and the sampling of the images (paired bootstrap)."
        )


def describe_gains(gains: Iterable[Gain]) -> list[str]:
    """State once what each kind of interval among `gains` covers."""
    return list(dict.fromkeys(gain.basis for gain in gains if not np.isnan(gain.value)))


def paired_gain(
    scores: Scores | Sequence[Scores], over: Scores | Sequence[Scores], metric: str = "F@100"
) -> Gain:
    """Compute the mean of `scores` minus the mean of `over`, with a 95% confidence interval.

    Args:
        scores: One evaluation, or one for each seed of a method.
        over: The same for the reference method, on the same images.
        metric: R@K, mR@K, F@K, zR@K or mPCR.

    Returns:
        A `SeedGain` if each side has at least two seeds. Otherwise a `Gain` if both sides are one
        model, and an `UntestedGain` if they are not.

    Raises:
        WorkbenchError: The images, protocols or zero-shot sets differ, or the evaluations of one
            side differ in more than the seed.
    """
    if not BOOTSTRAP_METRIC_PATTERN.fullmatch(metric):
        raise WorkbenchError(
            f"Intervals are for R@K, mR@K, F@K, zR@K and mPCR; got metric={metric!r}."
        )
    method = [scores] if isinstance(scores, Scores) else list(scores)
    reference = [over] if isinstance(over, Scores) else list(over)
    _check_comparable(method + reference, metric)
    method = _select_seeds("scores", method)
    reference = _select_seeds("over", reference)

    image_counts = _draw_bootstrap_counts(int(method[0].relations["image"].max()) + 1)
    # Each is (seeds, 1 + bootstrap samples).
    method_values = np.stack([_resample_metric(seed, metric, image_counts) for seed in method])
    reference_values = np.stack(
        [_resample_metric(seed, metric, image_counts) for seed in reference]
    )
    gain, *samples = (method_values.mean(0) - reference_values.mean(0)).tolist()
    if np.isnan(gain):  # as with no zero-shot triplet
        return Gain(np.nan, np.nan, np.nan)
    # Samples lose rare predicates, which biases their mean recall, so only their spread is used.
    low_offset, high_offset = (
        np.nanpercentile(samples, [2.5, 97.5]) - np.nanmean(samples)
    ).tolist()

    method_models = [get_model_key(seed) for seed in method]
    reference_models = [get_model_key(seed) for seed in reference]
    has_same_models = set(method_models) == set(reference_models)
    if len(method) < 2 or len(reference) < 2:
        if has_same_models and len(method) == len(reference) == 1:
            return Gain(gain, gain + low_offset, gain + high_offset)
        return UntestedGain(gain, -np.inf, np.inf)

    is_paired = has_same_models and len(set(method_models)) == len(method) == len(reference)
    if is_paired:
        reference_values = reference_values[[reference_models.index(key) for key in method_models]]
    margin = compute_seed_margin(method_values[:, 0], reference_values[:, 0], is_paired)
    # Margins of independent errors add in quadrature, so neither test is ever weakened.
    return SeedGain(
        gain, gain - math.hypot(low_offset, margin), gain + math.hypot(high_offset, margin)
    )


def _check_comparable(results: Sequence[Scores], metric: str) -> None:
    if not all(isinstance(scores, Scores) for scores in results):
        raise WorkbenchError("scores and over must hold Scores, such as run.evaluate().")
    if len({scores.target_fingerprint for scores in results}) > 1:
        raise WorkbenchError("A paired interval needs scores of the same images.")
    family, _, cutoff = metric.partition("@")
    if cutoff:
        for scores in results:
            scores.check_cutoff(family, int(cutoff))
    protocols = dict.fromkeys(scores.about["protocol"] for scores in results)
    if len(protocols) > 1:
        raise WorkbenchError(f"A paired interval needs one protocol; got {format_list(protocols)}.")
    counts_by_mask = {
        scores.relations["zero_shot"].tobytes(): scores.zero_shot_count for scores in results
    }
    if metric.startswith("zR") and len(counts_by_mask) > 1:
        raise WorkbenchError(
            f"metric={metric!r} needs one zero-shot set, and these scores have different ones, of "
            f"{format_list(counts_by_mask.values())} relations. Evaluate all with the same "
            "zero_shot=, or take them from Comparison(...).results, which uses the triplets that "
            "no model was trained on."
        )


def _select_seeds(parameter: str, results: Sequence[Scores]) -> list[Scores]:
    if not results:
        raise WorkbenchError(f"{parameter} must hold at least one Scores; got an empty list.")
    groups = group_seeds(results, are_declared_seeds=True)
    if len(groups) > 1:
        raise WorkbenchError(
            f"{parameter} must hold runs that differ only in their seed, each seed once; got the "
            f"groups {format_list(suffix.strip() or '(1)' for suffix in groups)}."
        )
    return next(iter(groups.values()))


def compute_seed_margin(first: Array, second: Array, is_paired: bool = False) -> float:
    """Compute the half-width of the 95% interval of a difference of two means over seeds.

    Args:
        first: (seeds,) values of a metric, at least two.
        second: The same for the other method.
        is_paired: Whether equal indices are the same trained model. If not, the test is Welch's.
    """
    from scipy.stats import ttest_ind, ttest_rel  # takes a second to import

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # seeds may all agree
        test = ttest_rel(first, second) if is_paired else ttest_ind(first, second, equal_var=False)
        low, high = test.confidence_interval(0.95)
    return float(high - low) / 2 if np.isfinite(high - low) else 0.0  # 0 without any variance


@lru_cache(1)  # a table needs dozens of intervals on the same images
def _draw_bootstrap_counts(image_count: int) -> Array:
    """Return how often each image occurs in each sample, as (1 + samples, images) float32.

    Row 0 is all ones, and so gives the metric on the original images.
    """
    rng = np.random.default_rng(0)
    counts = np.ones((1 + BOOTSTRAP_SAMPLE_COUNT, image_count), np.float32)
    for row in counts[1:]:
        row[:] = np.bincount(rng.integers(image_count, size=image_count), minlength=image_count)
    return np.asfortranarray(counts)  # otherwise each sparse product makes this copy


def _resample_metric(scores: Scores, metric: str, image_counts: Array) -> Array:
    """Compute `metric` for each row of the (samples, images) `image_counts`."""
    family, _, cutoff = metric.partition("@")
    if family == "F":
        return compute_harmonic_mean(
            _resample_metric(scores, f"R@{cutoff}", image_counts),
            _resample_metric(scores, f"mR@{cutoff}", image_counts),
        )
    relations = scores.relations
    is_per_predicate = family in ("mR", "mPCR")
    rows = relations["zero_shot"] if family == "zR" else slice(None)
    weights = scores.relation_ranks.compute_weights(is_per_predicate, family == "mPCR", rows)
    is_found = relations["R"][rows] < int(cutoff or TOP_K)
    # A metric that is not per predicate puts all relations in column 0.
    coordinates = relations["image"][rows], relations["predicate"][rows] * is_per_predicate
    shape = image_counts.shape[1], len(scores.predicates)

    def sum_by_predicate(values: Array) -> Array:
        return image_counts @ sparse.csc_array((values.astype(np.float32), coordinates), shape)

    found = sum_by_predicate(weights * is_found)
    totals = sum_by_predicate(weights)
    with np.errstate(invalid="ignore"):  # a predicate that a sample lacks is not in its mean
        return 100 * np.nansum(found / totals, 1, float) / (totals > 0).sum(1)


def compute_welch_p_value(first: Sequence[Scores], second: Sequence[Scores], metric: str) -> float:
    """Compute the two-sided p-value of Welch's t-test over seeds (Sarullo & Mu, section IV-A).

    It is NaN if a side has fewer than two seeds.
    """
    from scipy.stats import ttest_ind  # takes a second to import

    if min(len(first), len(second)) < 2:
        return np.nan
    first_values = [scores[metric] for scores in first]
    second_values = [scores[metric] for scores in second]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # seeds may all agree
        return float(ttest_ind(first_values, second_values, equal_var=False).pvalue)
