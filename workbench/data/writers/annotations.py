"""Writers of the annotation files of the COCO-SG and VG150 formats."""

import json
import logging
import re
from collections.abc import Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from workbench.common import ragged
from workbench.common.errors import format_list
from workbench.common.ragged import Array
from workbench.data.dataset import SPLITS
from workbench.data.graphs import SceneGraphs
from workbench.data.readers.vg150 import BOX_SCALES, CORRUPT_IMAGE_IDS
from workbench.data.vocabulary import Vocabulary


def write_coco(
    directory: Path, graphs: SceneGraphs, vocabulary: Vocabulary, file_names: Sequence[str]
) -> None:
    """Write one split to `directory`/_annotations.coco.json.

    Boxes, categories and relations are numbered from 1.

    Args:
        directory: The directory of the split.
        graphs: The images of the split.
        vocabulary: The names of their labels.
        file_names: The file name to record for each image.
    """
    image_ids = _parse_integer_ids(graphs.ids) or graphs.ids.tolist()
    images = []
    sizes = _convert_to_json_numbers(graphs.sizes)
    for image_id, file_name, (width, height) in zip(image_ids, file_names, sizes, strict=True):
        record = {"id": image_id, "file_name": file_name}
        if width and height:
            record |= {"width": width, "height": height}
        images.append(record)

    boxes = graphs.boxes.astype(float)  # in float64, x + width rounds to the original float32 x2
    boxes[:, 2:] -= boxes[:, :2]
    box_rows = zip(
        graphs.box_image_indices.tolist(),
        graphs.labels.tolist(),
        _convert_to_json_numbers(boxes),
        strict=True,
    )
    annotations = [
        {
            "id": box_id,
            "image_id": image_ids[image_index],
            "category_id": label,
            "bbox": box,
            "area": box[2] * box[3],
            "iscrowd": 0,
        }
        for box_id, (image_index, label, box) in enumerate(box_rows, 1)
    ]
    relation_rows = np.column_stack([graphs.relation_image_indices, graphs.relations]).tolist()
    relations = [
        {
            "id": relation_id,
            "image_id": image_ids[image_index],
            "predicate_id": predicate,
            "subject_id": subject_row + 1,
            "object_id": object_row + 1,
        }
        for relation_id, (image_index, subject_row, object_row, predicate) in enumerate(
            relation_rows, 1
        )
    ]
    content = {
        "images": images,
        "annotations": annotations,
        "categories": _build_categories(vocabulary.classes),
        "rel_annotations": relations,
        "rel_categories": _build_categories(vocabulary.predicates),
    }
    _write_compact_json(directory / "_annotations.coco.json", content)


def assign_vg150_ids(image_ids: Array) -> list[int]:
    """Return distinct integer ids, avoiding the four ids that other VG150 readers skip.

    The ids are kept if they all qualify. Otherwise the images are numbered from 1.
    """
    integer_ids = _parse_integer_ids(image_ids)
    unique_ids = set(integer_ids)
    if len(unique_ids) == len(image_ids) and unique_ids.isdisjoint(CORRUPT_IMAGE_IDS):
        return integer_ids
    available_ids = (number for number in count(1) if number not in CORRUPT_IMAGE_IDS)
    return list(islice(available_ids, len(image_ids)))


def write_vg150(
    directory: Path,
    splits: dict[str, SceneGraphs],
    vocabulary: Vocabulary,
    file_names: Sequence[str],
) -> None:
    """Write the image metadata, the dictionary and the HDF5 file of the VG150 format.

    Args:
        directory: The output directory.
        splits: The graphs of each split.
        vocabulary: The names of their labels.
        file_names: The file name to record for each image, over all splits in order.
    """
    graphs = SceneGraphs.concat(list(splits.values()))
    has_size: Array = np.asarray(graphs.sizes.all(1))
    sizes = np.where(has_size[:, None], graphs.sizes, np.ceil(graphs.box_extents))
    if not has_size.all():
        logging.getLogger("workbench").warning(
            "VG150 boxes are fractions of the image size, which is unknown for %s. The extent of "
            "the boxes is used instead. To use these with image files, convert again with "
            "--images.",
            format_list(graphs.ids[~has_size], 3),
        )
    image_data = _build_image_data(graphs.ids, file_names, sizes)
    _write_compact_json(directory / "image_data.json", image_data)
    dictionary = _build_dictionary(graphs, vocabulary)
    _write_compact_json(directory / "VG-SGG-dicts-with-attri.json", dictionary)

    split_codes = np.array([SPLITS.index(split) for split in splits], np.int32)
    box_image_sizes = sizes[graphs.box_image_indices].astype(float)
    clipped_boxes = graphs.boxes.clip(0, np.tile(box_image_sizes, 2))
    normalized_boxes = clipped_boxes / box_image_sizes.max(1, keepdims=True)
    box_count = len(graphs.boxes)
    with h5py.File(directory / "VG-SGG-with-attri.h5", "w") as file:
        file["split"] = split_codes.repeat([len(part) for part in splits.values()])
        for kind, counts in ("box", graphs.box_counts), ("rel", graphs.relation_counts):
            offsets = ragged.compute_offsets(counts)
            last_rows = offsets + counts - 1
            file[f"img_to_first_{kind}"] = np.where(counts, offsets, -1).astype(np.int32)
            file[f"img_to_last_{kind}"] = np.where(counts, last_rows, -1).astype(np.int32)
        for scale in BOX_SCALES:
            scaled_boxes = (normalized_boxes * scale).round().astype(np.int32)
            file[f"boxes_{scale}"] = _convert_to_center_size(scaled_boxes)
        file["labels"] = graphs.labels[:, None]
        file["active_object_mask"] = np.ones((box_count, 1), bool)
        file.create_dataset("attributes", (box_count, 10), np.int64)  # all 0; takes no space
        file["relationships"] = graphs.relations[:, :2].astype(np.int32)
        file["predicates"] = graphs.relations[:, 2:]


def _build_categories(names: Sequence[str]) -> list[dict[str, object]]:
    return [{"id": index, "name": name} for index, name in enumerate(names[1:], 1)]


def _build_image_data(
    image_ids: Array, file_names: Sequence[str], sizes: Array
) -> list[dict[str, object]]:
    """Build VG150's image records, with the original id and file name where those differ."""
    records = []
    vg150_ids = assign_vg150_ids(image_ids)
    for vg150_id, image_id, file_name, (width, height) in zip(
        vg150_ids, image_ids, file_names, _convert_to_json_numbers(sizes), strict=True
    ):
        record: dict[str, object] = {"image_id": vg150_id, "width": width, "height": height}
        if image_id != str(vg150_id):
            record["source_id"] = image_id
        if file_name != f"{vg150_id}.jpg":
            record["source_photo"] = file_name
        records.append(record)
    return records


def _build_dictionary(graphs: SceneGraphs, vocabulary: Vocabulary) -> dict[str, Any]:
    """Build VG150's maps between names and indices, and its label counts."""
    dictionary: dict[str, Any] = {"attribute_to_idx": {}, "idx_to_attribute": {}}
    for kind, count_key, names, labels in (
        ("label", "object_count", vocabulary.classes, graphs.labels),
        ("predicate", "predicate_count", vocabulary.predicates, graphs.relations[:, 2]),
    ):
        counts = np.bincount(labels, minlength=len(names)).tolist()
        dictionary[f"idx_to_{kind}"] = dict(enumerate(names[1:], 1))
        dictionary[f"{kind}_to_idx"] = {name: index for index, name in enumerate(names[1:], 1)}
        dictionary[count_key] = dict(zip(names[1:], counts[1:], strict=True))
    return dictionary


def _convert_to_center_size(boxes: Array) -> Array:
    """Convert (N, 4) integer x1, y1, x2, y2 to center x, center y, width and height.

    The center is rounded up, because readers truncate the corner.
    """
    sizes = np.maximum(boxes[:, 2:] - boxes[:, :2], 1)  # SGB rejects an empty box
    centers = boxes[:, :2] + (sizes + 1) // 2
    return np.hstack([centers, sizes])


def _parse_integer_ids(image_ids: Array) -> list[int]:
    """Return the ids as integers if all of them would read back unchanged, or else no ids."""
    if all(re.fullmatch("0|[1-9][0-9]{0,14}", image_id) for image_id in image_ids):
        return [int(image_id) for image_id in image_ids]
    return []


def _convert_to_json_numbers(values: Array) -> list[Any]:
    """Return `values` as nested lists, of integers if no value has a fractional part."""
    has_fractions = (values % 1).any()
    return values.tolist() if has_fractions else values.astype(np.int64).tolist()


def _write_compact_json(path: Path, content: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content), encoding="utf-8")
