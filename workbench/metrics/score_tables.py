"""Tables and seed averages derived from `Scores`: the data behind the charts and paper figures."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from workbench.common.ragged import Array
from workbench.data.vocabulary import normalize_spelling
from workbench.metrics.base import TOP_K
from workbench.metrics.precision import CALIBRATION_BIN_COUNT
from workbench.metrics.recall import compute_harmonic_mean
from workbench.metrics.scores import Scores

THRESHOLD_METRICS = ("precision", "R@100", "F1")


def compute_seed_statistics(values: Sequence[float]) -> tuple[float, float | None]:
    """Return the mean and the sample standard deviation, which is None for a single value."""
    deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return float(np.mean(values)), deviation


def average_metric(seeds: Sequence[Scores], metric: str) -> float:
    """Return the mean of `metric` over the seeds, in percent."""
    return float(np.mean([scores[metric] for scores in seeds]))


def average_series(seeds: Sequence[pd.Series]) -> pd.Series:
    """Return the element-wise mean of one series per seed, aligned by index."""
    return pd.concat(seeds, axis=1).mean(axis=1)


def average_frontier(seeds: Sequence[Scores]) -> Array:
    """Average the tuning frontiers of the seeds.

    Returns:
        (points, 2) R@100 and mR@100 in percent, by increasing tau. The curve ends at the highest
        mR@100, because both recalls decrease beyond it.
    """
    points = np.mean([scores.about["frontier"] for scores in seeds], 0)
    best_index = points[:, 1].argmax()
    return points[: best_index + 1]


def get_predicate_recalls(scores: Scores) -> pd.Series:
    """Return R@100 of each predicate in percent, most frequent predicate first."""
    return scores.per_predicate()["recall"]


def average_predicate_recalls(results: Mapping[str, Sequence[Scores]]) -> pd.DataFrame:
    """Average R@100 of each predicate (rows) over the seeds of each method (columns).

    The rows have the order and the spelling of the first result's predicates.
    """
    first_seeds = next(iter(results.values()))
    predicates = first_seeds[0].per_predicate().index
    name_by_spelling = {normalize_spelling(name): name for name in predicates}

    def align_recalls(scores: Scores) -> pd.Series:
        recalls = get_predicate_recalls(scores)
        new_names = {
            name: name_by_spelling.get(normalize_spelling(name), name)
            for name in recalls.index.difference(predicates)
        }
        return recalls.rename(new_names).reindex(predicates)

    return pd.DataFrame(
        {name: sum(map(align_recalls, seeds)) / len(seeds) for name, seeds in results.items()}
    )


def build_recall_table(results: Mapping[str, Scores], k: int = TOP_K) -> pd.DataFrame:
    """Tabulate each predicate's relation count in the first result, and its R@k in every result."""
    tables = {name: scores.per_predicate(k) for name, scores in results.items()}
    first_table = next(iter(tables.values()))
    recalls = {name: table["recall"] for name, table in tables.items()}
    return pd.DataFrame({"relations": first_table["relations"]} | recalls, first_table.index)


def compute_curve_point(nrf: float | None, scores: Scores) -> tuple[float, dict[str, float]]:
    """Return a point of the threshold curve: the threshold, 1 for None, and THRESHOLD_METRICS."""
    # Indexing `scores` would compute every metric.
    precision = scores.precision
    recall = scores.compute_recall(TOP_K)
    values = precision, recall, compute_harmonic_mean(precision, recall)
    return 1.0 if nrf is None else nrf, dict(zip(THRESHOLD_METRICS, values, strict=True))


def build_threshold_table(results: Mapping[float, Scores | Mapping[str, float]]) -> pd.DataFrame:
    """Tabulate THRESHOLD_METRICS at each threshold, from `Scores` or from their `metrics`."""
    thresholds = sorted(results)
    rows = [
        [results[threshold][metric] for metric in THRESHOLD_METRICS] for threshold in thresholds
    ]
    return pd.DataFrame(rows, pd.Index(thresholds, name="threshold"), list(THRESHOLD_METRICS))


def build_confusion_table(scores: Scores) -> pd.DataFrame:
    """Return `Scores.confusion` by decreasing frequency, "(none)" last, without unused names."""
    table = scores.confusion()
    target_counts = scores.support[1:]
    predicted_counts = table.to_numpy().sum(0)[1:]
    order = np.argsort(-target_counts, kind="stable")
    is_annotated = target_counts[order] > 0
    is_predicted = predicted_counts[order] > 0
    columns = order[is_annotated | is_predicted] + 1
    return table.iloc[order[is_annotated], [*columns, 0]]


def compute_confusion_percentages(seeds: Sequence[Scores]) -> pd.DataFrame:
    """Pool the seeds' confusion matrices, and normalize each row to 100.

    The most frequent predicate is first, and the column "(none)" is last.
    """
    predicates = list(seeds[0].per_predicate().index)
    counts = sum((scores.confusion() for scores in seeds[1:]), seeds[0].confusion())
    counts = counts.loc[predicates]
    columns = [*predicates, *counts.columns[1:].difference(predicates), counts.columns[0]]
    return 100 * counts[columns].div(counts.sum(axis=1), axis=0)


def build_bin_table(scores: Scores) -> pd.DataFrame:
    """Tabulate each image's top 100 predictions in equal-width bins of the triplet score."""
    counts, correct_counts, score_sums = scores.bins
    denominators = np.where(counts > 0, counts, np.nan)
    columns = {
        "predictions": counts.astype(int),
        "correct": correct_counts.astype(int),
        "mean score": score_sums / denominators,
        "share correct": correct_counts / denominators,
    }
    bin_centers = (np.arange(CALIBRATION_BIN_COUNT) + 0.5) / CALIBRATION_BIN_COUNT
    return pd.DataFrame(columns, pd.Index(bin_centers, name="score"))


def compute_score_percentages(scores: Scores) -> pd.Series:
    """Return the percentage of the predictions in each bin of the triplet score."""
    bin_names = [
        f"{index / CALIBRATION_BIN_COUNT:.2f}-{(index + 1) / CALIBRATION_BIN_COUNT:.2f}"
        for index in range(CALIBRATION_BIN_COUNT)
    ]
    counts = scores.bins[0]
    return pd.Series(100 * counts / max(counts.sum(), 1), pd.Index(bin_names, name="score"))
