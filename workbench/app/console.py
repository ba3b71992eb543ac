"""Formatting of command results for the terminal."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from itertools import batched
from pathlib import Path
from typing import Any

from workbench.common.errors import format_list
from workbench.runs.caveats import MIN_TUNING_IMAGES
from workbench.views.tables.renderers import render_text_table

VALUES_PER_LINE = 5


def _format_table(rows: Iterable[Iterable[object]]) -> str:
    return render_text_table([[_format_value(value) for value in row] for row in rows])


def _format_value(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.2f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def format_scores(scores: Any, per_predicate: bool = False) -> str:
    """Format `Scores`: a table of the recalls, then the other metrics and the warnings."""
    values = scores.to_dict()
    cutoffs = scores.options.cutoffs
    families = dict.fromkeys(name.split("@")[0] for name in scores.metrics if "@" in name)
    names_by_family = {family: [f"{family}@{k}" for k in cutoffs] for family in families}
    rows = [
        [family, *(values[name] for name in names)]
        for family, names in names_by_family.items()
        if scores.metrics.keys() >= set(names)
    ]
    tabulated_names = {name for row in rows for name in names_by_family[row[0]]}
    other_values = [
        f"{name} {_format_value(values[name])}"
        for name in scores.metrics
        if name not in tabulated_names
    ]
    method = " ".join(filter(None, [values.get("model"), values.get("method")]))
    lines = [
        f"{method} on {scores.caption}",
        _format_table([["%", *(f"@{k}" for k in cutoffs)], *rows]),
        *("  ".join(line) for line in batched(other_values, VALUES_PER_LINE)),
    ]
    if per_predicate:
        lines.append(_format_predicate_table(scores))
    if scores.absent_predicates:
        names = format_list(scores.absent_predicates, 100)
        lines.append(f"Not in this split, so in no mean: {names}.")
    lines += [f"Warning: {warning}" for warning in scores.warnings]
    return "\n".join(lines)


def _format_predicate_table(scores: Any) -> str:
    """Format the values of each predicate in `Scores`, most frequent predicate first."""
    records = sorted(scores.to_dict()["per_predicate"].items(), key=lambda item: -item[1]["count"])
    rows = [[name, *values.values()] for name, values in records]
    return _format_table([["predicate", *records[0][1]], *rows])


def format_gains(gains: Mapping[str, Any]) -> str:
    """Format each metric's `Gain` over the plain prediction, and what the intervals cover."""
    values = ", ".join(f"{metric} {gain}" for metric, gain in gains.items())
    bases = dict.fromkeys(gain.basis for gain in gains.values())
    return "\n".join([f"Gain over the plain prediction, with 95% intervals: {values}", *bases])


def format_tuned_decision(decision: Any, run: Any) -> str:
    """Format the command-line options that reproduce a `Decision` that `run` tuned."""
    options = [
        f"--{field.name} {getattr(decision, field.name)}"
        for field in fields(decision)
        if field.init and getattr(decision, field.name) != field.default
    ]
    record = run.get_tuned_decision(decision)
    image_count = record.image_count if record else len(run.dataset.split("val"))
    basis = f"{image_count:,} validation images"
    if image_count < MIN_TUNING_IMAGES:
        basis += ", too few to trust"
    return f"Tuned on {basis}: {' '.join(options) or '--effect none'}"


def format_comparison(table: Any) -> str:
    """Format the `Table` of a comparison, with its title and notes."""
    return "\n".join([table.title, render_text_table(table.list_rows()), *table.notes])


def format_headline(metrics: dict[str, Any]) -> str:
    """Format the main metrics of a run or a detector on one line, followed by any warnings."""
    values = [
        f"{name} {metrics[name]:.2f}" for name in ("R@100", "mR@100", "mAP") if name in metrics
    ]
    template = "{dataset}, {split} split, {images:,} images, {protocol} protocol"
    if "max_detections" in metrics:
        template += ", {proposals:,} proposals and at most {max_detections} detections an image"
    warnings = [f"Warning: {warning}" for warning in metrics.get("warnings", ())]
    return "\n".join([f"{template.format(**metrics)}: {', '.join(values)}", *warnings])


def format_training_summary(run_directory: Path) -> str:
    """Format the location and the stored metrics of a finished run."""
    from workbench.runs.storage.checkpoints import read_metrics  # imports torch

    return f"Saved {run_directory}.\n{format_headline(read_metrics(run_directory))}"


def format_dataset_stats(stats: dict[str, Any]) -> str:
    """Format the result of `Dataset.stats`."""
    rows: list[list[object]] = [["", "images", "boxes", "relations"]]
    for key, qualifier in ("splits", "as stored"), ("used", "as used"):
        for split, counts in stats[key].items():
            rows.append([f"{split}, {qualifier}", *counts.values()])
    # The demo's title already ends in its format, "(generated)".
    name = stats["dataset"].removesuffix(f" ({stats['format']})")
    title = "{} ({format}): {classes} classes, {predicates} predicates".format(name, **stats)
    image_files = f"Image files found: {sum(stats['photos'].values()):,}."
    return "\n".join([title, _format_table(rows), image_files, *stats["notes"]])


def format_conversion_summary(output_path: Path, dataset: Any, has_image_files: bool) -> str:
    """Format the counts of a dataset that was saved to `output_path`."""
    stats = dataset.stats()
    split_counts = dataset.counts().values()
    totals = {
        name: sum(counts[name] for counts in split_counts)
        for name in ("images", "boxes", "relations")
    }
    totals["image files"] = sum(stats["photos"].values()) if has_image_files else 0
    summary = ", ".join(f"{count:,} {name}" for name, count in totals.items())
    return "\n".join([*stats["notes"], f"Wrote {output_path}: {summary}. Give it as --data."])


def format_benchmark_results(results: dict[str, Any]) -> str:
    """Format the results of `workbench bench`: any profiles, then a row for each case."""
    cases = results["cases"]
    optional_columns = {
        key: title
        for key, title in {"images_per_second": "images/s", "gpu_peak_mb": "GPU MB"}.items()
        if any(key in case for case in cases.values())
    }
    rows = [["case", "seconds", "yardsticks", "peak MB", *optional_columns.values()]]
    for name, case in cases.items():
        row = [name, _format_seconds(case["seconds"]), case["yardsticks"], round(case["peak_mb"])]
        rows.append(row + [case.get(key, "") for key in optional_columns])
    lines = [f"{name}\n{case['profile']}" for name, case in cases.items() if case.get("profile")]
    lines.append(_format_table(rows))
    lines.append(f"One yardstick is {results['yardstick_seconds']:.2f} s.")
    if results.get("gpu"):
        lines.append(f"GPU: {results['gpu']}.")
    return "\n".join(lines)


def _format_seconds(seconds: float) -> str:
    """Format with at least three significant digits."""
    return f"{seconds:.0f}" if seconds >= 99.95 else f"{seconds:#.3g}"
