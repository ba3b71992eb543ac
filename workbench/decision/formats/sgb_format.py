"""Reader for SGB's custom_prediction.json, and the custom_data_info.json in its directory.

SGB is Scene-Graph-Benchmark.pytorch, the code of Tang et al.
"""

import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from workbench.common.errors import WorkbenchError
from workbench.common.files import read_json
from workbench.common.json_stream import iterate_json_members
from workbench.common.validation import validate_schema
from workbench.data.graphs import SceneGraphs, open_image
from workbench.data.images.files import PhotoFile
from workbench.data.parsing.arrays import normalize_record
from workbench.data.parsing.fields import add_error_context
from workbench.data.readers.base import DatasetDirectory
from workbench.data.vocabulary import Vocabulary
from workbench.decision.formats.json_records import parse_image_record
from workbench.decision.formats.spool import SpooledPredictions

INFO_FILE_NAME = "custom_data_info.json"
RECORD_KEYS_BY_SGB_KEY = {
    "bbox": "boxes",
    "bbox_labels": "labels",
    "bbox_scores": "label_scores",
    "rel_pairs": "pairs",
    "rel_all_scores": "predicate_scores",
}


class SgbRecord(TypedDict):
    """The schema of one image in custom_prediction.json."""

    bbox: Any
    bbox_labels: Any
    bbox_scores: Any
    rel_pairs: Any
    rel_all_scores: Any


class SgbDataInfo(BaseModel):
    """The schema of custom_data_info.json. Each list of names starts with the background."""

    idx_to_files: list[str]
    ind_to_classes: list[str]
    ind_to_predicates: list[str]
    # SGB does not write these two. The defaults are those of its configuration.
    min_size_test: int = Field(600, gt=0, lt=100_000)
    max_size_test: int = Field(1000, gt=0, lt=100_000)


class SgbPredictions(NamedTuple):
    """The contents of SGB's two files.

    Attributes:
        images: The predictions by image id, with boxes in pixels of the resized input image.
        image_files: The image files that were found, by image id.
        vocabulary: The class and predicate names.
        resize_limits: The short side and the maximum long side of the input image, in pixels.
    """

    images: SpooledPredictions
    image_files: dict[str, PhotoFile]
    vocabulary: Vocabulary
    resize_limits: tuple[int, int]


def is_sgb_file(path: Path) -> bool:
    """Return whether the first JSON key is an integer. The file can be too large to parse twice."""
    with suppress(OSError), path.open("rb") as file:
        return bool(re.match(rb'\W*?\{\s*"\d+"\s*:', file.read(200)))
    return False


def read_sgb_file(path: Path) -> SgbPredictions:
    """Read custom_prediction.json at `path`.

    Raises:
        WorkbenchError: custom_data_info.json is missing, or either file is invalid.
    """
    info_path = DatasetDirectory(path).find_entry(INFO_FILE_NAME)
    if not info_path:
        raise WorkbenchError(
            f"{path} needs the {INFO_FILE_NAME} that SGB wrote, in the same directory."
        )
    info = read_json(info_path, SgbDataInfo, normalize_record)
    with add_error_context(info_path, "in its names"):
        vocabulary = Vocabulary.from_names(info.ind_to_classes[1:], info.ind_to_predicates[1:])
    files = [PurePosixPath(file.replace("\\", "/")) for file in info.idx_to_files]
    stem_counts = Counter(file.stem for file in files)
    images = SpooledPredictions()
    image_files = {}
    for key, _, value in iterate_json_members(path):
        if value is None:
            continue
        [(index, sgb_record)] = validate_schema(
            path, {key: normalize_record(value)}, dict[int, SgbRecord]
        ).items()
        with add_error_context(path, f"record {index}"):
            if index not in range(len(files)):
                raise WorkbenchError(f"{info_path.name} lists only {len(files)} files")
            file = files[index]
            image_id = file.stem if stem_counts[file.stem] == 1 else str(file)
            if image_id in images:
                raise WorkbenchError(f"{file} occurs twice")
            record = {RECORD_KEYS_BY_SGB_KEY[name]: array for name, array in sgb_record.items()}
            record["id"] = image_id
            predictions = parse_image_record(record, vocabulary, min_label=0, is_factual=True)
        # SGB pairs a single box with itself, and orders pairs by their predicate's score alone.
        has_two_boxes = predictions.pairs[:, 0] != predictions.pairs[:, 1]
        images.add_image(predictions.select_pairs(has_two_boxes).sort_pairs())
        for candidate in file, path.parent / file, path.parent / file.name:
            if os.path.isfile(candidate):
                image_files[image_id] = PhotoFile(str(candidate), upright=False)  # SGB ignores EXIF
                break
    return SgbPredictions(images, image_files, vocabulary, (info.min_size_test, info.max_size_test))


def rescale_to_original_size(image: SceneGraphs, short_side: int, long_side: int) -> SceneGraphs:
    """Map one image's boxes from pixels of SGB's resized input to pixels of the original image.

    Args:
        image: One image, with its size or its file.
        short_side: SGB's `MIN_SIZE_TEST`.
        long_side: SGB's `MAX_SIZE_TEST`.

    Raises:
        WorkbenchError: The original size is unknown, or a box is outside the resized image.
    """
    # Imported here, because torch is slow to import.
    from workbench.detection.preprocessing import compute_input_size

    if not (image.sizes.all() or image.has_image.all()):
        raise WorkbenchError(
            "its boxes are in pixels of a resized image, and rescaling them needs the image file, "
            "which was not found. Give its directory with --images, or photos= in the explorer"
        )
    size = image.sizes[0] if image.sizes.all() else np.array(open_image(image, 0)[1])
    width, height = np.ceil(size).astype(int).tolist()
    resized_size = compute_input_size(width, height, short_side, long_side)
    is_outside = image.boxes[:, 2:] > np.add(resized_size, 2)
    if is_outside.any() or min(resized_size) < 1:
        raise WorkbenchError(
            f"its boxes exceed the size of the resized image, {resized_size[0]} × "
            f"{resized_size[1]}. If SGB ran at another size, add min_size_test and max_size_test "
            f"to {INFO_FILE_NAME}"
        )
    boxes = image.boxes * np.tile(size / resized_size, 2)
    return replace(image, boxes=boxes.astype(np.float32))
