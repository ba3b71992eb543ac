"""Faster R-CNN's four training losses, with SGB's thresholds and sample sizes.

torchvision's Matcher and sampler are not used, because they synchronize with a GPU per image.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from workbench.batching.batch import Batch
from workbench.common.boxes import compute_iou
from workbench.data.graphs import SceneGraphs
from workbench.detection import faster_rcnn, ops, rpn
from workbench.detection.faster_rcnn import FasterRCNN
from workbench.detection.fpn import FeaturePyramids
from workbench.detection.rpn import BOX, DELTAS, OBJECTNESS

ANCHOR_SAMPLE_COUNT = 256
BACKGROUND_IOU_THRESHOLD = 0.3
# The match indices of a box that has no target.
BACKGROUND = -1
IGNORED = -2


class DetectorLoss(nn.Module):
    """The training objective of a Faster R-CNN.

    Args:
        detector: The model.
        proposal_count: The number of proposals per image.
        box_sample_count: The number of those proposals that train the box head.
    """

    def __init__(self, detector: FasterRCNN, proposal_count: int, box_sample_count: int) -> None:
        super().__init__()
        self.detector = detector
        self.proposal_count = proposal_count
        self.box_sample_count = box_sample_count

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the four scalar loss terms of a device batch, or none if it has no image."""
        if not len(batch.targets):
            return {}
        pyramids = self.detector.compute_pyramids(batch)
        levels = self.detector.rpn(pyramids)
        proposal_losses = _compute_proposal_losses(batch, torch.cat(levels, 1))
        return proposal_losses | self._compute_box_head_losses(batch, pyramids, levels)

    def _compute_box_head_losses(
        self, batch: Batch, pyramids: FeaturePyramids, levels: list[Tensor]
    ) -> dict[str, Tensor]:
        detector = self.detector
        boxes, is_valid = detector.propose_boxes(
            levels, batch, self.proposal_count, add_targets=True
        )
        matches = match_boxes(boxes, batch.boxes, batch.targets, 0.5).where(is_valid, IGNORED)
        image_indices, rows = sample_boxes(matches, self.box_sample_count)
        boxes, matches = boxes[image_indices, rows], matches[image_indices, rows]
        target_rows = matches.clamp(min=0)
        targets = ops.encode_boxes(batch.boxes[target_rows], boxes, faster_rcnn.DELTA_WEIGHTS)
        labels = batch.labels[target_rows] * (matches >= 0)
        features = detector.extractor(pyramids.pool_boxes(boxes, image_indices))
        deltas = detector.regressor(features).unflatten(1, (-1, 4))
        deltas = deltas.take_along_dim(labels[:, None, None], 1)[:, 0]
        return {
            "classes": F.cross_entropy(detector.classifier(features), labels),
            "class_boxes": compute_box_loss(deltas, targets, labels > 0, beta=1),
        }


def _compute_proposal_losses(batch: Batch, anchors: Tensor) -> dict[str, Tensor]:
    boxes = anchors[..., BOX].detach().nan_to_num(neginf=-1)
    is_inside = (ops.clip_boxes(boxes, batch.image_sizes[:, None]) == boxes).all(2)
    matches = match_boxes(boxes, batch.boxes, batch.targets, 0.7, allow_low_quality_matches=True)
    matches = matches.where(is_inside, IGNORED)
    indices = sample_boxes(matches, ANCHOR_SAMPLE_COUNT)
    anchors, matches = anchors[indices], matches[indices]
    targets = ops.encode_boxes(batch.boxes[matches.clamp(min=0)], boxes[indices], rpn.DELTA_WEIGHTS)
    is_matched = matches >= 0
    objectness = anchors[:, OBJECTNESS]
    return {
        "objectness": F.binary_cross_entropy_with_logits(objectness, is_matched.float()),
        "anchor_boxes": compute_box_loss(anchors[:, DELTAS], targets, is_matched, beta=1 / 9),
    }


def match_boxes(
    boxes: Tensor,
    target_boxes: Tensor,
    targets: SceneGraphs,
    iou_threshold: float,
    allow_low_quality_matches: bool = False,
) -> Tensor:
    """Match each box with the target box of its image that it overlaps most.

    Args:
        boxes: (B, S, 4) boxes in input pixels.
        target_boxes: (N, 4) annotated boxes in the same pixels.
        targets: The B images, which give each image's rows of `target_boxes`.
        iou_threshold: The minimum IoU of a match.
        allow_low_quality_matches: Whether each target's best boxes match below that IoU too.

    Returns:
        (B, S) int64 rows of `target_boxes`. An unmatched box has `BACKGROUND` below an IoU of
        0.3, and `IGNORED` otherwise.
    """
    matches = []
    for image_boxes, start, count in zip(
        boxes, targets.box_offsets, targets.box_counts, strict=True
    ):
        ious = compute_iou(target_boxes[start : start + count, None], image_boxes)
        best_ious, rows = ious.max(0)
        is_matched = best_ious >= iou_threshold
        if allow_low_quality_matches:
            is_matched |= (ious == ious.amax(1, keepdim=True)).any(0)
        unmatched = torch.where(best_ious < BACKGROUND_IOU_THRESHOLD, BACKGROUND, IGNORED)
        matches.append((start + rows).where(is_matched, unmatched))
    return torch.stack(matches)


def sample_boxes(matches: Tensor, count: int) -> tuple[Tensor, ...]:
    """Sample up to `count` boxes per image, of which at most half are matched.

    Args:
        matches: The (B, S) result of `match_boxes`.
        count: The sample size per image.

    Returns:
        The image index and the row of each sampled box.
    """
    sort_keys = 1 - torch.rand_like(matches, dtype=torch.float32)

    def sample_mask(is_candidate: Tensor, limit: Tensor | int) -> Tensor:
        keys, rows = (sort_keys * is_candidate).topk(min(count, matches.shape[1]))
        is_sampled = (keys > 0) & (torch.arange(rows.shape[1], device=rows.device) < limit)
        return torch.zeros_like(is_candidate).scatter(1, rows, is_sampled)

    is_positive = sample_mask(matches >= 0, count // 2)
    is_negative = sample_mask(matches == BACKGROUND, count - is_positive.sum(1, keepdim=True))
    return (is_positive | is_negative).nonzero(as_tuple=True)


def compute_box_loss(deltas: Tensor, targets: Tensor, is_positive: Tensor, beta: float) -> Tensor:
    """Sum the smooth L1 loss of (N, 4) deltas over the positive samples, and divide it by N."""
    total = F.smooth_l1_loss(deltas[is_positive], targets[is_positive], reduction="sum", beta=beta)
    return total / len(deltas)
