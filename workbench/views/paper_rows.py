"""The values of every paper table and figure, as the rows of a CSV file."""

from collections.abc import Sequence

import pandas as pd

from workbench.common.files import PathLike
from workbench.common.parameters import parse_names
from workbench.data.dataset import Dataset
from workbench.metrics.grouping import align_zero_shot_rows
from workbench.metrics.lost_relations import count_lost_relations
from workbench.metrics.results import LABEL_COLUMNS, write_csv
from workbench.metrics.score_tables import (
    compute_confusion_percentages,
    compute_score_percentages,
    get_predicate_recalls,
)
from workbench.metrics.scores import Scores
from workbench.runs.grid.claims import SARULLO, TANG
from workbench.runs.grid.grid import GridResults
from workbench.runs.grid.jobs import GridCell
from workbench.runs.tuning import TAUS
from workbench.views.paper_figures import (
    CONFUSION_PANELS,
    HISTOGRAM_PANELS,
    LOSS_CELLS,
    RECALL_PANELS,
    Panels,
    compute_predicate_percentages,
    pair_loss_scores,
)
from workbench.views.tables.published_results import get_published_value


def save_rows(
    results: GridResults,
    path: PathLike,
    metrics: str | Sequence[str] | None = None,
    dataset: Dataset | None = None,
) -> None:
    """Write a CSV file with one row per cell, seed and metric, beside the published value.

    No file is written if `results` has no scores.

    Args:
        results: The results of `Grid.run`.
        path: The CSV file.
        metrics: Further metrics that a table shows, such as a recall at another K.
        dataset: The dataset, for the values of its predicate distribution.
    """
    rows = []
    extra_metrics = parse_names("metrics", metrics) or []
    loss_counts = {
        pair[1].about["seed"]: count_lost_relations([pair]) for pair in pair_loss_scores(results)
    }
    total_loss_count = sum(counts.sum() for counts in loss_counts.values())
    for cell, seeds in align_zero_shot_rows(results.scores).items():
        for scores in seeds:
            labels = {label: scores.about[label] for label in LABEL_COLUMNS}
            values = _collect_values(cell, scores)
            values |= {metric: scores[metric] for metric in extra_metrics if metric in scores}
            if cell == LOSS_CELLS[1] and labels["seed"] in loss_counts:
                for names, count in loss_counts[labels["seed"]].to_dict().items():
                    values["/".join(["lost", *names])] = 100 * count / total_loss_count
            if scores is seeds[0] and (cost := results.costs.get(cell)):
                values["cost/million_parameters"] = cost.parameter_count / 1e6
                values["cost/latency_ms"] = cost.latency_ms
            rows += [
                {
                    **labels,
                    "metric": metric,
                    "value": round(value, 4),
                    "tang_vg150": get_published_value(TANG, cell, metric),
                    "sarullo_vg150": get_published_value(SARULLO, cell, metric),
                    "warnings": " ".join(scores.warnings),
                }
                for metric, value in values.items()
                if pd.notna(value)
            ]
    if rows and dataset:
        labels = {
            "dataset": dataset.title,
            "seed": 0,
            "split": "train",
            "images": len(dataset.split("train")),
        }
        for predicate, percentage in compute_predicate_percentages(dataset).items():
            rows.append(
                labels | {"metric": f"frequency/{predicate}", "value": round(percentage, 4)}
            )
    if rows:
        write_csv(pd.DataFrame(rows), path)


def _collect_values(cell: GridCell, scores: Scores) -> dict[str, float]:
    """Return the metrics, and the plotted values of each figure that shows `cell`."""
    values = dict(scores.metrics)
    if any(_is_plotted(cell, panels) for panels in RECALL_PANELS.values()):
        values |= get_predicate_recalls(scores).add_prefix("R@100/").to_dict()
    if _is_plotted(cell, HISTOGRAM_PANELS):
        values |= compute_score_percentages(scores).add_prefix("scores/").to_dict()
    # Only the first seed, because a confusion matrix has thousands of entries.
    if _is_plotted(cell, CONFUSION_PANELS) and scores.about["seed"] == 0:
        percentages = compute_confusion_percentages([scores]).stack()
        for (true_name, predicted_name), percentage in percentages.items():
            if percentage:
                values[f"confusion/{true_name}/{predicted_name}"] = percentage
    for tau, (recall, mean_recall) in zip(TAUS, scores.about.get("frontier") or (), strict=False):
        values[f"frontier/{tau}/R@100"] = recall
        values[f"frontier/{tau}/mR@100"] = mean_recall
    return values


def _is_plotted(cell: GridCell, panels: Panels) -> bool:
    return cell.task == "predcls" and cell.name in panels.get(cell.model, ())
