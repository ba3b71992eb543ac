"""The relation NMS of PE-Net's evaluator, which gives duplicate pairs different predicates.

Either duplicate can match an annotated pair by IoU, so this relaxes the graph constraint. Scores
with it are not comparable to scores without it.
"""

import numpy as np

from workbench.common import ragged
from workbench.common.boxes import compute_iou
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs

DUPLICATE_IOU = 0.6


def assign_predicates(objects: SceneGraphs, pairs: Array, predicate_scores: Array) -> Array:
    """Assign predicates by descending score, and deny each one to the conflicting pairs.

    Two pairs conflict if their subjects are duplicates and their objects are duplicates. Boxes of
    one image are duplicates if they have the same label and an IoU of at least `DUPLICATE_IOU`.

    Args:
        objects: The boxes and labels of some images.
        pairs: (P, 2) subject and object rows. Equal scores favor the earlier pair.
        predicate_scores: (P, R) scores of at least 0, with the background in column 0.

    Returns:
        (P,) int64 predicates. A pair with no positive score left gets 0, the background.
    """
    duplicates = _find_duplicates(objects)
    duplicate_keys = ragged.compute_pair_keys(duplicates)
    clusters = _label_clusters(duplicates, len(objects.boxes))
    # Only pairs of the same two clusters interact, so each round decides one pair of every group.
    groups = np.unique(ragged.compute_pair_keys(clusters[pairs]), return_inverse=True)[1]
    scores = predicate_scores.copy()
    scores[:, 0] = 0
    predicates = scores.argmax(1)
    pending = np.flatnonzero(np.bincount(groups)[groups] > 1)
    while len(pending := pending[predicates[pending] > 0]):
        best_scores = scores[pending, predicates[pending]]
        pending = pending[np.lexsort([pending, -best_scores, groups[pending]])]
        ranks = ragged.compute_indices_within_groups(groups[pending])
        winners = pending[np.arange(len(pending)) - ranks][ranks > 0]
        pending = pending[ranks > 0]
        is_conflicting = np.ones(len(pending), bool)
        for role in 0, 1:
            box_pairs = np.column_stack([pairs[winners, role], pairs[pending, role]])
            is_conflicting &= np.isin(ragged.compute_pair_keys(box_pairs), duplicate_keys)
        suppressed = pending[is_conflicting]
        scores[suppressed, predicates[winners[is_conflicting]]] = 0
        predicates[suppressed] = scores[suppressed].argmax(1)
    return predicates


def _find_duplicates(objects: SceneGraphs) -> Array:
    """Return the (M, 2) rows of all duplicate boxes, in both orders, and each box with itself."""
    keys = ragged.compute_pair_keys(np.column_stack([objects.box_image_indices, objects.labels]))
    candidates = np.column_stack(ragged.match_equal_keys(keys, keys))
    return candidates[compute_iou(*objects.boxes[candidates.T]) >= DUPLICATE_IOU]


def _label_clusters(duplicates: Array, box_count: int) -> Array:
    """Return the (N,) connected component of each box in the graph of `duplicates`."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    graph = coo_array((np.ones(len(duplicates)), duplicates.T), shape=(box_count, box_count))
    return csgraph.connected_components(graph, directed=False)[1].astype(np.int64)
