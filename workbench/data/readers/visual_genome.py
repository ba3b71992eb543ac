"""The raw Visual Genome format: relationships.json and objects.json, or scene_graphs.json."""

from functools import lru_cache
from pathlib import Path
from typing import Any, NotRequired

from pydantic import with_config
from typing_extensions import TypedDict

from workbench.common.files import read_json
from workbench.data.dataset import Dataset
from workbench.data.images.index import ImageIndex
from workbench.data.matching import normalize_id, normalize_name
from workbench.data.parsing.fields import (
    LENIENT_CONFIG,
    Coordinate,
    Length,
    add_error_context,
    get_annotated_size,
)
from workbench.data.parsing.json_probes import is_json_array
from workbench.data.readers.base import (
    READERS,
    DatasetDirectory,
    DatasetReader,
    ReadOptions,
)
from workbench.data.readers.builder import DatasetBuilder, ImageRecord
from workbench.data.readers.image_sizes import correct_image_sizes

RELATIONSHIPS_PATTERN = "relationships*.json"
OBJECTS_PATTERN = "objects*.json"
IMAGE_DATA_PATTERN = "image_data*.json"
SCENE_GRAPH_PATTERNS = "*scene_graphs*.json", "*scenegraphs*.json"


class VgObject(TypedDict):
    """A box in pixels. Depending on the version and the file, it has `name` or `names`."""

    object_id: NotRequired[str | None]
    name: NotRequired[str | list[str] | None]
    names: NotRequired[str | list[str] | None]
    x: Coordinate
    y: Coordinate
    w: Coordinate
    h: Coordinate


class VgRelationship(TypedDict):
    """A relation of relationships.json, which embeds its two objects."""

    subject: VgObject
    object: VgObject
    predicate: str | None


class VgRelationshipById(TypedDict):
    """A relation of scene_graphs.json, which refers to its two objects by id."""

    subject_id: str
    object_id: str
    predicate: str | None


class VgRecord(TypedDict):
    """The fields that identify the image of a top-level record."""

    image_id: NotRequired[str | None]
    id: NotRequired[str | None]  # In the first version of the dataset.


@with_config(LENIENT_CONFIG)
class VgObjectsRecord(VgRecord):
    """A record of objects.json."""

    objects: list[VgObject] | None


@with_config(LENIENT_CONFIG)
class VgRelationshipsRecord(VgRecord):
    """A record of relationships.json."""

    relationships: list[VgRelationship] | None


@with_config(LENIENT_CONFIG)
class VgSceneGraphRecord(VgObjectsRecord):
    """A record of scene_graphs.json."""

    relationships: list[VgRelationshipById] | None


@with_config(LENIENT_CONFIG)
class VgImageDataRecord(VgRecord):
    """A record of image_data.json."""

    width: NotRequired[Length | None]
    height: NotRequired[Length | None]


@READERS.register_entry("visual_genome")
class VisualGenomeReader(DatasetReader):
    """Reads Visual Genome's original JSON files."""

    priority = 60
    expected_files = "relationships.json (Visual Genome)"
    has_open_vocabulary = True

    def detect_format(self, directory: DatasetDirectory) -> bool:
        """Return whether a relation file is present, and any selected file belongs with it."""
        paths = _find_relation_files(directory)
        if not paths:
            return False
        if directory.find_entry("labels.json") and not is_json_array(paths[0]):
            return False  # This relationships.json has the predicate names of the per-image format.
        if directory.is_file_selected(OBJECTS_PATTERN):  # scene_graphs.json has its own objects.
            return directory.find_entry(RELATIONSHIPS_PATTERN) is not None
        if directory.is_file_selected(IMAGE_DATA_PATTERN):
            return True
        return directory.selected_file in (None, *paths)

    def read_dataset(
        self, directory: DatasetDirectory, image_index: ImageIndex, options: ReadOptions
    ) -> Dataset:
        """Read all images as the training split, because the files define no splits."""
        builder = _VisualGenomeBuilder(image_index, _read_image_sizes(directory))
        path, *skipped_paths = _find_relation_files(directory)
        for skipped_path in skipped_paths:
            message = f"Relationship files other than {path.name}, skipped"
            if directory.selected_file == path:
                builder.diagnostics.add_note(message, skipped_path.name)
            else:
                builder.diagnostics.add_warning(message, skipped_path.name)
        listed_box_count = 0
        if path in directory.find_entries(RELATIONSHIPS_PATTERN):
            if objects_path := directory.find_entry(OBJECTS_PATTERN):
                builder.add_objects_file(objects_path)
            listed_box_count = len(builder.boxes)
            builder.add_relationships_file(path)
        else:
            builder.add_scene_graphs_file(path)
        with add_error_context(path):
            dataset = builder.build_dataset(directory.name, "Visual Genome")
            dataset = correct_image_sizes(dataset, options)
        added_box_count = len(builder.boxes) - listed_box_count
        if listed_box_count and added_box_count:
            return dataset.add_note(
                f"Objects defined only in a relationship, added to the {listed_box_count:,} that "
                f"are listed: {added_box_count:,}."
            )
        return dataset


class _VisualGenomeBuilder(DatasetBuilder):
    """Adds whole files, in which an image or an object may appear several times."""

    def __init__(self, image_index: ImageIndex, sizes: dict[str, tuple[float, float]]) -> None:
        super().__init__()
        self._image_index = image_index
        self._size_by_id = sizes
        self._index_by_id: dict[str, int] = {}

    def add_objects_file(self, path: Path) -> None:
        records = read_json(path, list[VgObjectsRecord], _drop_unused_keys)
        for position, record in enumerate(records, 1):
            index = self._resolve_image(record, path, position)
            for annotation in record["objects"] or ():
                self._add_object(index, annotation)

    def add_relationships_file(self, path: Path) -> None:
        records = read_json(path, list[VgRelationshipsRecord], _drop_unused_keys)
        for position, record in enumerate(records, 1):
            index = self._resolve_image(record, path, position)
            for relation in record["relationships"] or ():
                subject_index = self._add_object(index, relation["subject"])
                object_index = self._add_object(index, relation["object"])
                predicate_name = _normalize_label(relation["predicate"] or "")
                self.add_relation(index, subject_index, object_index, predicate_name)

    def add_scene_graphs_file(self, path: Path) -> None:
        records = read_json(path, list[VgSceneGraphRecord], _drop_unused_keys)
        for position, record in enumerate(records, 1):
            index = self._resolve_image(record, path, position)
            for annotation in record["objects"] or ():
                self._add_object(index, annotation)
            for relation in record["relationships"] or ():
                subject_index = self.get_box_index(index, normalize_id(relation["subject_id"]))
                object_index = self.get_box_index(index, normalize_id(relation["object_id"]))
                predicate_name = _normalize_label(relation["predicate"] or "")
                self.add_relation(index, subject_index, object_index, predicate_name)

    def _resolve_image(self, record: VgRecord, path: Path, position: int) -> int:
        """Return the index of a record's image, adding the image if it is new."""
        image_id = _get_image_id(record)
        if not image_id:
            image_id = f"{path.stem}-record-{position}"
            self.diagnostics.add_note("Images without an id, named by their record index", image_id)
        if image_id not in self._index_by_id:
            size = self._size_by_id.get(image_id, (0, 0))
            file = self._image_index.find_image(image_id, "", size)
            self._index_by_id[image_id] = self.add_image(ImageRecord(image_id, "train", size, file))
        return self._index_by_id[image_id]

    def _add_object(self, index: int, annotation: VgObject) -> int | None:
        """Return the object's box index. An object without an id is its name and box."""
        names = annotation.get("names") or annotation.get("name") or ""
        class_name = _normalize_label(names if isinstance(names, str) else names[0])
        x, y = annotation["x"], annotation["y"]
        box = x, y, x + annotation["w"], y + annotation["h"]
        key = normalize_id(annotation.get("object_id") or "") or (class_name, box)
        box_index = self.add_box(index, key, class_name, box)
        if box_index is None:
            return None
        if self.boxes[box_index] != box or not self.has_class_name(box_index, class_name):
            self.diagnostics.add_warning(
                "Object references with a conflicting box or name, of which the first was kept",
                f"image {self.images[index].id}",
            )
        return box_index


def _find_relation_files(directory: DatasetDirectory) -> list[Path]:
    """Return the files that contain relations. Only the first one is read."""
    scene_graph_paths = list(filter(is_json_array, directory.find_entries(*SCENE_GRAPH_PATTERNS)))
    if directory.selected_file in scene_graph_paths:
        return scene_graph_paths
    return directory.find_entries(RELATIONSHIPS_PATTERN) or scene_graph_paths


def _read_image_sizes(directory: DatasetDirectory) -> dict[str, tuple[float, float]]:
    path = directory.find_entry(IMAGE_DATA_PATTERN)
    records = read_json(path, list[VgImageDataRecord]) if path else []
    return {_get_image_id(record): get_annotated_size(record) for record in records}


def _get_image_id(record: VgRecord) -> str:
    return normalize_id(record.get("image_id") or record.get("id") or "")


def _drop_unused_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Save memory during parsing: the full dataset has millions of these lists."""
    record.pop("synsets", None)
    record.pop("merged_object_ids", None)
    return record


@lru_cache(maxsize=1 << 16)
def _normalize_label(text: str) -> str:
    """Normalize free text, in which "ON", "on." and " on" are one predicate."""
    return normalize_name(text).lower().strip(".,;:!?\"'` ")
