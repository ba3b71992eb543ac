"""The COCO-SG format: COCO files that also have `rel_categories` and `rel_annotations`."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.files import read_json
from workbench.common.ragged import sort_by_group
from workbench.data.dataset import SPLITS, Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.images.index import ImageIndex
from workbench.data.matching import infer_split, normalize_id
from workbench.data.parsing.arrays import stack_rows
from workbench.data.parsing.coco_categories import index_categories, merge_categories
from workbench.data.parsing.coco_schema import (
    CocoRelation,
    CocoSceneGraphAnnotation,
    CocoSceneGraphFile,
)
from workbench.data.parsing.fields import (
    IdMapping,
    add_error_context,
    get_annotated_size,
)
from workbench.data.parsing.json_probes import has_json_key
from workbench.data.readers.base import (
    FALLBACK_PRIORITY,
    READERS,
    DatasetDirectory,
    DatasetReader,
    ReadOptions,
    assign_split_file,
)
from workbench.data.readers.image_sizes import correct_image_sizes
from workbench.data.vocabulary import Vocabulary

SELECTED_FILE_PRIORITY = 1000


@READERS.register_entry("coco_sg")
class CocoSceneGraphReader(DatasetReader):
    """Reads one COCO-SG file for each split."""

    priority = 80
    expected_files = "train/_annotations.coco.json (COCO-SG)"

    def get_priority(self, directory: DatasetDirectory) -> int:
        """Rank a selected file by its content, since it may have another format's file name."""
        if directory.selected_file is None:
            return self.priority
        if is_scene_graph_file_selected(directory):
            return SELECTED_FILE_PRIORITY
        return FALLBACK_PRIORITY

    def detect_format(self, directory: DatasetDirectory) -> bool:
        """Return whether any JSON file is selected, or the directory has COCO-SG files."""
        return bool(_find_annotation_files(directory))

    def read_dataset(
        self, directory: DatasetDirectory, image_index: ImageIndex, options: ReadOptions
    ) -> Dataset:
        """Read every split, and merge their categories by name."""
        paths = _find_annotation_files(directory)
        files = {split: read_json(path, CocoSceneGraphFile) for split, path in paths.items()}
        # Splits are exported separately, and may use different ids for one name.
        classes_by_file, predicates_by_file = [], []
        for split, file in files.items():
            class_ids = {annotation["category_id"] for annotation in file["annotations"]}
            predicate_ids = {relation["predicate_id"] for relation in file["rel_annotations"]}
            with add_error_context(paths[split]):
                classes_by_file.append(index_categories(file["categories"], class_ids))
                predicates_by_file.append(index_categories(file["rel_categories"], predicate_ids))
        class_names, class_indices = merge_categories("category", classes_by_file)
        predicate_names, predicate_indices = merge_categories("predicate", predicates_by_file)

        stored = {}
        for position, (split, file) in enumerate(files.items()):
            with add_error_context(paths[split]):
                stored[split] = _build_graphs(
                    file, class_indices[position], predicate_indices[position], image_index, split
                )
        first_path = next(iter(paths.values()))
        is_split_directory = infer_split(directory.name) and first_path.parent == directory.path
        name = directory.path.parent.name if is_split_directory else directory.name
        file_names = {
            (split, image["id"]): file_name
            for split, file in files.items()
            for image in file["images"]
            if (file_name := image.get("file_name"))
        }
        with add_error_context(first_path):
            vocabulary = Vocabulary.from_names(class_names, predicate_names)
        dataset = Dataset(name, vocabulary, stored, "COCO-SG", file_names=file_names)
        return correct_image_sizes(_normalize_ids(dataset), options)


def is_scene_graph_file_selected(directory: DatasetDirectory) -> bool:
    """Return whether the selected file is a JSON file with `rel_annotations`."""
    path = directory.selected_file
    return path is not None and directory.is_file_selected("*.json") and _has_relations(path)


def _has_relations(path: Path) -> bool:
    return has_json_key(path, "rel_?annotations")


def _find_annotation_files(directory: DatasetDirectory) -> dict[str, Path]:
    """Return by split the selected file, or else those of the directory and its subdirectories."""
    if selected_file := directory.selected_file:
        top_level_paths = [selected_file] if selected_file.suffix.lower() == ".json" else []
    else:
        top_level_paths = _find_top_level_files(directory)
    candidates = [
        (infer_split(path.stem) or infer_split(directory.name) or "train", path)
        for path in top_level_paths
    ]
    if not selected_file:
        for entry in directory.entries:
            if (split := infer_split(entry.name)) and entry.is_dir():
                candidates += [(split, path) for path in _find_split_files(DatasetDirectory(entry))]
    paths: dict[str, Path] = {}
    for split, path in candidates:
        assign_split_file(paths, split, path)
    return {split: paths[split] for split in SPLITS if split in paths}


def _find_top_level_files(directory: DatasetDirectory) -> list[Path]:
    if paths := directory.find_entries("*annotations.coco.json"):
        return paths
    candidates = directory.find_entries("*relations.json")
    paths = [path for path in candidates if _has_relations(path)]
    if paths:  # A corrupt file of another split must be an error, and not be skipped.
        paths += [path for path in candidates if infer_split(path.stem)]
    return paths


def _find_split_files(split_directory: DatasetDirectory) -> list[Path]:
    if paths := split_directory.find_entries("*annotations.coco.json"):
        return paths
    annotation_paths = split_directory.find_entries("*annotations*.json")
    candidates = annotation_paths + split_directory.find_entries("*relations.json")
    # A file without relations is read too, so that the error names the key that it lacks.
    return [path for path in candidates if _has_relations(path)] or annotation_paths[:1]


def _build_graphs(
    file: CocoSceneGraphFile,
    class_indices: IdMapping[int],
    predicate_indices: IdMapping[int],
    image_index: ImageIndex,
    split: str,
) -> SceneGraphs:
    images = file["images"]
    id_counts = Counter(normalize_id(image["id"]) for image in images)
    if len(id_counts) < len(images):
        repeated_ids = [image_id for image_id, count in id_counts.items() if count > 1]
        raise WorkbenchError(f"The file repeats image {format_list(repeated_ids)}.")
    image_indices = IdMapping("image", ((image["id"], index) for index, image in enumerate(images)))
    box_indices: dict[tuple[int, str], int] = {}  # By image index and annotation id.

    def convert_annotation(annotation: CocoSceneGraphAnnotation) -> tuple[float, ...]:
        key = image_indices[annotation["image_id"]], normalize_id(annotation["id"])
        box_index = len(box_indices)
        if box_indices.setdefault(key, box_index) != box_index:
            raise WorkbenchError(
                f"The file repeats box {annotation['id']} of image {annotation['image_id']}."
            )
        return key[0], class_indices[annotation["category_id"]], *annotation["bbox"]

    def get_box_index(image_id: str, box_id: str) -> int:
        key = image_indices[image_id], normalize_id(box_id)
        if key not in box_indices:
            raise KeyError(f"box {box_id} of image {image_id}")
        return box_indices[key]

    def convert_relation(relation: CocoRelation) -> tuple[float, ...]:
        predicate = predicate_indices[relation["predicate_id"]]
        index = image_indices[relation["image_id"]]
        subject_id, object_id = relation["subject_id"], relation["object_id"]
        subject_index = box_indices.get((index, subject_id))
        object_index = box_indices.get((index, object_id))
        if subject_index is None or object_index is None:  # An id may be written as "7.0".
            subject_index = get_box_index(relation["image_id"], subject_id)
            object_index = get_box_index(relation["image_id"], object_id)
        return subject_index, object_index, predicate

    box_rows = _convert_records(convert_annotation, file["annotations"], "annotations")
    relation_rows = _convert_records(convert_relation, file["rel_annotations"], "rel_annotations")
    # The columns are the image index, label, x, y, width and height.
    box_table = stack_rows(box_rows, float, 6)
    box_image_indices = box_table[:, 0].astype(int)
    relations = stack_rows(relation_rows, int, 3)
    box_order, relations = sort_by_group(box_image_indices, relations)
    top_left, box_sizes = np.hsplit(box_table[box_order, 2:], 2)
    image_sizes = [get_annotated_size(image) for image in images]
    return SceneGraphs.from_arrays(
        ids=[image["id"] for image in images],
        box_counts=np.bincount(box_image_indices, minlength=len(images)),
        boxes=np.hstack([top_left, top_left + box_sizes]),
        labels=box_table[box_order, 1],
        relations=relations,
        sizes=image_sizes,
        images=[
            image_index.find_image(image.get("file_name") or normalize_id(image["id"]), split, size)
            for image, size in zip(images, image_sizes, strict=True)
        ],
    )


def _convert_records[T](
    convert: Callable[[T], tuple[float, ...]], records: Sequence[T], key: str
) -> list[tuple[float, ...]]:
    """Convert the records of the JSON list `key`, and report an unknown id with its position."""
    rows = []
    try:
        for record in records:
            rows.append(convert(record))
    except KeyError as error:
        raise WorkbenchError(
            f"{key} > {len(rows)} refers to {error}, which is not listed."
        ) from None
    return rows


def _normalize_ids(dataset: Dataset) -> Dataset:
    """Convert ids such as "17.0" to "17", and keep the fingerprint that stored runs refer to."""
    image_ids = (image_id for graphs in dataset.stored.values() for image_id in graphs.ids)
    if all(normalize_id(image_id) == image_id for image_id in image_ids):
        return dataset
    stored = {
        split: replace(graphs, ids=np.array(list(map(normalize_id, graphs.ids)), object))
        for split, graphs in dataset.stored.items()
    }
    file_names = {
        (split, normalize_id(image_id)): file_name
        for (split, image_id), file_name in dataset.file_names.items()
    }
    normalized = replace(dataset, stored=stored, file_names=file_names)
    aliases = {normalized.compute_fingerprint(): dataset.compute_fingerprint()}
    return replace(normalized, fingerprint_aliases=aliases)
