"""The IoU of predicted masks, in COCO's run-length encoding (RLE), with panoptic segments."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from workbench.common import ragged
from workbench.common.errors import WorkbenchError
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.data.parsing.arrays import normalize_record
from workbench.metrics.matching import OverlapFunction

MAX_CHARACTERS_PER_RUN = 7  # 35 bits


def decode_run_lengths(mask: Any, height: int, width: int) -> Array:
    """Return a COCO RLE's run lengths, which alternate from background, in column-major order.

    The COCO libraries do not validate an RLE, so this decodes it.

    Args:
        mask: Has "size", as height and width, and "counts", as a list or a compressed string.
        height: The image's height in pixels.
        width: The image's width in pixels.

    Raises:
        WorkbenchError: `mask` is not a valid RLE of that size.
    """
    mask = normalize_record(mask)
    if not isinstance(mask, dict) or not {"size", "counts"} <= mask.keys():
        raise WorkbenchError("it must be a COCO RLE, with the keys size and counts")
    size = None
    with suppress(TypeError, ValueError, OverflowError):
        size = np.asarray(mask["size"], float).tolist()
    if size != [height, width]:
        raise WorkbenchError(
            f"its size must be the image's height and width, {[height, width]}; got {mask['size']}"
        )
    counts = mask["counts"]
    with suppress(TypeError, ValueError, OverflowError):
        runs = _decompress_counts(counts) if isinstance(counts, str) else np.asarray(counts, float)
        is_valid = (runs >= 0) & (runs % 1 == 0)
        if runs.ndim == 1 and is_valid.all() and runs.sum() == height * width:
            return runs.astype(np.int64)
    raise WorkbenchError(f"its counts must be run lengths that sum to {height * width:,} pixels")


def _decompress_counts(text: str) -> Array:
    """Decode signed integers of 5 bits per character. Raises ValueError for invalid text."""
    codes = np.frombuffer(text.strip().encode("ascii"), np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero((codes & 0x20) == 0)  # that bit marks a continuation
    lengths = np.diff(ends, prepend=-1)
    is_complete = len(ends) > 0 and ends[-1] == len(codes) - 1
    if not is_complete or (codes >> 6).any() or lengths.max() > MAX_CHARACTERS_PER_RUN:
        raise ValueError(text)
    digit_indices = ragged.concatenate_ranges(np.zeros_like(lengths), lengths)
    runs = np.add.reduceat((codes & 0x1F) << 5 * digit_indices, ends - lengths + 1)
    runs -= (codes[ends] >> 4) << 5 * lengths  # the last character's highest bit is the sign
    # From the fourth on, each value is the difference from the run before the previous one.
    for start in 1, 2:
        runs[start::2] = runs[start::2].cumsum()
    return runs


def compute_mask_ious(pixel_ids: Array, segment_ids: Array, masks: Sequence[Any]) -> Array:
    """Compute the IoU of each of G segments with each of N masks.

    Args:
        pixel_ids: (height, width) segment id of each pixel.
        segment_ids: (G,) the segments to compare.
        masks: COCO RLEs.

    Returns:
        (G, N) float64, with 0 where both masks are empty.

    Raises:
        WorkbenchError: A mask is invalid. The message gives its index.
    """
    height, width = pixel_ids.shape
    boundaries = []  # the start and the end of each foreground run
    for index, mask in enumerate(masks):
        try:
            ends = decode_run_lengths(mask, height, width).cumsum()
        except WorkbenchError as error:
            raise WorkbenchError(f"mask {index}: {error}") from None
        boundaries.append(ends[: len(ends) // 2 * 2].reshape(-1, 2))
    mask_indices = ragged.compute_group_indices(np.array([len(runs) for runs in boundaries], int))
    starts, ends = np.concatenate([np.zeros((0, 2), int), *boundaries]).T
    areas = np.bincount(mask_indices, ends - starts, len(masks))
    pixels = pixel_ids.ravel(order="F")
    ious = np.zeros((len(segment_ids), len(masks)))
    for row, segment_id in zip(ious, segment_ids, strict=True):
        segment = np.flatnonzero(pixels == segment_id)
        run_overlaps = np.searchsorted(segment, ends) - np.searchsorted(segment, starts)
        intersections = np.bincount(mask_indices, run_overlaps, len(masks))
        row[:] = intersections / np.maximum(areas + len(segment) - intersections, 1)
    return ious


def build_overlap_function(
    targets: SceneGraphs, predicted: SceneGraphs, ious: Sequence[Array]
) -> OverlapFunction:
    """Return a lookup of box rows in each image's (ground-truth boxes, predicted boxes) `ious`."""
    values = np.concatenate([matrix.ravel() for matrix in ious])
    offsets = ragged.compute_offsets(targets.box_counts * predicted.box_counts)

    def get_overlaps(target_rows: Array, predicted_rows: Array) -> Array:
        images = targets.box_image_indices[target_rows]
        rows = target_rows - targets.box_offsets[images]
        columns = predicted_rows - predicted.box_offsets[images]
        return values[offsets[images] + rows * predicted.box_counts[images] + columns]

    return get_overlaps
