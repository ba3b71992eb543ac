"""Boxes on the grid of Pixels2Graphs: cell indices, anchors, box offsets and box maps.

Boxes are x1, y1, x2, y2 in pixels of the letterboxed input. `grid_side` is the number of cells on a
side of the grid. A cell index counts the cells of a batch by image, then by row, then by column.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.common.boxes import compute_box_centers, compute_box_sizes, compute_iou
from workbench.features.hourglass import STRIDE

ANCHOR_SIZES = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)  # of the input side: 16 to 256 pixels of 512
ANCHOR_RATIOS = (0.5, 1, 2)  # height over width
ANCHOR_COUNT = len(ANCHOR_SIZES) * len(ANCHOR_RATIOS)


def ravel_cells(coordinates: Tensor, image_indices: Tensor, grid_side: int) -> Tensor:
    """Convert (N, 2) columns and rows, and (N,) image indices, to (N,) cell indices."""
    return (image_indices * grid_side + coordinates[:, 1]) * grid_side + coordinates[:, 0]


def unravel_cells(cells: Tensor, grid_side: int) -> Tensor:
    """Convert (N,) cell indices to (N, 2) columns and rows."""
    return torch.stack([cells % grid_side, cells // grid_side % grid_side], 1)


def locate_object_cells(boxes: Tensor, image_indices: Tensor, grid_side: int) -> Tensor:
    """Return the (N,) index of the cell that contains each box's center, or is nearest to it."""
    coordinates = (compute_box_centers(boxes) // STRIDE).clamp(0, grid_side - 1).long()
    return ravel_cells(coordinates, image_indices, grid_side)


def locate_relation_cells(subject_cells: Tensor, object_cells: Tensor, grid_side: int) -> Tensor:
    """Return the (P,) index of the cell at the floored midpoint of two (P,) cell indices."""
    sums = unravel_cells(subject_cells, grid_side) + unravel_cells(object_cells, grid_side)
    return ravel_cells(sums // 2, subject_cells // grid_side**2, grid_side)


def compute_anchor_sizes(grid_side: int, device: torch.device) -> Tensor:
    """Return the (ANCHOR_COUNT, 2) widths and heights of the anchors, in input pixels."""
    fractions = [
        (size / ratio**0.5, size * ratio**0.5) for size in ANCHOR_SIZES for ratio in ANCHOR_RATIOS
    ]
    return torch.tensor(fractions, device=device) * grid_side * STRIDE


def match_anchors(boxes: Tensor, grid_side: int) -> Tensor:
    """Return the (N,) index of the anchor that has the highest IoU with each box's size."""
    # Aligning the corners at the origin gives the same IoU as aligning the centers.
    aligned_boxes = F.pad(compute_box_sizes(boxes)[:, None] - 1, (2, 0))
    aligned_anchors = F.pad(compute_anchor_sizes(grid_side, boxes.device) - 1, (2, 0))
    return compute_iou(aligned_boxes, aligned_anchors).argmax(1)


def encode_boxes(boxes: Tensor, cells: Tensor, anchor_indices: Tensor, grid_side: int) -> Tensor:
    """Encode (N, 4) boxes relative to their (N,) cells and (N,) anchors.

    Returns:
        (N, 4) offsets: (center - cell center) / anchor size, and ln(size / anchor size).
    """
    cell_centers = (unravel_cells(cells, grid_side) + 0.5) * STRIDE
    anchor_sizes = compute_anchor_sizes(grid_side, boxes.device)[anchor_indices]
    shifts = (compute_box_centers(boxes) - cell_centers) / anchor_sizes
    return torch.cat([shifts, (compute_box_sizes(boxes) / anchor_sizes).log()], 1)


def decode_boxes(offsets: Tensor, cells: Tensor, anchor_indices: Tensor, grid_side: int) -> Tensor:
    """Invert `encode_boxes`: convert (N, 4) offsets to (N, 4) boxes."""
    anchor_sizes = compute_anchor_sizes(grid_side, offsets.device)[anchor_indices]
    centers = (unravel_cells(cells, grid_side) + 0.5) * STRIDE + offsets[:, :2] * anchor_sizes
    half_sizes = anchor_sizes * offsets[:, 2:].clamp(max=5).exp() / 2
    return torch.cat([centers - half_sizes, centers + half_sizes - 1], 1)


def rasterize_box_maps(
    boxes: Tensor, image_indices: Tensor, map_indices: Tensor, shape: tuple[int, int, int]
) -> Tensor:
    """Draw given boxes as input maps for the hourglass.

    Args:
        boxes: (N, 4).
        image_indices: (N,) image of each box.
        map_indices: (N,) map on which each box is drawn.
        shape: The image count B, the map count M and `grid_side`.

    Returns:
        (B, 2 * M, grid_side, grid_side). A map has two channels: 1 in the cells of box centers, and
        the fraction of each cell that boxes cover.
    """
    image_count, map_count, grid_side = shape
    cell_count = grid_side**2
    edges = torch.arange(grid_side, device=boxes.device)
    starts = boxes[:, :2, None] / STRIDE
    ends = (boxes[:, 2:, None] + 1) / STRIDE
    axis_coverage = (ends.minimum(edges + 1) - starts.maximum(edges)).clamp(min=0)
    column_coverage, row_coverage = axis_coverage.unbind(1)
    coverage = (row_coverage[:, :, None] * column_coverage[:, None]).flatten(1)
    center_cells = locate_object_cells(boxes, image_indices, grid_side) % cell_count
    channels = torch.stack([F.one_hot(center_cells, cell_count), coverage], 1)
    maps = boxes.new_zeros(image_count * map_count, 2, cell_count)
    maps.index_add_(0, image_indices * map_count + map_indices, channels)
    return maps.clamp_(max=1).view(image_count, 2 * map_count, grid_side, grid_side)
