"""The `predict` and `calibrate` commands."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

import workbench as wb
from workbench.app import console
from workbench.app.commands.options import (
    CHECKPOINT_HELP,
    DATA_HELP,
    Allow,
    Device,
    Effect,
    Foreground,
    Images,
    Intervention,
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
    tune_decision,
)
from workbench.common import distributed
from workbench.common.errors import WorkbenchError, format_list

if TYPE_CHECKING:
    from workbench.views.predictions import PredictedImages

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")  # written as JSON, which the summary points out

commands = Typer()


@commands.command("predict")
def run_predict_command(
    out: Annotated[
        Path, Option(help="The file to write: JSON, .svg, .pdf, .png, .html or .graphml.")
    ],
    checkpoint: Annotated[
        Path | None, Option(help=f"{CHECKPOINT_HELP} That is the default.")
    ] = None,
    image_paths: Annotated[
        list[Path] | None,
        Argument(metavar="[IMAGE]...", help="Image files, directories of them, or videos."),
    ] = None,
    boxes: Annotated[
        Path | None, Option(help="Boxes for the images: CSV, JSON, COCO or YOLO labels.")
    ] = None,
    categories: Annotated[
        Path | None,
        Option(help="The COCO file or YOLO data.yaml that names the classes of --boxes."),
    ] = None,
    frame_interval: Annotated[
        float | None,
        Option(help="Seconds between the sampled frames of a video: 1 by default, 0 for all."),
    ] = None,
    data: Annotated[str | None, Option(help=DATA_HELP)] = None,
    split: Split = "test",
    task: Task = None,
    effect: Effect = None,
    nrf: Nrf = None,
    tau: Tau = 0,
    knee: Knee = None,
    smoothing: Smoothing = 0,
    strength: Strength = 1,
    foreground: Foreground = 0,
    tuned: Tuned = False,
    top: Annotated[
        int | None,
        Option(
            help="Pairs per image. By default 100; all for the boxes of --data; 10 in a figure."
        ),
    ] = None,
    unfiltered: Annotated[
        bool,
        Option(
            "--unfiltered",
            help="In figures and pages, keep duplicate boxes, inverse and weak relations.",
        ),
    ] = False,
    intervention: Intervention = None,
    precision: Precision = None,
    images: Images = None,
    allow: Allow = None,
    device: Device = None,
    setting_overrides: SettingOverrides = None,
) -> None:
    """Write the scene graphs of images, of video frames or of a dataset split."""
    if not distributed.is_main_process():  # only one process may write the output file
        return
    if bool(image_paths) == bool(data):
        raise WorkbenchError("Pass either image files or --data.")
    if data and (boxes or categories):
        raise WorkbenchError("--boxes requires image files. A dataset provides its boxes.")
    if data and frame_interval is not None:
        raise WorkbenchError("--frame-interval requires a video file.")
    if image_paths and images:
        raise WorkbenchError(
            "--images is valid only with --data. Pass image files or their directory as arguments."
        )
    if out.is_dir():
        raise WorkbenchError(f"{out} is a directory. --out must name the file to write.")
    from workbench.runs.storage.checkpoints import SHIPPED_MODEL_PATH

    settings = parse_settings(
        setting_overrides, task=task, intervention=intervention, precision=precision, allow=allow
    )
    decision = wb.Decision(
        effect or "none",
        nrf,
        top,
        tau=tau,
        knee=knee,
        smoothing=smoothing,
        strength=strength,
        foreground=foreground,
    )
    if tuned:
        check_tuned_options(decision)
    checkpoint = checkpoint or SHIPPED_MODEL_PATH
    dataset = wb.load_dataset(data, images) if data else None
    # For image files, `wb.predict` selects the task, which depends on --boxes.
    run_settings = settings | {"task": None} if image_paths else settings
    run = wb.Run(checkpoint, dataset, device=device, **run_settings)
    if tuned:
        decision = tune_decision(run, effect)
        print(console.format_tuned_decision(decision, run))
        decision = replace(decision, top=top)
    if dataset is None:
        predicted = wb.predict(
            *(image_paths or []),
            checkpoint=run,
            decision=decision,
            boxes=boxes,
            categories=categories,
            task=settings.get("task"),
            frame_interval=frame_interval,
        )
    else:
        predicted = _predict_split(run, dataset, split, decision)
    _save_predictions(replace(predicted, unfiltered=unfiltered), out)


@commands.command("calibrate")
def run_calibrate_command(
    checkpoint: Annotated[str, Option(help=CHECKPOINT_HELP)],
    data: OptionalData = None,
    task: Task = None,
    effect: Effect = None,
    tau: Tau = 0,
    knee: Knee = None,
    smoothing: Smoothing = 0,
    strength: Strength = 1,
    foreground: Foreground = 0,
    tuned: Tuned = False,
    intervention: Intervention = None,
    precision: Precision = None,
    images: Images = None,
    allow: Allow = None,
    device: Device = None,
    setting_overrides: SettingOverrides = None,
) -> None:
    """Fit the scores that `predict` displays to the validation split."""
    from workbench.runs.calibration import calibrate

    settings = parse_settings(
        setting_overrides, task=task, intervention=intervention, precision=precision, allow=allow
    )
    decision = wb.Decision(
        effect or "none",
        tau=tau,
        knee=knee,
        smoothing=smoothing,
        strength=strength,
        foreground=foreground,
    )
    if tuned:
        check_tuned_options(decision)
    run = wb.Run(checkpoint, load_optional_dataset(data, images), device=device, **settings)
    if tuned:
        decision = tune_decision(run, effect)
    calibration = calibrate(run, decision)
    print(
        f"Stored the calibration of {decision.format_name()} in {run.settings.task}, fitted on "
        f"{calibration.image_count:,} images: slope {calibration.slope}, bias {calibration.bias}."
    )


def _predict_split(
    run: "wb.Run", dataset: "wb.Dataset", split: str, decision: "wb.Decision"
) -> "PredictedImages":
    """Return the lazy predictions for all images of a split, and log the run's warnings."""
    from workbench.data.readers.base import DatasetDirectory
    from workbench.data.readers.recipe import Recipe
    from workbench.views.predictions import PredictedImages

    # A dataset that is specified by one file also reads the other files of that directory.
    input_paths = [
        DatasetDirectory(Recipe.from_path(path).data).path
        for path in (dataset.path, dataset.images)
        if path
    ]
    warnings = run.check_predictions(split)
    for warning in warnings:
        logging.getLogger("workbench").warning("%s", warning)
    task = run.settings.task
    return PredictedImages(
        run,
        run.split(split, unrelated=True),
        task,
        decision,
        run.predict,
        input_paths=input_paths,
        keep_all_pairs=task != "sgdet",
        warnings=warnings,
    )


def _save_predictions(predicted: "PredictedImages", output_path: Path) -> None:
    """Write the predictions and print a summary. Raise afterwards if an image was unreadable."""
    paths = predicted.save(output_path)
    graph_count = len(predicted) - len(predicted.unreadable)
    noun = "scene graph" if graph_count == 1 else "scene graphs"
    format_note = " as JSON" if output_path.suffix.lower() in TABLE_SUFFIXES else ""
    print(f"Wrote {graph_count:,} {noun}{format_note} to {format_list(paths, 3)}.")
    if predicted.unreadable:
        raise WorkbenchError(
            f"These images could not be read: {format_list(predicted.unreadable)}."
        )
