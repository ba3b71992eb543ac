"""Selection of images by their ground-truth relations, and by what the two sides make of them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from workbench.common.errors import WorkbenchError, format_list, resolve_choice
from workbench.common.ragged import Array
from workbench.metrics.annotated_frame import AnnotatedFrame
from workbench.metrics.ranking import FOUND
from workbench.metrics.relation_changes import LOSS_REASONS, RelationChanges
from workbench.views.analysis.scene import PairSelection

GAINED = "gained"
LOST = "lost"
MISSED = "missed"
OUTCOMES = (GAINED, LOST, FOUND, MISSED, *LOSS_REASONS)


@dataclass(frozen=True)
class RelationFilter:
    """Conditions that one ground-truth relation must all meet. None is no condition.

    The fields are the parameters of `Dashboard.images`.
    """

    predicate: str | None = None
    said: str | None = None
    lost: str | None = None
    class_name: str | None = None
    zero_shot: bool | None = None
    outcome: str | None = None
    baseline_said: str | None = None

    def describe_conditions(self) -> str:
        """Describe the images that this selects, such as "Images with “on”, class “hat”"."""
        phrases = [
            self.predicate and f"“{self.predicate}”",
            self.said and f"predicted as “{self.said}”",
            self.baseline_said and f"predicted as “{self.baseline_said}” by the baseline",
            self.lost and f"lost ({self.lost})",
            self.class_name and f"class “{self.class_name}”",
            {True: "zero-shot", False: "seen in training", None: ""}[self.zero_shot],
            self.outcome and f"outcome “{self.outcome}”",
        ]
        description = ", ".join(phrase for phrase in phrases if phrase)
        return f"Images with {description}" if description else "All images"


@dataclass(frozen=True, eq=False)
class FilteredImages:
    """The images that have a relation which meets `conditions`.

    Attributes:
        changes: The results of both sides.
        classes: The class names, with the background first.
        conditions: The filter.
    """

    changes: RelationChanges
    classes: tuple[str, ...]
    conditions: RelationFilter

    @cached_property
    def table(self) -> pd.DataFrame:
        """The counts of the selected relations by image id, most changed image first."""
        return AnnotatedFrame(self.changes.count_selected_by_image(self._is_selected))

    def find_selection(self, image_id: str) -> PairSelection:
        """Return a selected relation of a listed image; if possible, a gained or lost one."""
        targets = self.changes.ranking.matches.targets
        image_index = targets.index_by_id[image_id]
        rows = np.flatnonzero(self._is_selected & (targets.relation_image_indices == image_index))
        row = rows[np.abs(self.changes.signs[rows]).argmax()]
        subject, object_ = (targets.relations[row, :2] - targets.box_offsets[image_index]).tolist()
        return PairSelection("truth", subject, object_)

    @cached_property
    def _is_selected(self) -> Array:
        conditions = self.conditions
        changes = self.changes
        masks = [changes.select_relations(conditions.predicate, conditions.said, conditions.lost)]
        if conditions.baseline_said is not None:
            baseline_changes = replace(changes, debiased=changes.baseline)
            masks.append(baseline_changes.select_relations(None, conditions.baseline_said, None))
        if conditions.class_name is not None:
            masks.append(self._select_class(conditions.class_name))
        if conditions.zero_shot is not None:
            masks.append(changes.debiased.relations["zero_shot"] == conditions.zero_shot)
        if conditions.outcome is not None:
            masks.append(self._select_outcome(conditions.outcome))
        return np.logical_and.reduce(masks)

    def _select_class(self, class_name: str) -> Array:
        class_names = self.classes[1:]
        if class_name not in class_names:
            raise WorkbenchError(
                f"Unknown class_name {class_name!r}. Choose from: {format_list(class_names)}."
            )
        labels = self.changes.ranking.matches.targets.triplets[:, :2]
        return (labels == class_names.index(class_name) + 1).any(1)

    def _select_outcome(self, outcome: str) -> Array:
        outcome = resolve_choice("outcome", outcome, OUTCOMES)
        changes = self.changes
        ranks = changes.debiased.relations["R"]
        if outcome in (GAINED, LOST):
            return changes.signs == (1 if outcome == GAINED else -1)
        if outcome == MISSED:
            return ranks >= changes.top
        return changes.ranking.classify_targets(ranks, changes.top) == outcome
