"""`sweep`, and its result: the trials of a hyper-parameter search as a table and a plot."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.common.config_files import format_config
from workbench.common.devices import Device, select_device
from workbench.common.errors import WorkbenchError, format_list
from workbench.common.files import PathLike, resolve_path
from workbench.common.jobs import JobRunner
from workbench.common.outputs import check_output_paths, stage_output_files, write_output_text
from workbench.common.parameters import parse_count
from workbench.data.load import DataLike, load_dataset
from workbench.decision.decision import Decision
from workbench.metrics.results import write_csv
from workbench.runs.run import Run
from workbench.runs.sweeps.search import SweepSearch, create_criterion
from workbench.runs.sweeps.space import SearchSpace, format_value, format_values
from workbench.runs.training.config import Config, merge_config
from workbench.runs.training.train import train_once
from workbench.views.base import StaticPart, View
from workbench.views.export.base import FIGURE_FORMATS, get_file_format
from workbench.views.markup import Html
from workbench.views.sweep_plot import plot_trials
from workbench.views.tables.table import TEXT_FORMATS, Table, format_seed_mean
from workbench.views.theme import Figure

CONTEXT_METRICS = ("R@100", "mR@100", "F@100")  # shown beside the optimized metric
CONFIG_FILENAME = "best.yaml"
OUTPUT_FILENAMES = (CONFIG_FILENAME, *(f"sweep.{name}" for name in ("csv", *TEXT_FORMATS, "svg")))


def sweep(
    data: DataLike,
    out: PathLike,
    space: Mapping[str, Any],
    *,
    trials: int | None = None,
    seeds: int = 1,
    metric: str = "F@100",
    minimize: bool | None = None,
    decision: Decision | None = None,
    tuned: bool = False,
    workers: int | None = None,
    cluster: str | None = None,
    device: Device = None,
    config: Config = None,
    **settings: Any,
) -> "Sweep":
    """Search settings for the best validation metric. A repeated call resumes the search.

    Args:
        data: The dataset, or its path. Its test split is never scored.
        out: The directory for the runs, the table, the plot and best.yaml.
        space: For each searched setting or hyper-parameter (such as "focal.gamma"), a list of
            values or, with `trials`, a range as "LOW..HIGH" or "LOW..HIGH:log".
        trials: The number of configurations that Optuna proposes. None tries every combination.
        seeds: The number of runs of each trial, whose mean counts.
        metric: Any metric of `Scores`.
        minimize: Whether lower is better. None means true for eCE, zero_recall and predicate_rank.
        decision: The decision that is scored; by default the plain prediction.
        tuned: Score each run with the result of `Run.tune`, for the effect of `decision` if given.
        workers: The number of runs that train in parallel. None chooses it for the device, or
            uses every worker of the cluster.
        cluster: The address of a Dask scheduler. None trains on this machine.
        device: The device of every run; see `train`.
        config: Shared settings, as for `train`. Its seed and its searched settings are ignored.
        **settings: The settings that all trials share.

    Raises:
        WorkbenchError: If an argument is invalid, or every trial fails.
    """
    directory = resolve_path(out)
    check_output_paths(directory, OUTPUT_FILENAMES)
    if not cluster:
        select_device(device)
    dataset = load_dataset(data)
    search = SweepSearch(
        SearchSpace(dataset, space, settings, merge_config(config, {})),
        create_criterion(dataset, metric, minimize, decision, tuned),
        directory,
        None if trials is None else parse_count("trials", trials),
        parse_count("seeds", seeds),
        device,
    )
    with JobRunner(workers, cluster, device, directory) as runner:
        search.run_trials(runner)
    result = Sweep(search)
    with stage_output_files(directory) as staging_directory:
        for name in OUTPUT_FILENAMES:
            result.save(staging_directory / name)
    return result


class Sweep(View):
    """The result of `sweep`, which a notebook displays as a table and a plot.

    Attributes:
        trials: Every `Trial`, in the order of the search.
        best: The trial with the best mean; of equal ones, the first.

    Raises:
        WorkbenchError: If no trial has finished.
    """

    def __init__(self, search: SweepSearch) -> None:
        self._search = search
        self._criterion = search.criterion
        self.trials = search.trials
        sign = 1 if self._criterion.is_minimized else -1
        self._ranked_trials = sorted(
            self.trials, key=lambda trial: (trial.value is None, sign * (trial.value or 0))
        )
        if all(trial.value is None for trial in self.trials):
            errors = dict.fromkeys(trial.error for trial in self.trials)
            raise WorkbenchError(f"Every trial failed: {format_list(errors, 3)}")
        self.best = self._ranked_trials[0]

    def __repr__(self) -> str:
        return (
            f"Sweep({len(self.trials)} trials; best validation {self._criterion.metric} "
            f"{self.best.value:.1f} with {format_values(self.best.configuration.values)})"
        )

    @property
    def best_settings(self) -> dict[str, Any]:
        """The searched and fixed settings of the best trial, as arguments of `train`."""
        return dict(self.best.configuration.overrides)

    def open_best_run(self, seed: int = 0) -> Run:
        """Open the best trial's run with this seed, training it first if it is a further seed."""
        search = self._search
        return train_once(
            search.space.dataset,
            search.directory / "runs",
            device=search.device,
            seed=seed,
            **self.best_settings,
        )

    @cached_property
    def frame(self) -> pd.DataFrame:
        """One row per trial and seed: the searched values, the metrics, the run and any error."""
        rows = []
        for trial in self.trials:
            values = {name: trial.configuration.values.get(name) for name in self._names}
            for seed, directory in enumerate(trial.directories):
                scores = trial.scores.get(seed)
                row = {"trial": trial.number, **values, "seed": seed}
                row |= scores.metrics if scores else {}
                error = None if scores else trial.error
                rows.append(row | {"run": f"runs/{directory.name}", "error": error})
        frame = pd.DataFrame(rows)
        last_columns = ["run", "error"]
        return frame[[*frame.columns.drop(last_columns), *last_columns]]

    @cached_property
    def table(self) -> Table:
        """The trials from best to worst, with the mean and deviation over their seeds."""
        metrics = dict.fromkeys([self._criterion.metric, *CONTEXT_METRICS])
        rows = {}
        for trial in self._ranked_trials:
            values = trial.configuration.values
            row = {
                name: format_value(values[name]) if name in values else "-" for name in self._names
            }
            for metric in metrics:
                row[metric] = (
                    "failed"
                    if trial.value is None
                    else format_seed_mean([scores[metric] for scores in trial.scores.values()])
                )
            rows[trial.number] = row
        frame = pd.DataFrame.from_dict(rows, "index").rename_axis("trial")
        signs = dict.fromkeys(CONTEXT_METRICS, 1)
        signs[self._criterion.metric] = -1 if self._criterion.is_minimized else 1
        return Table("sweep", self._build_title(), frame, self._build_notes(), ranked_columns=signs)

    @cached_property
    def figure(self) -> Figure:
        """The metric against each searched setting and, for Optuna, against the trial's number."""
        return plot_trials(self._search, self.best, self._build_title())

    @property
    def _names(self) -> list[str]:
        return [*self._search.space.dimensions]

    def _build_title(self) -> str:
        about = self.best.scores[0].about
        return (
            f"Sweep: {self._criterion.metric} on {about['dataset']}, validation split, "
            f"{about['images']:,} images"
        )

    def _build_notes(self) -> list[str]:
        search, criterion = self._search, self._criterion
        method = "Proposed by Optuna" if search.uses_optuna else "A grid"
        notes = [
            f"{method}, with the {'lowest' if criterion.is_minimized else 'highest'} "
            f"{criterion.metric} first. Selection makes the best value optimistic: report its "
            "settings on the test split."
        ]
        if search.seed_count > 1:
            notes.append(f"Mean ± standard deviation over {search.seed_count} seeds.")
        if criterion.is_tuned:
            notes.append("Each run's decision is tuned on the same validation images.")
        if criterion.decision:
            notes.append(f"Decision: {criterion.decision.format_name()}.")
        if fixed_settings := search.space.fixed_settings:
            notes.append(f"Fixed settings: {format_values(fixed_settings)}.")
        notes += [f"Trial {t.number} failed: {t.error}" for t in self.trials if t.error]
        seeds = [scores for trial in self.trials for scores in trial.scores.values()]
        warnings = dict.fromkeys(warning for scores in seeds for warning in scores.warnings)
        return notes + [f"Warning: {warning}" for warning in warnings]

    def to_dict(self) -> dict[str, Any]:
        """Convert to JSON types: the metric, the best trial, and every trial in search order."""
        records = [
            {
                "trial": trial.number,
                "settings": trial.configuration.overrides,
                "value": trial.value,
                "runs": [*map(str, trial.directories)],
                "error": trial.error,
            }
            for trial in self.trials
        ]
        best = records[self.best.number - 1]
        return {"metric": self._criterion.metric, "split": "val", "best": best, "trials": records}

    def render_static(self) -> list[StaticPart]:
        """Return the table and the plot."""
        return [Html(self.table._repr_html_()), self.figure]

    def save(self, path: PathLike) -> Path:
        """Write one file, and return its path.

        Args:
            path: Its suffix selects the plot (.svg, .pdf, .png), the table (.html, .md, .tex),
                `frame` (.csv), or `best_settings` for `workbench train --config` (.yaml).
        """
        file_format = get_file_format(path, (*FIGURE_FORMATS, *TEXT_FORMATS, "csv", "yaml"))
        if file_format == "yaml":
            write_output_text(path, format_config(self.best_settings))
        elif file_format == "csv":
            write_csv(self.frame, path)
        else:
            (self.table if file_format in TEXT_FORMATS else self.figure).save(path)
        return Path(path).expanduser()
