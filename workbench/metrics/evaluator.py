"""`Evaluator`: matches each batch of predictions once, and updates every registered metric."""

import copy
import reprlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import numpy as np

from workbench.common import ragged
from workbench.common.errors import WorkbenchError, resolve_choice
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.ragged import Array
from workbench.common.registry import Hyperparameters
from workbench.common.settings import TASKS
from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import Vocabulary
from workbench.decision.predictions import Predictions
from workbench.metrics import (  # noqa: F401  # importing a metric's module registers it
    average_precision,
    detection,
    detector_recall,
    interactions,
    open_images,
    predicate_rank,
)
from workbench.metrics.base import METRICS, BatchMetric, Metric, MetricConfig
from workbench.metrics.batch import MatchedBatch
from workbench.metrics.duplicates import DUPLICATE_IOU
from workbench.metrics.frequency_groups import assign_frequency_groups
from workbench.metrics.matching import MatchResult, OverlapFunction
from workbench.metrics.options import EvaluationOptions
from workbench.metrics.precision import PrecisionMetric
from workbench.metrics.provenance import Provenance
from workbench.metrics.recall import COLUMN_BY_FAMILY, RecallMetric
from workbench.metrics.scores import DERIVED_METRICS, Scores
from workbench.metrics.zero_shot import ZeroShot

# Part of the key of stored scores. Increase it with any change to a built-in metric.
METRICS_VERSION = 1


@dataclass
class EvaluatorState:
    """All that an `Evaluator` accumulates. It is small, and can be sent between processes.

    Attributes:
        metrics: One instance of each registered metric, by name.
        duplicate_pair_count: The pairs that were dropped as repetitions of an earlier pair.
        updated_names: The metrics that have values. The faster forms of `update` skip some.
        has_triplet_lists: Whether any predictions were a triplet list.
    """

    metrics: dict[str, Metric]
    duplicate_pair_count: int = 0
    updated_names: set[str] = field(default_factory=set)
    has_triplet_lists: bool = False

    @property
    def recall(self) -> RecallMetric:
        """The recall metric, whose per-relation ranks `Scores` keeps."""
        return cast(RecallMetric, self.metrics["recall"])

    @property
    def precision(self) -> PrecisionMetric:
        """The precision metric, whose histogram `Scores` keeps."""
        return cast(PrecisionMetric, self.metrics["precision"])

    def merge_state(self, other: Self) -> None:
        """Add the state of `other`, whose images follow this state's in the split."""
        for name, metric in self.metrics.items():
            metric.merge_state(other.metrics[name])
        self.duplicate_pair_count += other.duplicate_pair_count
        self.updated_names |= other.updated_names
        self.has_triplet_lists |= other.has_triplet_lists


class Evaluator:
    """Scores predictions from any source: call `update` for each batch, and then `compute`.

    Args:
        vocabulary: The class and predicate names.
        task: "predcls", "sgcls" or "sgdet".
        zero_shot: Selects the triplets of zero-shot recall.
        protocol: "release" (SGB's), "vrd" (Lu et al.), "oi" (Open Images), "psg" or "hoi".
        k: One or more values of K to report, in addition to 20, 50 and 100.
        predicates_per_pair: Rank this many of each pair's best predicates together, by their
            triplet scores. None keeps the protocol's rule.
        relation_nms: Choose each pair's predicate with PE-Net's relation NMS.
        overlap: "masks" if `update` gets the IoUs of masks, which requires `protocol="psg"`.
        predicate_counts: (R,) training count of each predicate, which defines head, body and tail.
        hyperparameters: The keyword arguments of registered metrics, by the metric's name.
        has_probabilities: Whether the triplet scores are probabilities, as eCE requires.
        warnings: Sentences that qualify the result, which `Scores.warnings` keeps.
        provenance: The model and the decision, which comparisons use to group seeds.
        **about: Labels of the result, such as `dataset`, `split`, `model`, `method` and `seed`.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        task: str,
        zero_shot: ZeroShot,
        protocol: str = "release",
        *,
        k: int | Iterable[int] | None = None,
        predicates_per_pair: int | None = None,
        relation_nms: bool = False,
        overlap: str = "boxes",
        predicate_counts: Array | None = None,
        hyperparameters: Hyperparameters | None = None,
        has_probabilities: bool = True,
        warnings: Iterable[str] = (),
        provenance: Provenance | None = None,
        **about: Any,
    ) -> None:
        self.vocabulary = vocabulary
        self.task = resolve_choice("task", task, TASKS)
        self.zero_shot = zero_shot
        self.options = EvaluationOptions.create(
            protocol, k, predicates_per_pair, relation_nms, overlap
        )
        self.protocol = self.options.protocol
        if relation_nms and self.task == "sgdet":
            raise WorkbenchError("relation_nms is defined for predcls and sgcls; got task='sgdet'.")
        if predicate_counts is not None and len(predicate_counts) != len(vocabulary.predicates):
            raise WorkbenchError(
                f"predicate_counts must have {len(vocabulary.predicates)} values, with the "
                f"background first; got {len(predicate_counts)}."
            )
        self.has_probabilities = has_probabilities
        self.warnings = list(warnings)
        self.provenance = provenance or Provenance()
        self.about = {"dataset": "data", "split": "given"} | about
        self._config = MetricConfig(
            vocabulary, self.task, self.options, zero_shot, predicate_counts
        )
        conditions = {"task": self.task, "protocol": self.protocol}
        self._metric_classes = {
            name: METRICS.bind_entry(name, hyperparameters or {})
            for name in METRICS.list_names()
            if all(METRICS.get_metadata(name).get(key, x) == x for key, x in conditions.items())
        }
        self.state = self._create_state()

    def _create_state(self) -> EvaluatorState:
        return EvaluatorState(
            {name: create(self._config) for name, create in self._metric_classes.items()}
        )

    def create_empty_copy(self) -> Self:
        """Return an evaluator with the same settings and no accumulated images."""
        evaluator = copy.copy(self)
        evaluator.state = self._create_state()
        return evaluator

    def update(
        self,
        truth: SceneGraphs,
        predictions: Predictions,
        compute_overlaps: OverlapFunction | None = None,
    ) -> None:
        """Match one batch, and update every metric. An image without predicted pairs scores 0.

        Args:
            truth: The ground truth, with boxes in pixels of the original images.
            predictions: The ranked pairs of the same images, in the same order and coordinates.
            compute_overlaps: With `overlap="masks"`, takes equally shaped arrays of rows of
                `truth.boxes` and of the predicted boxes, and returns the IoUs of their masks.

        Raises:
            WorkbenchError: As in `prepare_predictions`.
        """
        self._update_metrics(
            self._match_batch(truth, predictions, compute_overlaps), self.state.metrics
        )

    def update_constrained(self, targets: SceneGraphs, predictions: Predictions) -> None:
        """Do a faster `update`, of precision, the main recalls and the user's metrics.

        The result has no unconstrained recalls, A@K, predicate rank or average precisions.
        """
        batch = self._match_batch(targets, predictions, None)
        self.state.recall.update_constrained(batch.result)
        user_names = [name for name in self.state.metrics if name not in METRICS.builtin_entries]
        self._update_metrics(batch, ["precision", *user_names])

    def _update_metrics(self, batch: MatchedBatch, names: Iterable[str]) -> None:
        state = self.state
        for name in names:
            metric = state.metrics[name]
            if isinstance(metric, BatchMetric):
                metric.update_batch(batch)
            else:
                metric.update(batch.targets, batch.ranked, batch.result)
            state.updated_names.add(name)
        state.duplicate_pair_count += batch.result.duplicate_count
        state.has_triplet_lists |= batch.predictions.is_triplet_list

    def update_from_match_result(self, matches: MatchResult, triplet_scores: Array) -> None:
        """Do `update_constrained` for predictions that are already matched, given their scores."""
        self.state.recall.update_constrained(matches)
        self.state.precision.update_bins(matches, triplet_scores)
        self.state.duplicate_pair_count += matches.duplicate_count

    def _match_batch(
        self,
        targets: SceneGraphs,
        predictions: Predictions,
        compute_overlaps: OverlapFunction | None,
    ) -> MatchedBatch:
        if (self.options.overlap == "masks") != (compute_overlaps is not None):
            raise WorkbenchError(
                "overlap='masks' and compute_overlaps require each other. A model's predictions "
                "have no masks: score a predictions file that has them."
            )
        if self.options.rules.has_unique_targets:
            targets = replace(targets, relations=ragged.find_unique_rows(targets.relations))
        predictions = self.prepare_predictions(targets, predictions)
        return MatchedBatch(targets, predictions, self.task, self.options, compute_overlaps)

    def prepare_predictions(self, targets: SceneGraphs, predictions: Predictions) -> Predictions:
        """Validate `predictions`, and in PredCls give them the ground-truth boxes and labels.

        A triplet list keeps its own boxes, which are matched by their IoU in every task.

        Raises:
            WorkbenchError: The image ids differ, or the box counts differ outside SGDet.
        """
        objects = predictions.objects
        if objects.ids.tolist() != targets.ids.tolist():
            raise WorkbenchError("predictions and truth must hold the same images, in order.")
        if predictions.is_triplet_list:
            return predictions
        if self.task != "sgdet":
            mismatched = np.flatnonzero(objects.box_counts != targets.box_counts)
            if len(mismatched):
                index = mismatched[0]
                raise WorkbenchError(
                    f"{self.task} is scored on the annotated boxes, but image {targets.ids[index]} "
                    f"has {targets.box_counts[index]} annotated and {objects.box_counts[index]} "
                    "predicted boxes. For detected boxes, the task is sgdet."
                )
        if self.task == "predcls" and objects is not targets:
            return replace(predictions, objects=targets)
        return predictions

    def compute(self) -> Scores:
        """Return the scores of all images so far.

        Raises:
            WorkbenchError: No image has a ground-truth relation.
        """
        state = self.state
        # `Scores` keeps the state of recall and precision, and computes their values on demand.
        relations = state.recall.concatenate_columns()
        if not len(relations.get("R", ())):
            raise WorkbenchError("There is nothing to score: no image has a ground-truth relation.")
        values: dict[str, float] = {}
        predicate_values = {"precision": state.precision.compute_predicate_precisions()}
        for name, metric in state.metrics.items():
            if name in state.updated_names and name not in ("recall", "precision"):
                values |= _check_metric_values(name, metric.compute(), values)
                if isinstance(metric, BatchMetric):
                    predicate_values |= metric.compute_per_predicate()
        detection_map = values.pop("mAP", None)

        image_count = len(np.unique(relations["image"]))
        labels = {"task": self.task, "protocol": self.options.label, "images": image_count}
        return Scores(
            relations,
            state.precision.bins.copy(),
            self.vocabulary.predicates,
            self.about | labels,
            detection_map,
            [*dict.fromkeys(self.warnings), *self._describe_dropped_pairs()],
            self.provenance,
            has_zero_shot_list=not self.zero_shot.seen,
            extra_metrics=values,
            options=self.options,
            has_probabilities=self.has_probabilities,
            predicate_groups=assign_frequency_groups(
                self.vocabulary, self._config.predicate_counts
            ),
            predicate_metrics={name: array.tolist() for name, array in predicate_values.items()},
        )

    def _describe_dropped_pairs(self) -> list[str]:
        count = self.state.duplicate_pair_count
        if not count:
            return []
        cause = f"duplicate boxes (same label, IoU of at least {DUPLICATE_IOU})"
        if self.state.has_triplet_lists:
            return [
                f"Triplets left out under the graph constraint: {count:,}. They repeat an earlier "
                f"pair, with the same boxes or with {cause}. ngR@K counts them."
            ]
        return [
            f"Pairs left out under the graph constraint: {count:,}. They repeat an earlier pair "
            f"or object through {cause}."
        ]


def _check_metric_values(name: str, values: Any, used_keys: Collection[str]) -> dict[str, float]:
    """Return the result of the `compute` of the metric `name` as floats, which JSON can store."""
    try:
        floats = {key: float(value) for key, value in values.items()}
    except (AttributeError, TypeError, ValueError):
        floats = None
    if floats is None or not all(isinstance(key, str) for key in floats):
        raise WorkbenchError(
            f"The compute of the metric {name!r} must return a dict of numbers by name; got "
            f"{reprlib.repr(values)}."
        )
    for key in floats:
        family, separator, _ = key.partition("@")
        if key in used_keys or key in DERIVED_METRICS or (separator and family in COLUMN_BY_FAMILY):
            raise WorkbenchError(
                f"The metric {name!r} returns {key!r}, which another metric has. Rename the value."
            )
    return floats


def compute_metrics_fingerprint(
    options: EvaluationOptions | None = None, hyperparameters: Hyperparameters | None = None
) -> str:
    """Hash the set of metrics, their code, their arguments and `options`, to key stored scores."""
    hyperparameters = hyperparameters or {}
    metrics = [
        (name, METRICS.compute_fingerprint(name), sorted(hyperparameters.get(name, {}).items()))
        for name in sorted(METRICS)
    ]
    return compute_fingerprint(METRICS_VERSION, metrics, repr(options or EvaluationOptions()))


def list_metric_names(
    vocabulary: Vocabulary, task: str, brief: bool = False, **options: Any
) -> list[str]:
    """List the keys of `Scores.metrics` without a model, by evaluating one generated image.

    Args:
        vocabulary: The class and predicate names.
        task: "predcls", "sgcls" or "sgdet".
        brief: Whether the evaluation uses `Evaluator.update_constrained`.
        **options: The arguments of `EvaluationOptions.create`.
    """
    counts = np.ones(len(vocabulary.predicates))
    targets = SceneGraphs.single("0", [[0, 0, 9, 9], [20, 0, 29, 9]], [1, 1], [[0, 1, 1]])
    scores = np.full((1, len(counts)), 1 / len(counts), np.float32)
    evaluator = Evaluator(
        vocabulary, task, ZeroShot(np.zeros((0, 3))), predicate_counts=counts, **options
    )
    update = evaluator.update_constrained if brief else evaluator.update
    update(targets, Predictions(targets, targets.relations[:, :2], scores, scores[:, 0]))
    return list(evaluator.compute().metrics)
