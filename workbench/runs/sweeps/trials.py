"""The trials of a sweep, and the job that trains and validates one of their seeds."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from workbench.common.devices import Device
from workbench.common.fingerprints import compute_file_digest
from workbench.data.dataset import Dataset
from workbench.decision.decision import Decision
from workbench.decision.effects import EFFECTS
from workbench.metrics.scores import Scores
from workbench.runs.run import Run
from workbench.runs.storage.metadata import WEIGHTS_FILENAME
from workbench.runs.storage.stored_scores import (
    SCORING_VERSION,
    compute_scores_key,
    read_scores,
    write_scores,
)
from workbench.runs.sweeps.space import Configuration
from workbench.runs.training.location import RunLocation
from workbench.runs.training.train import train
from workbench.runs.tuning import SEARCH_SPACE


@dataclass(frozen=True)
class Criterion:
    """What a sweep optimizes on the validation split.

    Attributes:
        metric: The name of the metric.
        is_minimized: Whether a lower value is better.
        decision: The decision to score; None for the plain prediction.
        is_tuned: Whether to tune the decision, with only the effect of `decision` if it is given.
    """

    metric: str
    is_minimized: bool
    decision: Decision | None
    is_tuned: bool

    def select_decision(self, run: Run) -> Decision:
        """Return the decision by which `run` is scored."""
        if self.is_tuned:
            return run.tune(self.decision.effect) if self.decision else run.tune()
        return self.decision or Decision()

    def describe_decision(self) -> object:
        """Return the inputs of `select_decision`, for a fingerprint."""
        if self.is_tuned:
            return SEARCH_SPACE, self.decision or [*map(Decision, EFFECTS)]
        return self.decision or Decision()


@dataclass
class Trial:
    """One configuration of a sweep, and its results.

    Attributes:
        number: The position in the order of the search, from 1.
        configuration: The settings.
        directories: The run directory of each seed.
        scores: The validation scores of each finished seed, by seed.
        error: The message of a failed seed.
        value: The mean of the sweep's metric, once every seed has finished.
    """

    number: int
    configuration: Configuration
    directories: list[Path]
    scores: dict[int, Scores] = field(default_factory=dict)
    error: str | None = None
    value: float | None = None

    def record_scores(self, seed: int, scores: Scores, metric: str) -> None:
        """Add the scores of one seed, and set `value` if it is the last."""
        self.scores[seed] = scores
        if math.isnan(scores.metrics.get(metric, math.nan)):
            self.error = f"{metric} has nothing to measure on the validation split."
        elif len(self.scores) == len(self.directories) and not self.error:
            self.value = math.fsum(item[metric] for item in self.scores.values()) / len(self.scores)


class TrialJob(NamedTuple):
    """The training of one run, and its scoring on the validation split.

    Attributes:
        dataset: The data to train and score on.
        data_fingerprint: The fingerprint of its annotations and images.
        location: The run directory and the settings.
        task: The run's task.
        criterion: Selects the decision.
        device: The device to run on.
    """

    dataset: Dataset
    data_fingerprint: str
    location: RunLocation
    task: str
    criterion: Criterion
    device: Device

    def read_scores(self) -> Scores | None:
        """Return the stored scores, or None if they are missing or damaged."""
        return read_scores(self.location.directory, self._compute_scores_key())

    def execute(self) -> Scores:
        """Train or resume the run if necessary, and store and return its validation scores."""
        directory, training_settings, evaluation_settings = self.location
        run = train(self.dataset, directory, resume=True, device=self.device, **training_settings)
        if evaluation_settings:
            run = Run(directory, self.dataset, device=self.device, **evaluation_settings)
        scores = run.evaluate(self.criterion.select_decision(run), "val")
        write_scores(directory, self._compute_scores_key(), scores)
        return scores

    def _compute_scores_key(self) -> str:
        weights_digest = compute_file_digest(self.location.directory / WEIGHTS_FILENAME)
        parts: list[Any] = ["val", self.criterion.describe_decision(), weights_digest]
        parts += [self.data_fingerprint, SCORING_VERSION]
        return compute_scores_key(parts, self.task, self.location.evaluation_settings)
