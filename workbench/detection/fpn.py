"""The feature pyramid network (Lin et al. 2017), and box pooling from the pyramids of a batch."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import FeaturePyramidNetwork

from workbench.common.boxes import compute_box_areas
from workbench.common.transfers import copy_to_device
from workbench.detection.roi_align import FeatureTable

POOLED_LEVEL_COUNT = 4  # boxes are pooled from P2 to P5


class PyramidNetwork(FeaturePyramidNetwork):
    """torchvision's feature pyramid network, for images whose sides are multiples of 32."""

    def forward(self, maps: list[Tensor], sparse: bool) -> list[Tensor]:
        """Compute the levels P2 to P6.

        Args:
            maps: The backbone's (B, channels, H, W) maps at the strides 4, 8, 16 and 32.
            sparse: Whether to omit P2's output convolution, which `FeaturePyramids` then applies
                to the pooled boxes only.
        """
        merged = [lateral(x) for lateral, x in zip(self.inner_blocks, maps, strict=True)]
        for coarse, fine in pairwise(merged[::-1]):  # nearest upsampling, without a copy
            fine.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).add_(coarse[:, :, :, None, :, None])
        levels = [
            x if sparse and x is merged[0] else output_conv(x)
            for output_conv, x in zip(self.layer_blocks, merged, strict=True)
        ]
        return [*levels, levels[-1][:, :, ::2, ::2]]


class FeaturePyramids:
    """The feature pyramids of a batch, whose images went through the backbone in groups.

    Args:
        groups: For each group, its (images, channels, H, W) map of each level.
        group_indices: For each group, the indices of its images in the batch.
        deferred_conv: The output convolution that a sparse P2 lacks.
    """

    def __init__(
        self,
        groups: Sequence[Sequence[Tensor]],
        group_indices: Sequence[list[int]],
        deferred_conv: nn.Conv2d | None = None,
    ) -> None:
        order = np.concatenate(group_indices).argsort()
        self.groups = groups
        self._order = copy_to_device(order, groups[0][0].device)
        dense_levels = range(1 if deferred_conv else 0, POOLED_LEVEL_COUNT)
        self._table = FeatureTable(groups, dense_levels, order)
        self._sparse_p2 = deferred_conv and (FeatureTable(groups, range(1), order), deferred_conv)

    def map_groups(self, function: Callable[[Sequence[Tensor]], Tensor]) -> Tensor:
        """Apply `function` to each group's maps, and return its rows in the batch's order."""
        first, *others = map(function, self.groups)
        return torch.cat([first, *others]).index_select(0, self._order) if others else first

    def pool_boxes(self, boxes: Tensor, image_indices: Tensor) -> Tensor:
        """Pool each box from the level that matches its size (Lin et al., Eq. 1).

        Args:
            boxes: (N, 4) x1, y1, x2, y2 in input pixels.
            image_indices: (N,) int64 image of each box.

        Returns:
            (N, channels, 7, 7) features.
        """
        scales = compute_box_areas(boxes).sqrt() / 224
        levels = (2 + torch.log2(scales + 1e-6)).floor().nan_to_num()[:, None]
        dense_levels = levels.clamp(self._table.first_level, POOLED_LEVEL_COUNT - 1).long()
        bins = self._table.align_boxes(boxes, image_indices, dense_levels)
        if self._sparse_p2:
            p2_table, conv = self._sparse_p2
            p2_bins = p2_table.align_convolved(boxes, image_indices, conv)
            bins = bins.where(levels[..., None, None] > 0, p2_bins)
        return bins.permute(0, 3, 1, 2)

    def pool_all_levels(self, boxes: Tensor, image_indices: Tensor) -> Tensor:
        """Pool as `pool_boxes` does, but from all four levels: (N, 4 x channels, 7, 7)."""
        levels = torch.arange(self._table.first_level, POOLED_LEVEL_COUNT, device=boxes.device)
        bins = self._table.align_boxes(boxes, image_indices, levels[None])
        if self._sparse_p2:
            p2_table, conv = self._sparse_p2
            bins = torch.cat([p2_table.align_convolved(boxes, image_indices, conv), bins], 3)
        return bins.permute(0, 3, 1, 2)
