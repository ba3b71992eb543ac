"""One JSON or HDF5 file for each image, with VG150's array names and separate name files."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NotRequired

import h5py
import numpy as np
from pydantic import with_config
from typing_extensions import TypedDict

from workbench.common import ragged
from workbench.common.errors import WorkbenchError, format_list
from workbench.common.files import read_json
from workbench.common.ragged import Array
from workbench.common.validation import parse_json_file, validate_schema
from workbench.data.dataset import Dataset
from workbench.data.diagnostics import Diagnostics
from workbench.data.images.index import ImageIndex, list_files
from workbench.data.matching import (
    infer_directory_split,
    normalize_name,
)
from workbench.data.parsing.arrays import stack_rows
from workbench.data.parsing.fields import (
    LENIENT_CONFIG,
    Box,
    Index,
    Length,
    add_error_context,
    get_annotated_size,
)
from workbench.data.parsing.hdf5_arrays import open_hdf5_arrays
from workbench.data.parsing.json_probes import has_json_key
from workbench.data.parsing.text_columns import TextColumn
from workbench.data.readers.base import (
    READERS,
    DatasetDirectory,
    DatasetReader,
    ReadOptions,
)
from workbench.data.readers.builder import (
    DANGLING_RELATIONS,
    INVERTED_BOXES,
    UNNAMED_BOXES,
    UNNAMED_RELATIONS,
    ImageRecord,
    NamedAnnotations,
    assemble_dataset,
)
from workbench.data.readers.image_sizes import correct_image_sizes

FORMAT_NAME = "file per image"
CLASS_FILE = "labels.json"
PREDICATE_FILE = "relationships.json"
NAME_FILES = CLASS_FILE, PREDICATE_FILE, "attributes.json"
BOXES_KEY = "boxes_1024"
BOX_SCALE = 1024  # The length of the image's longer side in `boxes_1024`.


@with_config(LENIENT_CONFIG)
class ImageAnnotation(TypedDict):
    """The content of one image's file."""

    image_name: NotRequired[str | None]  # "image-name" in the file.
    width: NotRequired[Length | None]
    height: NotRequired[Length | None]
    boxes_1024: list[Box]  # Center x, center y, width, height.
    labels: list[Index]
    relationships: list[tuple[Index, Index]]
    predicates: list[Index]


@dataclass
class NameFiles:
    """All files with one file name, such as labels.json, each of which maps names to indices."""

    file_name: str
    names_by_directory: dict[Path, dict[int, str]] = field(default_factory=dict)
    _resolved_names: dict[Path, dict[int, str]] = field(default_factory=dict)

    def add_file(self, path: Path) -> None:
        """Read a name file, and raise a WorkbenchError if it repeats an index."""
        index_by_name = read_json(path, dict[str, int])
        for index, count in Counter(index_by_name.values()).items():
            if count > 1:
                raise WorkbenchError(f"{path} assigns the index {index} to several names.")
        self.names_by_directory[path.parent] = {
            index: normalize_name(name) for name, index in index_by_name.items()
        }

    def list_names(self, indices: list[int], directory: Path) -> list[str]:
        """Return the result of `get_name` for each index, which is looked up once per directory."""
        names = self._resolved_names.setdefault(directory, {})
        for index in indices:
            if index not in names:
                names[index] = self.get_name(index, directory)
        return list(map(names.__getitem__, indices))

    def get_name(self, index: int, directory: Path) -> str:
        """Look `index` up in the nearest file at or above `directory`, or else in all files.

        Raises:
            WorkbenchError: The index has no name, or different names in different files.
        """
        for ancestor in directory, *directory.parents:
            if ancestor in self.names_by_directory:
                tables = [self.names_by_directory[ancestor]]
                break
        else:
            tables = list(self.names_by_directory.values())
        names = {table[index] for table in tables if index in table}
        if not names:
            raise WorkbenchError(f"No {self.file_name} has a name for the index {index}.")
        if len(names) > 1:
            raise WorkbenchError(
                f"The index {index} is {format_list(sorted(names))} in the {self.file_name} of "
                f"other directories. Copy the correct {self.file_name} to this file's directory."
            )
        return names.pop()


@READERS.register_entry("per_image")
class PerImageReader(DatasetReader):
    """Reads a directory tree with one annotation file for each image."""

    priority = 10
    expected_files = "a JSON file for each image"
    has_open_vocabulary = True

    def detect_format(self, directory: DatasetDirectory) -> bool:
        """Return whether the selected file, or a file at any depth, annotates one image."""
        selected_file = directory.selected_file
        if selected_file and not directory.is_file_selected(*NAME_FILES):
            return directory.is_file_selected("*.json") and has_json_key(selected_file, BOXES_KEY)
        paths = map(Path, list_files(directory.path, include_converted=False, suffixes={".json"}))
        return any(has_json_key(path, BOXES_KEY) for path in paths if not _is_name_file(path.name))

    def read_dataset(
        self, directory: DatasetDirectory, image_index: ImageIndex, options: ReadOptions
    ) -> Dataset:
        """Read each image once, from its JSON file if it has one. Directories give the splits."""
        diagnostics = Diagnostics()
        names_by_directory = _list_file_names(directory.path)
        classes = _read_name_files(names_by_directory, CLASS_FILE)
        predicates = _read_name_files(names_by_directory, PREDICATE_FILE)
        if (path := directory.selected_file) and not _is_name_file(path.name):
            names_by_directory = {path.parent: [path.name]}
        annotations_by_directory = {
            parent: dict(_read_annotations(parent, names, diagnostics))
            for parent, names in names_by_directory.items()
        }
        stem_counts = Counter(
            _remove_suffix(name) for names in annotations_by_directory.values() for name in names
        )
        collector = _AnnotationCollector(classes, predicates, diagnostics)
        for parent, annotations in annotations_by_directory.items():
            parts = parent.relative_to(directory.path).parts
            split = infer_directory_split(parts) or "train"
            for name, annotation in annotations.items():
                stem = _remove_suffix(name)
                relative_path = "/".join([*parts, stem])
                image_id = stem if stem_counts[stem] == 1 else relative_path
                file_name = annotation.get("image_name") or f"{relative_path}.jpg"
                try:
                    image = _locate_image(image_id, split, file_name, annotation, image_index)
                    collector.add_image(image, annotation, parent)
                except WorkbenchError as error:
                    raise WorkbenchError(f"{parent / name}: {error}") from None
        with add_error_context(directory.selected_file or directory.path):
            return correct_image_sizes(collector.build_dataset(directory.name), options)


def _list_file_names(directory: Path) -> dict[Path, list[str]]:
    """Return the JSON and HDF5 files by directory, as strings, since there may be very many."""
    names_by_parent = defaultdict(list)
    for path in list_files(directory, include_converted=False, suffixes={".json", ".h5"}):
        parent, _, name = path.rpartition(os.sep)
        names_by_parent[parent].append(name)
    return {Path(parent): names for parent, names in names_by_parent.items()}


def _is_name_file(file_name: str) -> bool:
    return file_name.lower() in NAME_FILES


def _remove_suffix(file_name: str) -> str:
    return file_name.rpartition(".")[0]


def _read_name_files(names_by_directory: dict[Path, list[str]], file_name: str) -> NameFiles:
    name_files = NameFiles(file_name)
    for parent, names in names_by_directory.items():
        for name in names:
            if name.lower() == file_name:
                name_files.add_file(parent / name)
    return name_files


def _read_annotations(
    parent: Path, file_names: list[str], diagnostics: Diagnostics
) -> Iterator[tuple[str, ImageAnnotation]]:
    """Yield each annotation of one directory, with its file name."""
    hdf5_names = [name for name in file_names if name.lower().endswith(".h5")]
    json_names = [
        name for name in file_names if name.lower().endswith(".json") and not _is_name_file(name)
    ]
    has_annotations = any(has_json_key(parent / name, BOXES_KEY) for name in json_names)
    prefix = os.path.join(parent, "")
    for name in json_names if has_annotations else ():
        content = parse_json_file(prefix + name)
        items = content.items() if isinstance(content, dict) else ()
        record = {key.lower().replace("-", "_"): value for key, value in items}
        if BOXES_KEY in record or "image_name" in record:
            yield name, validate_schema(prefix + name, record, ImageAnnotation)
        else:
            diagnostics.add_note("JSON files without image annotations, skipped", name)
    json_stems = set(map(_remove_suffix, json_names))
    for name in hdf5_names:
        if _remove_suffix(name) in json_stems:
            continue
        path = parent / name
        if (has_annotations or h5py.is_hdf5(path)) and (arrays := _read_hdf5(path)):
            yield name, validate_schema(path, arrays, ImageAnnotation)


def _read_hdf5(path: Path) -> dict[str, Any] | None:
    """Return the annotation's arrays as lists, or None if the file is not an annotation."""
    with open_hdf5_arrays(path, "HDF5") as arrays:
        if BOXES_KEY not in arrays:
            return None
        return {
            BOXES_KEY: arrays.read_numbers(BOXES_KEY, 4).tolist(),
            "labels": arrays.read_integers("labels").tolist(),
            "relationships": arrays.read_integers("relationships", 2).tolist(),
            "predicates": arrays.read_integers("predicates").tolist(),
        }


def _locate_image(
    image_id: str, split: str, file_name: str, annotation: ImageAnnotation, image_index: ImageIndex
) -> ImageRecord:
    """Find the image file, and read the size from it if the annotation has none."""
    size = get_annotated_size(annotation)
    file = image_index.find_image(file_name, split, size if all(size) else None)
    if not all(size):
        if file is None:
            raise WorkbenchError(
                "The file has no width and height, and its image was not found. Pass --images."
            )
        size = file.get_size(file.read_header())
    return ImageRecord(image_id, split, size, file, file_name)


class _AnnotationCollector:
    """Concatenates the files' lists, and converts them all at once."""

    def __init__(self, classes: NameFiles, predicates: NameFiles, diagnostics: Diagnostics) -> None:
        self._classes = classes
        self._predicates = predicates
        self._diagnostics = diagnostics
        self._images: list[ImageRecord] = []
        self._annotations: list[ImageAnnotation] = []
        self._class_names: list[str] = []
        self._predicate_names: list[str] = []

    def add_image(self, image: ImageRecord, annotation: ImageAnnotation, directory: Path) -> None:
        """Validate the annotation of a file in `directory`, and look up its names."""
        boxes, labels = annotation["boxes_1024"], annotation["labels"]
        pairs, predicates = annotation["relationships"], annotation["predicates"]
        if len(boxes) != len(labels) or len(pairs) != len(predicates):
            raise WorkbenchError(
                f"The file has {len(boxes)} boxes for {len(labels)} labels, and {len(pairs)} "
                f"relationships for {len(predicates)} predicates."
            )
        if max(chain.from_iterable(pairs), default=-1) >= len(boxes):
            raise WorkbenchError(
                f"The relationship {list(max(pairs, key=max))} is out of range for {len(boxes)} "
                "boxes."
            )
        self._class_names += self._classes.list_names(labels, directory)
        self._predicate_names += self._predicates.list_names(predicates, directory)
        self._images.append(image)
        self._annotations.append(annotation)

    def build_dataset(self, name: str) -> Dataset:
        """Convert the boxes to corners in pixels, and drop the invalid records."""
        box_lists = [annotation["boxes_1024"] for annotation in self._annotations]
        pair_lists = [annotation["relationships"] for annotation in self._annotations]
        box_counts = np.array(list(map(len, box_lists)), int)
        image_indices = ragged.compute_group_indices(box_counts)
        pair_image_indices = ragged.compute_group_indices(np.array(list(map(len, pair_lists)), int))
        centers, sizes = np.hsplit(stack_rows(chain.from_iterable(box_lists), float, 4), 2)
        scales = np.array([max(image.size) / BOX_SCALE for image in self._images])
        boxes = scales[image_indices, None] * np.hstack([centers - sizes / 2, centers + sizes / 2])
        pairs = stack_rows(chain.from_iterable(pair_lists), int, 2)
        pairs += ragged.compute_offsets(box_counts)[pair_image_indices, None]
        class_names = TextColumn.from_cells(self._class_names)
        predicate_names = TextColumn.from_cells(self._predicate_names)

        is_box = class_names.test_values()
        self._count_dropped(UNNAMED_BOXES, image_indices[~is_box])
        is_inverted = is_box & ((sizes[:, 0] < 0) | (sizes[:, 1] < 0))
        self._count_dropped(INVERTED_BOXES, image_indices[is_inverted])
        is_box &= ~is_inverted
        is_relation = is_box[pairs[:, 0]] & is_box[pairs[:, 1]]
        self._count_dropped(DANGLING_RELATIONS, pair_image_indices[~is_relation])
        is_unnamed = is_relation & ~predicate_names.test_values()
        self._count_dropped(UNNAMED_RELATIONS, pair_image_indices[is_unnamed])
        is_relation &= ~is_unnamed

        class_names = class_names.select_rows(is_box)
        annotations = NamedAnnotations(
            box_image_indices=image_indices[is_box],
            boxes=boxes[is_box],
            class_names=class_names,
            class_name_counts=class_names.count_values(),
            pairs=(is_box.cumsum() - 1)[pairs[is_relation]],
            predicate_names=predicate_names.select_rows(is_relation),
        )
        return assemble_dataset(name, FORMAT_NAME, self._images, annotations, self._diagnostics)

    def _count_dropped(self, message: str, image_indices: Array) -> None:
        cases = [f"image {self._images[index].id}" for index in image_indices]
        self._diagnostics.add_cases(message, cases)
