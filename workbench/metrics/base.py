"""The `Metric` interface and its registry.

To add a metric, subclass `Metric` in a new module of this package, decorate the class with
`@METRICS.register_entry("name")`, and import the module in `evaluator.py`. The values that its
`compute` returns then appear in `Scores.metrics`, in JSON output and in result files.
A table shows them if they are named in `compare(metrics=...)`. `detection.py` is a short example.
With `task=` or `protocol=` in `register_entry`, the metric applies only to that task or protocol.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

from workbench.common.ragged import Array
from workbench.common.registry import Registry, UserComponent
from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import Vocabulary
from workbench.decision.predictions import Predictions
from workbench.metrics.batch import MatchedBatch
from workbench.metrics.matching import MatchResult
from workbench.metrics.options import EvaluationOptions
from workbench.metrics.zero_shot import ZeroShot

TOP_K = 100  # the rank cutoff of precision, mPCR, eCE and the confusion matrix


@dataclass(frozen=True)
class MetricConfig:
    """The settings of one evaluation, which every metric receives.

    Attributes:
        vocabulary: The class and predicate names.
        task: "predcls", "sgcls" or "sgdet".
        options: The protocol and its options.
        zero_shot: Selects the zero-shot triplets.
        predicate_counts: (R,) training count of each predicate, or None if it is unknown.
    """

    vocabulary: Vocabulary
    task: str
    options: EvaluationOptions
    zero_shot: ZeroShot
    predicate_counts: Array | None = None

    @property
    def protocol(self) -> str:
        """The protocol's name, such as "release" or "vrd"."""
        return self.options.protocol

    @property
    def is_one_to_one(self) -> bool:
        """Whether a prediction can match at most one ground-truth relation."""
        return self.options.rules.is_one_to_one


class Metric(ABC):
    """A group of related values that is accumulated over batches, as in torchmetrics.

    An instance must be picklable, because each process evaluates its own batches and sends the
    instances to be merged. It should keep nothing per pair: SGDet has thousands in each image.
    """

    def __init__(self, config: MetricConfig) -> None:
        self.config = config

    @abstractmethod
    def update(self, targets: SceneGraphs, predictions: Predictions, matches: MatchResult) -> None:
        """Accumulate one batch.

        Args:
            targets: The ground truth, with boxes in pixels of the original images.
            predictions: The ranked pairs of the same images, in the same coordinates. If a pair
                may have several predicates, this is a triplet list of each image's best triplets.
            matches: The rows of `predictions`, matched to `targets` under the protocol.
        """

    @abstractmethod
    def merge_state(self, other: Self) -> None:
        """Add the state of `other`, whose images follow this instance's in the split."""

    @abstractmethod
    def compute(self) -> dict[str, float]:
        """Return percentages by name, or an empty dict if the metric does not apply."""


class BatchMetric(Metric):
    """A metric that needs more than the arguments of `update`, or has a value per predicate."""

    def update(self, targets: SceneGraphs, predictions: Predictions, matches: MatchResult) -> None:
        """Accumulate one batch. `Evaluator` calls `update_batch` instead."""
        self.update_batch(MatchedBatch(targets, predictions, self.config.task, self.config.options))

    @abstractmethod
    def update_batch(self, batch: MatchedBatch) -> None:
        """Accumulate one batch, whose matchings all metrics share."""

    def compute_per_predicate(self) -> dict[str, Array]:
        """Return (R,) percentages by name, which become columns of `Scores.per_predicate`."""
        return {}


METRICS = Registry[type[Metric]]("metric", adapt=UserComponent.bind_implementation)
