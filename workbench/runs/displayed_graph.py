"""The part of an image's predictions that figures, pages and tables show."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.common.ragged import Array
from workbench.decision.cleanup import remove_duplicates
from workbench.decision.predictions import Predictions
from workbench.runs.calibration import Calibration

MIN_PROBABILITY = 0.1  # of a relation with a calibrated score
MIN_RELATIVE_SCORE = 0.1  # without a calibration, as a fraction of the image's best score
MIN_ISOLATED_BOX_SCORE = 0.25  # of a detection that is shown without any relation


class DisplayedGraph(NamedTuple):
    """The boxes and relations of one image that are shown.

    Attributes:
        predictions: The P relations, best first, with all of the image's boxes.
        scores: (P,) probabilities if there is a calibration, and else ranking scores.
        box_indices: The boxes that are shown, in ascending order.
    """

    predictions: Predictions
    scores: Array
    box_indices: Array

    @classmethod
    def from_predictions(cls, predictions: Predictions) -> "DisplayedGraph":
        """Show every box and relation of one image."""
        box_indices = np.arange(len(predictions.objects.boxes))
        return cls(predictions, predictions.triplet_scores, box_indices)


@dataclass(frozen=True)
class GraphFilter:
    """Removes duplicate boxes, inverse relations and weak relations.

    Attributes:
        task: The task of the predictions. Boxes that were given are always shown.
        class_names: The names of the labels.
        calibration: Converts the scores to probabilities, if there is one.
    """

    task: str
    class_names: Sequence[str]
    calibration: Calibration | None

    def __call__(self, predictions: Predictions, top: int | None = None) -> DisplayedGraph:
        """Select at most `top` of one image's ranked relations, and the boxes to show with them."""
        distinct, is_shown = remove_duplicates(predictions, self.task, self.class_names)
        scores = distinct.triplet_scores
        threshold = MIN_RELATIVE_SCORE * scores.max(initial=0)
        if self.calibration:
            scores, threshold = self.calibration.compute_probabilities(scores), MIN_PROBABILITY
        rows = np.flatnonzero(scores >= threshold)[:top]
        if self.task == "sgdet":
            is_shown &= predictions.objects.scores >= MIN_ISOLATED_BOX_SCORE
            is_shown[distinct.pairs[rows]] = True
        return DisplayedGraph(distinct.select_pairs(rows), scores[rows], np.flatnonzero(is_shown))

    def describe_scores(self) -> str:
        """Return sentences on what is omitted and what a score means."""
        prefix = "Duplicates, inverse relations and relations with a score below"
        if self.calibration is None:
            return (
                f"{prefix} {MIN_RELATIVE_SCORE:g} times the image's best are omitted. The scores "
                "are not calibrated."
            )
        return (
            f"{prefix} {MIN_PROBABILITY:g} are omitted. A score is the probability that the "
            f"annotation of {self.calibration.dataset} would list the relation."
        )
