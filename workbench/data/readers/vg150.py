"""The VG150 format: `VG-SGG*.h5`, `VG-SGG-dicts*.json` and image_data.json."""

from collections.abc import Sized
from dataclasses import replace
from importlib.resources import files
from itertools import product
from operator import itemgetter
from pathlib import Path
from typing import Annotated, NotRequired

import numpy as np
from pydantic import Field, with_config
from typing_extensions import TypedDict

from workbench.common import ragged
from workbench.common.errors import WorkbenchError, format_list
from workbench.common.files import read_json
from workbench.common.ragged import Array
from workbench.data.dataset import SPLITS, Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.images.index import ImageIndex
from workbench.data.parsing.arrays import stack_rows
from workbench.data.parsing.fields import (
    LENIENT_CONFIG,
    MAX_COORDINATE,
    add_error_context,
)
from workbench.data.parsing.hdf5_arrays import Hdf5Arrays, check_rows, open_hdf5_arrays
from workbench.data.readers.base import (
    READERS,
    DatasetDirectory,
    DatasetReader,
    ReadOptions,
)
from workbench.data.readers.image_sizes import correct_image_sizes, denormalize_boxes
from workbench.data.vocabulary import Vocabulary

HDF5_PATTERN = "vg-sgg*.h5"
DICTIONARY_PATTERN = "vg-sgg-dicts*.json"
IMAGE_DATA_FILE = "image_data.json"
CORRUPT_IMAGE_IDS = {1592, 1722, 4616, 4617}  # In image_data.json, but not in the HDF5 file.
FULL_IMAGE_COUNT = 108_073
VALIDATION_IMAGE_COUNT = 5000  # Of the full dataset.
BOX_SCALES = 1024, 512  # The length of the image's longer side in boxes_1024 and boxes_512.
PositiveLength = Annotated[float, Field(gt=0, le=MAX_COORDINATE, allow_inf_nan=False)]


@with_config(LENIENT_CONFIG)
class Vg150Dictionary(TypedDict):
    """The indices of the class and predicate names, from 1."""

    label_to_idx: dict[str, int]
    predicate_to_idx: dict[str, int]


@with_config(LENIENT_CONFIG)
class Vg150Image(TypedDict):
    """A record of image_data.json."""

    image_id: Annotated[int | str, Field(union_mode="left_to_right")]
    width: PositiveLength
    height: PositiveLength
    # The format has integer ids, so `save_dataset` stores the original id and file name here.
    source_id: NotRequired[str]
    source_photo: NotRequired[str]


@READERS.register_entry("vg150")
class Vg150Reader(DatasetReader):
    """Reads the preprocessed Visual Genome files that SGB uses."""

    priority = 100
    expected_files = "VG-SGG*.h5 (VG150)"

    def detect_format(self, directory: DatasetDirectory) -> bool:
        """Return whether the HDF5 file is present, and any selected file belongs to the format."""
        return directory.find_entry(HDF5_PATTERN) is not None and (
            directory.selected_file is None
            or directory.is_file_selected(HDF5_PATTERN, DICTIONARY_PATTERN, IMAGE_DATA_FILE)
        )

    def read_dataset(
        self, directory: DatasetDirectory, image_index: ImageIndex, options: ReadOptions
    ) -> Dataset:
        """Read every split. Row i of the HDF5 file's image arrays is image i of image_data.json."""
        path, vocabulary = _select_files(directory)
        images = read_json(directory.require_entry(IMAGE_DATA_FILE), list[Vg150Image])
        with open_hdf5_arrays(path, "a VG150 table") as arrays:
            split_array_name = _get_split_array_name(arrays)
            split_codes = arrays.read_integers(split_array_name)
            images = _remove_corrupt_images(images, len(split_codes))
            graphs, normalized_boxes = _read_graphs(arrays, images, image_index)
            code_by_split = {
                split: code for code, split in enumerate(SPLITS) if code in split_codes
            }
            stored = {split: graphs[split_codes == code] for split, code in code_by_split.items()}
            if not stored:
                raise WorkbenchError(f"No value of {split_array_name} is 0, 1 or 2.")
            dataset = Dataset(directory.name, vocabulary, stored, "VG150")

        if dropped_count := len(split_codes) - sum(map(len, stored.values())):
            dataset = dataset.add_warning(
                f"Images whose split is not 0, 1 or 2, dropped: {dropped_count:,}."
            )
        if split_array_name == "split_rel":
            dataset = dataset.add_note(
                f"The splits are those of the array split_rel in {path.name}."
            )
        other_names = [
            entry.name for entry in directory.find_entries(HDF5_PATTERN) if entry != path
        ]
        if other_names:
            dataset = dataset.add_note(f"{path.name} was read, and not {format_list(other_names)}.")
        if len(split_codes) == FULL_IMAGE_COUNT:
            training_ids = graphs.ids[(split_codes == 0) & (graphs.relation_counts > 0)]
            dataset = replace(dataset, validation_ids=tuple(training_ids[:VALIDATION_IMAGE_COUNT]))
        if not image_index.paths_by_stem:
            return dataset
        box_split_codes = split_codes[graphs.box_image_indices]
        boxes_by_split = {
            split: normalized_boxes[box_split_codes == code]
            for split, code in code_by_split.items()
        }
        return correct_image_sizes(dataset, options, boxes_by_split)


def load_standard_vocabulary() -> Vocabulary:
    """Return the 150 object classes and 50 predicates of VG150."""
    text = files("workbench.data.readers").joinpath("vg150_names.txt").read_text(encoding="utf-8")
    class_block, predicate_block = text.split("\n\n")
    return Vocabulary.from_names(class_block.splitlines(), predicate_block.splitlines())


def _select_files(directory: DatasetDirectory) -> tuple[Path, Vocabulary]:
    """Return the HDF5 file and its vocabulary. VG-SGG-x.h5 belongs with VG-SGG-dicts-x.json."""
    directory.require_entry(DICTIONARY_PATTERN)
    hdf5_paths = directory.find_entries(HDF5_PATTERN)
    dictionary_paths = directory.find_entries(DICTIONARY_PATTERN)
    if directory.is_file_selected(HDF5_PATTERN):
        hdf5_paths = hdf5_paths[:1]
    elif directory.is_file_selected(DICTIONARY_PATTERN):
        dictionary_paths = dictionary_paths[:1]
    for hdf5_path, dictionary_path in product(hdf5_paths, dictionary_paths):
        if hdf5_path.stem.lower() == dictionary_path.stem.lower().replace("-dicts", "", 1):
            return hdf5_path, _read_vocabulary(dictionary_path)
    vocabularies = set(map(_read_vocabulary, dictionary_paths))
    if len(vocabularies) > 1:
        raise WorkbenchError(
            f"{format_list(dictionary_paths)} contain different vocabularies, and none is named "
            f"after {hdf5_paths[0].name}. Pass the one that belongs to it as DATA."
        )
    return hdf5_paths[0], vocabularies.pop()


def _read_vocabulary(path: Path) -> Vocabulary:
    dictionary = read_json(path, Vg150Dictionary)
    with add_error_context(path):
        classes = _sort_names(dictionary["label_to_idx"], "label_to_idx")
        predicates = _sort_names(dictionary["predicate_to_idx"], "predicate_to_idx")
        return Vocabulary.from_names(classes, predicates)


def _sort_names(index_by_name: dict[str, int], key: str) -> list[str]:
    """Return the names in the order of their indices, without the background at index 0."""
    entries = sorted((index, name) for name, index in index_by_name.items() if index)
    if [index for index, _ in entries] != list(range(1, len(entries) + 1)):
        raise WorkbenchError(f"The indices of {key} must be consecutive, starting at 1.")
    return [name for _, name in entries]


def _get_split_array_name(arrays: Hdf5Arrays) -> str:
    # If both exist, `split` is for the detector and `split_rel` is for the relation model.
    return "split_rel" if "split_rel" in arrays else "split"


def _remove_corrupt_images(images: list[Vg150Image], row_count: int) -> list[Vg150Image]:
    """Return one image for each of the HDF5 file's `row_count` rows."""
    if len(images) != row_count:
        images = [image for image in images if image["image_id"] not in CORRUPT_IMAGE_IDS]
    if len(images) != row_count:
        raise WorkbenchError(
            f"The file has {row_count:,} images, and image_data.json has {len(images):,}."
        )
    return images


def _read_graphs(
    arrays: Hdf5Arrays, images: list[Vg150Image], image_index: ImageIndex
) -> tuple[SceneGraphs, Array]:
    """Return all images' graphs, and their (N, 4) boxes as fractions of the longer image side."""
    scale = next((scale for scale in BOX_SCALES if f"boxes_{scale}" in arrays), BOX_SCALES[0])
    center_boxes = arrays.read_numbers(f"boxes_{scale}", 4)
    labels = arrays.read_integers("labels")
    pairs = arrays.read_integers("relationships", 2)
    predicates = arrays.read_integers("predicates")
    _check_row_counts({f"boxes_{scale}": center_boxes, "labels": labels})
    _check_row_counts({"relationships": pairs, "predicates": predicates})
    box_starts, box_counts = _read_ranges(arrays, "box", len(images), len(labels))
    relation_starts, relation_counts = _read_ranges(arrays, "rel", len(images), len(pairs))
    box_rows = ragged.concatenate_ranges(box_starts, box_counts)
    relation_rows = ragged.concatenate_ranges(relation_starts, relation_counts)

    relation_image_indices = ragged.compute_group_indices(relation_counts)
    local_pairs = pairs.take(relation_rows, 0) - box_starts[relation_image_indices, None]
    is_outside = (local_pairs < 0) | (local_pairs >= box_counts[relation_image_indices, None])
    is_invalid = np.zeros(len(pairs), bool)
    is_invalid[relation_rows] = is_outside[:, 0] | is_outside[:, 1]
    check_rows(is_invalid, "relationships", "names a box that is not in its image")
    box_offsets = ragged.compute_offsets(box_counts)[relation_image_indices, None]

    sizes = stack_rows(map(itemgetter("width", "height"), images), float, 2)
    normalized_boxes = _convert_to_corners(center_boxes.take(box_rows, 0)) / scale
    image_files = None
    if image_index.paths_by_stem:
        names = [image.get("source_photo") or f"{image['image_id']}.jpg" for image in images]
        image_files = [image_index.find_image(name, "") for name in names]
    graphs = SceneGraphs.from_arrays(
        ids=[image.get("source_id", image["image_id"]) for image in images],
        box_counts=box_counts,
        boxes=denormalize_boxes(normalized_boxes, sizes.repeat(box_counts, axis=0)),
        labels=labels[box_rows],
        relations=np.column_stack([local_pairs + box_offsets, predicates[relation_rows]]),
        sizes=sizes,
        images=image_files,
    )
    return graphs, normalized_boxes


def _read_ranges(
    arrays: Hdf5Arrays, kind: str, image_count: int, row_count: int
) -> tuple[Array, Array]:
    """Return the first row and the number of rows of each image, for `kind` "box" or "rel"."""
    first_name, last_name = f"img_to_first_{kind}", f"img_to_last_{kind}"
    first_rows = arrays.read_integers(first_name)
    last_rows = arrays.read_integers(last_name)
    split_name = _get_split_array_name(arrays)
    _check_row_counts(
        {split_name: range(image_count), first_name: first_rows, last_name: last_rows}
    )
    counts = np.where(first_rows < 0, 0, last_rows - first_rows + 1)
    check_rows(counts < 0, last_name, "is less than the image's first row")
    is_past_end = (counts > 0) & (last_rows >= row_count)
    check_rows(is_past_end, last_name, f"is past the last of {row_count:,} rows")
    check_rows(counts.cumsum() > row_count, first_name, "overlaps the rows of another image")
    return first_rows, counts


def _check_row_counts(arrays: dict[str, Sized]) -> None:
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} {len(array):,}" for name, array in arrays.items())
        raise WorkbenchError(f"These arrays differ in their number of rows: {lengths}.")


def _convert_to_corners(center_boxes: Array) -> Array:
    """Convert (N, 4) center x, center y, width, height to float64 x1, y1, x2, y2."""
    corners = center_boxes.astype(float, order="F")
    for axis in 0, 1:  # Column by column, which is twice as fast.
        # SGB truncates here, by assigning to an integer array.
        corners[:, axis] = np.trunc(corners[:, axis] - corners[:, 2 + axis] / 2)
        corners[:, 2 + axis] += corners[:, axis]
    return corners
