"""Attaching user-supplied boxes to images, with the labels mapped to a model's vocabulary."""

import logging
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.files import PathLike, pause_garbage_collection
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.data.images.files import PhotoFile
from workbench.data.images.sizes import (
    format_size_mismatch,
    infer_upright_from_extent,
    infer_upright_from_size,
)
from workbench.data.matching import match_image_names, normalize_path
from workbench.data.parsing.arrays import (
    MAX_NORMALIZED_COORDINATE,
    check_probabilities,
    parse_float_array,
)
from workbench.data.parsing.fields import add_error_context
from workbench.data.readers.boxes import UNNAMED_IMAGE, BoxesLike, ImageBoxes, read_boxes
from workbench.data.vocabulary import Vocabulary, normalize_spelling

log = logging.getLogger("workbench")


@pause_garbage_collection()
def attach_user_boxes(
    images: SceneGraphs,
    boxes: BoxesLike,
    vocabulary: Vocabulary,
    categories: PathLike | None = None,
) -> SceneGraphs:
    """Return `images` with the user's boxes, labels and scores.

    Args:
        images: The images, without annotations.
        boxes: A file or directory of boxes, or the content of such a JSON file.
        vocabulary: The model's names. A box whose label is absent or unknown gets the label 0.
        categories: A COCO file with the class names of a list of detections, or the data.yaml of
            YOLO labels.

    Raises:
        WorkbenchError: If the boxes are invalid, or belong to none of the images.
    """
    source, boxes_by_name = read_boxes(boxes, categories)
    if [*boxes_by_name] == [UNNAMED_IMAGE]:
        if len(images) > 1:
            raise WorkbenchError(f"{source} names no image, so it can be used with only one image.")
        boxes_by_name = {images.ids[0]: boxes_by_name[UNNAMED_IMAGE]}
    with add_error_context(source, "in its ids"):
        names_by_id = match_image_names(boxes_by_name, images)
    _check_duplicate_names(source, boxes_by_name, names_by_id, images)
    omits_empty_images = isinstance(source, Path) and source.is_dir()  # YOLO labels
    if boxes_by_name and not names_by_id and not omits_empty_images:
        raise WorkbenchError(
            f"{source} has no box for {format_list(images.ids, 3)}. "
            f"Its images are {format_list(boxes_by_name, 3) or 'none'}."
        )
    unmatched_ids = [image_id for image_id in images.ids if image_id not in names_by_id]
    if unmatched_ids and not (omits_empty_images and names_by_id):
        log.warning(
            "Without boxes in %s, and so with an empty graph: %s.",
            source,
            format_list(unmatched_ids),
        )
    entries = [
        boxes_by_name[names_by_id[image_id]] if image_id in names_by_id else ImageBoxes()
        for image_id in images.ids
    ]
    parsed_entries = []
    for image_id, entry in zip(images.ids, entries, strict=True):
        with add_error_context(source, f"image {names_by_id.get(image_id)}"):
            parsed_entries.append(_parse_image_boxes(entry, len(vocabulary.classes) - 1))
    box_arrays, scores, sizes = zip(*parsed_entries, strict=True)
    given_labels = [label for entry in entries for label in entry.labels]
    label_indices = _map_labels({*given_labels}, vocabulary)
    labels = [label_indices[label] for label in given_labels]
    with add_error_context(source):
        images = images.replace_boxes(
            [*map(len, box_arrays)], np.concatenate(box_arrays), labels, np.concatenate(scores)
        )
    return _fit_boxes_to_images(
        images, np.array(sizes), any(entry.is_normalized for entry in entries)
    )


def _check_duplicate_names(
    source: object, listed_names: Collection[str], names_by_id: dict[str, str], images: SceneGraphs
) -> None:
    """Reject a file that lists one image under two names, such as 17 and 17.jpg."""
    used_names = {*names_by_id.values()}
    unused_names = {normalize_path(name): name for name in listed_names if name not in used_names}
    for image_id, name in names_by_id.items():
        image = images.images[images.index_by_id[image_id]]
        file_name = os.path.basename(image.path) if isinstance(image, PhotoFile) else image_id
        for alias in image_id, name, file_name:
            if other_name := unused_names.get(normalize_path(alias)):
                raise WorkbenchError(
                    f"{source} names the image {image_id} both {name} and {other_name}. "
                    "Use one name."
                )


def _parse_image_boxes(entry: ImageBoxes, class_count: int) -> tuple[Array, Array, Array]:
    """Return one image's validated (N, 4) boxes, (N,) scores and declared width and height."""
    boxes = parse_float_array(entry.boxes, "boxes", 4)
    scores = parse_float_array(entry.scores, "scores")
    if len(boxes) and not entry.is_normalized and np.abs(boxes).max() <= MAX_NORMALIZED_COORDINATE:
        raise WorkbenchError("its boxes look like fractions; give them in the image's pixels")
    if any(isinstance(label, int) and not 1 <= label <= class_count for label in entry.labels):
        raise WorkbenchError(f"a label is a name, or a class number from 1 to {class_count}")
    if not len(boxes) == len(entry.labels) == len(scores):
        raise WorkbenchError(f"each of its {len(boxes)} boxes needs one label and one score")
    scores = check_probabilities(scores)
    return boxes, scores, parse_float_array(entry.image_size, "width and height")


def _map_labels(labels: Collection[int | str | None], vocabulary: Vocabulary) -> dict[object, int]:
    """Return the class index of each label; 0 for None and for a name that the model lacks."""
    class_indices = {
        normalize_spelling(name): index for index, name in enumerate(vocabulary.classes) if index
    }
    label_indices: dict[object, int] = {}
    unknown_names = []
    for label in labels:
        if isinstance(label, str):
            label_indices[label] = class_indices.get(normalize_spelling(label), 0)
            if not label_indices[label]:
                unknown_names.append(label)
        else:
            label_indices[label] = label or 0
    if unknown_names:
        log.warning(
            "The model lacks %s, so the labels of those boxes are predicted.",
            format_list(sorted(unknown_names)),
        )
    return label_indices


def _fit_boxes_to_images(images: SceneGraphs, sizes: Array, is_normalized: bool) -> SceneGraphs:
    """Resolve each image's EXIF rotation, and scale boxes that were drawn at another size.

    Args:
        images: The images with their boxes.
        sizes: (B, 2) width and height that the file states, or 0.
        is_normalized: Whether the boxes are fractions of the upright image's width and height.
    """
    image_files = images.images.copy()
    scales = np.ones(sizes.shape)
    extents = images.box_extents
    for index in np.flatnonzero(images.box_counts):
        with suppress(WorkbenchError):  # an unreadable image is reported when it is decoded
            image, declared_size = image_files[index], sizes[index].tolist()
            has_size = min(declared_size) >= 1
            if not isinstance(image, PhotoFile):  # a frame or an image in memory is upright
                size = image.open().size if is_normalized or has_size else None
            elif is_normalized:
                size = image.read_header().upright_size
            else:
                header = image.read_header()
                is_upright = (
                    infer_upright_from_size(declared_size, header)
                    if has_size
                    else infer_upright_from_extent(extents[index], header)
                )
                image_files[index] = PhotoFile(image.path, upright=is_upright is not False)
                size = image_files[index].get_size(header)
            if size and is_normalized:
                scales[index] = size
            elif size and has_size and list(size) != declared_size:
                mismatch = format_size_mismatch(images.ids[index], declared_size, size)
                log.warning("%s, so its boxes are scaled.", mismatch)
                scales[index] = np.divide(size, declared_size)
    box_scales = np.tile(scales, 2)[images.box_image_indices]
    boxes = (images.boxes * box_scales).astype(np.float32)
    return replace(images, boxes=boxes, images=image_files)
