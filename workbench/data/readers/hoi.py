"""Human-object interaction (HOI) pair files: `instances_*.json` of V-COCO and HICO-DET."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, count, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, NotRequired

import numpy as np
from pydantic import with_config
from typing_extensions import TypedDict

from workbench.common.errors import WorkbenchError
from workbench.common.files import read_json
from workbench.common.validation import validate_schema
from workbench.data.dataset import SPLITS, Dataset
from workbench.data.images.index import ImageIndex
from workbench.data.matching import get_stem, infer_split, normalize_id
from workbench.data.parsing.fields import (
    LENIENT_CONFIG,
    Box,
    Index,
    Length,
    add_error_context,
)
from workbench.data.parsing.json_probes import has_json_key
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
from workbench.data.vocabulary import BACKGROUND, Vocabulary, normalize_spelling

TRAINVAL = "trainval"


class VcocoImage(TypedDict):
    """One V-COCO image, as parallel lists with one entry per human-object pair."""

    file_name: str
    boxes_h: list[Box]
    boxes_o: list[Box]
    actions: list[Index]
    objects: list[Index]


@with_config(LENIENT_CONFIG)
class VcocoFile(TypedDict):
    """One split of V-COCO."""

    annotations: list[VcocoImage]
    classes: list[str]  # The action names.
    objects: list[str]
    images: NotRequired[list[str]]  # The COCO ids.


class HicoImage(TypedDict):
    """One HICO-DET image, as parallel lists with one entry per human-object pair."""

    boxes_h: list[Box]
    boxes_o: list[Box]
    object: list[Index]
    verb: list[Index]


@with_config(LENIENT_CONFIG)
class HicoFile(TypedDict):
    """One split of HICO-DET."""

    annotation: list[HicoImage]
    filenames: list[str]
    size: list[tuple[Length, Length]]
    verbs: list[str]
    objects: list[str]


class _PairFile(NamedTuple):
    """One split, with the labels and coordinates of its file."""

    vocabulary: Vocabulary
    images: list[IndexedImage]
    first_label: int  # 1 if the file's list of objects starts with the background.
    first_pixel: int  # 1 in HICO-DET, whose coordinates are inclusive pixel indices from 1.


@READERS.register_entry("hoi")
class HoiReader(DatasetReader):
    """Reads human-object pairs as relations whose subject is a person."""

    priority = 20
    expected_files = "instances_*.json (HOI pairs)"

    def detect_format(self, directory: DatasetDirectory) -> bool:
        """Return whether the selected file, or an instances_*.json, lists HOI pairs."""
        return bool(_find_pair_files(directory))

    def read_dataset(
        self, directory: DatasetDirectory, image_index: ImageIndex, options: ReadOptions
    ) -> Dataset:
        """Read every split. An object is a distinct class and box in one image, in either role."""
        paths = _assign_splits(directory)
        files = {split: _read_file(path) for split, path in paths.items()}
        images_by_split = {split: file.images for split, file in files.items()}
        first_split = next(iter(paths))
        vocabulary = files[first_split].vocabulary
        if "train" in paths and TRAINVAL in paths["train"].stem.lower():
            validation_ids = {image.image_id for image in images_by_split.get("val", ())}
            images_by_split["train"] = [
                image for image in images_by_split["train"] if image.image_id not in validation_ids
            ]
        stored = {}
        for split, images in images_by_split.items():
            with add_error_context(paths[split]):
                _check_same_names(files[split].vocabulary, vocabulary, paths[first_split])
                graphs = build_graphs(
                    images,
                    vocabulary,
                    image_index,
                    split,
                    files[split].first_label,
                    merges_equal_boxes=True,
                )
                offsets = files[split].first_pixel * np.array([1, 1, 0, 0], np.float32)
                stored[split] = replace(graphs, boxes=graphs.boxes - offsets)
        with add_error_context(directory.path):
            file_names = collect_file_names(images_by_split)
            dataset = Dataset(
                directory.name, vocabulary, stored, "HOI pairs", file_names=file_names
            )
        return correct_image_sizes(dataset, options)


def _find_pair_files(directory: DatasetDirectory) -> list[Path]:
    """Return the selected file or the first pair file, with the files that share its name prefix.

    Their content is not checked here, so that a corrupt split is an error and is not skipped.
    """
    paths = directory.find_entries("instances_*.json")
    candidates = paths
    if directory.selected_file:
        candidates = [directory.selected_file] if directory.is_file_selected("*.json") else []
    for candidate in candidates:
        if has_json_key(candidate, "boxes_?h"):
            prefix = _get_name_prefix(candidate)
            siblings = [path for path in paths if _get_name_prefix(path) == prefix]
            return siblings if candidate in siblings else [candidate]
    return []


def _get_name_prefix(path: Path) -> str:
    """Return the file name without its split: "instances_vcoco" for instances_vcoco_val.json."""
    return path.name.lower().rpartition("_")[0]


def _assign_splits(directory: DatasetDirectory) -> dict[str, Path]:
    """Return each split's file. trainval is read only if it is selected or train is absent."""
    paths: dict[str, Path] = {}
    for path in _find_pair_files(directory):
        split = TRAINVAL if TRAINVAL in path.stem.lower() else infer_split(path.stem) or "train"
        if split not in paths or paths[split] != directory.selected_file:
            assign_split_file(paths, split, path)
    if TRAINVAL in paths:
        is_selected = paths[TRAINVAL] == directory.selected_file
        if is_selected or "train" not in paths:
            paths["train"] = paths[TRAINVAL]
        if is_selected:
            paths.pop("val", None)
    return {split: paths[split] for split in SPLITS if split in paths}


def _check_same_names(vocabulary: Vocabulary, expected: Vocabulary, expected_path: Path) -> None:
    """Raise a WorkbenchError unless two splits list the same names, in any spelling."""
    name_pairs = chain(
        zip_longest(vocabulary.classes, expected.classes, fillvalue=""),
        zip_longest(vocabulary.predicates, expected.predicates, fillvalue=""),
    )
    for name, expected_name in name_pairs:
        if normalize_spelling(name) != normalize_spelling(expected_name):
            raise WorkbenchError(
                f"Its lists of names differ from those of {expected_path.name}, which has "
                f"{expected_name!r} in place of {name!r}."
            )


def _read_file(path: Path) -> _PairFile:
    content = read_json(path, dict[str, Any])
    if any(key.lower() == "verbs" for key in content):
        hico_file = validate_schema(path, content, HicoFile)
        with add_error_context(path):
            return _convert_hico(hico_file)
    vcoco_file = validate_schema(path, content, VcocoFile)
    with add_error_context(path):
        return _convert_vcoco(vcoco_file)


def _convert_vcoco(file: VcocoFile) -> _PairFile:
    records = file["annotations"]
    image_ids = file.get("images") or [get_stem(record["file_name"]) for record in records]
    check_parallel_lists("The file", {"annotations": records, "images": image_ids})
    classes = file["objects"]
    first_class = 1 if classes and normalize_spelling(classes[0]) == BACKGROUND else 0
    vocabulary = Vocabulary.from_names(classes[first_class:], file["classes"])
    person_label = _find_person_label(vocabulary) + first_class
    images = []
    for image_id, record in zip(image_ids, records, strict=True):
        columns = {
            "boxes_h": record["boxes_h"],
            "boxes_o": record["boxes_o"],
            "objects": record["objects"],
            "actions": record["actions"],
        }
        images.append(_convert_pairs(image_id, record["file_name"], (0, 0), columns, person_label))
    return _PairFile(vocabulary, images, first_label=first_class, first_pixel=0)


def _convert_hico(file: HicoFile) -> _PairFile:
    records, file_names, sizes = file["annotation"], file["filenames"], file["size"]
    check_parallel_lists(
        "The file", {"annotation": records, "filenames": file_names, "size": sizes}
    )
    vocabulary = Vocabulary.from_names(file["objects"], file["verbs"])
    person_label = _find_person_label(vocabulary)
    images = []
    for record, file_name, size in zip(records, file_names, sizes, strict=True):
        columns = {
            "boxes_h": record["boxes_h"],
            "boxes_o": record["boxes_o"],
            "object": record["object"],
            "verb": record["verb"],
        }
        images.append(_convert_pairs(get_stem(file_name), file_name, size, columns, person_label))
    return _PairFile(vocabulary, images, first_label=0, first_pixel=1)


def _find_person_label(vocabulary: Vocabulary) -> int:
    names = [normalize_spelling(name) for name in vocabulary.classes[1:]]
    if "person" not in names:
        raise WorkbenchError("`objects` lacks the class person, which every subject has.")
    return names.index("person")


def _convert_pairs(
    image_id: str,
    file_name: str,
    size: tuple[float, float],
    columns: Mapping[str, Any],
    person_label: int,
) -> IndexedImage:
    """Convert lists of person boxes, object boxes, labels and predicates, without merging boxes."""
    check_parallel_lists(f"Image {file_name}", columns)
    person_boxes, object_boxes, object_labels, predicates = columns.values()
    boxes = person_boxes * 2
    boxes[::2], boxes[1::2] = person_boxes, object_boxes
    labels = [person_label] * len(boxes)
    labels[1::2] = object_labels
    relations = list(zip(count(0, 2), count(1, 2), predicates, strict=False))
    return IndexedImage(normalize_id(image_id), file_name, size, boxes, labels, relations)
