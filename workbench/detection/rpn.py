"""The region proposal network, and the selection of proposals from its output."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.rpn import RPNHead

from workbench.detection import ops
from workbench.detection.fpn import FeaturePyramids

STRIDES = (4, 8, 16, 32, 64)
ANCHOR_RATIOS = (0.23232838, 0.63365731, 1.28478321, 3.15089189)  # height over width
DELTA_WEIGHTS = (1.0, 1.0, 1.0, 1.0)
NMS_IOU_THRESHOLD = 0.7
CANDIDATES_PER_PROPOSAL = 6  # anchors of each level that enter NMS, per requested proposal
# The columns of an anchor table. A padding row has the objectness -inf.
BOX = slice(0, 4)
DELTAS = slice(4, 8)
OBJECTNESS = 8
LEVEL = 9


def build_cell_anchors() -> Tensor:
    """Return the (levels, ratios, 4) anchors of the top left cell, in input pixels."""
    strides = torch.tensor(STRIDES)[:, None]
    ratios = torch.tensor(ANCHOR_RATIOS)
    widths = (strides / ratios.sqrt()).round()  # SGB rounds the sides before it scales them
    half_sizes = (8 * torch.stack([widths, (widths * ratios).round()], -1) - 1) / 2
    centers = (strides[..., None] - 1) / 2
    return torch.cat([centers - half_sizes, centers + half_sizes], -1)


class ProposalNetwork(nn.Module):
    """Scores and regresses the anchors of every pyramid level.

    Args:
        width: The channel count of the pyramid.
    """

    anchors: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.head = RPNHead(width, len(ANCHOR_RATIOS))
        self.register_buffer("anchors", build_cell_anchors())

    def forward(self, pyramids: FeaturePyramids) -> list[Tensor]:
        """Return a (B, anchors, 10) float32 anchor table for each level."""
        return [
            pyramids.map_groups(partial(self._build_anchor_table, level, pyramids))
            for level in range(len(STRIDES))
        ]

    def _build_anchor_table(
        self, level: int, pyramids: FeaturePyramids, maps: Sequence[Tensor]
    ) -> Tensor:
        (logits,), (deltas,) = self.head([maps[level]])
        cell_anchors = self.anchors[level]
        image_count = len(logits)
        rows, columns = (torch.arange(side, device=logits.device) for side in logits.shape[2:])
        shifts = STRIDES[level] * torch.cartesian_prod(rows, columns).flip(1).tile(2)
        boxes = (shifts[:, None] + cell_anchors).flatten(0, 1).expand(image_count, -1, -1)
        logits = logits.permute(0, 2, 3, 1).reshape(image_count, -1, 1).float()
        deltas = deltas.permute(0, 2, 3, 1).reshape(image_count, -1, 4).float()
        table = torch.cat([boxes, deltas, logits, torch.full_like(logits, level)], 2)
        max_cell_count = max(group[level].shape[2:].numel() for group in pyramids.groups)
        padding = len(cell_anchors) * max_cell_count - table.shape[1]
        return F.pad(table, (0, 0, 0, padding), value=-torch.inf)


@torch.no_grad()
def select_proposals(
    levels: list[Tensor], sizes: Tensor, count: int, count_per_level: int | None = None
) -> tuple[Tensor, Tensor]:
    """Select each image's best boxes after NMS within each level.

    Args:
        levels: The anchor tables of `ProposalNetwork`.
        sizes: (B, 2) image widths and heights in input pixels.
        count: The maximum number of proposals per image.
        count_per_level: The maximum number of proposals per level; by default `count`.

    Returns:
        (B, S, 4) boxes in input pixels in descending order of objectness, with S <= `count`, and
        a (B, S) mask that is false for padding.
    """
    candidates_per_level = CANDIDATES_PER_PROPOSAL * (count_per_level or count)
    candidates = torch.cat([_select_top_anchors(x, candidates_per_level) for x in levels], 1)
    # NMS ignores boxes with lower scores, so a first attempt on the best few usually suffices.
    for depth in 3 * count, candidates.shape[1]:
        anchors = _select_top_anchors(candidates, depth)
        rows = anchors.flatten(0, 1).nan_to_num(neginf=0)
        boxes = ops.decode_boxes(rows[:, DELTAS], rows[:, BOX], DELTA_WEIGHTS)
        boxes = ops.clip_boxes(boxes.view(len(anchors), -1, 4), sizes[:, None])
        is_kept = _apply_level_nms(boxes, anchors[..., OBJECTNESS], anchors[..., LEVEL])
        if count_per_level:
            level_indices = anchors[..., LEVEL].where(is_kept, 0).long()
            is_in_level = F.one_hot(level_indices, len(STRIDES)).bool() & is_kept[..., None]
            is_kept = (is_in_level & (is_in_level.cumsum(1) <= count_per_level)).any(2)
        if depth >= candidates.shape[1] or is_kept.sum(1).min() >= count:
            break
    indices = is_kept.byte().argsort(dim=1, descending=True, stable=True)[:, :count]
    return boxes.take_along_dim(indices[..., None], 1), is_kept.take_along_dim(indices, 1)


def _select_top_anchors(anchors: Tensor, count: int) -> Tensor:
    rows = anchors[..., OBJECTNESS].topk(min(count, anchors.shape[1])).indices
    return anchors.take_along_dim(rows[..., None], 1)


def _apply_level_nms(boxes: Tensor, objectness: Tensor, levels: Tensor) -> Tensor:
    """Return the (B, S) mask of kept boxes. They are sorted by objectness, so padding is last."""
    is_valid = objectness > -torch.inf
    image_indices = torch.arange(len(boxes), device=boxes.device)[:, None]
    groups = (image_indices * len(STRIDES) + levels.where(is_valid, 0).long()).flatten()
    ranks = torch.arange(len(groups), device=boxes.device)
    kept_indices = ops.apply_nms(boxes.flatten(0, 1), -ranks, groups, NMS_IOU_THRESHOLD)
    is_kept = torch.zeros_like(groups, dtype=torch.bool).index_fill_(0, kept_indices, True)
    return is_valid & is_kept.view_as(is_valid)
