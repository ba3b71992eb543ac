"""The `evaluate` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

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
    CHECKPOINT_HELP,
    Allow,
    Device,
    Effect,
    Foreground,
    Images,
    Intervention,
    Json,
    Knee,
    Nrf,
    OptionalData,
    Precision,
    SettingOverrides,
    Smoothing,
    Split,
    Strength,
    Task,
    Tau,
    Tuned,
    check_tuned_options,
    load_optional_dataset,
    parse_settings,
    print_result,
    tune_decision,
)
from workbench.common.errors import WorkbenchError

GAIN_METRICS = ("R@100", "mR@100", "F@100")

commands = Typer()


@commands.command("evaluate")
def run_evaluate_command(
    data: OptionalData = None,
    checkpoint: Annotated[str | None, Option(help=CHECKPOINT_HELP)] = None,
    predictions: Annotated[
        Path | None, Option(help="A predictions file: JSON, or Lu et al.'s .mat.")
    ] = None,
    split: Split = "test",
    task: Task = None,
    effect: Effect = None,
    nrf: Nrf = None,
    tau: Tau = 0,
    knee: Knee = None,
    smoothing: Smoothing = 0,
    strength: Strength = 1,
    foreground: Foreground = 0,
    intervention: Intervention = None,
    tuned: Tuned = False,
    gain: Annotated[
        bool, Option("--gain", help="Add the gain over the plain prediction, with intervals.")
    ] = False,
    protocol: Protocol = "release",
    cutoffs: Cutoffs = None,
    predicates_per_pair: PredicatesPerPair = None,
    relation_nms: RelationNms = False,
    overlap: Overlap = None,
    per_predicate: Annotated[
        bool, Option("--per-predicate", help="Add a table with each predicate's metrics.")
    ] = False,
    zero_shot: Annotated[Path | None, Option(help="SGB's zeroshot_triplet.pytorch.")] = None,
    precision: Precision = None,
    images: Images = None,
    allow: Allow = None,
    device: Device = None,
    setting_overrides: SettingOverrides = None,
    as_json: Json = False,
) -> None:
    """Evaluate a model or a predictions file. For a detector, print its mAP."""
    if (checkpoint is None) == (predictions is None):
        raise WorkbenchError("Pass either --checkpoint or --predictions.")
    if predictions and not data:
        raise WorkbenchError("--predictions requires --data, which provides the ground truth.")
    decision = wb.Decision(
        effect or "none",
        nrf,
        tau=tau,
        knee=knee,
        smoothing=smoothing,
        strength=strength,
        foreground=foreground,
    )
    if tuned:
        check_tuned_options(decision)
    dataset = load_optional_dataset(data, images)
    metric_options: dict[str, Any] = {
        "protocol": protocol,
        "k": cutoffs,
        "predicates_per_pair": predicates_per_pair,
        "relation_nms": relation_nms,
        "zero_shot": wb.ZeroShot.from_sgb_file(zero_shot) if zero_shot else None,
    }

    if predictions and dataset is not None:
        if tuned or gain or intervention or setting_overrides or decision != wb.Decision(nrf=nrf):
            raise WorkbenchError(
                "A predictions file is scored as stored. Effects and tuning require --checkpoint."
            )
        scores = wb.evaluate_predictions(
            predictions, dataset, split, task, nrf, overlap=overlap, **metric_options
        )
        print_result(scores.to_dict(), console.format_scores(scores, per_predicate), as_json)
        return

    from workbench.runs.storage.checkpoints import read_checkpoint

    check_model_overlap(overlap)
    stored_model = read_checkpoint(str(checkpoint), dataset)
    has_relation_options = tuned or gain or task or decision != wb.Decision()
    if stored_model.metadata.kind == "detector" and not has_relation_options:
        if not dataset:
            raise WorkbenchError("Evaluating a detector requires --data.")
        detector = wb.Detector(
            stored_model, dataset, precision or "auto", allow=allow, device=device
        )
        metrics = detector.evaluate(split)
        print_result(metrics, console.format_headline(metrics), as_json)
        return

    settings = parse_settings(
        setting_overrides, task=task, intervention=intervention, precision=precision, allow=allow
    )
    run = wb.Run(stored_model, dataset, device=device, **settings)
    if tuned:
        decision = tune_decision(run, effect)
    decisions = [decision, wb.Decision()] if gain else [decision]
    scores, *baseline_scores = run.compare(decisions, split, **metric_options)
    result: dict[str, Any] = scores.to_dict() | {"decision": asdict(decision)}
    lines = [console.format_scores(scores, per_predicate)]
    if tuned:
        lines.append(console.format_tuned_decision(decision, run))
    if gain:
        gains = {name: wb.paired_gain(scores, baseline_scores, name) for name in GAIN_METRICS}
        result["gain"] = {name: value.to_dict() for name, value in gains.items()}
        lines.append(console.format_gains(gains))
    print_result(result, "\n".join(lines), as_json)
