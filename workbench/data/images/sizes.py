"""Comparisons of an annotated image size with the size and orientation of the image file."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from workbench.common.ragged import Array
from workbench.data.images.files import ImageHeader

Size = Sequence[float]  # width and height in pixels


def has_same_aspect_ratio(first: Size, second: Size) -> bool:
    """Return whether one size could be a resized copy of the other, with its sides rounded."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= 1.5 * max(*first, *second)


def is_within(extent: ArrayLike, size: ArrayLike) -> Array:
    """Return whether each (right, bottom) `extent` fits `size`, within 5% and 2 pixels."""
    limits = np.asarray(size) * 1.05 + 2
    fits_axis = np.asarray(extent) <= limits
    return np.asarray(fits_axis.all(-1))


def infer_upright_from_size(annotated_size: Size | None, header: ImageHeader) -> bool | None:
    """Infer from its aspect ratio which orientation an annotated size refers to.

    Returns:
        True for the upright image, False for the stored one, and None if both or neither match.
    """
    if annotated_size is None or not all(annotated_size):
        return None
    matches_upright = has_same_aspect_ratio(annotated_size, header.upright_size)
    matches_stored = has_same_aspect_ratio(annotated_size, header.stored_size)
    return None if matches_upright == matches_stored else matches_upright


def infer_upright_from_extent(extent: ArrayLike, header: ImageHeader) -> bool | None:
    """Infer which orientation boxes refer to, from their largest x and y in `extent`.

    Returns:
        True for the upright image, False for the stored one, and None if both or neither fit.
    """
    fits_upright = bool(is_within(extent, header.upright_size))
    fits_stored = bool(is_within(extent, header.stored_size))
    return None if fits_upright == fits_stored else fits_upright


def format_size_mismatch(image_id: str, annotated_size: Size, file_size: Size) -> str:
    """Describe an image whose file does not have the annotated size."""
    return "{} is {:g}×{:g} and not {:g}×{:g}".format(image_id, *file_size, *annotated_size)
