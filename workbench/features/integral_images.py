"""Exact means of feature maps over boxes, at a constant cost per box."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.common.transfers import copy_to_device

MIN_BOX_SIDE = 0.01  # as a fraction of the image side


class IntegralImages(NamedTuple):
    """The summed-area tables of M feature maps of any sizes, with C channels each."""

    table: Tensor  # (rows, C): (height + 1) * (width + 1) rows per map, without the channel means
    channel_means: Tensor  # (M, C)
    layout: Tensor  # (M, 3) int64: each map's first row, width and height

    def pool_boxes(self, boxes: Tensor, map_indices: Tensor) -> Tensor:
        """Average each box over its feature map, without host synchronization.

        Args:
            boxes: (N, K, 4) x1, y1, x2, y2, as fractions of the image sides.
            map_indices: (N,) int64 index of the feature map of each group of K boxes.

        Returns:
            (N, K, C) means, in the dtype of the table.
        """
        layout = self.layout[map_indices][:, None, None]
        first_row, size = layout[..., 0], layout[..., 1:]
        boxes = boxes.to(self.table.dtype)
        low = boxes[..., :2].clamp(0, 1 - MIN_BOX_SIDE)
        high = boxes[..., 2:].maximum(low + MIN_BOX_SIDE).clamp(max=1)
        # Each box edge interpolates between two grid lines: 4 signed weights per axis.
        edges = torch.stack([low, high], 2) * size
        lines = edges.long().minimum(size - 1)
        low_fraction, high_fraction = (edges - lines).unbind(2)
        weights = torch.stack(
            [low_fraction - 1, 1 - high_fraction, -low_fraction, high_fraction], 2
        )
        x_weights, y_weights = (weights / edges.diff(dim=2)).unbind(3)
        x, y = torch.cat([lines, lines + 1], 2).unbind(3)
        rows = (first_row + y * (size[..., 0] + 1))[..., None] + x[..., None, :]
        weights = y_weights[..., None] * x_weights[..., None, :]
        means = F.embedding_bag(
            rows.view(-1, 16), self.table, per_sample_weights=weights.view(-1, 16), mode="sum"
        )
        return means.unflatten(0, boxes.shape[:2]).add_(self.channel_means[map_indices][:, None])


def build_integral_images(map_batches: Sequence[Tensor], dtype: torch.dtype) -> IntegralImages:
    """Build the summed-area tables of one or more (maps, height, width, C) tensors, in order."""
    tables, channel_means, layout = [], [], []
    row_count = 0
    for maps in map_batches:
        map_count, height, width, channel_count = maps.shape
        table = maps.new_zeros(map_count, height + 1, width + 1, channel_count, dtype=dtype)
        sums = table[:, 1:, 1:].copy_(maps)
        # Centering keeps the sums small, so that their float32 differences are accurate.
        means = sums.mean((1, 2), keepdim=True)
        sums.sub_(means).cumsum_(1).cumsum_(2)
        tables.append(table.flatten(0, 2))
        channel_means.append(means.flatten(1))
        for _ in range(map_count):
            layout.append((row_count, width, height))
            row_count += (height + 1) * (width + 1)
    table = torch.cat(tables) if len(tables) > 1 else tables[0]
    return IntegralImages(
        table, torch.cat(channel_means), copy_to_device(torch.tensor(layout), table.device)
    )
