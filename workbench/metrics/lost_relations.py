"""The analysis of Tang et al., Figure 6, from two `Scores` of the same images."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from workbench.metrics.base import TOP_K
from workbench.metrics.relation_changes import NO_PREDICATE
from workbench.metrics.scores import Scores


def count_lost_relations(score_pairs: Iterable[tuple[Scores, Scores]]) -> pd.Series:
    """Count the relations that a baseline has in its top 100, and that a method does not.

    Args:
        score_pairs: The baseline's and the method's scores, for each seed.

    Returns:
        The counts of all seeds by "true" and "predicted" predicate, largest first. The prediction
        is "(none)" if the pair is not in the method's top 100.
    """
    frames = []
    for baseline, debiased in score_pairs:
        relations = debiased.relations
        is_lost = (baseline.relations["R"] < TOP_K) & (relations["R"] >= TOP_K)
        names = np.array([NO_PREDICATE, *debiased.predicates[1:]], object)
        columns = {"true": relations["predicate"], "predicted": relations["said"]}
        frames.append(
            pd.DataFrame({key: names[values[is_lost]] for key, values in columns.items()})
        )
    return pd.concat(frames).value_counts()
