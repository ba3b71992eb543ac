"""The `compare` command."""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import workbench as wb
from workbench.app import console
from workbench.app.commands.metric_options import (
    Cutoffs,
    Overlap,
    PredicatesPerPair,
    Protocol,
    RelationNms,
    check_model_overlap,
)
from workbench.app.commands.options import (
    Allow,
    Device,
    Images,
    Json,
    OptionalData,
    SettingOverrides,
    Split,
    Task,
    load_optional_dataset,
    parse_settings,
    print_result,
)
from workbench.common.errors import WorkbenchError

RowKey = tuple[str, str]  # the name of a source, and a method

commands = Typer()


@commands.command("compare")
def run_compare_command(
    sources: Annotated[
        list[str],
        Argument(
            metavar="RUN...", help="Checkpoints, or predictions files that end in .json or .mat."
        ),
    ],
    data: OptionalData = None,
    effect: Annotated[
        list[str] | None, Option(help="Add rows with this effect. May be repeated.")
    ] = None,
    nrf: Annotated[
        list[float] | None, Option(help="Add rows with this threshold. May be repeated.")
    ] = None,
    tuned: Annotated[bool, Option("--tuned", help="Add each run's tuned decision.")] = False,
    out: Annotated[
        Path | None, Option(help="The output directory for the table and the figure.")
    ] = None,
    svg: Annotated[
        bool, Option("--svg", help="Write the figure as SVG instead of PNG and PDF.")
    ] = False,
    split: Split = "test",
    task: Task = None,
    protocol: Protocol = "release",
    cutoffs: Cutoffs = None,
    predicates_per_pair: PredicatesPerPair = None,
    relation_nms: RelationNms = False,
    overlap: Overlap = None,
    metrics: Annotated[
        list[str] | None,
        Option("--metric", help="A column of the table, such as tail_mR@50. May be repeated."),
    ] = None,
    images: Images = None,
    allow: Allow = None,
    device: Device = None,
    setting_overrides: SettingOverrides = None,
    as_json: Json = False,
) -> None:
    """Compare runs, with their gains over the first."""
    if out:
        from workbench.views.comparison import check_comparison_paths

        check_comparison_paths(out, svg)
    decisions = _combine_decisions(effect or [], nrf or [])
    dataset = load_optional_dataset(data, images)
    settings = parse_settings(setting_overrides, task=task, allow=allow)
    if not dataset:
        checkpoints = [source for source in sources if not _is_predictions_file(source)]
        if not checkpoints:
            raise WorkbenchError("Predictions files need --data.")
        dataset = wb.Run(checkpoints[0], allow=allow, device=device).dataset

    options: dict[str, Any] = {
        "protocol": protocol,
        "k": cutoffs,
        "predicates_per_pair": predicates_per_pair,
        "relation_nms": relation_nms,
    }
    results: dict[RowKey, wb.Scores] = {}
    notes = []
    for source, name in zip(sources, _name_sources(sources), strict=True):
        if _is_predictions_file(source):
            for decision in decisions:
                if decision.effect == "none":  # other effects require the model
                    results[name, decision.format_name()] = wb.evaluate_predictions(
                        source, dataset, split, task, decision.nrf, overlap=overlap, **options
                    )
            continue
        check_model_overlap(overlap)
        run = wb.Run(source, dataset, device=device, **settings)
        run_decisions = _select_supported_decisions(run, decisions)
        if tuned:
            run_decisions["tuned"] = run.tune()
            notes.append(f"{name}: {console.format_tuned_decision(run_decisions['tuned'], run)}")
        run_scores = run.compare(list(run_decisions.values()), split, **options)
        for method, scores in zip(run_decisions, run_scores, strict=True):
            results[name, method] = scores

    comparison, record = _build_comparison(results, metrics or _select_columns(results, cutoffs))
    lines = [console.format_comparison(comparison.table), *notes]
    if out:
        comparison.save(out, svg)
        lines.append(f"Wrote comparison.* and recall-by-predicate.* to {out}.")
    print_result(record, "\n".join(lines), as_json)


def _combine_decisions(effects: list[str], thresholds: list[float]) -> list["wb.Decision"]:
    """Return each distinct combination of an effect and a threshold, baseline first."""
    decisions = [
        wb.Decision(effect, threshold)
        for effect in ["none", *effects]
        for threshold in [None, *thresholds]
    ]
    return list(dict.fromkeys(decisions))


def _is_predictions_file(source: str) -> bool:
    return source.lower().endswith((".json", ".mat"))


def _name_sources(sources: list[str]) -> list[str]:
    """Return each source's file name without its suffix, or its path if that is ambiguous."""
    stems = [
        Path(source).stem if _is_predictions_file(source) else Path(source).name
        for source in sources
    ]
    return [
        stem if stem and stems.count(stem) == 1 else source
        for source, stem in zip(sources, stems, strict=True)
    ]


def _select_supported_decisions(
    run: "wb.Run", decisions: list["wb.Decision"]
) -> dict[str, "wb.Decision"]:
    """Return the decisions whose effect the run's model supports, by method name."""
    supported = [decision for decision in decisions if decision.effect in run.effects]
    if supported != decisions:
        logging.getLogger("workbench").warning(
            "%s has no causal graph, so its effects are skipped.", run.path
        )
    return {decision.format_name(): decision for decision in supported}


def _select_columns(results: dict[RowKey, "wb.Scores"], cutoffs: list[int] | None) -> list[str]:
    """Return the protocol's usual metrics, and R@K and mR@K at each of `cutoffs`."""
    from workbench.metrics.results import select_default_metrics

    recalls = [f"{family}@{k}" for k in cutoffs or () for family in ("R", "mR")]
    return list(dict.fromkeys([*select_default_metrics(results.values()), *recalls]))


def _build_comparison(
    results: dict[RowKey, "wb.Scores"], metrics: list[str]
) -> tuple["wb.Comparison", dict[str, Any]]:
    """Return the comparison to display, averaged over seeds, and the object that --json prints."""
    per_run = wb.Comparison(
        {_format_row_name([name], method): scores for (name, method), scores in results.items()},
        metrics,
    )
    record = {
        row_name: scores.to_dict() | _serialize_gains(per_run, row_name)
        for row_name, (scores,) in per_run.results.items()
    }
    groups = _group_seed_runs(results)
    # The seeds of a single method are listed, since there is no other row to compare a mean with.
    if not 1 < len(groups) < len(results):
        return per_run, record
    averaged = wb.Comparison(
        {row_name: [results[key] for key in keys] for row_name, keys in groups.items()}, metrics
    )
    for row_name, keys in groups.items():
        summary = {"row": row_name, "seeds": len(keys)} | _serialize_gains(averaged, row_name)
        for name, method in keys:
            record[_format_row_name([name], method)]["over_seeds"] = summary
    return averaged, record


def _format_row_name(source_names: list[str], method: str) -> str:
    return " & ".join(source_names) + ("" if method == "baseline" else f", {method}")


def _serialize_gains(comparison: "wb.Comparison", row_name: str) -> dict[str, Any]:
    gains = comparison.gains.get(row_name)
    return {"gain": {metric: gain.to_dict() for metric, gain in gains.items()}} if gains else {}


def _group_seed_runs(results: dict[RowKey, "wb.Scores"]) -> dict[str, list[RowKey]]:
    """Group the keys of `results` whose runs differ only in their seed.

    Returns:
        The keys of each table row by the row's name, in the order of `results`.
    """
    from workbench.metrics.grouping import group_seeds

    group_by_scores: dict[wb.Scores, list[wb.Scores]] = {}
    for method in {method for _, method in results}:
        method_scores = [scores for key, scores in results.items() if key[1] == method]
        for group in group_seeds(method_scores, are_declared_seeds=False).values():
            group_by_scores.update(dict.fromkeys(group, group))
    key_by_scores = {scores: key for key, scores in results.items()}
    rows = {}
    for (_, method), scores in results.items():
        # A copy of another run is in no group, and keeps a separate row.
        members = group_by_scores.get(scores, [scores])
        keys = [key_by_scores[member] for member in members if member in key_by_scores]
        rows[_format_row_name([name for name, _ in keys], method)] = keys
    return rows
