"""Greedy edge routing and label positioning, in screen pixels from the top left."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from workbench.common.boxes import compute_box_areas, compute_intersection_areas
from workbench.common.ragged import Array
from workbench.views.drawing.layout import FOOTER_HEIGHT, HEADER_HEIGHT, Layout

ARC_HEIGHTS = np.array([8, -8, 22, -22, 40, -40, 62, -62, 90, -90])  # from the chord to the apex
ARC_PARAMETERS = np.linspace(0, 1, 41)  # the points at which an arc is sampled
LABEL_POINT_INDICES = np.arange(6, 35, 2)  # the points at which a label may be centered


class Route(NamedTuple):
    """The path of an edge.

    Attributes:
        points: (points, 2) from the border of the subject's node to that of the object's.
        label_position: (2,), or None if the label would overlap another everywhere.
    """

    points: Array
    label_position: Array | None


def estimate_half_size(text: str) -> Array:
    """Estimate the (2,) half width and half height of a label with `text`."""
    return np.array([3.3 * len(text) + 5, 9.5])


def _find_overlaps(
    centers: Array, half_size: Array | float, other_centers: Array, other_half_sizes: Array
) -> Array:
    """Return (..., others): whether a rectangle at `centers` (..., 2) overlaps each other one."""
    min_distances = half_size + other_half_sizes
    # One axis at a time, because NumPy is slow on a last axis of length two.
    x_offsets = centers[..., 0, None] - other_centers[:, 0]
    y_offsets = centers[..., 1, None] - other_centers[:, 1]
    overlaps_in_x = np.abs(x_offsets) < min_distances[..., 0]
    overlaps_in_y = np.abs(y_offsets) < min_distances[..., 1]
    return overlaps_in_x & overlaps_in_y


def route_edges(
    layout: Layout, node_texts: dict[int, str], edges: Sequence[tuple[int, int, str]]
) -> list[Route]:
    """Choose for each edge in turn the arc and the label position with the least overlap.

    Args:
        layout: The node positions.
        node_texts: The label of each drawn node, by box index.
        edges: The subject's and the object's box index and the label of each edge.
    """
    index_by_node = {node: index for index, node in enumerate(node_texts)}
    # The obstacles: the nodes, followed by the edge labels so far.
    centers = layout.positions[list(node_texts)]
    half_sizes = np.reshape([estimate_half_size(text) for text in node_texts.values()], (-1, 2))
    top_left = np.array([0, HEADER_HEIGHT])
    bottom_right = np.array([layout.width, layout.height - FOOTER_HEIGHT])
    routed_points = np.zeros((0, 2))
    routes = []
    for subject, object_, text in edges:
        arcs = _create_arcs(layout.positions[subject], layout.positions[object_])
        overlaps = _find_overlaps(arcs, 3, centers, half_sizes)
        subject_index = index_by_node[subject]
        object_index = index_by_node[object_]
        is_visible = ~(overlaps[..., subject_index] | overlaps[..., object_index])
        edge_distances = cdist(arcs.reshape(-1, 2), routed_points).min(1, initial=9)
        is_near_edge = edge_distances.reshape(is_visible.shape) < 6
        is_outside = ((arcs < top_left) | (arcs > bottom_right)).any(-1)
        point_costs = 1.2 * overlaps.any(-1) + 0.25 * is_near_edge + 5 * is_outside
        arc_costs = (point_costs * is_visible).sum(1)
        visible_counts = is_visible.sum(1)
        arc_costs += np.abs(ARC_HEIGHTS) / 40 + 99 * (visible_counts < 2)

        half_size = estimate_half_size(text)
        candidates = arcs[:, LABEL_POINT_INDICES]
        is_blocked = _find_overlaps(candidates, half_size + 1, centers, half_sizes).sum(-1) > 0
        is_clipped = (candidates - half_size < top_left) | (candidates + half_size > bottom_right)
        is_blocked |= is_clipped.any(-1)
        occlusions = _find_overlaps(candidates, half_size, routed_points, np.zeros(2)).sum(-1)
        hides_arrowhead = _find_overlaps(
            candidates, half_size + 9, centers[[object_index]], half_sizes[object_index]
        )
        occlusions += 8 * hides_arrowhead[..., 0]
        midpoint_distances = np.abs(ARC_PARAMETERS[LABEL_POINT_INDICES] - 0.5)
        costs = arc_costs[:, None] + 30 * is_blocked + 0.35 * occlusions + 3 * midpoint_distances
        arc, candidate = np.unravel_index(costs.argmin(), costs.shape)

        points = arcs[arc, is_visible[arc]] if visible_counts[arc] > 1 else arcs[arc]
        label_position = None if is_blocked[arc, candidate] else candidates[arc, candidate]
        routes.append(Route(points, label_position))
        routed_points = np.vstack([routed_points, points])
        if label_position is not None:
            centers = np.vstack([centers, label_position])
            half_sizes = np.vstack([half_sizes, half_size])
    return routes


def _create_arcs(start: Array, end: Array) -> Array:
    """Return (arcs, points, 2) parabolas from `start` to `end`, or loops if the two are equal."""
    t = ARC_PARAMETERS[:, None]
    heights = ARC_HEIGHTS[:, None, None]
    chord = end - start
    if not chord.any():
        angles = 2 * np.pi * t
        x = np.sin(angles) / 2
        y = (1 - np.cos(angles)) / 2
        return start + heights * np.hstack([x, y])
    normal = np.array([chord[1], -chord[0]]) / np.linalg.norm(chord)
    return start + t * chord + 4 * t * (1 - t) * heights * normal


def position_box_labels(
    names: dict[int, str], boxes: Array, image_size: Array
) -> dict[int, tuple[str, Array]]:
    """Position each box's label at the free corner that occludes the labelled boxes least.

    Args:
        names: The text of each box to label, by box index, in order of priority.
        boxes: (N, 4) x1, y1, x2, y2 in screen pixels.
        image_size: (2,) width and height in screen pixels.

    Returns:
        The text and the (2,) center of each label, by box index. If a name does not fit, the text
        is the box index. If that does not fit either, the box has no entry.
    """
    labels: dict[int, tuple[str, Array]] = {}
    centers = np.zeros((0, 2))
    half_sizes = np.zeros((0, 2))
    named_boxes = boxes[list(names)]
    box_areas = compute_box_areas(named_boxes)
    for box, name in names.items():
        x1, y1, x2, y2 = boxes[box]
        for text in name, str(box):
            half_size = estimate_half_size(text) * 0.9
            half_width, half_height = half_size
            rows = y1 - half_height, y2 + half_height, y1 + half_height  # above, below and inside
            corners = [(x, y) for y in rows for x in (x1 + half_width, x2 - half_width)]
            sides = [(x2 + half_width, y1 + half_height), (x1 - half_width, y1 + half_height)]
            candidates = np.array(corners + sides).clip(half_size, image_size - half_size)
            rectangles = np.hstack([candidates - half_size, candidates + half_size])
            intersections = compute_intersection_areas(rectangles[:, None], named_boxes[None])
            occlusions = (intersections / box_areas).sum(1)
            is_blocked = _find_overlaps(candidates, half_size, centers, half_sizes).sum(1) > 0
            costs = occlusions + 0.04 * np.arange(len(candidates)) + 99 * is_blocked
            best = costs.argmin()
            if not is_blocked[best]:
                labels[box] = text, candidates[best]
                centers = np.vstack([centers, candidates[best]])
                half_sizes = np.vstack([half_sizes, half_size])
                break
    return labels
