"""Geometry features of boxes and of pairs of boxes.

Boxes are x1, y1, x2, y2. `image_sizes` has the width and height of each row's image, in the pixels
of the boxes.
"""

import torch
from torch import Tensor

from workbench.common.boxes import (
    compute_box_areas,
    compute_box_centers,
    compute_box_sizes,
    compute_intersection_areas,
    compute_intersection_boxes,
    compute_union_boxes,
)

BOX_GEOMETRY_WIDTH = 9
RELATIVE_GEOMETRY_WIDTH = 39
SGB_GEOMETRY_WIDTH = 32


def compute_box_geometry(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Return the (N, 9) size, center, corners and area of (N, 4) boxes, as image fractions."""
    coordinates = torch.cat([compute_box_sizes(boxes), compute_box_centers(boxes), boxes], 1)
    fractions = coordinates / image_sizes.repeat(1, 4)
    return torch.cat([fractions, fractions[:, :2].prod(1, keepdim=True)], 1)


def compute_relative_geometry(subjects: Tensor, objects: Tensor, image_sizes: Tensor) -> Tensor:
    """Describe each box of a pair relative to the image and to the other box.

    Args:
        subjects: (P, 4) boxes.
        objects: (P, 4) boxes.
        image_sizes: (P, 2).

    Returns:
        (P, 39) features, each scaled to the order of 1.
    """
    union_sizes = compute_box_sizes(compute_union_boxes(subjects, objects))
    intersection_sizes = compute_box_sizes(compute_intersection_boxes(subjects, objects))
    center_offsets = compute_box_centers(subjects) - compute_box_centers(objects)
    intersection_areas = compute_intersection_areas(subjects, objects)
    subject_areas, object_areas = compute_box_areas(subjects), compute_box_areas(objects)
    overlap_ratios = [
        intersection_areas / (subject_areas + object_areas - intersection_areas),
        intersection_areas / subject_areas,
        intersection_areas / object_areas,
    ]
    columns = [
        2 * (subjects - objects) / union_sizes.repeat(1, 2),
        2 * center_offsets / union_sizes,
        (compute_box_sizes(subjects) / compute_box_sizes(objects)).log() / 2,
        2 * torch.stack(overlap_ratios, 1) - 1,
        (intersection_sizes / union_sizes) * 2,
    ]
    for boxes in subjects, objects:
        sizes = compute_box_sizes(boxes)
        columns += [
            4 * boxes / image_sizes.repeat(1, 2) - 2,
            (sizes / image_sizes).log() + 1,
            (sizes[:, :1] / sizes[:, 1:]).log(),
            (center_offsets / sizes).asinh(),
            2 * sizes / union_sizes - 1,
            2 * (intersection_sizes / sizes).clamp(min=-1) - 1,
        ]
    return torch.cat(columns, 1)


def compute_sgb_geometry(subjects: Tensor, objects: Tensor, image_sizes: Tensor) -> Tensor:
    """Compute SGB's pair geometry.

    Args:
        subjects: (P, 4) boxes.
        objects: (P, 4) boxes.
        image_sizes: (P, 2).

    Returns:
        (P, 32) corners, center and size of the subject, the object, their union and their
        intersection, as fractions of the image's longer side.
    """

    def describe_boxes(boxes: Tensor) -> Tensor:
        return torch.cat([boxes, compute_box_centers(boxes), compute_box_sizes(boxes)], 1)

    scale = image_sizes.amax(1, keepdim=True).clamp(min=100)
    # SGB scales these two before it adds a pixel to their sides, and its checkpoints require that.
    unions = compute_union_boxes(subjects, objects) / scale
    intersections = compute_intersection_boxes(subjects, objects) / scale
    is_intersecting = (intersections[:, 2:] >= intersections[:, :2]).all(1, keepdim=True)
    columns = [
        describe_boxes(subjects) / scale,
        describe_boxes(objects) / scale,
        describe_boxes(unions),
        describe_boxes(intersections) * is_intersecting,
    ]
    return torch.cat(columns, 1)
