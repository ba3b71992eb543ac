"""`PredictionSource`: predictions under any decision, with cached rankings and scores."""

import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from workbench.common.errors import WorkbenchError
from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import Vocabulary
from workbench.decision.decision import Decision
from workbench.decision.predictions import Predictions
from workbench.evidence.evidence import Evidence
from workbench.metrics.evaluator import Evaluator
from workbench.metrics.ranking import Ranking
from workbench.metrics.scores import Scores
from workbench.metrics.threshold_curve import compute_threshold_curve
from workbench.metrics.zero_shot import ZeroShot
from workbench.runs.run import Run

# Denser near 1, where most background scores are. None disables the filter, and is plotted at 1.
THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, None)
MAX_ADJUSTED_RANKINGS = 4
ALL_SEEN = ZeroShot(np.zeros((0, 3)), seen=False)  # for a source with unknown training data
RUN_REQUIRED_MESSAGE = "Stored predictions hold only final scores. This view needs a run."


class PredictionSource:
    """The base class of what the explorer shows: a run, or stored predictions.

    Attributes:
        label: A name that distinguishes this source from the others.
        title: The name of the data.
        split: The name of the split.
        images: The images that can be shown.
        targets: The ground truth of the images that are scored. Empty without annotations.
        vocabulary: The class and predicate names.
        zero_shot: The test for triplets that were not seen in training.
        task: "predcls", "sgcls" or "sgdet".
        training_label: The name of the training method, such as "CSL".
        controls: The fields of `Decision` that this source supports, apart from the effect.
        has_model: Whether `run` and `get_evidence` are available.
        is_sampled: Whether `targets` is a sample of the split.
        warnings: Warnings to add to the scores, after those of the evaluator.
    """

    label: str
    title: str
    split: str = "test"
    images: SceneGraphs
    targets: SceneGraphs = SceneGraphs.create_empty()
    vocabulary: Vocabulary
    zero_shot: ZeroShot
    task: str
    training_label: str = ""
    controls: frozenset[str]
    has_model = False
    is_sampled = False

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._lock = threading.RLock()  # the explorer also ranks in a background thread
        self._effect_rankings: dict[Decision, Ranking] = {}  # of unadjusted effects; never evicted
        self._get_adjusted_ranking = lru_cache(MAX_ADJUSTED_RANKINGS)(self._compute_ranking)
        self.get_evidence = lru_cache(4)(self._load_evidence)
        self._get_cached_scores = lru_cache(4)(self._compute_scores)
        self._get_cached_full_scores = lru_cache(8)(self._compute_full_scores)
        self._get_cached_curve = lru_cache(256)(self._compute_threshold_curve)

    @property
    def run(self) -> Run:
        """The run. Raises WorkbenchError unless `has_model`."""
        raise WorkbenchError(RUN_REQUIRED_MESSAGE)

    @property
    def effects(self) -> tuple[str, ...]:
        """The names of the supported effects."""
        return ("none",)

    def check_decision(self, decision: Decision) -> None:
        """Raise WorkbenchError if this source does not support `decision`."""
        raise NotImplementedError

    def predict_image(self, image_id: str, decision: Decision) -> Predictions:
        """Predict every pair of an image, unfiltered, with the boxes and labels that are scored."""
        raise NotImplementedError

    def _load_evidence(self, image_id: str) -> Evidence:
        raise NotImplementedError

    def iterate_predictions(self, decision: Decision) -> Iterator[tuple[SceneGraphs, Predictions]]:
        """Yield consecutive batches of `targets`, each with predictions as in `predict_image`."""
        raise NotImplementedError

    def prepare_adjustments(self, decision: Decision) -> None:
        """Precompute what makes a change of the logit adjustment or of foreground fast."""

    def _compute_ranking(self, decision: Decision) -> Ranking:
        """Match the predictions under an unfiltered decision with all of `targets`."""
        rankings = [
            Ranking.from_predictions(targets, predictions, self.task)
            for targets, predictions in self.iterate_predictions(decision)
        ]
        return Ranking.concat(self.targets, rankings)

    def _create_evaluator(self, decision: Decision, protocol: str = "release") -> Evaluator:
        raise NotImplementedError

    def get_ranking(self, decision: Decision) -> Ranking:
        """Return the unfiltered ranking of `targets` under `decision`. A threshold is a mask."""
        decision = remove_filters(decision)
        if decision != Decision(decision.effect):
            return self._get_adjusted_ranking(decision)
        if decision not in self._effect_rankings:
            with self._lock:
                if decision not in self._effect_rankings:
                    self._effect_rankings[decision] = self._compute_ranking(decision)
        return self._effect_rankings[decision]

    def get_scores(self, decision: Decision) -> Scores:
        """Return the constrained recalls and the precision of `targets` under `decision`."""
        # A copy is a different cache key if the decision's rule has been registered again.
        return self._get_cached_scores(replace(decision))

    def get_full_scores(self, decision: Decision, protocol: str) -> Scores:
        """Return every metric of `targets` under `decision`, which takes a pass over the split."""
        return self._get_cached_full_scores(replace(decision), protocol)

    def get_threshold_curve(self, decision: Decision) -> dict[float, dict[str, float]]:
        """Return precision, R@100 and F1 at each supported threshold."""
        return self._get_cached_curve(remove_filters(decision))

    def _compute_scores(self, decision: Decision) -> Scores:
        ranking = self.get_ranking(decision)
        evaluator = self._create_evaluator(decision)
        evaluator.update_from_match_result(ranking.apply_threshold(decision.nrf), ranking.scores)
        return self._add_warnings(evaluator.compute())

    def _compute_full_scores(self, decision: Decision, protocol: str) -> Scores:
        evaluator = self._create_evaluator(decision, protocol)
        for targets, predictions in self.iterate_predictions(decision):
            evaluator.update(targets, predictions.filter_pairs(decision.nrf))
        return self._add_warnings(evaluator.compute())

    def _add_warnings(self, scores: Scores) -> Scores:
        return replace(scores, warnings=[*scores.warnings, *self.warnings])

    def _compute_threshold_curve(self, decision: Decision) -> dict[float, dict[str, float]]:
        thresholds = THRESHOLDS if "nrf" in self.controls else [None]
        return compute_threshold_curve(self.get_ranking(decision), thresholds)


def remove_filters(decision: Decision) -> Decision:
    """Return `decision` without its NRF threshold and its top K."""
    return replace(decision, nrf=None, top=None)
