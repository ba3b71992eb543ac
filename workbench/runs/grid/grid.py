"""`Grid`: trains and scores every cell of both papers' tables on one dataset."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from workbench.batching.samplers import count_training_steps
from workbench.common.component_names import (
    BUILTIN_NAMES,
    BUILTIN_PREFIX,
    USER_PREFIX,
    ComponentKind,
    qualify_user_name,
)
from workbench.common.devices import Device, select_device
from workbench.common.errors import WorkbenchError, check_count, resolve_choice
from workbench.common.jobs import JobRunner
from workbench.common.outputs import delete_output_files, write_output_text
from workbench.common.parameters import parse_mapping, parse_names
from workbench.common.registry import bypass_user_components, get_user_components
from workbench.common.settings import TASKS, Settings
from workbench.decision.effects import EFFECTS
from workbench.metrics.scores import Scores
from workbench.runs.grid.costs import ModelCost
from workbench.runs.grid.jobs import GridCell, GridJob
from workbench.runs.grid.methods import METHODS, list_registered_methods
from workbench.runs.image_selection import has_image_files, select_usable_images
from workbench.runs.storage.directory import is_finished
from workbench.runs.study import FAILURES_FILENAME, Study
from workbench.runs.training.initialization import resolve_settings
from workbench.runs.training.location import resolve_run_location

ABLATION_METHODS = (
    "baseline",
    "Focal",
    "Reweight",
    "Resample",
    "X2Y",
    "X2Y-Tr",
    "TE",
    "NIE",
    "TDE",
)
MODEL_VARIANTS = ("motifs-gate", "vtranse", "vtranse-gate", "vctree", "vctree-gate")
# Rows, as (model, method).
TANG_ROWS = [
    *((model, "baseline") for model in ("freq", "imp", "kern")),
    *(("motifs", method) for method in ABLATION_METHODS),
    *((model, method) for model in MODEL_VARIANTS for method in ("baseline", "TDE")),
]
# Later baselines. The suffix "-none" selects the plain predictor, which has no causal graph.
MODERN_ROWS = [
    *((f"{context}-none", "baseline") for context in ("motifs", "vctree", "transformer")),
    ("motifs-none", "IETrans"),
    ("motifs-none", "IETrans+Rwt"),
    ("transformer", "baseline"),
    ("transformer", "TDE"),
    ("penet", "baseline"),
    ("penet", "Class-Balanced"),
    (Settings.BALANCED_PRESET["model"], "Balanced"),
]
SARULLO_MODELS = ("imp", "motifs", "px2graph")
SARULLO_ROWS = [
    (model, method) for model in SARULLO_MODELS for method in ("baseline", "CSL", "CSL+NRF")
]
SIGMOID_ROWS = [(model, method) for model in SARULLO_MODELS[1:] for method in ("baseline", "BCE")]
TUNED_CELLS = [
    GridCell("predcls", "freq", "baseline", is_tuned=True),
    *(
        GridCell("predcls", "motifs", method, is_tuned=True)
        for method in (*ABLATION_METHODS, "CSL")
    ),
    *(
        GridCell("predcls", "motifs", method, is_tuned=True, is_effect_tuned=True)
        for method in ("baseline", "CSL")
    ),
    *(GridCell("predcls", *row, is_tuned=True) for row in MODERN_ROWS),
]
BUILT_IN_CELLS = dict.fromkeys(
    [GridCell(task, *row) for task in TASKS for row in TANG_ROWS + MODERN_ROWS]
    + [GridCell("predcls", *row) for row in SARULLO_ROWS + SIGMOID_ROWS]
    + TUNED_CELLS
)
VARIED_SETTINGS = ("task", "model", "fusion", "resample", "x_only")
NameSelection = str | Sequence[str] | None
logger = logging.getLogger("workbench")


@dataclass(frozen=True)
class GridResults:
    """The scores of a grid, and the metadata for its tables' notes.

    Attributes:
        dataset: The title of the dataset.
        scores: For each cell, the scores of every seed that finished.
        reasons: Why a cell is blank, or lacks a seed.
        box_description: A sentence on the source of SGDet's boxes.
        settings_description: A sentence on the training settings.
        registered_rows: The (model, method) rows of the registered components.
        costs: For each cell, the parameter count and the latency of its first seed.
    """

    dataset: str
    scores: dict[GridCell, list[Scores]]
    reasons: dict[GridCell, str]
    box_description: str
    settings_description: str
    registered_rows: Sequence[tuple[str, str]] = ()
    costs: Mapping[GridCell, ModelCost] = field(default_factory=dict)


def _list_user_models(kind: ComponentKind) -> list[str]:
    return [qualify_user_name(name, BUILTIN_NAMES["model"]) for name in get_user_components(kind)]


def _list_registered_rows() -> list[tuple[str, str]]:
    """Return the (model, method) rows of all registered components.

    Each registered method runs on MOTIFS. Each context gets VCTree's rows, and each context and
    head gets a row for each registered method that it supports.
    """
    methods = list_registered_methods()
    rows = [("motifs", method) for method in methods]
    for context in _list_user_models("context"):
        rows += [(context, method) for method in ("baseline", "TDE", *methods)]
        rows += [(f"{context}-gate", method) for method in ("baseline", "TDE")]
    head_methods = [
        name for name, method in methods.items() if not EFFECTS[method.decision.effect].is_causal
    ]
    for head in _list_user_models("head"):
        rows += [(head, method) for method in ("baseline", *head_methods)]
    return rows


def list_tuned_cells(rows: Iterable[tuple[str, str]]) -> list[GridCell]:
    """Return a tuned PredCls cell for each (model, method) row with sum fusion."""
    return [
        GridCell("predcls", *row, is_tuned=True) for row in rows if not row[0].endswith("-gate")
    ]


class Grid:
    """The models and methods of the papers' tables, and all registered components.

    Each selection is a list or a comma-separated string of names. None selects all.

    Args:
        study: The dataset, output directory, seeds and shared settings.
        tasks: The tasks to include.
        models: The models to include.
        fusions: The fusions to include: "sum", "gate", or "none" for the plain predictors. A model
            that has no choice of fusion counts as "sum".
        methods: The methods to include.
        seeds_for: The number of seeds by model, for slow models. The default is the study's.
        device: The device of every job. The default is the study's.

    Raises:
        WorkbenchError: If the study fixes a setting that the grid varies, a name is unknown, or no
            cell remains.
    """

    def __init__(
        self,
        study: Study,
        tasks: NameSelection = None,
        models: NameSelection = None,
        fusions: NameSelection = None,
        methods: NameSelection = None,
        seeds_for: Mapping[str, int] | str | None = None,
        device: Device = None,
    ) -> None:
        self.device = device or study.device  # each job resolves it on its own machine
        select_device(self.device)
        if fixed_names := [name for name in VARIED_SETTINGS if name in study.settings]:
            raise WorkbenchError(
                f"The tables vary the setting {fixed_names[0]}. Choose a part of them with the "
                "parameters tasks, models, fusions and methods, as in -p models=motifs."
            )
        self.study = study
        self.reasons: dict[GridCell, str] = {}
        self._registered_rows = _list_registered_rows()
        model_names = [*BUILTIN_NAMES["model"], *_list_user_models("context")]
        model_names += _list_user_models("head")
        self._selections = [
            _parse_selection("task", tasks, TASKS),
            _parse_selection("model", models, model_names),
            _parse_selection("fusion", fusions, ("sum", "gate", "none")),
            _parse_selection("method", methods, [*METHODS, *list_registered_methods()]),
        ]
        seed_counts = {
            _resolve_name("model", model, model_names): check_count("seeds_for", seed_count)
            for model, seed_count in parse_mapping("seeds_for", seeds_for).items()
        }
        self._shared_settings = resolve_settings(study.dataset, self._get_overrides())
        self._has_image_files = has_image_files(study.dataset)
        # Missing images are reported once here, instead of by every job.
        select_usable_images(study.dataset, "val", self._shared_settings)

        self._planned_runs: list[tuple[dict[str, Any], list[GridCell]]] = []
        for cells in self._group_cells():
            settings = self._build_settings(cells[0])
            for seed in range(seed_counts.get(cells[0].settings["model"], len(study.seeds))):
                self._planned_runs.append((settings | {"seed": seed}, cells))
        # Ordered by seed, so that an interrupted grid has results for as many rows as possible.
        self._planned_runs.sort(key=lambda planned_run: planned_run[0]["seed"])

    def _group_cells(self) -> list[list[GridCell]]:
        """Group the cells by their settings, and add the skipped cells to `reasons`."""
        rows = self._registered_rows
        registered_cells = [GridCell(task, *row) for task in TASKS for row in rows]
        groups: dict[str, list[GridCell]] = {}
        for cell in [*BUILT_IN_CELLS, *registered_cells, *list_tuned_cells(rows)]:
            if reason := self._find_skip_reason(cell):
                self.reasons[cell] = reason
            else:
                groups.setdefault(repr(self._build_settings(cell)), []).append(cell)
        if not groups:
            raise WorkbenchError(" ".join(["No cell is left.", *set(self.reasons.values())]))
        return [*groups.values()]

    def _find_skip_reason(self, cell: GridCell) -> str | None:
        names = cell.task, cell.settings["model"], cell.settings["fusion"], cell.method
        if not all(
            name in selection for name, selection in zip(names, self._selections, strict=True)
        ):
            return "Left out by the parameters."
        if not self._has_image_files and (cell.task != "predcls" or cell.model == "px2graph"):
            return "Needs images to train on, and this data has none."
        if "preset" in cell.settings and self._shared_settings.preset == "paper":
            return "Has its own preset, which does not compare with preset=paper."
        training_task = self.study.get_training_task(cell.task)
        if self._shared_settings.features == "layout" and training_task != "predcls":
            return "Layout features carry no information on the content of a box."
        return None

    def _get_overrides(self) -> dict[str, Any]:
        """Return the study's settings. A hyper-parameter applies to the rows that can use it."""
        overrides, values_by_component = Settings.split_overrides(self.study.settings)
        if values_by_component:
            return Settings.merge_overrides(overrides, {"hyperparameters": values_by_component})
        return overrides

    def _build_settings(self, cell: GridCell) -> dict[str, Any]:
        if cell.model != "px2graph":
            training_task = self.study.get_training_task(cell.task)
            cell_settings = bypass_user_components(cell.settings)
            return self._get_overrides() | cell_settings | {"task": training_task}
        two_stage_names = ("features", "detector", "open_vocabulary")
        shared_settings = {
            name: value
            for name, value in self._get_overrides().items()
            if name not in two_stage_names
        }
        return shared_settings | cell.settings

    @property
    def jobs(self) -> list[GridJob]:
        """One job per run. Each access resolves the directories for the current registered code."""
        dataset = self.study.dataset
        data_fingerprint = dataset.compute_fingerprint(include_images=True)
        jobs = []
        for settings, cells in self._planned_runs:
            location = resolve_run_location(dataset, self.study.out / "runs", settings)
            jobs.append(GridJob(dataset, data_fingerprint, *location, cells, self.device))
        return jobs

    def plan(self) -> str:
        """Describe the remaining training and evaluation work."""
        return self._describe_work(self.jobs)

    def _describe_work(self, jobs: list[GridJob]) -> str:
        dataset = self.study.dataset
        untrained_jobs = [job for job in jobs if not is_finished(job.directory)]
        image_count = len(dataset.split("train"))
        step_count = 0
        for job in untrained_jobs:
            settings = resolve_settings(dataset, job.training_settings)
            if settings.model != "freq":
                step_count += count_training_steps(settings, image_count)
        cell_count = sum(len(job.cells) for job in jobs)
        pending_count = sum(len(job.pending_cells) for job in jobs)
        return (
            f"{dataset.title}: {len(untrained_jobs):,} of {len(jobs):,} runs are left to train, "
            f"in at most {step_count:,} steps over {image_count:,} images. {pending_count:,} of "
            f"{cell_count:,} evaluations are left, on {len(dataset.split('test')):,} test images."
        )

    def run(self, workers: int | None = None, cluster: str | None = None) -> GridResults:
        """Run the pending jobs, and return the scores of every finished cell.

        A failed job does not stop the others. It is logged, and listed in failures.txt.

        Args:
            workers: The number of jobs that run in parallel. None chooses it for the device, or
                uses every worker of the cluster.
            cluster: The address of a Dask scheduler. None runs the jobs on this machine.
        """
        with JobRunner(workers, cluster, self.device, self.study.out) as runner:
            jobs = self.jobs
            print(self._describe_work(jobs), flush=True)
            errors = _execute_jobs(runner, [job for job in jobs if job.pending_cells])
            cost_errors = _measure_costs(runner, jobs)
        self._write_failures([*errors, *cost_errors])
        reasons = {cell: f"Failed: {error}" for job, error in errors for cell in job.pending_cells}
        scores: dict[GridCell, list[Scores]] = {}
        costs: dict[GridCell, ModelCost] = {}
        for job in jobs:
            for cell in job.cells:
                if stored := job.read_scores(cell):
                    scores.setdefault(cell, []).append(stored)
                    if cost := job.read_cost(cell):
                        costs.setdefault(cell, cost)
        return GridResults(
            self.study.dataset.title,
            scores,
            self.reasons | reasons,
            self._describe_boxes(),
            self._describe_settings(),
            self._registered_rows,
            costs,
        )

    def _write_failures(self, errors: list[tuple[GridJob, str]]) -> None:
        if lines := [f"{job.directory.name} failed: {error}\n" for job, error in errors]:
            write_output_text(self.study.out / FAILURES_FILENAME, "".join(lines))
        else:
            delete_output_files(self.study.out, [FAILURES_FILENAME])

    def _describe_settings(self) -> str:
        overrides = ", ".join(f"{name}={value}" for name, value in self.study.settings.items())
        settings = f"default settings but for {overrides}" if overrides else "default settings"
        features = self._shared_settings.features
        return f"Two-stage models use {features} features. All have {settings}."

    def _describe_boxes(self) -> str:
        detector = self._shared_settings.open_vocabulary_detector or "a Faster R-CNN"
        return (
            f"SGDet uses the best {self._shared_settings.max_boxes} boxes of {detector}, and "
            f"models trained for {self.study.get_training_task('sgdet')}."
        )


def _execute_jobs(runner: JobRunner, jobs: list[GridJob]) -> list[tuple[GridJob, str]]:
    """Execute `jobs`, print the progress, and return each failed job with its error message."""
    start_time = time.monotonic()
    # The first job runs alone and fills the caches, which the others would otherwise all compute.
    outcomes = chain.from_iterable(
        runner.run_jobs((job, job.execute) for job in group) for group in (jobs[:1], jobs[1:])
    )
    errors = []
    for finished_count, (job, _, error) in enumerate(outcomes, 1):
        minutes = (time.monotonic() - start_time) / 60
        name = job.directory.name
        print(f"{finished_count} of {len(jobs)} after {minutes:.1f} min: {name}", flush=True)
        if error:
            logger.warning("%s failed: %s", name, error)
            errors.append((job, error))
    return errors


def _measure_costs(runner: JobRunner, jobs: list[GridJob]) -> list[tuple[GridJob, str]]:
    """Measure the missing costs of seed 0, and return each failed job with its error message."""
    pending_jobs = [
        (job, job.measure_costs)
        for job in jobs
        if job.training_settings["seed"] == 0 and job.unmeasured_cells
    ]
    errors = []
    # One at a time, since a concurrent job would inflate the latency.
    for job, _, error in runner.run_jobs(pending_jobs, max_running=1):
        if error:
            logger.warning("Measuring the latency of %s failed: %s", job.directory.name, error)
            errors.append((job, error))
    return errors


def _parse_selection(kind: str, selection: NameSelection, valid_names: Iterable[str]) -> set[str]:
    names = parse_names(f"{kind}s", selection)
    return {_resolve_name(kind, name, valid_names) for name in names} or set(valid_names)


def _resolve_name(kind: str, name: str, valid_names: Iterable[str]) -> str:
    """Resolve `name` as `Settings.create` does: a user's component shadows a built-in one."""
    if f"{USER_PREFIX}{name}".lower() in map(str.lower, valid_names):
        name = USER_PREFIX + name
    return resolve_choice(kind, str(name).removeprefix(BUILTIN_PREFIX), valid_names)
