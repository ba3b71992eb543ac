"""The GQA format: `<split>_sceneGraphs.json`."""

from functools import lru_cache
from pathlib import Path
from typing import NotRequired

from pydantic import with_config
from typing_extensions import TypedDict

from workbench.common.errors import WorkbenchError
from workbench.common.files import read_json
from workbench.data.dataset import Dataset
from workbench.data.images.index import ImageIndex
from workbench.data.matching import infer_split, normalize_id, normalize_name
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

FILE_PATTERNS = "*scenegraphs*.json", "*scene_graphs*.json"


class GqaRelation(TypedDict):
    """A relation of the enclosing subject. `object` is an object id."""

    name: str | None
    object: str


class GqaObject(TypedDict):
    """A box in pixels, with the relations whose subject it is."""

    name: str | None
    x: Coordinate
    y: Coordinate
    w: Coordinate
    h: Coordinate
    relations: NotRequired[list[GqaRelation] | None]


@with_config(LENIENT_CONFIG)
class GqaScene(TypedDict):
    """One image, with its objects by id."""

    width: NotRequired[Length | None]
    height: NotRequired[Length | None]
    objects: dict[str, GqaObject]


@READERS.register_entry("gqa")
class GqaReader(DatasetReader):
    """Reads GQA's scene graph files."""

    priority = 70
    expected_files = "*_sceneGraphs.json (GQA)"
    has_open_vocabulary = True

    def detect_format(self, directory: DatasetDirectory) -> bool:
        """Return whether the selected file, or any file of the directory, is a GQA file."""
        return bool(_find_annotation_files(directory))

    def read_dataset(
        self, directory: DatasetDirectory, image_index: ImageIndex, options: ReadOptions
    ) -> Dataset:
        """Read each file into the split that its name gives; by default, the training split."""
        paths = _find_annotation_files(directory)
        paths_without_split = [path for path in paths if not infer_split(path.stem)]
        if 0 < len(paths_without_split) < len(paths):
            raise WorkbenchError(
                f"The name of {paths_without_split[0]} gives no split, and those of other files "
                "do. Add train, val or test to its name, or pass one file as DATA."
            )
        builder = DatasetBuilder()
        for path in paths:
            split = infer_split(path.stem) or "train"
            for key, scene in read_json(path, dict[str, GqaScene]).items():
                image_id = normalize_id(key)
                size = get_annotated_size(scene)
                file = image_index.find_image(image_id, split, size)
                _add_scene(builder, ImageRecord(image_id, split, size, file), scene)
        with add_error_context(paths[0] if len(paths) == 1 else directory.path):
            return correct_image_sizes(builder.build_dataset(directory.name, "GQA"), options)


def _find_annotation_files(directory: DatasetDirectory) -> list[Path]:
    # Visual Genome has a file of the same name, whose top-level value is an array.
    return [
        path
        for path in directory.find_entries(*FILE_PATTERNS)
        if directory.selected_file in (None, path) and not is_json_array(path)
    ]


def _add_scene(builder: DatasetBuilder, image: ImageRecord, scene: GqaScene) -> None:
    index = builder.add_image(image)
    box_indices = {}
    for object_id, record in scene["objects"].items():
        x, y = record["x"], record["y"]
        box = x, y, x + record["w"], y + record["h"]
        class_name = _normalize_label(record["name"])
        box_indices[object_id] = builder.add_box(index, normalize_id(object_id), class_name, box)
    for subject_id, record in scene["objects"].items():
        for relation in record.get("relations") or ():
            object_index = builder.get_box_index(index, normalize_id(relation["object"]))
            predicate_name = _normalize_label(relation["name"])
            builder.add_relation(index, box_indices[subject_id], object_index, predicate_name)


@lru_cache(maxsize=1 << 16)
def _normalize_label(text: str | None) -> str:
    return normalize_name(text or "").lower()
