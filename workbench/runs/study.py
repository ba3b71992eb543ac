"""`Study`: the dataset, runs and results that the notebooks of one report share."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from workbench.common import distributed
from workbench.common.component_names import COMPONENT_KINDS
from workbench.common.errors import WorkbenchError
from workbench.common.files import PathLike, resolve_path
from workbench.common.parameters import parse_count, parse_mapping, parse_path
from workbench.common.processes import check_process_count, launch_distributed
from workbench.common.settings import Settings
from workbench.data.load import DataLike, load_dataset

if TYPE_CHECKING:  # a notebook that only reads the data does not import torch
    import pandas as pd

    from workbench.common.devices import Device
    from workbench.decision.decision import Decision
    from workbench.metrics.scores import Scores
    from workbench.runs.detector import Detector
    from workbench.runs.run import Run


FAILURES_FILENAME = "failures.txt"  # lists the failures that a notebook continued after
# The settings, and single values of others, that select a model or a training method.
METHOD_SETTINGS = {*COMPONENT_KINDS, "fusion", "resample", "x_only", "hyperparameters"} - {
    "features"
}
METHOD_VALUES = [("features", "hourglass"), ("preset", "balanced")]


def default_out(name: str) -> Path:
    """Return reports/local/`name` in the working directory, or in its parent from notebooks/."""
    directory = Path.cwd()
    return (
        (directory.parent if directory.name == "notebooks" else directory)
        / "reports"
        / "local"
        / name
    )


class Study:
    """A dataset and an output directory, in which each distinct model is trained once.

    Args:
        data: The dataset, or its path.
        images: The directory of its image files.
        out: The output directory; by default `default_out(dataset.name)`. Runs go in `out`/runs.
        seeds: The number of seeds that `scores` trains.
        settings: Settings for all runs, as a mapping or, from papermill, a YAML or JSON string.
        processes: The number of processes on this machine for training and for `scores`.
        device: The device of every model; see `train`.

    Raises:
        WorkbenchError: If `settings` contains `loss` or `seed`.
    """

    def __init__(
        self,
        data: DataLike = "demo",
        images: PathLike | None = None,
        out: PathLike | None = None,
        seeds: int = 1,
        settings: Mapping[str, Any] | str | None = None,
        processes: int = 1,
        device: "Device" = None,
    ) -> None:
        self.device = device
        self.settings = parse_mapping("settings", settings)
        self.seeds = range(parse_count("seeds", seeds))
        self.processes = parse_count("processes", processes)
        check_process_count(self.processes)
        if fixed_names := sorted({"loss", "seed"} & {*self.settings}):
            raise WorkbenchError(
                f"A study compares losses and seeds, so it cannot fix the {fixed_names[0]}."
            )
        self.dataset = load_dataset(parse_path(data), parse_path(images))
        self.out = resolve_path(parse_path(out)) if out else default_out(self.dataset.name)

    def run(self, **settings: Any) -> "Run":
        """Open the run with these settings (by default seed 0), training it first if necessary."""
        from workbench.runs.training.train import train_once

        root_directory = self.out / "runs"
        run_settings = self.settings | settings
        return train_once(
            self.dataset,
            root_directory,
            processes=self.processes,
            device=self.device,
            **run_settings,
        )

    def select_decisions(self, decisions: Iterable["Decision"]) -> list["Decision"]:
        """Return those of `decisions` whose effect the study's model has."""
        effects = self.run().effects
        return [decision for decision in decisions if decision.effect in effects]

    def select_loss(self, loss: str) -> dict[str, str]:
        """Return the settings that train with `loss`; none for FREQ, which is only counted."""
        return {} if self._model_name == "freq" else {"loss": loss}

    def select_features(self, features: str) -> dict[str, str]:
        """Return the settings that use `features`; none for Pixels2Graphs, which has its own."""
        return {} if self._model_name == "px2graph" else {"features": features}

    def select_detector(self, detector: "Detector") -> dict[str, str]:
        """Return the settings that use `detector`; none for Pixels2Graphs, which finds boxes."""
        return {} if self._model_name == "px2graph" else {"detector": str(detector.path)}

    @property
    def _model_name(self) -> str:
        return str(self.settings.get("model", "")).lower()

    def copy_without_method(self) -> Self:
        """Return a copy without the settings that select a model or a training method."""
        field_values, _ = Settings.split_overrides(self.settings)
        study = copy.copy(self)
        study.settings = {
            name: value
            for name, value in field_values.items()
            if name not in METHOD_SETTINGS and (name, value) not in METHOD_VALUES
        }
        return study

    def score_frequency_prior(self) -> list["Scores"]:
        """Score FREQ for each seed, without the study's settings that belong to another model."""
        from workbench.decision.decision import Decision

        return self.copy_without_method().scores([Decision()], model="freq")

    def get_training_task(self, task: str) -> str:
        """Return the task that a model is trained for in order to be evaluated on `task`.

        An open-vocabulary detector labels its own boxes, so its SGDet uses PredCls models.
        """
        return "predcls" if task == "sgdet" and not self.settings.get("detector") else task

    def detector(self, **settings: Any) -> "Detector":
        """Open the Faster R-CNN with these `DetectorSettings`, and train it first if necessary."""
        from workbench.runs.detector import train_detector
        from workbench.runs.training.location import resolve_detector_directory

        directory = resolve_detector_directory(self.dataset, self.out / "runs", settings)
        return train_detector(
            self.dataset,
            directory,
            resume=True,
            processes=self.processes,
            device=self.device,
            **settings,
        )

    def scores(
        self, decisions: Sequence["Decision"], truth: bool = False, **settings: Any
    ) -> list["Scores"]:
        """Score decisions on the test split, with one run for each seed.

        Args:
            decisions: The decisions to score.
            truth: Score against `Dataset.truth`. The result is empty for a dataset without it.
            **settings: The settings of the runs, in addition to the study's.

        Returns:
            The scores, ordered by seed and then by decision.
        """
        if truth and not self.dataset.truth:
            return []
        if self.processes > 1:
            rank_study = copy.copy(self)
            rank_study.processes = 1
            return launch_distributed(
                partial(rank_study.scores, decisions, truth, **settings), self.processes
            )
        runs = [self.run(**settings | {"seed": seed}) for seed in self.seeds]
        if truth and self.dataset.truth:
            runs = [run.on(self.dataset.truth) for run in runs]
        return [scores for run in runs for scores in run.compare(decisions)]

    def save(
        self,
        name: str,
        results: Iterable["Scores"],
        *,
        prefix: str = "",
        metrics: Sequence[str] = (),
    ) -> None:
        """Write `results` to `out`/results/`name`.csv, for the report's results.csv.

        Args:
            name: The file's stem.
            results: The evaluations.
            prefix: Put before each metric's name, such as "true/", so that scores against other
                ground truth are never mixed with the usual ones.
            metrics: Further metrics to write, such as "R@10".
        """
        from workbench.metrics.results import build_long_table

        if metrics:
            results = [
                replace(
                    x, extra_metrics=x.extra_metrics | {metric: x[metric] for metric in metrics}
                )
                for x in results
            ]
        rows = build_long_table(results)
        self._write_rows(name, rows.assign(metric=prefix + rows["metric"]))

    def save_detector_metrics(self, name: str, record: Mapping[str, Any], seed: int = 0) -> None:
        """Write the result of `Detector.evaluate`, as `save` writes scores."""
        import pandas as pd

        from workbench.metrics.results import LABEL_COLUMNS

        labels = {key: record.get(key, "") for key in LABEL_COLUMNS}
        labels |= {"task": "detection", "model": "faster_rcnn", "method": "detector", "seed": seed}
        labels["warnings"] = " ".join(record["warnings"])
        values = {key: value for key, value in record.items() if isinstance(value, float)}
        self._write_rows(
            name, pd.DataFrame(labels | {"metric": [*values], "value": [*values.values()]})
        )

    def _write_rows(self, name: str, rows: "pd.DataFrame") -> None:
        from workbench.metrics.results import write_csv

        distributed.run_on_main_process(
            lambda: write_csv(rows, self.out / "results" / f"{name}.csv")
        )
