"""The check that `predict` overwrites none of its input files."""

import os
from collections.abc import Iterable
from pathlib import Path

from workbench.common.errors import WorkbenchError
from workbench.common.files import PathLike, resolve_path
from workbench.data.graphs import SceneGraphs
from workbench.data.images.files import PhotoFile
from workbench.decision.formats.json_format import FILE_PREFIX
from workbench.runs.run import Run
from workbench.runs.storage.metadata import (
    RUN_FILENAMES,
)

DRAWING_SUFFIXES = (".svg", ".html", ".graphml")


def check_prediction_outputs(
    output_paths: Iterable[Path], run: Run, images: SceneGraphs, input_paths: Iterable[PathLike]
) -> None:
    """Raise a WorkbenchError if an output path is a directory or one of the inputs.

    This complements `common.outputs`, which allows replacing any earlier output, even one that is
    now an input.

    Args:
        output_paths: The files to be written.
        run: The model, whose files are inputs.
        images: The images, whose files are inputs.
        input_paths: Other inputs. For a directory, all files in it count, except earlier outputs.
    """
    existing_paths = [path for path in output_paths if path.exists()]
    if not existing_paths:
        return
    other_paths = [resolve_path(path) for path in input_paths]
    image_paths = [Path(image.path) for image in images.images if isinstance(image, PhotoFile)]
    run_paths = [run.path, *(run.path / name for name in RUN_FILENAMES)]
    input_file_ids = {
        _get_file_id(path)
        for path in (*run_paths, *image_paths, *other_paths)
        if os.path.exists(path)
    }
    for path in existing_paths:
        if path.is_dir():
            raise WorkbenchError(f"{path} is a directory. Name the file to write.")
        is_inside_input = any(resolve_path(path).is_relative_to(parent) for parent in other_paths)
        if _get_file_id(path) in input_file_ids or (is_inside_input and not _is_output(path)):
            raise WorkbenchError(f"{path} is one of the inputs. Name another file to write.")


def _get_file_id(path: PathLike) -> tuple[int, int]:
    """Return the device and inode, which links and letter case do not change."""
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _is_output(path: Path) -> bool:
    with path.open("rb") as file:
        is_predictions_file = file.read(len(FILE_PREFIX)) == FILE_PREFIX.encode()
    return is_predictions_file or path.suffix.lower() in DRAWING_SUFFIXES
