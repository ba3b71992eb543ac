"""Decoding of object labels from logits, with the later NMS of Zellers et al. 2018."""

import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.common.boxes import compute_iou
from workbench.features.base import ObjectFeatures

LATER_NMS_THRESHOLD = 0.5  # the IoU from which two boxes cannot have the same label
MAX_OVERLAPS = 1 << 22  # IoUs that are computed at a time


def compute_initial_probabilities(objects: ObjectFeatures, class_count: int) -> Tensor:
    """Return (N, C) label probabilities: the given labels as one-hot rows, or the detector's."""
    if objects.logits is None:
        return F.one_hot(objects.labels, class_count).float()
    return objects.logits.detach().softmax(1)


def select_foreground_labels(logits: Tensor) -> Tensor:
    """Return the class with the highest of the (..., C) logits, excluding the background."""
    return logits[..., 1:].argmax(-1) + 1


def decode_labels(objects: ObjectFeatures, logits: Tensor, overwrite: bool = False) -> Tensor:
    """Select each box's best foreground class; for a Faster R-CNN's boxes, by the later NMS.

    Args:
        objects: The N boxes of a batch.
        logits: (N, C) object logits.
        overwrite: Whether a box that the NMS selects twice takes its last label, as in SGB's
            decoder, or keeps its first, as in SGB's ranking.

    Returns:
        (N,) int64 labels.
    """
    if objects.class_boxes is None:
        return select_foreground_labels(logits)
    if logits not in objects.decoded_labels:
        grid = objects.grid
        probabilities = grid.pad(logits.detach().softmax(1), fill=-1)
        labels = apply_later_nms(probabilities, grid.pad(objects.class_boxes))
        objects.decoded_labels[logits] = grid.unpad(labels)
    return objects.decoded_labels[logits][:, int(overwrite)]


def decode_foreground_labels(objects: ObjectFeatures, logits: Tensor, is_training: bool) -> Tensor:
    """Select (N,) labels from (N, C) logits as SGB's Transformer does, never the background.

    In inference on a Faster R-CNN's boxes, it applies the later NMS with overwriting.
    """
    if is_training or objects.class_boxes is None:
        return select_foreground_labels(logits)
    grid = objects.grid
    if logits.shape[1] > grid.shape[1]:  # no box can be denied every class, so the cache applies
        return decode_labels(objects, logits, overwrite=True)
    probabilities = grid.pad(logits.detach().softmax(1), fill=-1)
    labels = apply_later_nms(probabilities, grid.pad(objects.class_boxes), background_score=-1)
    return grid.unpad(labels)[:, 1]


def apply_later_nms(
    probabilities: Tensor, class_boxes: Tensor, background_score: float = 0
) -> Tensor:
    """Label each image's boxes by falling score, and deny each label to the overlapping boxes.

    When every remaining score is 0, a box can be selected again.

    Args:
        probabilities: (B, S, C) class probabilities, and -1 in a slot without a box.
        class_boxes: (B, S, C, 4) x1, y1, x2, y2 of each box as each class.
        background_score: Replaces the background's probability. At -1, it is never selected.

    Returns:
        (B, S, 2) int64: the first foreground label that each box was given, and its last label.
    """
    image_count, slot_count, class_count = probabilities.shape
    image_indices = torch.arange(image_count, device=class_boxes.device)
    is_present = probabilities[..., 0] >= 0
    chunks = class_boxes.split(max(1, MAX_OVERLAPS // (image_count * slot_count**2)), 2)
    overlaps = torch.cat(
        [compute_iou(x[:, :, None], x[:, None]) >= LATER_NMS_THRESHOLD for x in chunks], 3
    )
    overlaps &= is_present[:, None, :, None]  # indexed by image, box, other box and class
    scores = probabilities.clone()
    scores[..., 0].masked_fill_(is_present, background_score)
    selected_boxes, selected_labels = [], []
    for _ in range(slot_count):
        flat_index = scores.flatten(1).argmax(1)
        box, label = flat_index // class_count, flat_index % class_count
        column = label[:, None, None].expand(-1, slot_count, 1)
        is_suppressed = overlaps[image_indices, box, :, label][..., None]
        scores.scatter_(2, column, scores.gather(2, column).masked_fill_(is_suppressed, 0))
        scores.scatter_(1, box[:, None, None].expand(-1, 1, class_count), -1)
        selected_boxes.append(box)
        selected_labels.append(label)
    boxes, labels = torch.stack(selected_boxes, 1), torch.stack(selected_labels, 1)
    # Keys sort by step. An image takes one step for each of its boxes.
    keys = torch.arange(slot_count, device=labels.device) * class_count + labels
    end_key = slot_count * class_count
    first_keys = keys.where(is_present & (labels > 0), end_key)
    first = torch.full_like(keys, end_key).scatter_reduce_(1, boxes, first_keys, "amin")
    last = torch.zeros_like(keys).scatter_reduce_(1, boxes, keys * is_present, "amax")
    return torch.stack([first, last], 2) % class_count
