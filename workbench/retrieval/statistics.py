"""Statistics over the seeds of retrieval results."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from workbench.common.ragged import Array
from workbench.metrics.grouping import group_by_configuration
from workbench.metrics.significance import compute_seed_margin
from workbench.retrieval.ranking import Ranks
from workbench.retrieval.triplets import TripletScores

type RetrievalResult = Ranks | TripletScores


def group_seeds[Result: RetrievalResult](results: Sequence[Result]) -> dict[str, list[Result]]:
    """Partition the results of one model and method into groups that differ only in their seed.

    Args:
        results: Results of any seeds and galleries. A repeated result counts once.

    Returns:
        The groups, by the suffix that distinguishes each one's row: "" for a single group, the
        settings that differ, as in " (epochs=6)", or " (2)" for another result of the same seed.
    """
    groups = defaultdict(list)
    configurations = [result.configuration for result in results]
    for label, members in group_by_configuration(results, configurations):
        fingerprints_by_seed: dict[tuple[int, int], list[str]] = defaultdict(list)
        for result in members:
            suffix = label
            if "seed" in result.about:
                fingerprints = fingerprints_by_seed[result.about["seed"], len(result.query_scores)]
                if result.fingerprint in fingerprints:
                    continue
                fingerprints.append(result.fingerprint)
                if len(fingerprints) > 1:  # they differ in something that was not recorded
                    suffix = f"{label} ({len(fingerprints)})"
            groups[suffix].append(result)
    return dict(groups)


def compute_chance_metrics(gallery_size: int) -> tuple[float, float, float]:
    """Return R@20 and R@100 in percent, and the median rank, of a random ranking."""
    return min(100, 2000 / gallery_size), min(100, 10_000 / gallery_size), (gallery_size + 1) / 2


def compute_gain_interval(
    seeds: Sequence[RetrievalResult], baseline_seeds: Sequence[RetrievalResult]
) -> tuple[float, float | None]:
    """Compare the R@20 or the mAP of two methods on the same queries.

    Returns:
        The gain in points, and the half-width of its 95% interval over both the seeds and the
        queries, which are paired. The half-width is None if either method has a single seed.
    """
    from scipy import stats  # slow to import, and not needed for a search

    scores = np.array([result.query_scores for result in seeds])
    baseline_scores = np.array([result.query_scores for result in baseline_seeds])
    differences = scores.mean(0) - baseline_scores.mean(0)
    gain = float(differences.mean())
    if min(len(seeds), len(baseline_seeds)) < 2:
        return gain, None
    query_margin = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    seed_margin = compute_seed_margin(scores.mean(1), baseline_scores.mean(1))
    return gain, math.hypot(query_margin, seed_margin)


def compute_recall_curve(seeds: Sequence[Ranks], cutoffs: Array) -> Array:
    """Return the (cutoffs,) fraction of queries ranked within each cutoff, pooled over seeds."""
    pooled_ranks = np.concatenate([ranks.ranks for ranks in seeds])
    is_retrieved = pooled_ranks <= cutoffs[:, None]
    return is_retrieved.mean(1)
