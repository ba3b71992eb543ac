"""The GQA-200 format of Dong et al. 2022: `GQA_200_<split>.json` and GQA_200_ID_Info.json."""

from dataclasses import replace
from pathlib import Path
from typing import NotRequired

import numpy as np
from pydantic import with_config
from typing_extensions import TypedDict

from workbench.common.errors import WorkbenchError
from workbench.common.files import read_json
from workbench.data.dataset import SPLITS, Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.images.index import ImageIndex
from workbench.data.matching import get_stem, infer_split
from workbench.data.parsing.coco_schema import starts_with_background
from workbench.data.parsing.fields import (
    LENIENT_CONFIG,
    Box,
    Index,
    Length,
    Triplet,
    add_error_context,
    get_annotated_size,
)
from workbench.data.readers.base import (
    READERS,
    DatasetDirectory,
    DatasetReader,
    ReadOptions,
    assign_split_file,
)
from workbench.data.readers.image_sizes import correct_image_sizes
from workbench.data.readers.indexed import (
    IndexedImage,
    build_graphs,
    check_parallel_lists,
    collect_file_names,
)
from workbench.data.vocabulary import Vocabulary

FILE_PATTERN = "gqa_200_*.json"
NAMES_FILE = "gqa_200_id_info.json"
STANDARD_NAME_COUNTS = 201, 101  # Classes and predicates, with the background.
SKIPPED_TEST_INDEX = 5579  # The authors' loader skips this entry of the test file.


@with_config(LENIENT_CONFIG)
class Gqa200Names(TypedDict):
    """The class and predicate names, with the background at index 0."""

    ind_to_classes: list[str]
    ind_to_predicates: list[str]


class Gqa200Size(TypedDict):
    """An image's size in pixels."""

    width: NotRequired[Length | None]
    height: NotRequired[Length | None]


@with_config(LENIENT_CONFIG)
class Gqa200File(TypedDict):
    """One split, as parallel lists with one entry per image."""

    filenames_all: list[str]
    img_info_all: list[Gqa200Size]
    gt_boxes_all: list[list[Box]]  # x1, y1, x2, y2 in pixels.
    gt_classes_all: list[list[Index]]
    relationships_all: list[list[Triplet]]


@READERS.register_entry("gqa200")
class Gqa200Reader(DatasetReader):
    """Reads GQA with its 200 most frequent classes and 100 most frequent predicates."""

    priority = 85  # Before GQA, whose original files may be in the same directory.
    expected_files = "GQA_200_Train.json (GQA-200)"

    def detect_format(self, directory: DatasetDirectory) -> bool:
        """Return whether a split's file is present, and any selected file belongs to the format."""
        paths = _find_split_files(directory)
        return bool(paths) and (
            directory.selected_file in (None, *paths) or directory.is_file_selected(NAMES_FILE)
        )

    def read_dataset(
        self, directory: DatasetDirectory, image_index: ImageIndex, options: ReadOptions
    ) -> Dataset:
        """Read every split, and clip the boxes to their images, as the authors' loader does."""
        vocabulary = _read_vocabulary(directory.require_entry(NAMES_FILE))
        paths: dict[str, Path] = {}
        for path in _find_split_files(directory):
            assign_split_file(paths, infer_split(path.stem) or "train", path)
        images_by_split = {split: _read_images(paths[split]) for split in SPLITS if split in paths}
        notes = []
        test_images = images_by_split.get("test", [])
        is_standard = (len(vocabulary.classes), len(vocabulary.predicates)) == STANDARD_NAME_COUNTS
        if is_standard and len(test_images) > SKIPPED_TEST_INDEX:
            notes.append(
                f"Image {test_images.pop(SKIPPED_TEST_INDEX).image_id}, entry "
                f"{SKIPPED_TEST_INDEX:,} of {paths['test'].name}, is skipped, as in the "
                "benchmark's own loader."
            )
        stored = {}
        for split, images in images_by_split.items():
            with add_error_context(paths[split]):
                stored[split] = build_graphs(
                    images, vocabulary, image_index, split, first_label=1, first_predicate=1
                )
        with add_error_context(directory.path):
            dataset = Dataset(
                directory.name,
                vocabulary,
                stored,
                "GQA-200",
                notes=tuple(notes),
                file_names=collect_file_names(images_by_split),
            )
        clipped = {split: _clip_boxes(graphs) for split, graphs in stored.items()}
        return correct_image_sizes(replace(dataset, stored=clipped), options)


def _find_split_files(directory: DatasetDirectory) -> list[Path]:
    return [path for path in directory.find_entries(FILE_PATTERN) if infer_split(path.stem)]


def _read_vocabulary(path: Path) -> Vocabulary:
    content = read_json(path, Gqa200Names)
    classes, predicates = content["ind_to_classes"], content["ind_to_predicates"]
    with add_error_context(path):
        for key, names in ("ind_to_classes", classes), ("ind_to_predicates", predicates):
            if not starts_with_background(names):
                raise WorkbenchError(f"{key} must start with __background__; got {names[:1]}.")
        return Vocabulary.from_names(classes[1:], predicates[1:])


def _read_images(path: Path) -> list[IndexedImage]:
    content = read_json(path, Gqa200File)
    with add_error_context(path):
        check_parallel_lists("The file", content)
    file_names = content["filenames_all"]
    return list(
        map(
            IndexedImage,
            map(get_stem, file_names),
            file_names,
            map(get_annotated_size, content["img_info_all"]),
            content["gt_boxes_all"],
            content["gt_classes_all"],
            content["relationships_all"],
        )
    )


def _clip_boxes(graphs: SceneGraphs) -> SceneGraphs:
    """Clip each box to the last pixel of its image, where the image's size is known."""
    limits = np.where(graphs.sizes >= 1, graphs.sizes - 1, np.inf)
    box_limits = np.tile(limits, 2).repeat(graphs.box_counts, axis=0)
    return replace(graphs, boxes=np.minimum(np.maximum(graphs.boxes, 0), box_limits))
