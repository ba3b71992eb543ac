"""Rescoring of an open-vocabulary detector's boxes, and labeling of given boxes by their votes."""

import numpy as np

from workbench.common.boxes import compute_box_areas, compute_intersection_areas, compute_iou
from workbench.common.cache import CacheEntry
from workbench.common.ragged import Array

# A logistic regression for "VRD's annotation has this box", fitted to OWL-ViT's boxes on 256 of the
# 700 training images of vrd-photos. `python -m workbench.runs.refit` prints these numbers.
# docs/model-card.md has the details.
WEIGHTS = {"score": 1.25, "size": 0.38, "class": 0.54, "rank": -0.79, "covered": -0.53}
BIAS = 4.44
POWER = 2  # the exponent of that probability: the best R@50 of 1, 2 and 3 on the same images


def compute_rescoring_features(
    detections: CacheEntry, class_frequencies: Array
) -> dict[str, Array]:
    """Compute the inputs of the logistic regression.

    Args:
        detections: One image's N `boxes`, `labels` and `scores`, in descending order of score.
        class_frequencies: (C,) each class's fraction of the training boxes.

    Returns:
        An (N,) array for each name in `WEIGHTS`.
    """
    boxes, labels = detections["boxes"], detections["labels"]
    areas = compute_box_areas(boxes)
    image_size = boxes[:, 2:].max(0, initial=0) + 1  # hundreds of boxes reach the image's edges
    is_better_of_class = (labels[:, None] == labels) & np.tri(len(labels), k=-1, dtype=bool)
    smaller_areas = np.minimum(areas[:, None], areas)
    coverage = compute_intersection_areas(boxes[:, None], boxes[None]) / smaller_areas
    return {
        "score": np.log(detections["scores"].clip(min=1e-5)),
        "size": np.log(areas / image_size.prod()),
        "class": np.log(class_frequencies[labels] + 1e-5),
        "rank": np.log1p(is_better_of_class.sum(1)),
        "covered": (coverage * is_better_of_class).max(1, initial=0),
    }


def rescore_detections(detections: CacheEntry, class_frequencies: Array) -> CacheEntry:
    """Score and sort detections by how probably they are part of a scene graph.

    The arguments are those of `compute_rescoring_features`.
    """
    features = compute_rescoring_features(detections, class_frequencies)
    logits = np.asarray(BIAS + sum(WEIGHTS[name] * values for name, values in features.items()))
    scores: Array = ((1 + np.exp(-logits)) ** -POWER).astype(np.float32)
    order = np.argsort(-scores, kind="stable")
    return {name: values[order] for name, values in (detections | {"scores": scores}).items()}


def vote_labels(boxes: Array, detections: CacheEntry, class_count: int) -> tuple[Array, Array]:
    """Label boxes by the votes of the detections that overlap them.

    Args:
        boxes: (N, 4) x1, y1, x2, y2 in original pixels.
        detections: The `boxes`, `labels` and `scores` that were detected in the same image.
        class_count: The number of foreground classes.

    Returns:
        The (N,) labels, and each label's (N,) float32 fraction of its box's votes.
    """
    ious = compute_iou(boxes[:, None], detections["boxes"][None])
    votes = ious.astype(float) ** 4 * detections["scores"]
    totals = np.full((class_count, len(boxes)), 1e-30)  # uniform for a box without any vote
    np.add.at(totals, detections["labels"] - 1, votes.T)
    return totals.argmax(0) + 1, (totals.max(0) / totals.sum(0)).astype(np.float32)
