"""The loss terms of Pixels2Graphs. Each function returns a scalar."""

import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.models.px2graph.slots import SlotAssignment


def compute_mean_or_zero(values: Tensor) -> Tensor:
    """Return the mean, or 0 if `values` is empty: jitter can move all objects out of the input."""
    return values.sum() / max(1, values.numel())


def compute_heatmap_loss(logits: Tensor, positive_cells: Tensor, sample_count: int) -> Tensor:
    """Return the expected binary cross-entropy of the positive cells and of sampled negative ones.

    Args:
        logits: (B, cells per image) heatmap.
        positive_cells: The indices into the flattened `logits` whose target is 1.
        sample_count: The number of cells per image, positive ones included.
    """
    cell_count = logits.shape[1]
    targets = logits.new_zeros(logits.numel()).index_fill_(0, positive_cells, 1).view(logits.shape)
    positive_counts = targets.sum(1, keepdim=True)
    # There are always at least as many negative cells as positive ones.
    negative_counts = (min(sample_count, cell_count) - positive_counts).maximum(positive_counts)
    sampling_probabilities = (negative_counts / (cell_count - positive_counts)).clamp(max=1)
    weights = targets.maximum(sampling_probabilities)
    total = F.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")
    return total / weights.sum()


def compute_score_loss(slots: SlotAssignment) -> Tensor:
    """Return the binary cross-entropy of slot occupancy, in the cells with an occupied slot."""
    logits = slots.outputs["score"][..., 0]
    targets = torch.zeros_like(logits)
    targets[slots.cell_indices, slots.slot_indices] = 1
    losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return compute_mean_or_zero(losses[targets.any(1)])


def compute_class_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy of (N, C) logits and (N,) targets."""
    return compute_mean_or_zero(F.cross_entropy(logits, targets, reduction="none"))


def compute_offset_loss(offsets: Tensor, targets: Tensor) -> Tensor:
    """Return the mean Huber loss of (N, 4) box offsets."""
    return compute_mean_or_zero(F.huber_loss(offsets, targets, reduction="none"))


def compute_pull_loss(predicted_tags: Tensor, target_tags: Tensor) -> Tensor:
    """Return the mean squared error between relations' tags and those of their two objects."""
    return compute_mean_or_zero((predicted_tags - target_tags).square())


def compute_push_loss(tags: Tensor, image_indices: Tensor, margin: float) -> Tensor:
    """Return the squared hinge loss that keeps the (N, D) tags of an image `margin` apart."""
    first, second = (image_indices[:, None] == image_indices).triu(1).nonzero().T
    distances = (tags[first] - tags[second]).norm(dim=1)
    return compute_mean_or_zero((margin - distances).relu().square())
