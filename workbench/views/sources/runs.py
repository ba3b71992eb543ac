"""A run as a prediction source: on a split, from its stored evidence, or on image files."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache, partial

import torch

from workbench.common.errors import WorkbenchError
from workbench.common.progress import create_progress_bar
from workbench.data.graphs import SceneGraphs
from workbench.decision.decision import Decision
from workbench.decision.predictions import Predictions
from workbench.evidence.evidence import ALL_BRANCHES, Evidence
from workbench.metrics.evaluator import Evaluator
from workbench.metrics.ranking import Ranking
from workbench.metrics.reranking import AdjustableLogits, BatchRanker
from workbench.metrics.zero_shot import ZeroShot
from workbench.runs.inference import ImageInference
from workbench.runs.run import Run
from workbench.views.sources.base import ALL_SEEN, PredictionSource, remove_filters


def get_known_zero_shot(run: Run) -> ZeroShot:
    """Return the run's zero-shot test. Without its training data, no triplet is zero-shot."""
    try:
        return run.zero_shot
    except WorkbenchError:  # an SGB checkpoint that was opened without data
        return ALL_SEEN


class RunSource(PredictionSource):
    """The base class of the sources that have a model."""

    has_model = True

    def __init__(self, run: Run, label: str) -> None:
        super().__init__()
        self._run = run
        self.label = label
        self.vocabulary = run.vocabulary
        self.task = run.settings.task
        self.training_label = run.settings.training_label
        self.zero_shot = get_known_zero_shot(run)
        self.controls = frozenset(["nrf", "strength", "foreground"])
        if run.model.predicate_counts is not None:
            self.controls |= {"tau", "knee", "smoothing"}

    @property
    def run(self) -> Run:
        """The run."""
        return self._run

    @property
    def effects(self) -> tuple[str, ...]:
        """The names of the effects that the model supports."""
        return self.run.effects

    def check_decision(self, decision: Decision) -> None:
        """Raise WorkbenchError if the model does not support the decision's effect."""
        decision.get_required_branches(self.run.model.fusion)

    def predict_image(self, image_id: str, decision: Decision) -> Predictions:
        """Predict every pair of an image, unfiltered."""
        return remove_filters(decision)(self.get_evidence(image_id))


class SplitSource(RunSource):
    """A run on a split of its dataset, with at most `budget_bytes` of stored evidence."""

    def __init__(self, run: Run, label: str, split: str, budget_bytes: int) -> None:
        super().__init__(run, label)
        self.split = split
        self.stored_evidence = run.evidence(split, budget_bytes)
        self.targets = self.stored_evidence.targets
        self.is_sampled = self.stored_evidence.is_sampled
        self.title = run.dataset.title
        self.images = run.split(split)
        self._rankers: dict[int, BatchRanker] = {}  # by batch index
        # One entry for each side of a comparison. An entry is as large as one stored branch.
        self._get_adjustable_logits = lru_cache(2)(self._compute_adjustable_logits)

    @cached_property
    def _evaluator(self) -> Evaluator:
        return self.run.create_evaluator(split=self.split)

    def predict_image(self, image_id: str, decision: Decision) -> Predictions:
        """Predict every pair of an image, unfiltered, with the boxes and labels that are scored."""
        predictions = super().predict_image(image_id, decision)
        return self._evaluator.prepare_predictions(self.images[image_id], predictions)

    def _load_evidence(self, image_id: str) -> Evidence:
        if image_id in self.stored_evidence:
            return self.stored_evidence[image_id]
        [evidence] = self.run.record(self.images[image_id], cache=False)
        return evidence

    def _iterate_evidence(self) -> Iterator[tuple[SceneGraphs, Evidence]]:
        """Yield the stored batches, restricted to `targets`."""
        batches: Iterable[tuple[SceneGraphs, Evidence]] = self.stored_evidence
        if threading.current_thread() is threading.main_thread():
            batches = create_progress_bar(batches, "Ranking")
        for targets, evidence in batches:
            if len(self.targets) < len(self.stored_evidence.targets):
                is_scored = [image_id in self.targets.index_by_id for image_id in targets.ids]
                targets, evidence = targets[is_scored], evidence[is_scored]
            yield targets, evidence

    def iterate_predictions(self, decision: Decision) -> Iterator[tuple[SceneGraphs, Predictions]]:
        """Yield consecutive batches of `targets`, each with predictions as in `predict_image`."""
        for targets, evidence in self._iterate_evidence():
            predictions = remove_filters(decision)(evidence)
            yield targets, self._evaluator.prepare_predictions(targets, predictions)

    def _iterate_rankers(self) -> Iterator[tuple[BatchRanker, Evidence]]:
        for batch_index, (targets, evidence) in enumerate(self._iterate_evidence()):
            if batch_index not in self._rankers:
                self._rankers[batch_index] = BatchRanker(self._evaluator, targets, evidence)
            yield self._rankers[batch_index], evidence

    def prepare_adjustments(self, decision: Decision) -> None:
        """Keep the logits of the decision's effect in memory."""
        with self._lock:
            self._get_adjustable_logits(Decision(decision.effect, strength=decision.strength))

    def _compute_adjustable_logits(self, decision: Decision) -> list[AdjustableLogits]:
        return [AdjustableLogits(evidence, decision) for _, evidence in self._iterate_rankers()]

    def _compute_ranking(self, decision: Decision) -> Ranking:
        unadjusted = Decision(decision.effect, strength=decision.strength)
        with self._lock:
            if decision == unadjusted:
                rankings = [
                    ranker.rank_evidence(evidence, decision)
                    for ranker, evidence in self._iterate_rankers()
                ]
            else:
                batches = self._get_adjustable_logits(unadjusted)
                offsets = batches[0].compute_offsets(decision)
                rank_batch = partial(
                    BatchRanker.rank_adjusted, offsets=offsets, foreground=decision.foreground
                )
                with ThreadPoolExecutor(torch.get_num_threads()) as executor:
                    rankings = list(executor.map(rank_batch, self._rankers.values(), batches))
        return Ranking.concat(self.targets, rankings)

    def _create_evaluator(self, decision: Decision, protocol: str = "release") -> Evaluator:
        return self.run.create_evaluator(decision, self.split, protocol)


class ImageSource(RunSource):
    """A run on image files without annotations. The model runs when an image is opened."""

    def __init__(self, inference: ImageInference, label: str) -> None:
        super().__init__(inference.run, label)
        self._inference = inference
        self.title = "Images"
        self.images = inference.images
        self.task = inference.task

    def _load_evidence(self, image_id: str) -> Evidence:
        return self._inference.get_evidence(image_id, ALL_BRANCHES)
