"""`SweepSearch`: trains and validates the configurations of a search space."""

import logging
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from workbench.common.devices import Device
from workbench.common.errors import WorkbenchError, resolve_choice
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.jobs import Job, JobRunner
from workbench.common.outputs import lock_directory
from workbench.common.settings import TASKS
from workbench.data.dataset import Dataset
from workbench.decision.decision import Decision, check_decisions
from workbench.metrics.evaluator import list_metric_names
from workbench.metrics.scores import Scores
from workbench.runs.image_selection import has_image_files
from workbench.runs.sweeps.optuna_search import OptunaSearch
from workbench.runs.sweeps.space import Configuration, SearchSpace, format_values
from workbench.runs.sweeps.trials import Criterion, Trial, TrialJob
from workbench.runs.training.location import resolve_run_location

MINIMIZED_METRICS = ("eCE", "zero_recall", "predicate_rank")
PROPOSALS_DIRECTORY = "optuna"


def create_criterion(
    dataset: Dataset, metric: str, minimize: bool | None, decision: Decision | None, tuned: bool
) -> Criterion:
    """Validate these arguments of `sweep`, before any training."""
    metric_names = [name for task in TASKS for name in list_metric_names(dataset.vocabulary, task)]
    metric = resolve_choice("metric", metric, metric_names)
    if decision is not None:
        check_decisions([decision])
        if tuned and decision != Decision(decision.effect):
            raise WorkbenchError(
                f"With tuned=True, decision may set only an effect; got decision={decision!r}."
            )
    is_minimized = metric in MINIMIZED_METRICS if minimize is None else minimize
    return Criterion(metric, is_minimized, decision, tuned)


class SweepSearch:
    """One execution of a sweep. Runs and scores that `directory` already has are reused.

    Args:
        space: The searched and the fixed settings, and the dataset.
        criterion: What to optimize.
        directory: The output directory. The runs go in `directory`/runs, as those of a `Study`.
        trial_count: The number of Optuna's proposals. None selects the whole grid.
        seed_count: The number of runs of each trial.
        device: The device of every job.

    Attributes:
        trials: The trials that have started, in order.
    """

    def __init__(
        self,
        space: SearchSpace,
        criterion: Criterion,
        directory: Path,
        trial_count: int | None,
        seed_count: int,
        device: Device,
    ) -> None:
        self.space = space
        self.criterion = criterion
        self.directory = directory
        self.seed_count = seed_count
        self.device = device
        self.trials: list[Trial] = []
        self._grid = None if trial_count else space.list_grid()
        self._trial_count = trial_count or len(self._grid or ())
        self._data_fingerprint = space.dataset.compute_fingerprint(include_images=True)

    @property
    def uses_optuna(self) -> bool:
        """Whether Optuna proposes the trials, instead of a grid."""
        return self._grid is None

    def run_trials(self, runner: JobRunner) -> None:
        """Run every trial. One that fails is logged, and does not stop the others."""
        with lock_directory(self.directory):
            jobs = self._iterate_jobs()
            # With images, the first job runs alone and fills the caches that the others read.
            first_jobs = islice(jobs, 1 if has_image_files(self.space.dataset) else 0)
            outcomes = chain(runner.run_jobs(first_jobs), runner.run_jobs(jobs))
            for (trial, seed), scores, error in outcomes:
                label = (
                    f"Trial {trial.number} of {self._trial_count}, seed {seed} "
                    f"({format_values(trial.configuration.values)})"
                )
                if scores is None:
                    trial.error = error
                    logging.getLogger("workbench").warning("%s failed: %s", label, error)
                else:
                    metric = self.criterion.metric
                    trial.record_scores(seed, scores, metric)
                    value = scores.metrics.get(metric, float("nan"))
                    print(f"{label}: {metric} {value:.1f}", flush=True)

    def _iterate_configurations(self) -> Iterable[Configuration]:
        if self._grid is not None:
            return self._grid
        space, criterion = self.space, self.criterion
        key = compute_fingerprint(
            sorted(space.dimensions.items()),
            sorted(space.fixed_settings.items()),
            (criterion.metric, criterion.is_minimized, criterion.describe_decision()),
            (self._data_fingerprint, space.dataset.held_out_ids),
        )
        path = self.directory / PROPOSALS_DIRECTORY / f"{key}.json"
        search = OptunaSearch(space, criterion.is_minimized, path)
        return search.iterate_configurations(self.trials, self._trial_count)

    def _iterate_jobs(self) -> Iterator[Job[tuple[Trial, int], Scores]]:
        """Start each trial in turn, and yield a job for each of its seeds without stored scores."""
        for number, configuration in enumerate(self._iterate_configurations(), 1):
            jobs = [self._create_job(configuration, seed) for seed in range(self.seed_count)]
            trial = Trial(number, configuration, [job.location.directory for job in jobs])
            self.trials.append(trial)
            for seed, job in enumerate(jobs):
                if scores := job.read_scores():
                    trial.record_scores(seed, scores, self.criterion.metric)
                else:
                    yield (trial, seed), job.execute

    def _create_job(self, configuration: Configuration, seed: int) -> TrialJob:
        dataset, task = self.space.dataset, configuration.settings.task
        overrides = configuration.overrides | {"seed": seed}
        location = resolve_run_location(dataset, self.directory / "runs", overrides)
        return TrialJob(
            dataset, self._data_fingerprint, location, task, self.criterion, self.device
        )
