"""The division of predicates into head, body and tail by their frequency in training."""

from functools import cache

import numpy as np

from workbench.common.ragged import Array
from workbench.data.dataset import Dataset
from workbench.data.readers.vg150 import load_standard_vocabulary
from workbench.data.vocabulary import Vocabulary, normalize_spelling

GROUP_NAMES = ("head", "body", "tail")
MIN_HEAD_PERCENT = 80
MAX_TAIL_PERCENT = 2
# The division that papers on VG150 use (Li et al. 2021). All other predicates are the tail.
VG150_HEAD = ("behind", "has", "in", "near", "of", "on", "wearing")
VG150_BODY = (
    *("above", "and", "at", "attached to", "belonging to", "carrying", "for", "hanging from"),
    *("holding", "in front of", "looking at", "over", "parked on", "riding", "sitting on"),
    *("standing on", "under", "walking on", "watching", "wears", "with"),
)


@cache
def _load_vg150_predicates() -> set[str]:
    return set(map(normalize_spelling, load_standard_vocabulary().predicates[1:]))


def count_training_predicates(dataset: Dataset) -> Array:
    """Return the (R,) relation count of each predicate outside the test split."""
    counts = np.zeros(len(dataset.vocabulary.predicates), np.int64)
    for split, graphs in dataset.stored.items():
        if split != "test":
            counts += np.bincount(graphs.relations[:, 2], minlength=len(counts))
    return counts


def assign_frequency_groups(vocabulary: Vocabulary, counts: Array | None) -> tuple[str, ...]:
    """Assign each predicate to "head", "body" or "tail".

    VG150's predicates have fixed groups. Otherwise, the head is the fewest predicates that have
    80% of the relations, and the tail the most that have at most 2%. Predicates with equal counts
    are all in the more frequent group.

    Args:
        vocabulary: The predicate names.
        counts: (R,) training count of each predicate. The background's is ignored.

    Returns:
        The group of each predicate, with "" for the background. Empty if there are no counts.
    """
    names = [normalize_spelling(name) for name in vocabulary.predicates[1:]]
    if set(names) == _load_vg150_predicates():
        groups = dict.fromkeys(map(normalize_spelling, VG150_HEAD), "head")
        groups |= dict.fromkeys(map(normalize_spelling, VG150_BODY), "body")
        return ("", *(groups.get(name, "tail") for name in names))
    if counts is None or not np.any(counts[1:]):
        return ()
    counts = np.asarray(counts)[1:]
    ascending = np.sort(counts)
    cumulative = np.concatenate([[0], ascending.cumsum()])
    total = cumulative[-1]
    sums_up_to = cumulative[np.searchsorted(ascending, counts, "right")]  # with equal counts
    is_head = 100 * (total - sums_up_to) < MIN_HEAD_PERCENT * total
    is_tail = 100 * sums_up_to <= MAX_TAIL_PERCENT * total
    return ("", *np.select([is_head, is_tail], ["head", "tail"], "body").tolist())
