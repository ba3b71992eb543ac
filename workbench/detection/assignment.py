"""Assignment of annotated boxes, and their labels, to detected boxes."""

import numpy as np

from workbench.common import ragged
from workbench.common.boxes import compute_iou
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs


def find_overlaps(detections: SceneGraphs, targets: SceneGraphs) -> tuple[Array, Array, Array]:
    """Find the detected and annotated boxes of one image that have an IoU of at least 0.5.

    Args:
        detections: The detected boxes of B images, in original pixels.
        targets: The annotated boxes of the same images.

    Returns:
        For each such pair, its row in `detections`, its row in `targets` and its IoU.
    """
    rows, target_rows = ragged.match_equal_keys(
        detections.box_image_indices, targets.box_image_indices
    )
    ious = compute_iou(detections.boxes[rows], targets.boxes[target_rows])
    is_overlap = ious >= 0.5
    return rows[is_overlap], target_rows[is_overlap], ious[is_overlap]


def assign_labels(detections: SceneGraphs, targets: SceneGraphs) -> Array:
    """Return for each detected box the label of the annotated box that it overlaps most, or 0."""
    rows, target_rows, ious = find_overlaps(detections, targets)
    best_indices = ragged.select_top_per_group(rows, ious, 1)
    best_target_rows = target_rows[best_indices]
    labels = np.zeros(len(detections.boxes), np.int64)
    labels[rows[best_indices]] = targets.labels[best_target_rows]
    return labels
