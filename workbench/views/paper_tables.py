"""The tables of Tang et al. and Sarullo & Mu, with measured and published values side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

from workbench.common.errors import WorkbenchError
from workbench.common.parameters import parse_names
from workbench.metrics.directions import get_metric_sign
from workbench.metrics.recall import RECALL_CUTOFFS
from workbench.metrics.significance import compute_welch_p_value
from workbench.runs.grid import grid
from workbench.runs.grid.claims import SARULLO, TANG
from workbench.runs.grid.costs import COST_NOTE
from workbench.runs.grid.grid import GridResults
from workbench.runs.grid.jobs import GridCell
from workbench.views.tables.grid_formatter import (
    PUBLISHED_COLUMNS_NOTE,
    GridFormatter,
    MethodRows,
    build_method_frame,
    format_p_value,
)
from workbench.views.tables.published_results import TASK_NAMES, get_published_value
from workbench.views.tables.table import Table

MODERN_METRICS = ("R@100", "mR@100", "F@100")
REFERENCE_ROWS = [("freq", "baseline"), ("motifs", "baseline"), ("motifs", "TDE")]
PX2GRAPH_NOTE = (
    "The paper's Pixels2Graphs is its run of 100,000 steps. For the run of 2,000,000 it gives "
    "R@100 59.02, mPCR 14.42, precision 21.03, F1 31.01 and zero_recall 36."
)
P_VALUE_NOTE = (
    "p is Welch's two-sided test against the seeds of our own baseline, which needs two seeds "
    "on each side."
)


def tang_tables(results: GridResults) -> list[Table]:
    """Reproduce Tables 1, 2 and 6 of Tang et al., with a row for each registered method."""
    rows = [*grid.TANG_ROWS, *results.registered_rows]
    causal_rows = [row for row in rows if row[0] not in ("freq", "imp", "kern")]
    both_recalls = {"R": RECALL_CUTOFFS, "mR": RECALL_CUTOFFS}
    return [
        _build_tang_table(results, 1, "mean recall", rows, {"mR": RECALL_CUTOFFS}),
        _build_tang_table(results, 2, "zero-shot recall", causal_rows, {"zR": (50, 100)}),
        _build_tang_table(results, 6, "recall and mean recall", rows, both_recalls),
    ]


def sarullo_tables(results: GridResults) -> list[Table]:
    """Reproduce Tables I to IV of Sarullo & Mu. Table III includes the registered methods."""
    unfiltered_rows = [row for row in grid.SARULLO_ROWS if row[1] != "CSL+NRF"]
    baseline_rows = unfiltered_rows[::2]
    all_rows = [*grid.SARULLO_ROWS, *results.registered_rows]
    zero_recall_subject = "predicates that are never right"
    tables = [
        ("I", zero_recall_subject, baseline_rows, ["zero_recall"]),
        ("II", "calibration of softmax and sigmoids", grid.SIGMOID_ROWS, ["eCE"]),
        ("III", "CSL and NRF", all_rows, ["R@100", "mPCR", "precision", "F1"]),
        ("IV", f"{zero_recall_subject}, with CSL", unfiltered_rows, ["zero_recall"]),
    ]
    return [_build_sarullo_table(results, *arguments) for arguments in tables]


def build_modern_table(
    results: GridResults, metrics: str | Sequence[str] | None = None, costs: bool = False
) -> Table:
    """Tabulate the baselines published since both papers, beside FREQ, MOTIFS and TDE.

    The parameters are those of `build_metric_table`. Registered methods have rows too.
    """
    rows = [*REFERENCE_ROWS, *grid.MODERN_ROWS, *results.registered_rows]
    table = build_metric_table(results, metrics, costs, rows)
    return replace(table, name="modern-baselines", title="Modern baselines")


def build_metric_table(
    results: GridResults,
    metrics: str | Sequence[str] | None = None,
    costs: bool = False,
    rows: MethodRows | None = None,
) -> Table:
    """Tabulate any metrics of a grid, for each task that has results.

    Args:
        results: The results of `Grid.run`.
        metrics: Names that `Scores` accepts, such as "tail_mR@50" or "R@10", as a list or a
            comma-separated string. The default is R@100, mR@100 and F@100.
        costs: Whether to add each task's parameter count and latency.
        rows: The (model, method) of each row. The default is every row that has results.

    Raises:
        WorkbenchError: No result has one of `metrics`.
    """
    metrics = parse_names("metrics", metrics) or MODERN_METRICS
    all_scores = [scores for seeds in results.scores.values() for scores in seeds]
    for metric in metrics:
        if all_scores and not any(metric in scores for scores in all_scores):
            names = dict.fromkeys(name for scores in all_scores for name in scores.metrics)
            raise WorkbenchError(f"Unknown metric {metric!r}. Choose from: {', '.join(names)}.")
    cells = [cell for cell in results.scores if not cell.is_tuned]
    if rows is None:
        rows = list(dict.fromkeys((cell.model, cell.method) for cell in cells))
    tasks = [task for task in TASK_NAMES if any(cell.task == task for cell in cells)]
    formatter = GridFormatter(results)
    records: list[dict[str, str]] = [{} for _ in rows]
    signs = {}
    device_names: dict[str, None] = {}
    for task, (record, row) in product(tasks, zip(records, rows, strict=True)):
        cell = GridCell(task, *row)
        for metric in metrics:
            column = f"{TASK_NAMES[task]} {metric}"
            record[column] = formatter.format_cell(cell, [metric])
            signs[column] = get_metric_sign(metric)
        if costs:
            cost = results.costs.get(cell)
            parameters, latency = f"{TASK_NAMES[task]} parameters (M)", f"{TASK_NAMES[task]} ms"
            record[parameters] = f"{cost.parameter_count / 1e6:.2f}" if cost else "-"
            record[latency] = f"{cost.latency_ms:.1f}" if cost else "-"
            if cost:
                device_names[cost.device_name] = None
    notes = [f"{COST_NOTE} Measured on: {'; '.join(device_names)}."] if device_names else []
    frame = build_method_frame(rows, records)
    title = f"{', '.join(metrics)} of each method"
    return Table("metrics", title, frame, formatter.build_notes(*notes), ranked_columns=signs)


def _build_tang_table(
    results: GridResults,
    number: int,
    subject: str,
    rows: MethodRows,
    cutoffs_by_family: Mapping[str, Sequence[int]],
) -> Table:
    formatter = GridFormatter(results)
    records = []
    for model, method in rows:
        record = {}
        for task, task_name in TASK_NAMES.items():
            cell = GridCell(task, model, method)
            for family, cutoffs in cutoffs_by_family.items():
                metrics = [f"{family}@{k}" for k in cutoffs]
                published = [get_published_value(TANG, cell, metric) or "-" for metric in metrics]
                column = f"{task_name} {family}@{' / '.join(map(str, cutoffs))}"
                record[f"{column}, ours"] = formatter.format_cell(cell, metrics)
                record[f"{column}, paper"] = " / ".join(published)
        records.append(record)
    title = f"{TANG}, Table {number}: {subject}"
    notes = formatter.build_notes(PUBLISHED_COLUMNS_NOTE.format(TANG))
    frame = build_method_frame(rows, records)
    signs = {column: 1 for column in frame.columns if column.endswith(", ours")}
    return Table(f"tang-table-{number}", title, frame, notes, ranked_columns=signs)


def _build_sarullo_table(
    results: GridResults, number: str, subject: str, rows: MethodRows, metrics: Sequence[str]
) -> Table:
    formatter = GridFormatter(results)
    has_p_values = any(method != "baseline" for _, method in rows)
    records = []
    for model, method in rows:
        cell = GridCell("predcls", model, method)
        seeds = results.scores.get(cell, [])
        baseline_seeds = results.scores.get(cell._replace(method="baseline"), [])
        record = {}
        for metric in metrics:
            record[f"{metric}, ours"] = formatter.format_cell(cell, [metric])
            if method != "baseline":
                p_value = compute_welch_p_value(seeds, baseline_seeds, metric)
                record[f"{metric}, p"] = format_p_value(p_value)
            elif has_p_values:
                record[f"{metric}, p"] = ""
            record[f"{metric}, paper"] = get_published_value(SARULLO, cell, metric) or "-"
        records.append(record)
    notes = ["PredCls, on each image's top 100."]
    if has_p_values:
        notes.append(P_VALUE_NOTE)
    notes.append(PUBLISHED_COLUMNS_NOTE.format(SARULLO))
    if number != "II":
        notes.append(PX2GRAPH_NOTE)
    title = f"{SARULLO}, Table {number}: {subject}"
    frame = build_method_frame(rows, records)
    signs = {f"{metric}, ours": get_metric_sign(metric) for metric in metrics}
    notes = formatter.build_notes(*notes)
    return Table(f"sarullo-table-{number.lower()}", title, frame, notes, ranked_columns=signs)
