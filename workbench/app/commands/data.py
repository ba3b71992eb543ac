"""The `stats` and `convert` commands."""

import inspect
import logging
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import workbench as wb
from workbench.app import console
from workbench.app.commands.options import DATA_HELP, Images, Json, print_result

commands = Typer()

# The keyword arguments of `load_dataset`, for which None means "not given".
Orientation = Annotated[
    str | None,
    Option(help="The coordinate system of boxes in EXIF-rotated images: stored or upright."),
]
Sizes = Annotated[
    str | None,
    Option(help="The size that boxes refer to, if an image file's differs: stated or photos."),
]
MaxClasses = Annotated[int | None, Option(help="Keep this many of the most frequent classes.")]
MaxPredicates = Annotated[
    int | None, Option(help="Keep this many of the most frequent predicates.")
]
TestFraction = Annotated[
    float | None, Option(help="The fraction of test images, if the dataset has no splits (0.2).")
]
Encoding = Annotated[
    str | None, Option(help="The encoding of a CSV table that is not UTF-8, such as cp1252.")
]


def _load_dataset_quietly(
    data: Annotated[str, Argument(help=DATA_HELP)],
    images: Images = None,
    orientation: Orientation = None,
    sizes: Sizes = None,
    max_classes: MaxClasses = None,
    max_predicates: MaxPredicates = None,
    test_share: TestFraction = None,
    encoding: Encoding = None,
) -> "wb.Dataset":
    """Load a dataset without logging the reader's warnings, which the commands print as notes."""
    logger = logging.getLogger("workbench")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        return wb.load_dataset(
            data,
            images,
            orientation=orientation,
            sizes=sizes,
            max_classes=max_classes,
            max_predicates=max_predicates,
            test_share=test_share,
            encoding=encoding,
        )
    finally:
        logger.setLevel(previous_level)


def _add_dataset_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter, the dataset, with those of `_load_dataset_quietly`."""
    load_parameters = inspect.signature(_load_dataset_quietly).parameters
    _, *command_parameters = inspect.signature(command).parameters.values()

    @wraps(command)
    def run_command(**options: Any) -> None:
        load_options = {name: options.pop(name) for name in load_parameters}
        command(_load_dataset_quietly(**load_options), **options)

    signature = inspect.Signature([*load_parameters.values(), *command_parameters])
    run_command.__signature__ = signature  # type: ignore[attr-defined]
    return run_command


@commands.command("stats")
@_add_dataset_options
def run_stats_command(
    dataset: Any,  # typer evaluates the annotations, and `wb.Dataset` would slow `--help`
    *,
    check_photos: Annotated[bool, Option(help="Read the header of every image file.")] = True,
    as_json: Json = False,
) -> None:
    """Print a dataset's counts, and what was dropped or corrected."""
    stats = dataset.stats(check_photos)
    print_result(stats, console.format_dataset_stats(stats), as_json)


@commands.command("convert")
@_add_dataset_options
def run_convert_command(
    dataset: Any,
    *,
    out: Annotated[
        Path, Option(help="A new directory, or NAME.recipe.json to save only the read options.")
    ],
    output_format: Annotated[
        str | None, Option("--to", "--format", help="coco-sg (the default), vg150 or recipe.")
    ] = None,
    photos: Annotated[bool, Option(help="Include the image files in the directory.")] = True,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an earlier conversion.")
    ] = False,
) -> None:
    """Write a dataset as COCO-SG or VG150, or save its read options."""
    path = wb.save_dataset(dataset, out, output_format, photos=photos, overwrite=overwrite)
    print(console.format_conversion_summary(path, dataset, photos))
