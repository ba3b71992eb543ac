"""`OptunaSearch`: proposes the configurations of a sweep with Optuna's TPE sampler."""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from workbench.common.errors import WorkbenchError
from workbench.common.extras import import_extra
from workbench.common.files import read_json, write_json
from workbench.runs.sweeps.space import Configuration, Range, SearchSpace
from workbench.runs.sweeps.trials import Trial

RANDOM_TRIAL_COUNT = 10  # before TPE has enough results to model
MAX_ATTEMPTS = 1000  # to find a configuration that is new and valid

type Proposal = dict[str, int | float]  # for each dimension, a number or the index of a value


class OptunaSearch:
    """Proposes configurations, and stores each proposal before its trial starts.

    The results stay in the run directories, so there is no database to share between machines.

    Args:
        space: The search space.
        is_minimized: Whether a lower `Trial.value` is better.
        path: The JSON file of the proposals, from which a search resumes.

    Raises:
        WorkbenchError: If Optuna is not installed, or the file is damaged.
    """

    def __init__(self, space: SearchSpace, is_minimized: bool, path: Path) -> None:
        self._optuna = import_extra("optuna", "optuna")
        self._space = space
        self._is_minimized = is_minimized
        self._path = path
        self._distributions = {
            name: self._create_distribution(dimension)
            for name, dimension in space.dimensions.items()
        }
        self._proposals = read_json(path, list[dict[str, int | float]]) if path.exists() else []

    def iterate_configurations(
        self, trials: Sequence[Trial], trial_count: int
    ) -> Iterator[Configuration]:
        """Yield the stored proposals and then new ones, until `trial_count` or none is left.

        Args:
            trials: The caller appends a trial for each configuration, and updates its result.
            trial_count: The total number of configurations.
        """
        for index in range(trial_count):
            if index == len(self._proposals):
                if not (proposal := self._propose_values(trials)):
                    logging.getLogger("workbench").warning(
                        "Found no further configuration to try after %d trials.", index
                    )
                    return
                self._proposals.append(proposal)
                write_json(self._path, self._proposals)
            yield self._resolve_proposal(self._proposals[index])

    def _create_distribution(self, dimension: tuple[Any, ...] | Range) -> Any:
        distributions = self._optuna.distributions
        if not isinstance(dimension, Range):
            return distributions.CategoricalDistribution([*range(len(dimension))])
        is_integer = isinstance(dimension.low, int) and isinstance(dimension.high, int)
        create = distributions.IntDistribution if is_integer else distributions.FloatDistribution
        return create(dimension.low, dimension.high, log=dimension.is_logarithmic)

    def _resolve_proposal(self, proposal: Proposal) -> Configuration:
        values = {
            name: proposal[name] if isinstance(dimension, Range) else dimension[int(proposal[name])]
            for name, dimension in self._space.dimensions.items()
        }
        return self._space.resolve_configuration(values)

    def _propose_values(self, trials: Sequence[Trial]) -> Proposal | None:
        """Ask TPE, and sample at random instead if its proposal is a duplicate or invalid."""
        known_settings = {trial.configuration.settings for trial in trials}
        study = self._create_study(trials)
        for attempt in range(MAX_ATTEMPTS):
            if attempt == 1:
                study.sampler = self._optuna.samplers.RandomSampler(seed=len(trials))
            proposal = study.ask(self._distributions).params
            for name, dimension in self._space.dimensions.items():
                if isinstance(dimension, Range):
                    proposal[name] = dimension.round_value(proposal[name])
            try:
                if self._resolve_proposal(proposal).settings not in known_settings:
                    return proposal
            except WorkbenchError:
                continue
        return None

    def _create_study(self, trials: Sequence[Trial]) -> Any:
        """Create a study that depends only on `trials`, so that resuming changes no proposal."""
        optuna = self._optuna
        # `constant_liar` keeps parallel trials apart, by treating the running ones as bad.
        sampler = optuna.samplers.TPESampler(
            seed=len(trials), n_startup_trials=RANDOM_TRIAL_COUNT, constant_liar=True
        )
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(logging.WARNING)  # it announces each new study
        study = optuna.create_study(
            sampler=sampler, direction="minimize" if self._is_minimized else "maximize"
        )
        optuna.logging.set_verbosity(verbosity)
        worst_value = math.inf if self._is_minimized else -math.inf
        for trial, proposal in zip(trials, self._proposals, strict=True):
            # TPE ignores the state FAIL, and would keep proposing settings that diverge.
            value = worst_value if trial.error else trial.value
            state = optuna.trial.TrialState["RUNNING" if value is None else "COMPLETE"]
            study.add_trial(
                optuna.create_trial(
                    state=state, value=value, params=proposal, distributions=self._distributions
                )
            )
        return study
