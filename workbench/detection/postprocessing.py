"""Selection of detections from the box head's output, by NMS within each class."""

import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.detection import ops

CLASS_NMS_THRESHOLD = 0.3
MAX_DETECTIONS_PER_CLASS = 300
LEADING_CLASS_COUNT = 8


def select_detections(
    probabilities: Tensor, class_boxes: Tensor, max_boxes: int, score_threshold: float
) -> tuple[Tensor, Tensor]:
    """Give each proposal its best class that survives NMS, and keep the best proposals.

    Args:
        probabilities: (B, S, C) class probabilities of S proposals.
        class_boxes: (B, S, C, 4) regressed box for each class, in input pixels.
        max_boxes: The maximum number of detections per image.
        score_threshold: The probability that a detection must exceed.

    Returns:
        (B, S) scores, which are 0 for proposals that are not kept, and (B, S) labels.
    """
    candidates = threshold_scores(probabilities, score_threshold)
    # The leading classes give a lower bound on the last kept score. A class below it needs no NMS.
    class_maxima = candidates.amax(1, keepdim=True)
    is_leading = class_maxima.argsort(dim=2, descending=True).argsort(dim=2) < LEADING_CLASS_COUNT
    kept_scores = apply_class_nms(candidates * is_leading, class_boxes)
    bound = F.pad(kept_scores.amax(2), (0, max_boxes)).topk(max_boxes).values[:, -1, None, None]
    kept_scores += apply_class_nms(
        candidates * (~is_leading & (class_maxima >= bound)), class_boxes
    )
    scores, labels = kept_scores.max(2)
    ranks = scores.argsort(dim=1, descending=True, stable=True).argsort(1)
    return scores * (ranks < max_boxes), labels


def threshold_scores(probabilities: Tensor, score_threshold: float) -> Tensor:
    """Set the background, and every (B, S, C) probability up to `score_threshold`, to 0."""
    return F.pad(F.threshold(probabilities[..., 1:], score_threshold, 0), (1, 0))


def apply_class_nms(scores: Tensor, class_boxes: Tensor) -> Tensor:
    """Set those of the (B, S, C) scores to 0 that NMS within each class suppresses."""
    [indices] = scores.flatten().nonzero(as_tuple=True)
    _, proposal_count, class_count = scores.shape
    groups = indices // (proposal_count * class_count) * class_count + indices % class_count
    boxes = class_boxes.flatten(0, 2)[indices]
    kept_indices = ops.apply_nms(boxes, scores.flatten()[indices], groups, CLASS_NMS_THRESHOLD)
    is_kept = torch.zeros_like(scores, dtype=torch.bool)
    is_kept.view(-1).index_fill_(0, indices[kept_indices], True)
    # SGB applies the limit in proposal order, not by score.
    return scores * (is_kept & (is_kept.cumsum(1) <= MAX_DETECTIONS_PER_CLASS))
