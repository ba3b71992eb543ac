"""The Stanford VRD format: objects.json, predicates.json and `annotations_<split>.json`."""

from itertools import chain
from operator import itemgetter
from pathlib import Path, PurePosixPath
from typing import Annotated

import numpy as np
from pydantic import Field, with_config
from typing_extensions import TypedDict

from workbench.common import ragged
from workbench.common.errors import WorkbenchError
from workbench.common.files import read_json
from workbench.data.dataset import SPLITS, Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.images.index import ImageIndex
from workbench.data.matching import (
    SPLIT_PATTERNS,
)
from workbench.data.parsing.arrays import stack_rows
from workbench.data.parsing.fields import (
    LENIENT_CONFIG,
    MAX_STRING_LENGTH,
    Box,
    add_error_context,
)
from workbench.data.readers.base import (
    READERS,
    DatasetDirectory,
    DatasetReader,
    ReadOptions,
)
from workbench.data.readers.image_sizes import correct_image_sizes
from workbench.data.vocabulary import Vocabulary

CLASS_FILE = "objects.json"
PREDICATE_FILE = "predicates.json"
Integer = Annotated[int, Field(gt=-(1 << 63), lt=1 << 63)]
Name = Annotated[str, Field(coerce_numbers_to_str=True, max_length=MAX_STRING_LENGTH)]


class VrdObject(TypedDict):
    """A subject or an object. `category` indexes objects.json from 0."""

    category: Integer
    bbox: Box  # ymin, ymax, xmin, xmax in pixels.


@with_config(LENIENT_CONFIG)
class VrdRelation(TypedDict):
    """A relation. `predicate` indexes predicates.json from 0."""

    subject: VrdObject
    object: VrdObject
    predicate: Integer


@READERS.register_entry("vrd")
class VrdReader(DatasetReader):
    """Reads the Visual Relationship Detection (VRD) dataset's files."""

    priority = 90
    expected_files = "annotations_train.json (VRD)"

    def detect_format(self, directory: DatasetDirectory) -> bool:
        """Return whether a split's file is present, and any selected file belongs to the format."""
        paths = _find_annotation_files(directory).values()
        return bool(paths) and (
            directory.selected_file in (None, *paths)
            or directory.is_file_selected(CLASS_FILE, PREDICATE_FILE)
        )

    def read_dataset(
        self, directory: DatasetDirectory, image_index: ImageIndex, options: ReadOptions
    ) -> Dataset:
        """Read every split. An object is a distinct class and box in one image."""
        classes = read_json(directory.require_entry(CLASS_FILE), list[Name])
        predicates = read_json(directory.require_entry(PREDICATE_FILE), list[Name])
        with add_error_context(directory.path):
            vocabulary = Vocabulary.from_names(classes, predicates)
        stored = {}
        for split, path in _find_annotation_files(directory).items():
            content = read_json(path, dict[str, list[VrdRelation] | None])
            with add_error_context(path):
                stored[split] = _build_graphs(
                    content, len(classes), len(predicates), image_index, split
                )
        with add_error_context(directory.path):
            return correct_image_sizes(Dataset(directory.name, vocabulary, stored, "VRD"), options)


def _find_annotation_files(directory: DatasetDirectory) -> dict[str, Path]:
    paths = {}
    for split in SPLITS:
        names = [f"annotations_{alias}.json" for alias in SPLIT_PATTERNS[split].split("|")]
        if path := directory.find_entry(*names):
            paths[split] = path
    return paths


def _build_graphs(
    relations_by_file_name: dict[str, list[VrdRelation] | None],
    class_count: int,
    predicate_count: int,
    image_index: ImageIndex,
    split: str,
) -> SceneGraphs:
    file_names = list(relations_by_file_name)
    record_lists = [records or [] for records in relations_by_file_name.values()]
    records = list(chain.from_iterable(record_lists))
    relation_counts = np.array(list(map(len, record_lists)), int)
    relation_image_indices = ragged.compute_group_indices(relation_counts)
    instances = list(chain.from_iterable(map(itemgetter("subject", "object"), records)))
    categories = np.fromiter(map(itemgetter("category"), instances), int)
    predicates = np.fromiter(map(itemgetter("predicate"), records), int)
    values = np.column_stack([categories.reshape(-1, 2), predicates])
    counts = class_count, class_count, predicate_count
    for row, column in np.argwhere((values < 0) | (values >= counts)):
        relation_index = ragged.compute_indices_within_groups(relation_image_indices)[row]
        raise WorkbenchError(
            f"Relation {relation_index} of {file_names[relation_image_indices[row]]} has the "
            f"{'predicate' if column == 2 else 'category'} {values[row, column]}, but the valid "
            f"indices are 0 to {counts[column] - 1}."
        )
    top, bottom, left, right = stack_rows(map(itemgetter("bbox"), instances), float, 4).T
    image_indices = relation_image_indices.repeat(2)
    box_rows, box_indices = ragged.index_distinct_rows(
        image_indices, categories, left, top, right, bottom
    )
    return SceneGraphs.from_arrays(
        ids=[PurePosixPath(file_name).stem for file_name in file_names],
        box_counts=np.bincount(image_indices[box_rows], minlength=len(file_names)),
        boxes=np.column_stack([left, top, right, bottom]).take(box_rows, 0),
        labels=categories[box_rows] + 1,
        relations=np.column_stack([box_indices.reshape(-1, 2), predicates + 1]),
        images=[image_index.find_image(file_name, split) for file_name in file_names],
    )
