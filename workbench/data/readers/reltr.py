"""RelTR's format: the COCO detection files train.json, val.json and test.json, and rel.json."""

from pathlib import Path
from typing import NotRequired

from pydantic import with_config
from typing_extensions import TypedDict

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.files import read_json
from workbench.data.dataset import SPLITS, Dataset
from workbench.data.images.index import ImageIndex
from workbench.data.matching import normalize_id
from workbench.data.parsing.coco_categories import index_categories, merge_categories
from workbench.data.parsing.coco_schema import CocoInstancesFile, starts_with_background
from workbench.data.parsing.fields import (
    LENIENT_CONFIG,
    IdMapping,
    Triplet,
    add_error_context,
    get_annotated_size,
)
from workbench.data.readers.base import (
    READERS,
    DatasetDirectory,
    DatasetReader,
    ReadOptions,
)
from workbench.data.readers.image_sizes import correct_image_sizes
from workbench.data.readers.indexed import IndexedImage, build_graphs, collect_file_names
from workbench.data.vocabulary import Vocabulary

RELATIONS_FILE = "rel.json"
SELECTED_FILE_PRIORITY = 85
RelationsByImage = dict[str, list[Triplet]]


@with_config(LENIENT_CONFIG)
class RelTrRelationsFile(TypedDict):
    """The content of rel.json: the predicate names, and each split's relations by image id."""

    rel_categories: list[str]
    train: NotRequired[RelationsByImage]
    val: NotRequired[RelationsByImage]
    test: NotRequired[RelationsByImage]


@READERS.register_entry("reltr")
class RelTrReader(DatasetReader):
    """Reads RelTR's version of Visual Genome or Open Images."""

    priority = 30
    expected_files = "rel.json with train.json (RelTR)"

    def get_priority(self, directory: DatasetDirectory) -> int:
        """Rank a selected file before the formats that accept a JSON file of any name."""
        return SELECTED_FILE_PRIORITY if directory.selected_file else self.priority

    def detect_format(self, directory: DatasetDirectory) -> bool:
        """Return whether rel.json and a split's file are present, and include any selected file."""
        paths = list(_find_split_files(directory).values())
        relations_path = directory.find_entry(RELATIONS_FILE)
        if not paths or not relations_path:
            return False
        return directory.selected_file in (None, relations_path, *paths)

    def read_dataset(
        self, directory: DatasetDirectory, image_index: ImageIndex, options: ReadOptions
    ) -> Dataset:
        """Read every split. A relation indexes its image's annotations in file order."""
        relations_path = directory.require_entry(RELATIONS_FILE)
        paths = _find_split_files(directory)
        content = read_json(relations_path, RelTrRelationsFile)
        relations: dict[str, RelationsByImage] = {
            "train": content.get("train", {}),
            "val": content.get("val", {}),
            "test": content.get("test", {}),
        }
        files = {split: read_json(path, CocoInstancesFile) for split, path in paths.items()}
        classes_by_file = []
        for split, file in files.items():
            with add_error_context(paths[split]):
                used_ids = {annotation["category_id"] for annotation in file["annotations"]}
                classes_by_file.append(index_categories(file["categories"], used_ids))
        class_names, indices_by_file = merge_categories("category", classes_by_file)
        predicates = content["rel_categories"]
        first_predicate = 1 if starts_with_background(predicates) else 0
        with add_error_context(directory.path):
            vocabulary = Vocabulary.from_names(class_names, predicates[first_predicate:])

        images_by_split, stored = {}, {}
        for (split, file), class_indices in zip(files.items(), indices_by_file, strict=True):
            with add_error_context(f"{paths[split]} with {relations_path.name}"):
                if file["images"] and split not in content:
                    raise WorkbenchError(f"{relations_path.name} has no key {split}.")
                images = _convert_file(file, relations[split], class_indices, first_predicate)
                images_by_split[split] = images
                stored[split] = build_graphs(images, vocabulary, image_index, split)
        with add_error_context(directory.path):
            file_names = collect_file_names(images_by_split)
            dataset = Dataset(directory.name, vocabulary, stored, "RelTR", file_names=file_names)
        for split in SPLITS:
            if relations[split] and split not in paths:
                dataset = dataset.add_warning(
                    f"The {split} split is not read: {split}.json is absent."
                )
        return correct_image_sizes(dataset, options)


def _find_split_files(directory: DatasetDirectory) -> dict[str, Path]:
    return {split: path for split in SPLITS if (path := directory.find_entry(f"{split}.json"))}


def _convert_file(
    file: CocoInstancesFile,
    relations: RelationsByImage,
    class_indices: IdMapping[int],
    first_predicate: int,
) -> list[IndexedImage]:
    """Group one split's annotations by image, with class and predicate indices from 0."""
    image_ids = [normalize_id(image["id"]) for image in file["images"]]
    boxes = IdMapping[list[tuple[float, ...]]]("image", ((image_id, []) for image_id in image_ids))
    labels = IdMapping[list[int]]("image", ((image_id, []) for image_id in image_ids))
    for index, annotation in enumerate(file["annotations"]):
        x, y, width, height = annotation["bbox"]
        try:
            boxes[annotation["image_id"]].append((x, y, x + width, y + height))
            labels[annotation["image_id"]].append(class_indices[annotation["category_id"]] - 1)
        except KeyError as error:
            message = f"annotations > {index} refers to {error}, which is not listed."
            raise WorkbenchError(message) from None
    relations = {normalize_id(image_id): triplets for image_id, triplets in relations.items()}
    unknown_ids = [
        image_id for image_id, triplets in relations.items() if triplets and image_id not in boxes
    ]
    if unknown_ids:
        raise WorkbenchError(
            f"Images with relations are not listed: {format_list(unknown_ids, 5)}."
        )
    images = []
    for image_id, record in zip(image_ids, file["images"], strict=True):
        triplets = [
            (subject_index, object_index, predicate - first_predicate)
            for subject_index, object_index, predicate in relations.get(image_id, ())
        ]
        file_name = record.get("file_name") or image_id
        size = get_annotated_size(record)
        images.append(
            IndexedImage(image_id, file_name, size, boxes[image_id], labels[image_id], triplets)
        )
    return images
