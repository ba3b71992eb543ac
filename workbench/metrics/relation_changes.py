"""The ground-truth relations that a decision gains or loses relative to a baseline."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from workbench.common.errors import WorkbenchError, format_list, resolve_choice
from workbench.common.ragged import Array
from workbench.metrics.ranking import FILTERED, RANKED_TOO_LOW, UNMATCHED, WRONG_PREDICATE, Ranking
from workbench.metrics.scores import Scores

LOSS_REASONS = (WRONG_PREDICATE, FILTERED, RANKED_TOO_LOW, UNMATCHED)
NO_PREDICATE = "(none)"


@dataclass(frozen=True, eq=False)
class RelationChanges:
    """A comparison of two results on the same images, per ground-truth relation.

    Attributes:
        baseline: The scores to compare against.
        debiased: The scores under the compared decision.
        ranking: The ranking that `debiased` was computed from.
        top: A relation counts as recalled if its zero-based rank is below this.
    """

    baseline: Scores
    debiased: Scores
    ranking: Ranking
    top: int

    @cached_property
    def signs(self) -> Array:
        """(relations,) 1 for a gained relation, -1 for a lost one and 0 otherwise."""
        was_recalled = self.baseline.relations["R"] < self.top
        is_recalled = self.debiased.relations["R"] < self.top
        return is_recalled.astype(np.int8) - was_recalled

    @cached_property
    def _lost_relations(self) -> tuple[Array, Array]:
        """The indices of the lost relations, and the reason for each."""
        indices = np.flatnonzero(self.signs < 0)
        reasons = self.ranking.classify_targets(self.debiased.relations["R"], self.top, indices)
        return indices, reasons

    @property
    def _predicate_names(self) -> list[str]:
        return [NO_PREDICATE, *self.debiased.predicates[1:]]

    def count_losses(self) -> pd.DataFrame:
        """Count the lost relations by true predicate, predicted predicate and reason.

        This is the analysis of Tang et al., Figure 6. The largest count is first.
        """
        indices, reasons = self._lost_relations
        names = np.array(self._predicate_names, object)
        targets = self.debiased.relations["predicate"][indices]
        predictions = self.ranking.predicted_predicates[indices]
        keys = (targets * len(names) + predictions) * 2 + (reasons == FILTERED)
        _, first_indices, counts = np.unique(keys, return_index=True, return_counts=True)
        order = np.argsort(-counts, kind="stable")
        rows = first_indices[order]
        columns = {
            "true": names[targets[rows]],
            "said": names[predictions[rows]],
            "reason": reasons[rows],
            "relations": counts[order],
        }
        return pd.DataFrame(columns)

    def count_by_image(
        self,
        true_predicate: str | None = None,
        predicted_predicate: str | None = None,
        loss_reason: str | None = None,
    ) -> pd.DataFrame:
        """Count the selected relations of each image that has any, most changed image first.

        Args:
            true_predicate: Select only relations with this predicate.
            predicted_predicate: Select only relations that are predicted as this.
            loss_reason: Select only relations that are lost for this one of LOSS_REASONS.

        Returns:
            The columns "boxes", "relations", "gained" and "lost", indexed by image id.

        Raises:
            WorkbenchError: A predicate or the reason is unknown.
        """
        is_selected = self.select_relations(true_predicate, predicted_predicate, loss_reason)
        return self.count_selected_by_image(is_selected)

    def count_selected_by_image(self, is_selected: Array) -> pd.DataFrame:
        """Do `count_by_image` for the relations that a (relations,) bool mask selects."""
        targets = self.ranking.matches.targets
        image_indices = self.debiased.relations["image"]
        masks = {
            "relations": is_selected,
            "gained": is_selected & (self.signs > 0),
            "lost": is_selected & (self.signs < 0),
        }
        columns = {"boxes": targets.box_counts}
        for name, mask in masks.items():
            columns[name] = np.bincount(image_indices[mask], minlength=len(targets))
        relation_counts = columns["relations"]
        change_counts = columns["gained"] + columns["lost"]
        order = np.lexsort([-relation_counts, -change_counts])
        order = order[relation_counts[order] > 0]
        index = pd.Index(targets.ids[order], name="image", dtype=object)
        return pd.DataFrame({name: values[order] for name, values in columns.items()}, index)

    def select_relations(
        self, true_predicate: str | None, predicted_predicate: str | None, loss_reason: str | None
    ) -> Array:
        """Return the (relations,) bool mask of the relations that `count_by_image` counts."""
        relations = self.debiased.relations
        names = self._predicate_names
        is_selected = np.ones(len(self.signs), bool)
        predicted = relations["said"] if loss_reason is None else self.ranking.predicted_predicates
        for values, name in (
            (relations["predicate"], true_predicate),
            (predicted, predicted_predicate),
        ):
            if name is None:
                continue
            if name not in names:
                raise WorkbenchError(
                    f"Unknown predicate {name!r}. Choose from: {format_list(names)}."
                )
            is_selected &= values == names.index(name)
        if loss_reason is not None:
            indices, reasons = self._lost_relations
            has_reason = reasons == resolve_choice("reason", loss_reason, LOSS_REASONS)
            is_selected &= np.bincount(indices[has_reason], minlength=len(is_selected)) > 0
        return is_selected
