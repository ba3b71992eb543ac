"""Result tables: `compare` for display, and long-format rows for CSV files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from workbench.common.errors import WorkbenchError
from workbench.common.files import PathLike
from workbench.common.outputs import write_output_text
from workbench.metrics.annotated_frame import AnnotatedFrame
from workbench.metrics.base import TOP_K
from workbench.metrics.grouping import (
    align_zero_shot,
    collect_warnings,
    describe_differences,
    describe_zero_shot,
    group_seeds,
)
from workbench.metrics.scores import Scores

DEFAULT_METRICS = ("R@20", "R@100", "mR@20", "mR@100", "F@100", "zR@100", "mPCR", "precision", "F1")
# The columns that papers report under a protocol, where they are not `DEFAULT_METRICS`.
PROTOCOL_METRICS = {
    "oi": ("R@50", "mR@50", "wmAP_rel", "wmAP_phr", "score_wtd"),
    "psg": ("R@20", "mR@20", "R@50", "mR@50", "R@100", "mR@100"),
    "hoi": ("role_mAP", "interaction_mAP", "R@20", "mR@20", "R@100", "mR@100"),
}
LABEL_COLUMNS = ("dataset", "task", "model", "method", "seed", "split", "protocol", "images")
ROW_LABEL_COLUMNS = ("dataset", "split", "protocol", "task", "model", "method")


def select_default_metrics(results: Iterable[Scores]) -> list[str]:
    """Return the columns that papers report under the protocols of `results`."""
    return list(
        dict.fromkeys(
            name
            for scores in results
            for name in PROTOCOL_METRICS.get(scores.options.protocol, DEFAULT_METRICS)
        )
    )


def build_long_table(results: Iterable[Scores], per_predicate: bool = False) -> pd.DataFrame:
    """Build a table with one row per evaluation and metric, labelled as by `compare`.

    With `per_predicate`, it also has each predicate's values, as in "precision/on".
    """
    results = list(results)
    if all(isinstance(scores, Scores) for scores in results):  # retrieval gives `Ranks`
        results = [scores for seeds in group_rows(results) for scores in seeds]
    rows = [
        {label: scores.about.get(label, "") for label in LABEL_COLUMNS}
        | {"metric": metric, "value": value, "warnings": " ".join(getattr(scores, "warnings", ()))}
        for scores in results
        for metric, value in (
            scores.metrics | (_list_predicate_values(scores) if per_predicate else {})
        ).items()
    ]
    columns = [*LABEL_COLUMNS, "metric", "value", "warnings"]
    return pd.DataFrame(rows, columns=columns).dropna(subset="value")


def _list_predicate_values(scores: Scores) -> dict[str, float]:
    table = scores.per_predicate().select_dtypes("number")
    table = table.rename(columns={"relations": "count", "recall": f"R@{TOP_K}"})
    return {
        f"{metric}/{predicate}": value
        for metric, values in table.to_dict().items()
        for predicate, value in values.items()
    }


def check_scores(results: Iterable[Scores]) -> list[Scores]:
    """Return `results` as a list, or raise `WorkbenchError` if it is empty or has other types."""
    results = list(results)
    if not results:
        raise WorkbenchError("There are no scores to compare.")
    for scores in results:
        if not isinstance(scores, Scores):
            raise WorkbenchError(
                f"Expected scores to compare, such as run.evaluate(); got {type(scores).__name__}."
            )
    return results


def group_rows(results: Iterable[Scores]) -> list[list[Scores]]:
    """Group the seeds of each row. Rows with equal labels get a suffix to their method."""
    candidates = defaultdict(list)
    for scores in align_zero_shot(results):
        candidates[tuple(map(scores.about.get, ROW_LABEL_COLUMNS))].append(scores)
    return [
        [_append_to_method(scores, suffix) for scores in seeds] if suffix else seeds
        for members in candidates.values()
        for suffix, seeds in group_seeds(members, are_declared_seeds=False).items()
    ]


def _append_to_method(scores: Scores, suffix: str) -> Scores:
    method = f"{scores.about.get('method', '')}{suffix}".strip()
    return replace(scores, about=scores.about | {"method": method})


def list_notes(rows: Mapping[str, Sequence[Scores]], metrics: Iterable[str]) -> list[str]:
    """List what qualifies a table: its zero-shot set, its rows' differences and their warnings.

    Args:
        rows: The seeds of each row, by the row's name, after `align_zero_shot`.
        metrics: The names of the table's columns.
    """
    results = [scores for seeds in rows.values() for scores in seeds]
    zero_shot = [describe_zero_shot(results)] if any("zR@" in name for name in metrics) else []
    return [*zero_shot, *describe_differences(rows), *collect_warnings(rows)]


def compare(results: Iterable[Scores], metrics: Sequence[str] | None = None) -> pd.DataFrame:
    """Tabulate evaluations, averaging those that differ only in their seed.

    Args:
        results: Evaluations, such as those of `Run.compare` or `Study.scores`.
        metrics: The columns, with recalls at any K. One that no evaluation measured is left out.
            By default, those that papers report under the protocol.

    Returns:
        Percentages, with a row for each model and method, displayed with its notes. In `attrs`,
        "data" describes the data, "notes" lists the zero-shot set and the warnings, and "caption"
        is both as one text.
    """
    groups = group_rows(check_scores(results))
    labels = pd.DataFrame(
        [{name: seeds[0].about.get(name, "") for name in ROW_LABEL_COLUMNS} for seeds in groups]
    )
    labels = labels[[name for name in labels if name == "method" or labels[name].nunique() > 1]]
    if metrics is None:
        metrics = select_default_metrics(seeds[0] for seeds in groups)
    columns = [metrics] if isinstance(metrics, str) else list(dict.fromkeys(metrics))

    def average_seeds(seeds: Sequence[Scores]) -> pd.Series:
        values = [{name: scores[name] for name in columns if name in scores} for scores in seeds]
        return pd.DataFrame(values, columns=columns, dtype=float).mean()

    means = pd.DataFrame([average_seeds(seeds) for seeds in groups]).dropna(axis=1, how="all")
    table = AnnotatedFrame(means.set_axis(labels.set_index(list(labels)).index))
    names = (
        ", ".join(str(label) for label in row if label) for row in labels.itertuples(index=False)
    )
    rows = dict(zip(names, groups, strict=True))
    data = "; ".join(dict.fromkeys(seeds[0].caption for seeds in groups))
    data += _describe_seed_counts(rows)
    notes = list_notes(rows, table.columns)
    caption = " ".join([f"{data}.", *notes]) if notes else data
    table.attrs = {"data": data, "notes": notes, "caption": caption}
    return table


def _describe_seed_counts(rows: Mapping[str, Sequence[Scores]]) -> str:
    counts = {len(seeds) for seeds in rows.values()}
    if len(counts) == 1:
        return f"; mean of {max(counts)} seeds" if max(counts) > 1 else ""
    return "".join(
        f"; mean of {len(seeds)} seeds for {name}" for name, seeds in rows.items() if len(seeds) > 1
    )


def write_csv(rows: pd.DataFrame, path: PathLike) -> None:
    """Write a CSV file, with a leading quote on any text that a spreadsheet would evaluate."""
    escaped = rows.map(
        lambda cell: re.sub(r"^(?=[=+\-@\t\r])", "'", cell) if isinstance(cell, str) else cell
    )
    write_output_text(path, escaped.to_csv(index=False, lineterminator="\n"))


def save_results(results: Iterable[Scores], path: PathLike, *, per_predicate: bool = False) -> None:
    """Write a CSV file with one row per evaluation and metric.

    Args:
        results: Evaluations, such as those of `Run.compare` or `Study.scores`.
        path: The file. Its columns are `LABEL_COLUMNS`, "metric", "value" (in percent) and
            "warnings".
        per_predicate: Also write each predicate's values, as in "precision/on".
    """
    write_csv(build_long_table(results, per_predicate), path)
