"""The `reproduce`, `sweep`, `lab` and `bench` commands."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import workbench as wb
from workbench.app import console
from workbench.app.commands.options import (
    Data,
    Device,
    Effect,
    Epochs,
    Images,
    Json,
    Preset,
    SettingOverrides,
    Task,
    parse_settings,
    print_result,
)
from workbench.common.errors import WorkbenchError

# The parameters of `wb.sweep` that `--set` could otherwise pass a second time.
SWEEP_OPTIONS = (
    "space",
    "trials",
    "seeds",
    "metric",
    "minimize",
    "decision",
    "tuned",
    "workers",
    "cluster",
    "config",
)

commands = Typer()


@commands.command("reproduce")
def run_reproduce_command(
    notebooks: Annotated[
        list[str] | None, Argument(help="Notebook names or files. By default, the short notebooks.")
    ] = None,
    data: Data = "demo",
    out: Annotated[Path | None, Option(help="By default reports/local/<dataset>.")] = None,
    seeds: Annotated[int, Option(min=1, help="Train each model with this many seeds.")] = 1,
    images: Images = None,
    setting_overrides: SettingOverrides = None,
    parameters: Annotated[
        list[str] | None,
        Option("-p", "--parameter", metavar="NAME=VALUE", help="A notebook-specific parameter."),
    ] = None,
) -> None:
    """Run notebooks with papermill, and write report.html and results.csv."""
    from workbench.app.reproduce import reproduce_notebooks

    settings = parse_settings(setting_overrides)
    summary = reproduce_notebooks(
        notebooks or [], data, images, out, seeds, settings, parameters or []
    )
    print(summary)


@commands.command("sweep")
def run_sweep_command(
    assignments: Annotated[
        list[str],
        Argument(
            metavar="NAME=VALUES...",
            help="Each searched setting, as loss=ce,focal or, with --trials, as a range: "
            "dropout=0..0.5 or learning_rate=1e-3..1e-1:log.",
        ),
    ],
    data: Data,
    out: Annotated[Path, Option(help="The directory for the runs, the table and the plot.")],
    trials: Annotated[
        int | None, Option(help="Let Optuna propose this many. By default, the whole grid.")
    ] = None,
    seeds: Annotated[int, Option(help="Average each trial over this many seeds.")] = 1,
    metric: Annotated[str, Option(help="The validation metric to optimize.")] = "F@100",
    minimize: Annotated[
        bool | None,
        Option("--minimize/--maximize", help="Needed only for a registered metric."),
    ] = None,
    effect: Effect = None,
    tuned: Annotated[
        bool, Option("--tuned", help="Score each run with its best decision for F@100.")
    ] = False,
    task: Task = None,
    model: Annotated[str | None, Option(help="The model of every trial, as for train.")] = None,
    preset: Preset = None,
    epochs: Epochs = None,
    config: Annotated[
        Path | None, Option(help="A YAML file or a run with the settings of every trial.")
    ] = None,
    images: Images = None,
    workers: Annotated[
        int | None,
        Option(help="Parallel runs. By default one per CPU core or Dask worker, or one on a GPU."),
    ] = None,
    cluster: Annotated[str | None, Option(help="The address of a Dask scheduler.")] = None,
    device: Device = None,
    setting_overrides: SettingOverrides = None,
    as_json: Json = False,
) -> None:
    """Search settings on validation data. Repeat the command to resume."""
    from workbench.views.tables.renderers import render_text_table

    space = _parse_space(assignments)
    settings = parse_settings(
        setting_overrides, task=task, model=model, preset=preset, epochs=epochs
    )
    if conflicts := sorted(settings.keys() & {*SWEEP_OPTIONS}):
        raise WorkbenchError(f"{conflicts[0]} is not a setting. See `workbench sweep --help`.")
    with redirect_stdout(sys.stderr):  # the progress, which must not precede the JSON object
        result = wb.sweep(
            wb.load_dataset(data, images),
            out,
            space,
            trials=trials,
            seeds=seeds,
            metric=metric,
            minimize=minimize,
            decision=wb.Decision(effect) if effect else None,
            tuned=tuned,
            workers=workers,
            cluster=cluster,
            device=device,
            config=config,
            **settings,
        )
    table = result.table
    lines = [table.title, render_text_table(table.list_rows()), *table.notes]
    lines += [f"Best run: {result.best.directories[0]}", f"Best settings: {out / 'best.yaml'}"]
    print_result(result.to_dict(), "\n".join(lines), as_json)


def _parse_space(assignments: list[str]) -> dict[str, str]:
    space: dict[str, str] = {}
    for assignment in assignments:
        name, separator, values = assignment.partition("=")
        name = name.strip().replace("-", "_")
        if not separator or name in space:
            raise WorkbenchError(
                f"Give each searched setting once, as NAME=VALUE,VALUE; got {assignment!r}."
            )
        space[name] = values
    return space


@commands.command("lab", context_settings={"ignore_unknown_options": True})
def run_lab_command(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[DIRECTORY] [JUPYTER OPTION]...",
            help="By default ./notebooks. Options such as --no-browser are passed to JupyterLab.",
        ),
    ] = None,
) -> None:
    """Copy the missing notebooks to a directory, and open JupyterLab in it."""
    from workbench.app.lab import copy_notebooks, launch_jupyterlab
    from workbench.common.files import resolve_path

    jupyter_options = arguments or []
    has_directory = jupyter_options and not jupyter_options[0].startswith("-")
    directory = resolve_path(jupyter_options.pop(0) if has_directory else "notebooks")
    print(copy_notebooks(directory), flush=True)
    launch_jupyterlab(directory, jupyter_options)


@commands.command("bench")
def run_bench_command(
    cases: Annotated[
        list[str] | None, Argument(help="By default, most cases that need no dataset.")
    ] = None,
    data: Annotated[
        Path | None, Option(help="The directory that contains vrd and vrd-photos.")
    ] = None,
    profile: Annotated[bool, Option("--profile", help="Add torch's profile of each case.")] = False,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Time the workbench, relative to a reference workload."""
    from workbench.app.benchmark.runner import run_benchmarks

    results = run_benchmarks(cases or [], data, profile, device)
    print_result(results, console.format_benchmark_results(results), as_json)
