"""Correction of each image's EXIF rotation and size, so that boxes align with the pixels."""

from dataclasses import replace

import numpy as np

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.ragged import Array
from workbench.data.constants import RECIPE_HINT
from workbench.data.dataset import Dataset
from workbench.data.diagnostics import Diagnostics
from workbench.data.graphs import SceneGraphs
from workbench.data.images.files import ImageHeader, PhotoFile
from workbench.data.images.headers import read_headers
from workbench.data.images.sizes import (
    format_size_mismatch,
    has_same_aspect_ratio,
    infer_upright_from_extent,
    infer_upright_from_size,
    is_within,
)
from workbench.data.readers.base import ReadOptions

# In the other formats, boxes refer to the stored pixels.
AMBIGUOUS_ORIENTATION_FORMATS = ("COCO-SG", "table", "file per image")
REPLACED_SIZE_MESSAGE = "Images whose annotated size was replaced by the size of the file"
UNORIENTED_MESSAGE = (
    "Images with an EXIF rotation whose boxes fit either orientation, used as stored"
)


def correct_image_sizes(
    dataset: Dataset, options: ReadOptions, normalized_boxes: dict[str, Array] | None = None
) -> Dataset:
    """Compare every image's header with its annotation, and correct the rotation and size.

    Args:
        dataset: The data as annotated.
        options: Its `orientation` and `sizes` take precedence over the files.
        normalized_boxes: Each split's (N, 4) boxes as fractions of the longer image side, if the
            format stores them that way.

    Returns:
        The corrected data. Images of undecided orientation are listed in `unoriented_ids`.
    """
    size_diagnostics = Diagnostics()
    orientation_diagnostics = Diagnostics()
    stored = {}
    for split, graphs in dataset.stored.items():
        stored[split], undecided_indices = _correct_split(
            graphs, options, normalized_boxes[split] if normalized_boxes else None, size_diagnostics
        )
        if dataset.format in AMBIGUOUS_ORIENTATION_FORMATS:
            for index in undecided_indices:
                if graphs.box_counts[index]:
                    orientation_diagnostics.add_warning(UNORIENTED_MESSAGE, graphs.ids[index])
    unoriented_ids = tuple(map(str, orientation_diagnostics.cases.get(UNORIENTED_MESSAGE, ())))
    corrected = replace(dataset, stored=stored, unoriented_ids=unoriented_ids)
    corrected = corrected.add_diagnostics(size_diagnostics).add_diagnostics(orientation_diagnostics)
    if size_diagnostics.notes and options.sizes == "auto":
        aliases = {corrected.compute_fingerprint(): dataset.compute_fingerprint()}
        return replace(corrected, fingerprint_aliases=aliases)
    return corrected


def check_orientation(dataset: Dataset) -> None:
    """Raise a WorkbenchError if the files leave the orientation of an image undecided."""
    if image_ids := dataset.unoriented_ids:
        raise WorkbenchError(
            f"{dataset.path}: the files do not say whether the boxes were drawn before or after "
            f"the EXIF rotation of {len(image_ids):,} of the images ({format_list(image_ids, 5)}). "
            "Give --orientation upright if they were drawn on the image as a viewer shows it, "
            f"or else --orientation stored. {RECIPE_HINT}"
        )


def denormalize_boxes(normalized_boxes: Array, sizes: Array) -> Array:
    """Convert boxes from fractions of the longer image side to pixels, clipped to the image.

    Args:
        normalized_boxes: (N, 4) x1, y1, x2, y2.
        sizes: (N, 2) width and height of each box's image.
    """
    # Column by column, since NumPy is slow along an axis of length 2 or 4.
    longer_sides = np.maximum(*sizes.T)
    boxes = np.empty(normalized_boxes.shape, np.result_type(normalized_boxes, sizes))
    for axis, values in enumerate(normalized_boxes.T):
        np.minimum(np.maximum(values * longer_sides, 0), sizes[:, axis % 2] - 1, out=boxes[:, axis])
    return boxes


def _correct_split(
    graphs: SceneGraphs,
    options: ReadOptions,
    normalized_boxes: Array | None,
    diagnostics: Diagnostics,
) -> tuple[SceneGraphs, list[int]]:
    """Return the corrected graphs, and the indices of the images of undecided orientation."""
    file_indices = np.flatnonzero(graphs.has_image)
    if not len(file_indices):
        return graphs, []
    is_normalized = normalized_boxes is not None
    images = graphs.images.copy()
    sizes = graphs.sizes.copy()
    extents = _compute_extents(graphs, normalized_boxes)
    headers = read_headers(list(images[file_indices]))
    undecided_indices = []
    for index, header in zip(file_indices.tolist(), headers, strict=True):
        if header is None:
            continue
        image = images[index]
        annotated_size = sizes[index].tolist()
        if options.orientation == "auto" and header.transpose is not None:
            is_upright = _infer_upright(
                image, header, annotated_size, extents[index], options, is_normalized
            )
            if is_upright is None:
                undecided_indices.append(index)
            elif is_upright != image.applies_transpose(header):
                image = replace(image, upright=True) if is_upright else PhotoFile(image.path, False)
                images[index] = image
        file_size = list(image.get_size(header))
        if not all(annotated_size) or annotated_size == file_size or options.sizes == "stated":
            continue
        if options.sizes == "photos" or _is_size_wrong(
            annotated_size, file_size, extents[index], is_normalized
        ):
            mismatch = format_size_mismatch(graphs.ids[index], annotated_size, file_size)
            diagnostics.add_warning(REPLACED_SIZE_MESSAGE, mismatch)
            sizes[index] = file_size

    is_resized = np.any(sizes != graphs.sizes, axis=1)
    boxes = graphs.boxes
    if normalized_boxes is not None and is_resized.any():
        box_mask = is_resized[graphs.box_image_indices]
        box_image_sizes = sizes[graphs.box_image_indices[box_mask]]
        boxes = boxes.copy()
        boxes[box_mask] = denormalize_boxes(normalized_boxes[box_mask], box_image_sizes)
    if is_resized.any() or (images != graphs.images).any():
        graphs = replace(graphs, images=images, sizes=sizes, boxes=boxes)
    return graphs, undecided_indices


def _compute_extents(graphs: SceneGraphs, normalized_boxes: Array | None) -> Array:
    """Return the (B, 2) largest x and y of each image's boxes in pixels, before clipping."""
    boxes = graphs.boxes if normalized_boxes is None else normalized_boxes
    extents = np.zeros(graphs.sizes.shape)
    for axis in 0, 1:
        coordinates = boxes[:, 2 + axis].astype(float)
        np.maximum.at(extents[:, axis], graphs.box_image_indices, coordinates)
    if normalized_boxes is not None:
        extents *= graphs.sizes.max(1, keepdims=True)
    return extents


def _infer_upright(
    image: PhotoFile,
    header: ImageHeader,
    annotated_size: list[float],
    extent: Array,
    options: ReadOptions,
    is_normalized: bool,
) -> bool | None:
    """Return whether the boxes refer to the upright image, or None if that is undecidable.

    Args:
        image: A file with an EXIF rotation.
        header: Its header.
        annotated_size: Its row of `SceneGraphs.sizes`.
        extent: The largest x and y of its boxes.
        options: The read options.
        is_normalized: Whether the format stores boxes as fractions of the longer side.
    """
    is_in_file_pixels = not all(annotated_size) or (
        options.sizes != "stated" and image.stated in (header.stored_size, header.upright_size)
    )
    if is_in_file_pixels and (is_upright := infer_upright_from_extent(extent, header)) is not None:
        return is_upright
    # For a table with relative coordinates, `annotated_size` was itself taken from this header.
    return infer_upright_from_size(annotated_size if is_normalized else image.stated, header)


def _is_size_wrong(
    annotated_size: list[float], file_size: list[int], extent: Array, is_normalized: bool
) -> bool:
    """Return whether the annotated size is an error, rather than the file a resized copy."""
    if is_normalized:
        return not has_same_aspect_ratio(annotated_size, file_size)
    is_swapped = annotated_size == file_size[::-1]
    fits_file = is_within(extent, file_size)
    return bool(fits_file and (is_swapped or not is_within(extent, annotated_size)))
