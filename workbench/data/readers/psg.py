"""The Panoptic Scene Graph (PSG) format: psg.json. `psg_masks` reads its masks."""

from dataclasses import replace
from pathlib import Path
from typing import Literal, NotRequired

from pydantic import with_config
from typing_extensions import TypedDict

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.files import read_json
from workbench.data.dataset import Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.images.index import ImageIndex
from workbench.data.matching import (
    normalize_id,
    normalize_path,
)
from workbench.data.parsing.fields import (
    LENIENT_CONFIG,
    Box,
    Index,
    Length,
    Triplet,
    add_error_context,
    get_annotated_size,
)
from workbench.data.parsing.json_probes import has_json_key
from workbench.data.readers.base import (
    READERS,
    DatasetDirectory,
    DatasetReader,
    ReadOptions,
)
from workbench.data.readers.image_sizes import correct_image_sizes
from workbench.data.readers.indexed import IndexedImage, build_graphs, collect_file_names
from workbench.data.vocabulary import Vocabulary


class PsgAnnotation(TypedDict):
    """A box. `category_id` indexes the thing classes followed by the stuff classes, from 0."""

    bbox: Box  # x1, y1, x2, y2 in pixels.
    bbox_mode: NotRequired[Literal[0, "0"]]  # detectron2's XYXY_ABS.
    category_id: Index


class PsgImage(TypedDict):
    """One image, with relations that index its annotations."""

    image_id: str
    file_name: str
    pan_seg_file_name: NotRequired[str | None]
    width: NotRequired[Length | None]
    height: NotRequired[Length | None]
    annotations: list[PsgAnnotation]
    relations: list[Triplet]


@with_config(LENIENT_CONFIG)
class PsgFile(TypedDict):
    """The content of psg.json."""

    data: list[PsgImage]
    thing_classes: list[str]
    stuff_classes: list[str]
    predicate_classes: list[str]
    test_image_ids: list[str]


@READERS.register_entry("psg")
class PsgReader(DatasetReader):
    """Reads the boxes and relations of a PSG file."""

    priority = 40
    expected_files = "psg.json (PSG)"

    def detect_format(self, directory: DatasetDirectory) -> bool:
        """Return whether the selected file, or a psg*.json in the directory, is a PSG file."""
        return bool(find_annotation_files(directory))

    def read_dataset(
        self, directory: DatasetDirectory, image_index: ImageIndex, options: ReadOptions
    ) -> Dataset:
        """Read the images of `test_image_ids` as the test split, and the others for training."""
        paths = find_annotation_files(directory)
        if len(paths) > 1:
            raise WorkbenchError(f"{format_list(paths)} are PSG files. Pass one as DATA.")
        path = paths[0]
        content = read_json(path, PsgFile)
        test_ids = set(map(normalize_id, content["test_image_ids"]))
        images_by_split: dict[str, list[IndexedImage]] = {"train": [], "test": []}
        for image in map(_convert_record, content["data"]):
            images_by_split["test" if image.image_id in test_ids else "train"].append(image)
        mask_name_by_file = {
            record["file_name"]: record.get("pan_seg_file_name") for record in content["data"]
        }
        with add_error_context(path):
            classes = content["thing_classes"] + content["stuff_classes"]
            vocabulary = Vocabulary.from_names(classes, content["predicate_classes"])
            stored = {}
            for split, images in images_by_split.items():
                if images:
                    graphs = build_graphs(images, vocabulary, image_index, split)
                    mask_names = [mask_name_by_file[image.file_name] for image in images]
                    stored[split] = _remove_masks(graphs, mask_names)
            if not stored:
                raise WorkbenchError("The list `data` has no image.")
            file_names = collect_file_names(images_by_split)
            dataset = Dataset(path.stem, vocabulary, stored, "PSG", file_names=file_names)
        if missing_ids := sorted(test_ids - {image.image_id for image in images_by_split["test"]}):
            dataset = dataset.add_warning(
                f"Images in test_image_ids without a record in {path.name}: {len(missing_ids):,} "
                f"({format_list(missing_ids, 5)})."
            )
        return correct_image_sizes(dataset, options)


def find_annotation_files(directory: DatasetDirectory) -> list[Path]:
    """Return the selected file if it is a PSG file, or else those of the directory."""
    if directory.selected_file:
        paths = [directory.selected_file] if directory.is_file_selected("*.json") else []
    else:
        subdirectory = directory.find_entry("psg")  # The dataset has psg/ beside coco/.
        if subdirectory and subdirectory.is_dir() and not directory.find_entry("psg*.json"):
            directory = DatasetDirectory(subdirectory)
        paths = directory.find_entries("psg.json") or directory.find_entries("psg*.json")
    # psg.json is read whatever it contains, so that the error for a truncated one gives the cause.
    return [
        path
        for path in paths
        if path.name.lower() == "psg.json" or has_json_key(path, "thing_?classes")
    ]


def _convert_record(record: PsgImage) -> IndexedImage:
    return IndexedImage(
        image_id=normalize_id(record["image_id"]),
        file_name=record["file_name"],
        size=get_annotated_size(record),
        boxes=[annotation["bbox"] for annotation in record["annotations"]],
        labels=[annotation["category_id"] for annotation in record["annotations"]],
        relations=record["relations"],
    )


def _remove_masks(graphs: SceneGraphs, mask_names: list[str | None]) -> SceneGraphs:
    """Unset each image file that is a mask, which has the stem of its missing image."""
    images = graphs.images.copy()
    for index, (image, mask_name) in enumerate(zip(graphs.images, mask_names, strict=True)):
        if image and mask_name and normalize_path(image.path).endswith(normalize_path(mask_name)):
            images[index] = None
    return replace(graphs, images=images)
