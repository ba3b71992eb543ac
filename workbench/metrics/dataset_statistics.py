"""Statistics of a dataset's predicate distribution."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from workbench.data.dataset import Dataset


class ClassPairStatistics(NamedTuple):
    """The training relations between one subject class and one object class."""

    subject_class: str
    object_class: str
    relation_count: int
    predicate_fractions: dict[str, float]  # by decreasing frequency


def count_predicates(dataset: Dataset, split: str = "train") -> pd.Series:
    """Count the relations of each predicate in `split`, most frequent first."""
    names = dataset.vocabulary.predicates
    predicates = dataset.split(split).relations[:, 2]
    counts = np.bincount(predicates, minlength=len(names))
    return pd.Series(counts[1:], names[1:]).sort_values(ascending=False, kind="stable")


def compute_class_pair_statistics(
    dataset: Dataset, pair_count: int
) -> tuple[list[ClassPairStatistics], float]:
    """Measure how well the subject and object classes predict the predicate in the train split.

    Returns:
        The statistics of the `pair_count` most frequent class pairs, and the fraction of all
        relations whose predicate is the most frequent one of their class pair.
    """
    vocabulary = dataset.vocabulary
    triplets = pd.DataFrame(
        dataset.split("train").triplets, columns=["subject", "object", "predicate"]
    )
    groups = triplets.value_counts().groupby(level=["subject", "object"], sort=False)
    statistics = []
    for subject_label, object_label in groups.sum().nlargest(pair_count).index:
        counts = groups.get_group((subject_label, object_label))
        relation_count = int(counts.sum())
        predicates = counts.index.get_level_values("predicate")
        fractions = {
            vocabulary.predicates[predicate]: count / relation_count
            for predicate, count in zip(predicates, counts.tolist(), strict=True)
        }
        classes = vocabulary.classes[subject_label], vocabulary.classes[object_label]
        statistics.append(ClassPairStatistics(*classes, relation_count, fractions))
    return statistics, groups.max().sum() / len(triplets)
