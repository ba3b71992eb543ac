"""The `train`, `train-detector`, `settings` and `import` commands."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import workbench as wb
from workbench.app import console
from workbench.app.commands.options import (
    REGISTERED_HELP,
    Data,
    Deterministic,
    Device,
    Epochs,
    Images,
    LoaderWorkers,
    Out,
    Overwrite,
    Precision,
    Preset,
    Processes,
    Resume,
    Seed,
    SettingOverrides,
    Task,
    drop_unset_options,
    parse_settings,
)
from workbench.common import distributed

commands = Typer()


@contextmanager
def _report_training(run_directory: Path) -> Iterator[None]:
    """Print the summary after the block, or after Ctrl-C how to resume."""
    try:
        yield
    except KeyboardInterrupt:
        from workbench.runs.storage.directory import has_replacement
        from workbench.runs.storage.metadata import CHECKPOINT_FILENAME

        if not distributed.is_main_process():
            raise
        if has_replacement(run_directory):
            message = f"Interrupted. {run_directory} is unchanged; --resume continues the new run."
            print(message, file=sys.stderr)
        elif (run_directory / CHECKPOINT_FILENAME).exists():
            print(f"Interrupted. --resume continues {run_directory}.", file=sys.stderr)
        raise
    print(console.format_training_summary(run_directory))


@commands.command("train")
def run_train_command(
    data: Data,
    out: Out,
    task: Task = None,
    model: Annotated[
        str | None,
        Option(
            help="motifs, vctree, vtranse, transformer, penet, imp, kern, freq, px2graph, "
            + REGISTERED_HELP
        ),
    ] = None,
    fusion: Annotated[str | None, Option(help="sum, gate, or none for no causal graph.")] = None,
    loss: Annotated[
        str | None,
        Option(help=f"ce, bce, focal, reweight, csl, class_balanced, rwt, {REGISTERED_HELP}"),
    ] = None,
    features: Annotated[
        str | None, Option(help=f"layout, vision_language, frozen, paper, {REGISTERED_HELP}")
    ] = None,
    detector: Annotated[
        str | None, Option(help="For --features paper: a detector run or .pth file.")
    ] = None,
    init: Annotated[Path | None, Option(help="Fine-tune this run or .pth.")] = None,
    config: Annotated[
        Path | None,
        Option(help="A YAML file of settings, or a run. Other options take precedence."),
    ] = None,
    callbacks: Annotated[
        list[str] | None, Option("--callback", help="A registered callback. May be repeated.")
    ] = None,
    preset: Preset = None,
    epochs: Epochs = None,
    seed: Seed = None,
    precision: Precision = None,
    images: Images = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    processes: Processes = 1,
    deterministic: Deterministic = None,
    device: Device = None,
    loader_workers: LoaderWorkers = None,
    setting_overrides: SettingOverrides = None,
) -> None:
    """Train a relation model."""
    from workbench.common.registry import get_user_components
    from workbench.runs.training.config import merge_config

    settings = parse_settings(
        setting_overrides, task=task, model=model, fusion=fusion, loss=loss, features=features
    )
    settings |= drop_unset_options(
        detector=detector, preset=preset, epochs=epochs, seed=seed, precision=precision
    )
    read_options, settings = wb.Settings.extract_hyperparameters(
        merge_config(config, settings), get_user_components("reader")
    )
    if not (init or resume or callbacks):  # these select further components
        wb.Settings.create(**settings)  # report an invalid setting before torch and the data load
    dataset = wb.load_dataset(data, images, hyperparameters=read_options or None)
    with _report_training(out):
        wb.train(
            dataset,
            out,
            init=init,
            callbacks=callbacks or (),
            resume=resume,
            overwrite=overwrite,
            processes=processes,
            deterministic=deterministic,
            device=device,
            loader_workers=loader_workers,
            **settings,
        )


@commands.command("train-detector")
def run_train_detector_command(
    data: Data,
    out: Out,
    backbone: Annotated[
        str | None, Option(help="ResNet or ResNeXt weights: hub name or file.")
    ] = None,
    preset: Preset = None,
    epochs: Epochs = None,
    seed: Seed = None,
    precision: Precision = None,
    images: Images = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    processes: Processes = 1,
    deterministic: Deterministic = None,
    device: Device = None,
    loader_workers: LoaderWorkers = None,
    setting_overrides: SettingOverrides = None,
) -> None:
    """Train a Faster R-CNN, for use with --features paper."""
    settings = parse_settings(
        setting_overrides,
        backbone=backbone,
        preset=preset,
        epochs=epochs,
        seed=seed,
        precision=precision,
    )
    wb.DetectorSettings.create(**settings)
    dataset = wb.load_dataset(data, images)
    with _report_training(out):
        wb.train_detector(
            dataset,
            out,
            resume=resume,
            overwrite=overwrite,
            processes=processes,
            deterministic=deterministic,
            device=device,
            loader_workers=loader_workers,
            **settings,
        )


@commands.command("settings")
def run_settings_command(
    run: Annotated[Path, Argument(help="A run directory.")],
    out: Annotated[Path | None, Option(help="The file to write. By default, print.")] = None,
) -> None:
    """Write a run's settings as YAML, for `train --config`."""
    from workbench.common.outputs import write_output_text
    from workbench.runs.training.config import read_run_metadata

    metadata = read_run_metadata(run)
    text = metadata.settings.to_yaml()
    if metadata.init:
        text = f"# Fine-tuned: also pass --init {metadata.init!r}.\n{text}"
    if out:
        write_output_text(out, text)
    else:
        print(text, end="")


@commands.command("import")
def run_import_command(
    checkpoint: Annotated[Path, Argument(help="An SGB relation model's .pth file.")],
    out: Out,
    data: Annotated[str | None, Option(help="The dataset that provides the vocabulary.")] = None,
    task: Task = None,
    images: Images = None,
    overwrite: Overwrite = False,
) -> None:
    """Convert a Scene-Graph-Benchmark.pytorch checkpoint to a run."""
    dataset = wb.load_dataset(data, images) if data else None
    print(wb.Run(checkpoint, dataset, task=task).save(out, overwrite))
