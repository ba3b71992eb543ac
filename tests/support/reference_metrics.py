"""Slow, literal definitions of the metrics, and random inputs to compare the evaluator on."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

import workbench as wb
from tests.support.builders import generate_scenes
from workbench.common import ragged

PERSON_VOCABULARY = wb.Vocabulary.from_names(["person", "cup"], ["hold", "look", "lift", "wash"])
PERSON = 1


class Triplet(NamedTuple):
    """A ground-truth or predicted relation, with everything that a match depends on."""

    image: int
    labels: tuple[int, int]
    predicate: int
    boxes: tuple[tuple[float, ...], tuple[float, ...]]
    score: float = 1


def generate_detections(seed, image_count=6):
    """Return ground truth with overlapping boxes, and SGDet predictions for shifted copies."""
    rng = np.random.default_rng(seed)
    targets = generate_scenes(rng, image_count, classes=2, predicates=4, boxes=(3, 6))
    rows = np.arange(len(targets.boxes)).repeat(2)
    shifts = rng.uniform(3, 14, (len(rows), 2)) * np.tile([[1], [-1]], (len(rows) // 2, 1))
    labels = np.where(rng.random(len(rows)) < 0.85, targets.labels[rows], 3 - targets.labels[rows])
    objects = targets.replace_boxes(
        2 * targets.box_counts,
        targets.boxes[rows] + np.tile(shifts, 2),
        labels,
        rng.uniform(0.3, 1, len(rows)),
    )
    pairs = ragged.enumerate_ordered_pairs(objects.box_counts)
    scores = rng.dirichlet(np.ones(5), len(pairs)).astype(np.float32)
    return targets, wb.Predictions(objects, pairs, scores, scores[:, 0]).sort_pairs()


def compute_iou(first, second):
    """Return the IoU of two boxes whose corners are inclusive."""
    width = max(min(first[2], second[2]) - max(first[0], second[0]) + 1, 0)
    height = max(min(first[3], second[3]) - max(first[1], second[1]) + 1, 0)
    areas = [(box[2] - box[0] + 1) * (box[3] - box[1] + 1) for box in (first, second)]
    return width * height / (sum(areas) - width * height)


def compute_relation_iou(first, second):
    """Return the smaller of the subjects' and the objects' IoU."""
    return min(map(compute_iou, first.boxes, second.boxes))


def compute_phrase_iou(first, second):
    """Return the IoU of the union boxes."""

    def enclose(subject, target):
        return (*map(min, subject[:2], target[:2]), *map(max, subject[2:], target[2:]))

    return compute_iou(enclose(*first.boxes), enclose(*second.boxes))


def build_triplet(graphs, pair, predicate, score=1):
    """Describe the relation between two rows of `graphs.boxes`."""
    return Triplet(
        int(graphs.box_image_indices[pair[0]]),
        tuple(graphs.labels[list(pair)].tolist()),
        int(predicate),
        tuple(map(tuple, graphs.boxes[list(pair)].tolist())),
        score,
    )


def list_targets(targets):
    """Return the ground-truth triplets."""
    return [build_triplet(targets, row[:2], row[2]) for row in targets.relations]


def list_predictions(predictions, predicates_per_pair, top):
    """Return the best `top` triplets of each image, by descending score."""
    triplets = []
    for pair, scores in zip(predictions.pairs, predictions.predicate_scores, strict=True):
        pair_score = predictions.objects.scores[pair].prod()
        for predicate in 1 + np.argsort(-scores[1:])[:predicates_per_pair]:
            score = float(pair_score * scores[predicate])
            triplets.append(build_triplet(predictions.objects, pair, predicate, score))
    counts = Counter()
    kept = []
    for triplet in sorted(triplets, key=lambda triplet: -triplet.score):
        counts[triplet.image] += 1
        if counts[triplet.image] <= top:
            kept.append(triplet)
    return kept


def is_found(target, detections, ignores_predicate=False):
    """Return whether any detection matches `target`."""
    return any(
        detection[:2] == target[:2]
        and (ignores_predicate or detection.predicate == target.predicate)
        and compute_relation_iou(detection, target) >= 0.5
        for detection in detections
    )


def compute_average_precisions(targets, detections, get_category, compute_overlap):
    """Return PASCAL VOC's all-point AP in percent, by category.

    `compute_overlap(detection, target)` is 0 for a target that the detection may not claim.
    """
    outcomes = defaultdict(list)
    claimed = set()
    for detection in detections:
        category = get_category(detection)
        overlaps = [
            compute_overlap(detection, target)
            if (target.image, get_category(target)) == (detection.image, category)
            else 0
            for target in targets
        ]
        best = int(np.argmax(overlaps))
        is_true = overlaps[best] >= 0.5 and best not in claimed
        claimed |= {best} if is_true else set()
        outcomes[category].append(is_true)
    values = {}
    for category, count in Counter(map(get_category, targets)).items():
        hits = outcomes[category]
        precisions = np.cumsum(hits) / np.arange(1, len(hits) + 1)
        values[category] = 100 * sum(max(precisions[i:]) for i in np.flatnonzero(hits)) / count
    return values
