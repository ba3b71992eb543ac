"""Box geometry for NumPy arrays and torch tensors.

Boxes have the shape (..., 4), as x1, y1, x2, y2 in pixels, and all functions broadcast. Both
corners are inclusive, so a width is x2 - x1 + 1. This is the convention of SGB's weights and of
both evaluation protocols.
"""

from typing import Any


def compute_box_sizes[Boxes: Any](boxes: Boxes) -> Boxes:
    """Return the (..., 2) width and height of each box."""
    return boxes[..., 2:] - boxes[..., :2] + 1


def compute_box_centers[Boxes: Any](boxes: Boxes) -> Boxes:
    """Return the (..., 2) x and y of each box's center."""
    return boxes[..., :2] + compute_box_sizes(boxes) / 2


def _multiply_sides[Boxes: Any](sizes: Boxes) -> Boxes:
    return sizes[..., 0] * sizes[..., 1]  # `prod` is many times slower over an axis of length 2


def compute_box_areas[Boxes: Any](boxes: Boxes) -> Boxes:
    """Return the (...) area of each box, in pixels."""
    return _multiply_sides(compute_box_sizes(boxes))


def compute_intersection_boxes[Boxes: Any](boxes1: Boxes, boxes2: Boxes) -> Boxes:
    """Return the (..., 4) intersections. For disjoint boxes, x2 < x1 or y2 < y1."""
    intersections = boxes1.clip(min=boxes2)
    intersections[..., 2:] = boxes1[..., 2:].clip(max=boxes2[..., 2:])
    return intersections


def compute_union_boxes[Boxes: Any](boxes1: Boxes, boxes2: Boxes) -> Boxes:
    """Return the (..., 4) smallest boxes that enclose both inputs."""
    unions = boxes1.clip(max=boxes2)
    unions[..., 2:] = boxes1[..., 2:].clip(min=boxes2[..., 2:])
    return unions


def clamp_inverted_boxes[Boxes: Any](boxes: Boxes) -> Boxes:
    """Return boxes with x2 >= x1 and y2 >= y1. Regression inverts a box narrower than a pixel."""
    return boxes.clip(min=boxes[..., [0, 1, 0, 1]])


def flip_boxes[Boxes: Any](boxes: Boxes, widths: Boxes) -> Boxes:
    """Flip boxes horizontally, within images of the given (..., 1) widths in pixels."""
    flipped = boxes[..., [2, 1, 0, 3]]
    flipped[..., ::2] = widths - 1 - flipped[..., ::2]
    return flipped


def compute_intersection_areas[Boxes: Any](boxes1: Boxes, boxes2: Boxes) -> Boxes:
    """Return the (...) area of each intersection, which is 0 for disjoint boxes."""
    sizes = compute_box_sizes(compute_intersection_boxes(boxes1, boxes2))
    return _multiply_sides(sizes.clip(min=0))


def compute_iou[Boxes: Any](boxes1: Boxes, boxes2: Boxes) -> Boxes:
    """Return the (...) intersection over union, elementwise after broadcasting."""
    intersection = compute_intersection_areas(boxes1, boxes2)
    return intersection / (compute_box_areas(boxes1) + compute_box_areas(boxes2) - intersection)
