"""Removal of redundant boxes and relations from a graph that is shown to a person.

No metric uses this: the benchmark protocols score the full ranking.
"""

from collections.abc import Sequence

import numpy as np

from workbench.common import ragged
from workbench.common.boxes import compute_box_areas, compute_intersection_areas, compute_iou
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import normalize_spelling
from workbench.decision.predictions import Predictions

SAME_KIND_COVERAGE = 0.7  # the intersection, as a fraction of the smaller box
ANY_CLASS_IOU = 0.7
# Names in the usual vocabularies that detectors give to one and the same object.
SYNONYMS = (
    ("airplane", "plane"),
    ("bike", "bicycle"),
    ("coat", "jacket"),
    ("desk", "table"),
    ("glasses", "sunglasses"),
    ("hat", "cap", "helmet"),
    ("luggage", "suitcase"),
    ("pants", "pant", "jeans", "jean", "shorts", "short"),
    ("person", "people", "man", "men", "guy", "woman", "lady", "player", "skier"),
    ("road", "street"),
)
_CANONICAL_NAMES = {name: names[0] for names in SYNONYMS for name in names}


def get_class_kind(class_name: str, class_names: Sequence[str]) -> str:
    """Return a name that a class shares with its synonyms and its plural among `class_names`."""
    name = normalize_spelling(class_name)
    if name not in _CANONICAL_NAMES and class_name.removesuffix("s") in class_names:
        name = name.removesuffix("s")
    return _CANONICAL_NAMES.get(name, name)


def find_distinct_boxes(image: SceneGraphs, class_names: Sequence[str]) -> Array:
    """Keep one detection of each object, by greedy suppression in descending order of score.

    A box duplicates a better one if it has nearly the same extent, or if it is of the same kind and
    one of the two mostly covers the other, as a part or a group does.

    Args:
        image: The detections of one image.
        class_names: The names of the labels.

    Returns:
        (N,) bool, whether each box is kept.
    """
    rows, columns = image.boxes[:, None], image.boxes[None]
    smaller_areas = np.minimum(compute_box_areas(rows), compute_box_areas(columns))
    is_covered = compute_intersection_areas(rows, columns) >= SAME_KIND_COVERAGE * smaller_areas
    kinds = np.array([get_class_kind(class_names[x], class_names) for x in image.labels], str)
    is_duplicate = compute_iou(rows, columns) >= ANY_CLASS_IOU
    is_duplicate |= is_covered & (kinds[:, None] == kinds)
    is_kept = np.zeros(len(image.boxes), bool)
    for box in np.argsort(-image.scores, kind="stable"):
        is_kept[box] = not (is_duplicate[box] & is_kept).any()
    return is_kept


def select_distinct_relations(predictions: Predictions, is_box_kept: Array) -> Predictions:
    """Keep the best relation between each two kept boxes, so that none is beside its inverse.

    Args:
        predictions: Ranked pairs.
        is_box_kept: (N,) bool. The result still has all boxes, so that their indices stay valid.
    """
    is_candidate = is_box_kept[predictions.pairs].all(1) & (predictions.triplet_scores > 0)
    rows = np.flatnonzero(is_candidate)
    keys = ragged.compute_pair_keys(np.sort(predictions.pairs[rows], axis=1))
    _, first_indices = np.unique(keys, return_index=True)
    return predictions.select_pairs(rows[np.sort(first_indices)])


def remove_duplicates(
    predictions: Predictions, task: str, class_names: Sequence[str]
) -> tuple[Predictions, Array]:
    """Return one image's distinct relations, and the (N,) mask of its distinct boxes.

    Only detected boxes, those of the `task` "sgdet", can be duplicates.
    """
    is_box_kept = np.ones(len(predictions.objects.boxes), bool)
    if task == "sgdet":
        is_box_kept = find_distinct_boxes(predictions.objects, class_names)
    return select_distinct_relations(predictions, is_box_kept), is_box_kept
