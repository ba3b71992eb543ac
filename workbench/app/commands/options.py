"""The options that several commands share, and their parsing."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import workbench as wb
from workbench.common.errors import WorkbenchError
from workbench.runs.caveats import CONDITIONS

DATA_HELP = "A dataset directory or file, a recipe file from `convert`, or 'demo' (generated)."
CHECKPOINT_HELP = (
    "A run directory, a .pth of SGB (Scene-Graph-Benchmark.pytorch), or 'default', the shipped "
    "model."
)
REGISTERED_HELP = "or a registered name (see WORKBENCH_IMPORT in docs/extending.md)."
NON_SETTING_OPTIONS = (
    "data",
    "out",
    "init",
    "resume",
    "overwrite",
    "checkpoint",
    "processes",
    "device",
    "deterministic",
    "loader-workers",
)

# Data
Data = Annotated[str, Option(help=DATA_HELP)]
OptionalData = Annotated[str | None, Option(help=f"{DATA_HELP} By default, the run's.")]
Images = Annotated[Path | None, Option(help="The image directory, if it is outside the dataset.")]
Split = Annotated[str, Option(help="train, val or test.")]
Task = Annotated[str | None, Option(help="predcls, sgcls or sgdet.")]

# Decisions and evaluation
Effect = Annotated[str | None, Option(help=f"none, tde, te, nie, tie, nde, x2y, {REGISTERED_HELP}")]
Nrf = Annotated[float | None, Option(help="Drop pairs whose background score is at least this.")]
Tau = Annotated[float, Option(help="Logit adjustment: divide by the prior to this power.")]
Knee = Annotated[
    float | None,
    Option(help="With --tau: the prior saturates above this multiple of the mean frequency."),
]
Smoothing = Annotated[
    float, Option(help="With --tau: add this pseudocount to each predicate's training count.")
]
Strength = Annotated[float, Option(help="The weight of the counterfactual that is subtracted.")]
Foreground = Annotated[
    float, Option(help="Rank pairs by the best predicate's score (0) or the foreground score (1).")
]
Tuned = Annotated[bool, Option("--tuned", help="Use the decision with the best validation F@100.")]
Intervention = Annotated[str | None, Option(help="standard, release (SGB's) or paper.")]

# Training
Preset = Annotated[
    str | None, Option(help="small (the default), paper or, for a relation model, balanced.")
]
Out = Annotated[Path, Option(help="The run directory.")]
Epochs = Annotated[int | None, Option(help="The number of passes over the training images.")]
Seed = Annotated[int | None, Option(help="The random seed.")]
Resume = Annotated[bool, Option("--resume", help="Continue the run in the directory.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run in the directory.")]
Processes = Annotated[int, Option(help="The number of processes on this machine, one per GPU.")]
LoaderWorkers = Annotated[int | None, Option(min=0, help="Data loader processes per rank.")]
Deterministic = Annotated[
    bool | None,
    Option(
        "--deterministic/--no-deterministic",
        help="Bit-exact kernels only. By default on for a CPU, and off for CUDA.",
    ),
]

# All kinds of commands
Precision = Annotated[str | None, Option(help="auto (16 bits where native) or fp32.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. By default CUDA, if available.")]
Allow = Annotated[
    list[str] | None,
    Option(help=f"Proceed with a warning despite: {', '.join(CONDITIONS)}. May be repeated."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
SettingOverrides = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any other setting.")
]


def drop_unset_options(**options: Any) -> dict[str, Any]:
    """Return the options that were given on the command line, which are those not None."""
    return {name: value for name, value in options.items() if value is not None}


def parse_settings(assignments: list[str] | None, **options: Any) -> dict[str, Any]:
    """Merge a command's dedicated options with its `--set` assignments, which take precedence.

    Args:
        assignments: NAME=VALUE strings. Values stay strings, except that "none" becomes None.
        **options: The values of dedicated options, where None means not given.

    Raises:
        WorkbenchError: If an assignment has no "=", or names an option that is not a setting.
    """
    settings = drop_unset_options(**options)
    for assignment in assignments or []:
        name, separator, value = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise WorkbenchError(f"--set takes NAME=VALUE, not {assignment!r}.")
        option = name.replace("_", "-")
        if option in NON_SETTING_OPTIONS:
            raise WorkbenchError(f"{name} is not a setting. Pass it as --{option}.")
        settings[name.replace("-", "_")] = None if value.lower() == "none" else value
    return settings


def load_optional_dataset(data: str | None, images: Path | None) -> "wb.Dataset | None":
    """Load the dataset of `--data`, or return None, which selects the run's training dataset."""
    if images and not data:
        raise WorkbenchError("--images requires --data.")
    return wb.load_dataset(data, images) if data else None


def check_tuned_options(decision: "wb.Decision") -> None:
    """Raise a `WorkbenchError` if `decision` sets a parameter that `--tuned` selects."""
    if decision != wb.Decision(decision.effect, top=decision.top):
        raise WorkbenchError(
            "--tuned chooses --nrf, --tau, --knee, --smoothing, --strength and --foreground. "
            "Combine it with at most an --effect."
        )


def tune_decision(run: "wb.Run", effect: str | None) -> "wb.Decision":
    """Return the decision of `--tuned`, restricted to `--effect` if that is given."""
    return run.tune(effect) if effect else run.tune()


def print_result(result: dict[str, Any], text: str, as_json: bool) -> None:
    """Print `result` as one line of JSON if `as_json`, and otherwise `text`."""
    print(json.dumps(result) if as_json else text)
