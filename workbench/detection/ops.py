"""Box operations in SGB's convention: x1, y1, x2, y2, with both corners inside the box."""

import math

import torch
from torch import Tensor
from torchvision import ops
from torchvision.models.detection._utils import BoxCoder

from workbench.common.boxes import compute_box_centers, compute_box_sizes

MAX_LOG_SCALE = math.log(1000 / 16)
# The box count of one NMS call on a GPU, whose overlap mask then takes 1.25 GB.
MAX_SINGLE_NMS_BOXES = 100_000


def _convert_to_exclusive(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[..., :2], boxes[..., 2:] + 1], -1)


def apply_nms(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """Apply non-maximum suppression within each group.

    Args:
        boxes: (N, 4) boxes with non-negative coordinates.
        scores: (N,) scores.
        groups: (N,) int64 group indices.
        threshold: The IoU above which the box with the lower score is suppressed.

    Returns:
        The indices of the remaining boxes, in descending order of score.
    """
    # Groups are separated by an offset. In float32, a box's rounding would depend on its batch.
    boxes = _convert_to_exclusive(boxes).double()
    scores = scores.double()
    if boxes.is_cuda and 0 < len(boxes) <= MAX_SINGLE_NMS_BOXES:
        # For many boxes, batched_nms would synchronize with the GPU once per group.
        return ops.nms(boxes + groups[:, None] * (boxes.max() + 1), scores, threshold)
    return ops.batched_nms(boxes, scores, groups, threshold)


def decode_boxes(deltas: Tensor, boxes: Tensor, weights: tuple[float, ...]) -> Tensor:
    """Apply regression deltas to boxes.

    torchvision's BoxCoder is not used, because it makes a blocking upload in every call.

    Args:
        deltas: (N, 4K) dx, dy, dw, dh of K regressors.
        boxes: (N, 4) reference boxes.
        weights: The divisors of dx, dy, dw and dh, which are equal for both axes.

    Returns:
        (N, K, 4) float32 boxes.
    """
    deltas = deltas.float().unflatten(1, (-1, 4))
    sizes = compute_box_sizes(boxes)[:, None]
    centers = deltas[..., :2] / weights[0] * sizes + compute_box_centers(boxes)[:, None]
    half_sizes = (deltas[..., 2:] / weights[2]).clamp(max=MAX_LOG_SCALE).exp() * sizes / 2
    return torch.cat([centers - half_sizes, centers + half_sizes - 1], 2)


def encode_boxes(targets: Tensor, boxes: Tensor, weights: tuple[float, ...]) -> Tensor:
    """Return the (N, 4) deltas with which `decode_boxes` maps (N, 4) `boxes` to `targets`."""
    coder = BoxCoder(weights)
    return coder.encode_single(_convert_to_exclusive(targets), _convert_to_exclusive(boxes))


def clip_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip (..., 4) boxes to images of the (..., 2) widths and heights in `sizes`."""
    return boxes.clamp(min=0).minimum(sizes.tile(2) - 1)
