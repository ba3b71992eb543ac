"""SGB's RoIAlign, as one weighted lookup for all images and pyramid levels.

torchvision's needs one call per image size and level, and is many times slower on a CPU.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from workbench.common.ragged import Array, compute_offsets
from workbench.common.transfers import copy_to_device

POOLED_SIZE = 7  # bins per side of a box
SAMPLING_RATIO = 2  # sampling points per side of a bin


class FeatureTable:
    """Levels of a batch's feature pyramids, flattened to one (cells, channels) table.

    Args:
        groups: For each group of images, its (images, channels, H, W) map of each level.
        levels: The levels to include. Level 0 has the stride 4.
        order: (B,) the index of each image of the batch among the concatenated groups.
    """

    def __init__(self, groups: Sequence[Sequence[Tensor]], levels: range, order: Array) -> None:
        maps = [group[level] for level in levels for group in groups]
        parts = [x.permute(0, 2, 3, 1).flatten(0, 2) for x in maps]
        table = torch.cat(parts) if len(parts) > 1 else parts[0]
        self.table = table.float() if table.requires_grad else table  # gradients are summed
        sizes = np.array([(x.shape[3], x.shape[2]) for x in maps for _ in range(len(x))])
        layout = np.column_stack([compute_offsets(sizes.prod(1)), sizes])
        self.first_level = levels.start
        # (levels, B, 3): the first row, the width and the height of each map.
        self.map_layout = copy_to_device(layout.reshape(len(levels), -1, 3)[:, order], table.device)

    def align_boxes(self, boxes: Tensor, image_indices: Tensor, levels: Tensor) -> Tensor:
        """Pool each box from K levels.

        Args:
            boxes: (N, 4) x1, y1, x2, y2 in input pixels.
            image_indices: (N,) int64 image of each box.
            levels: (N, K) or (1, K) int64 levels.

        Returns:
            (N, 7, 7, K x channels) features.
        """
        return self._sum_taps(*self._compute_taps(boxes, image_indices, levels))

    def align_convolved(self, boxes: Tensor, image_indices: Tensor, conv: nn.Conv2d) -> Tensor:
        """Pool (N, 7, 7, channels) features from the 3 x 3 convolution of the first level.

        Both steps are linear, so `conv` is applied to the pooled bins and not to the whole map.
        """
        assert conv.bias is not None
        kernel_indices = torch.arange(9, device=boxes.device)[None]
        levels = torch.full_like(kernel_indices, self.first_level)
        shifts = kernel_indices % 3 - 1, kernel_indices // 3 - 1
        cells, weights = self._compute_taps(boxes, image_indices, levels, *shifts)
        bias_weights = weights[:, :, :, 4].sum(3, keepdim=True)  # there is no bias outside the map
        kernel = conv.weight.permute(0, 2, 3, 1).flatten(1)
        bins = F.linear(self._sum_taps(cells, weights), kernel)
        return bins + (bias_weights * conv.bias).to(bins.dtype)

    def _compute_taps(
        self,
        boxes: Tensor,
        image_indices: Tensor,
        levels: Tensor,
        x_shift: Tensor | int = 0,
        y_shift: Tensor | int = 0,
    ) -> tuple[Tensor, Tensor]:
        """Return the (N, 7, 7, K, 16) table rows that each bin reads, and their weights."""
        layout = self.map_layout[levels - self.first_level, image_indices[:, None]]
        first_rows, widths, heights = layout.unbind(2)
        x1, y1, x2, y2 = (boxes[:, None] / (4 << levels)[..., None]).unbind(2)
        columns, column_weights = _compute_axis_taps(x1, x2, widths, x_shift)
        rows, row_weights = _compute_axis_taps(y1, y2, heights, y_shift)
        rows = first_rows[:, None, :, None] + rows * widths[:, None, :, None]
        cells = rows[:, :, None, :, :, None] + columns[:, None, :, :, None]
        weights = row_weights[:, :, None, :, :, None] * column_weights[:, None, :, :, None]
        return cells.flatten(4), weights.flatten(4)

    def _sum_taps(self, cells: Tensor, weights: Tensor) -> Tensor:
        weights = weights.flatten(0, 3).to(self.table.dtype)
        bags = cells.flatten(0, 3)
        sums = F.embedding_bag(bags, self.table, mode="sum", per_sample_weights=weights)
        return sums.unflatten(0, cells.shape[:4]).flatten(3)


def _compute_axis_taps(
    start: Tensor, end: Tensor, length: Tensor, shift: Tensor | int
) -> tuple[Tensor, Tensor]:
    """Return the (N, 7, K, 4) cell indices and bilinear weights along one axis.

    As in SGB, boxes are not shifted by half a cell (torchvision's `aligned=False`).
    """
    shift = shift + torch.zeros_like(length)
    start, end, length, shift = (x[:, None, :, None] for x in (start, end, length, shift))
    point_count = POOLED_SIZE * SAMPLING_RATIO
    steps = torch.arange(point_count, device=start.device).view(POOLED_SIZE, 1, -1) + 0.5
    points = start + steps * (end - start).clamp(min=1) / point_count
    point_weights = ((points >= -1) & (points <= length)) / SAMPLING_RATIO
    points = points.nan_to_num().clamp(min=0).minimum(length - 1)
    lower_indices, fractions = points.long(), points.frac()
    indices = torch.cat([lower_indices, lower_indices + 1], 3) + shift
    clamped_indices = indices.clamp(min=0).minimum(length - 1)
    weights = torch.cat([(1 - fractions) * point_weights, fractions * point_weights], 3)
    return clamped_indices, weights * (clamped_indices == indices)
