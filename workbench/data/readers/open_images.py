"""Open Images as scene graph papers use it: PySGG's `vrd-<split>-anno.json` files."""

from collections import Counter
from pathlib import Path

from pydantic import with_config
from typing_extensions import TypedDict

from workbench.common.files import read_json
from workbench.data.dataset import SPLITS, Dataset
from workbench.data.images.index import ImageIndex
from workbench.data.matching import get_stem, infer_split, normalize_id
from workbench.data.parsing.fields import (
    LENIENT_CONFIG,
    Box,
    Index,
    Length,
    Triplet,
    add_error_context,
)
from workbench.data.readers.base import (
    READERS,
    DatasetDirectory,
    DatasetReader,
    ReadOptions,
    assign_split_file,
)
from workbench.data.readers.image_sizes import correct_image_sizes
from workbench.data.readers.indexed import IndexedImage, build_graphs
from workbench.data.vocabulary import Vocabulary, remove_background

ANNOTATION_PATTERN = "vrd-*-anno.json"
ANNOTATION_DIRECTORY = "annotations"  # The download has it beside images/.
CATEGORIES_FILE = "categories_dict.json"


@with_config(LENIENT_CONFIG)
class OpenImagesCategories(TypedDict):
    """The class and predicate names, which the annotations index from 0."""

    obj: list[str]
    rel: list[str]


@with_config(LENIENT_CONFIG)
class OpenImagesRecord(TypedDict):
    """One image."""

    img_fn: str  # The file name, without its extension.
    img_size: tuple[Length, Length]  # Width and height.
    bbox: list[Box]  # x1, y1, x2, y2 in pixels.
    det_labels: list[Index]
    rel: list[Triplet]


@READERS.register_entry("open_images")
class OpenImagesReader(DatasetReader):
    """Reads the subset of Open Images V6 or V4 that Li et al. 2021 prepared."""

    priority = 95
    expected_files = "vrd-train-anno.json (Open Images)"

    def detect_format(self, directory: DatasetDirectory) -> bool:
        """Return whether a split's file is present, and any selected file belongs to the format."""
        if directory.selected_file and not directory.is_file_selected(
            ANNOTATION_PATTERN, CATEGORIES_FILE
        ):
            return False
        return _find_annotation_directory(directory).find_entry(ANNOTATION_PATTERN) is not None

    def read_dataset(
        self, directory: DatasetDirectory, image_index: ImageIndex, options: ReadOptions
    ) -> Dataset:
        """Read every split, with the full vocabulary of categories_dict.json."""
        annotation_directory = _find_annotation_directory(directory)
        categories_path = annotation_directory.require_entry(CATEGORIES_FILE)
        categories = read_json(categories_path, OpenImagesCategories)
        with add_error_context(categories_path):
            vocabulary = Vocabulary.from_names(
                _number_repeated_names(categories["obj"]), _number_repeated_names(categories["rel"])
            )
        paths: dict[str, Path] = {}
        for path in annotation_directory.find_entries(ANNOTATION_PATTERN):
            assign_split_file(paths, infer_split(path.stem) or "train", path)
        stored = {}
        for split in filter(paths.__contains__, SPLITS):
            images = list(map(_convert_record, read_json(paths[split], list[OpenImagesRecord])))
            with add_error_context(paths[split]):
                stored[split] = build_graphs(
                    images,
                    vocabulary,
                    image_index,
                    split,
                    first_label=len(categories["obj"]) + 1 - len(vocabulary.classes),
                    first_predicate=len(categories["rel"]) + 1 - len(vocabulary.predicates),
                )
        is_subdirectory = directory.name.lower() == ANNOTATION_DIRECTORY
        name = directory.path.parent.name if is_subdirectory else directory.name
        with add_error_context(annotation_directory.path):
            return correct_image_sizes(Dataset(name, vocabulary, stored, "Open Images"), options)


def _find_annotation_directory(directory: DatasetDirectory) -> DatasetDirectory:
    if directory.selected_file or directory.find_entry(ANNOTATION_PATTERN):
        return directory
    subdirectory = directory.find_entry(ANNOTATION_DIRECTORY)
    return DatasetDirectory(subdirectory) if subdirectory and subdirectory.is_dir() else directory


def _number_repeated_names(names: list[str]) -> list[str]:
    """Append its index to each repeated name, since two Open Images codes may share a name."""
    counts = Counter(names)
    numbered = [
        f"{name} ({index})" if counts[name] > 1 else name for index, name in enumerate(names)
    ]
    return list(remove_background(numbered))


def _convert_record(record: OpenImagesRecord) -> IndexedImage:
    file_name = record["img_fn"]
    return IndexedImage(
        normalize_id(get_stem(file_name)),
        file_name,
        record["img_size"],
        record["bbox"],
        record["det_labels"],
        record["rel"],
    )
