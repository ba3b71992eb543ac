"""Reader for the MATLAB result files of Lu et al.'s Visual Relationship Detection code."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.ragged import Array
from workbench.data.matching import get_stem
from workbench.data.parsing.arrays import parse_float_array, parse_integer_array
from workbench.data.parsing.fields import add_error_context
from workbench.data.readers.base import DatasetDirectory
from workbench.data.vocabulary import Vocabulary
from workbench.decision.formats.triplets import TripletList, parse_triplet_record

SUFFIX = ".mat"
IMAGE_LIST_FILE = "imagePath.mat"
IMAGE_LIST_VARIABLE = "imagePath"
RESULT_VARIABLES = "rlp_labels_ours", "rlp_confs_ours", "sub_bboxes_ours", "obj_bboxes_ours"


def iterate_triplet_lists(path: Path, vocabulary: Vocabulary) -> Iterator[TripletList]:
    """Yield each image's triplets. Its id is the stem of its name in imagePath.mat.

    Args:
        path: Has `RESULT_VARIABLES`, each a cell array with one cell per image. A row of the
            first is a subject class, a predicate and an object class, from 1.
        vocabulary: The names of those indices.

    Raises:
        WorkbenchError: A file is missing or invalid. The message names the file and the image.
    """
    columns = _read_cell_arrays(path, RESULT_VARIABLES)
    list_path = _find_image_list(path)
    image_ids = _read_image_ids(list_path)
    for name, column in zip(RESULT_VARIABLES, columns, strict=True):
        if len(column) != len(image_ids):
            raise WorkbenchError(
                f"{path}: {name} has {len(column):,} cells, but {list_path} lists "
                f"{len(image_ids):,} images."
            )
    for number, (image_id, *cells) in enumerate(zip(image_ids, *columns, strict=True), start=1):
        with add_error_context(path, f"cell {number} (image {image_id})"):
            triplets = parse_triplet_record({"id": image_id} | _convert_cells(*cells), vocabulary)
        yield triplets


def _convert_cells(
    labels: Any, scores: Any, subject_boxes: Any, object_boxes: Any
) -> dict[str, Array]:
    """Return the arrays of a triplet record."""
    labels = parse_integer_array(labels, RESULT_VARIABLES[0], 3)
    boxes = []
    for name, values in zip(RESULT_VARIABLES[2:], (subject_boxes, object_boxes), strict=True):
        boxes.append(parse_float_array(values, name, 4))
        if len(boxes[-1]) != len(labels):
            raise WorkbenchError(
                f"{name} has {len(boxes[-1])} rows, but {RESULT_VARIABLES[0]} has {len(labels)}"
            )
    return {
        "boxes": np.concatenate(boxes),
        "labels": np.concatenate([labels[:, 0], labels[:, 2]]),
        "pairs": np.arange(2 * len(labels)).reshape(2, -1).T,
        "predicates": labels[:, 1],
        "scores": scores,
    }


def _find_image_list(path: Path) -> Path:
    """Find imagePath.mat beside `path`, or in data/ beside results/, as in the authors' code."""
    for directory in path.parent, path.absolute().parent.parent / "data":
        if directory.is_dir() and (
            found := DatasetDirectory(directory).find_entry(IMAGE_LIST_FILE.lower())
        ):
            return found
    raise WorkbenchError(
        f"{path} needs {IMAGE_LIST_FILE}, which gives the order of the images, in the same "
        "directory or in ../data."
    )


def _read_image_ids(path: Path) -> list[str]:
    [cells] = _read_cell_arrays(path, [IMAGE_LIST_VARIABLE])
    names = []
    for number, cell in enumerate(cells, start=1):
        if not (isinstance(cell, np.ndarray) and cell.dtype.kind == "U" and cell.size == 1):
            raise WorkbenchError(f"{path}, cell {number}: it must be the name of an image file.")
        names.append(cell.item().strip())
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise WorkbenchError(f"{path} lists {format_list(repeated)} twice.")
    stem_counts = Counter(map(get_stem, names))
    return [get_stem(name) if stem_counts[get_stem(name)] == 1 else name for name in names]


def _read_cell_arrays(path: Path, names: Sequence[str]) -> list[Array]:
    from scipy.io import loadmat

    try:
        with path.open("rb") as file:
            variables = loadmat(file, variable_names=names)
    except NotImplementedError:
        raise WorkbenchError(
            f"{path} is in MATLAB's format 7.3. Save it with the option -v7."
        ) from None
    except Exception as error:  # SciPy and zlib raise many types for a damaged file
        raise WorkbenchError(f"Cannot read {path} as a MATLAB file: {error}.") from None
    if missing_names := [name for name in names if name not in variables]:
        raise WorkbenchError(f"{path} lacks the variables {format_list(missing_names)}.")
    for name in names:
        if variables[name].dtype.kind != "O":
            raise WorkbenchError(f"{path}: {name} must be a cell array, with one cell per image.")
    return [variables[name].ravel(order="F") for name in names]
