"""Detections that repeat one object, which would let a pair evade the graph constraint."""

import numpy as np

from workbench.common import ragged
from workbench.common.boxes import compute_box_sizes, compute_iou
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs

DUPLICATE_IOU = 0.95
MAX_CANDIDATES = 250_000  # box pairs compared at once, which bounds the memory
# Special values of `group_duplicate_pairs`.
UNIQUE_PAIR = 0
SAME_OBJECT = -1


def merge_duplicate_boxes(graphs: SceneGraphs) -> Array:
    """Merge the boxes of one image and label whose IoU is at least `DUPLICATE_IOU`, transitively.

    Returns:
        (boxes,) object indices. Two boxes have the same index if they are one object.
    """
    object_indices = np.arange(len(graphs.boxes))
    if not len(object_indices):
        return object_indices
    groups = graphs.box_image_indices * (graphs.labels.max() + 1) + graphs.labels
    left = graphs.boxes[:, 0].astype(np.float64)
    keys = groups * (np.ptp(left) + 1) + left
    order = np.argsort(keys)
    keys = keys[order]
    # The IoU is at most 1 - offset / width, so only boxes with nearly equal x1 are compared.
    max_offsets = (1.001 - DUPLICATE_IOU) * compute_box_sizes(graphs.boxes)[order, 0]
    candidate_counts = np.searchsorted(keys, keys + max_offsets, "right") - object_indices - 1
    chunk_size = MAX_CANDIDATES // max(candidate_counts.max(), 1) + 1
    for start in range(0, len(order), chunk_size):
        counts = candidate_counts[start : start + chunk_size]
        indices = start + np.arange(len(counts))
        first, second = (
            order[indices].repeat(counts),
            order[ragged.concatenate_ranges(indices + 1, counts)],
        )
        overlaps = compute_iou(graphs.boxes.take(first, 0), graphs.boxes.take(second, 0))
        is_duplicate = (overlaps >= DUPLICATE_IOU) & (groups[first] == groups[second])
        if is_duplicate.any():
            object_indices = _merge_objects(
                object_indices, first[is_duplicate], second[is_duplicate]
            )
    return object_indices


def _merge_objects(object_indices: Array, first_boxes: Array, second_boxes: Array) -> Array:
    from scipy.sparse import coo_array, csgraph  # most evaluations have no duplicate

    edges = object_indices[first_boxes], object_indices[second_boxes]
    adjacency = coo_array((np.ones(len(first_boxes), bool), edges), (len(object_indices),) * 2)
    return csgraph.connected_components(adjacency, directed=False)[1][object_indices]


def group_duplicate_pairs(
    graphs: SceneGraphs, has_detected_boxes: bool = True, has_repeated_pairs: bool = False
) -> Array | None:
    """Find the relations of `graphs` that connect the same two objects.

    Args:
        graphs: The predicted relations.
        has_detected_boxes: Whether to merge duplicate boxes. Annotated ones are distinct objects.
        has_repeated_pairs: Whether two relations may have the same two boxes, as in a triplet list.

    Returns:
        (relations,) int32, or None if no pair can repeat. Relations with the same subject and
        object have the same positive value. `UNIQUE_PAIR` marks a relation that cannot
        repeat, and `SAME_OBJECT` one between a box and its own duplicate.
    """
    object_indices = (
        merge_duplicate_boxes(graphs) if has_detected_boxes else np.arange(len(graphs.boxes))
    )
    has_duplicate = (np.bincount(object_indices)[object_indices] > 1) | has_repeated_pairs
    if not has_duplicate.any():
        return None
    subjects, objects, _ = graphs.relations.T
    rows = np.flatnonzero(has_duplicate[subjects] | has_duplicate[objects])
    boxes = graphs.relations[rows, :2]
    pairs = object_indices[boxes]
    groups = np.full(len(graphs.relations), UNIQUE_PAIR, np.int32)
    _, group_indices = np.unique(ragged.compute_pair_keys(pairs), return_inverse=True)
    groups[rows] = group_indices + 1
    is_same_object = (pairs[:, 0] == pairs[:, 1]) & (boxes[:, 0] != boxes[:, 1])
    groups[rows[is_same_object]] = SAME_OBJECT
    return groups


def find_repeated_pairs(image_indices: Array, groups: Array, is_kept: Array) -> Array:
    """Select the kept pairs that do not count: all but the first between two distinct objects.

    Args:
        image_indices: (pairs,), with each image's pairs in rank order.
        groups: (pairs,) values of `group_duplicate_pairs`, which need be unique only in an image.
        is_kept: (pairs,) bool. A pair that a filter dropped does not displace a later one.

    Returns:
        Row indices of the pairs to drop.
    """
    rows = np.flatnonzero(is_kept & (groups != UNIQUE_PAIR))
    image_groups = np.column_stack([image_indices[rows], groups[rows]])
    _, first_indices = np.unique(ragged.compute_pair_keys(image_groups), return_index=True)
    is_first = np.zeros(len(rows), bool)
    is_first[first_indices] = True
    return rows[~is_first | (groups[rows] == SAME_OBJECT)]
