"""The entry point of the `workbench` command, which is a thin layer over the public API."""

import io
import logging
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from workbench.app.commands import (
    compare,
    data,
    evaluate,
    export,
    jobs,
    predict,
    qualitative,
    search,
    train,
)
from workbench.common import distributed
from workbench.common.errors import WorkbenchError

DISTRIBUTED_COMMANDS = ("train", "train-detector", "evaluate", "predict")  # run under a launcher

app = typer.Typer(
    help="Unbiased scene graph generation: train, evaluate, compare and predict.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in predict, export, train, evaluate, compare, qualitative, search, data, jobs:
    app.add_typer(module.commands)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version  # would take a third of the time of `--help`

        print(f"sgg-workbench {version('sgg-workbench')}")
        raise typer.Exit


@app.callback()
def _check_launcher(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    if context.invoked_subcommand not in DISTRIBUTED_COMMANDS:
        distributed.require_single_process(f"`workbench {context.invoked_subcommand}`")


def main() -> None:
    """Run the command in `sys.argv`. An expected error exits with one line and no traceback."""
    logging.basicConfig(format="%(message)s")
    stdout = sys.stdout if distributed.is_main_process() else io.StringIO()
    try:
        with redirect_stdout(stdout), distributed.propagate_errors():
            app(prog_name="workbench")
    except (WorkbenchError, OSError) as error:
        sys.exit(1 if distributed.is_reported_by_main_process(error) else f"Error: {error}")
