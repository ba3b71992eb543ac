"""The cells of the grid, and the job that trains one model and scores its cells."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from workbench.common.cache import CacheDirectory
from workbench.common.devices import Device
from workbench.common.files import read_json, write_json
from workbench.common.fingerprints import compute_file_digest
from workbench.data.dataset import Dataset
from workbench.decision.decision import Decision
from workbench.decision.effects import EFFECTS
from workbench.metrics.scores import Scores
from workbench.runs.grid.costs import ModelCost, measure_cost
from workbench.runs.grid.methods import get_method
from workbench.runs.run import Run
from workbench.runs.storage.metadata import WEIGHTS_FILENAME
from workbench.runs.storage.stored_scores import (
    SCORING_VERSION,
    compute_scores_key,
    get_scores_cache,
    read_scores,
    write_scores,
)
from workbench.runs.training.train import train
from workbench.runs.tuning import SEARCH_SPACE, compute_frontiers


class GridCell(NamedTuple):
    """One entry of the result tables. The field order is part of the key of stored scores.

    Attributes:
        task: "predcls", "sgcls" or "sgdet".
        model: The model with its fusion, such as "motifs", "vctree-gate" or "motifs-none".
        method: A key of `METHODS`, or of `list_registered_methods`.
        is_tuned: Whether the method's decision is tuned on validation data.
        is_effect_tuned: Whether tuning also chooses the effect.
    """

    task: str
    model: str
    method: str
    is_tuned: bool = False
    is_effect_tuned: bool = False

    @property
    def name(self) -> str:
        """The method's label in the tables."""
        return self.method + ", tuned" * self.is_tuned + " with any effect" * self.is_effect_tuned

    @property
    def settings(self) -> dict[str, Any]:
        """The training settings that the model and the method imply."""
        model, _, fusion = self.model.partition("-")
        return {"model": model, "fusion": fusion or "sum", **get_method(self.method).settings}


class GridJob(NamedTuple):
    """The training of one model, and the scoring of the cells that use it.

    Attributes:
        dataset: The data to train and score on.
        data_fingerprint: The fingerprint of its annotations and images.
        directory: The run directory, which also stores the scores.
        training_settings: The settings for `train`.
        evaluation_settings: The settings that only evaluation reads.
        cells: The cells to score.
        device: The device to run on.
    """

    dataset: Dataset
    data_fingerprint: str
    directory: Path
    training_settings: dict[str, Any]
    evaluation_settings: dict[str, Any]
    cells: list[GridCell]
    device: Device = None

    @property
    def pending_cells(self) -> list[GridCell]:
        """The cells without intact stored scores."""
        return [cell for cell in self.cells if not self.read_scores(cell)]

    @property
    def unmeasured_cells(self) -> list[GridCell]:
        """The cells that have stored scores and no stored cost."""
        return [cell for cell in self.cells if not self.read_cost(cell) and self.read_scores(cell)]

    @property
    def scores_cache(self) -> CacheDirectory:
        """The stored scores, by `compute_scores_key`."""
        return get_scores_cache(self.directory)

    @property
    def _costs_cache(self) -> CacheDirectory:
        return replace(self.scores_cache, suffix=".json")

    def compute_scores_key(self, cell: GridCell) -> str:
        """Hash everything that determines the scores of `cell`."""
        decision = get_method(cell.method).decision
        parts: list[object] = [
            tuple(cell),
            SEARCH_SPACE if cell.is_tuned else decision,
            (compute_file_digest(self.directory / WEIGHTS_FILENAME), self.data_fingerprint),
            SCORING_VERSION,
        ]
        if decision.effect not in EFFECTS.builtin_entries:
            parts.append(decision)  # its repr includes the fingerprint of the registered code
        return compute_scores_key(parts, cell.task, self.evaluation_settings)

    def read_scores(self, cell: GridCell) -> Scores | None:
        """Return the cell's stored scores, or None if they are missing or damaged."""
        scores = read_scores(self.directory, self.compute_scores_key(cell))
        if scores is None:
            return None
        return replace(scores, about=scores.about | {"dataset": self.dataset.title})

    def _write_scores(self, cell: GridCell, scores: Scores, **labels: Any) -> None:
        about = scores.about | labels | {"model": cell.model, "method": cell.name}
        provenance = replace(scores.provenance, is_tuned=cell.is_tuned)
        labelled_scores = replace(scores, about=about, provenance=provenance)
        write_scores(self.directory, self.compute_scores_key(cell), labelled_scores)

    def read_cost(self, cell: GridCell) -> ModelCost | None:
        """Return the cell's stored cost, or None if it is missing or damaged."""
        return self._costs_cache.read_entry(
            self.compute_scores_key(cell), partial(read_json, schema=ModelCost)
        )

    def execute(self) -> None:
        """Train the model if necessary, and score and store the pending cells task by task.

        Another grid with the same job waits for this one.
        """
        with FileLock(self.directory / ".grid-lock"):
            trained_run = train(
                self.dataset,
                self.directory,
                resume=True,
                device=self.device,
                **self.training_settings,
            )
            for task, cells in _group_by_task(self.pending_cells).items():
                is_reusable = not self.evaluation_settings and task == trained_run.settings.task
                self._score_cells(trained_run if is_reusable else self._open_run(task), cells)

    def measure_costs(self) -> None:
        """Measure and store the cost of each of `unmeasured_cells`."""
        for task, cells in _group_by_task(self.unmeasured_cells).items():
            run = self._open_run(task)
            costs_by_branches: dict[frozenset[str], ModelCost] = {}
            for cell, decision in _select_decisions(run, cells).items():
                branch_names = frozenset(decision.get_required_branches(run.model.fusion))
                if branch_names not in costs_by_branches:
                    costs_by_branches[branch_names] = measure_cost(run, decision)
                cost_path = self._costs_cache.get_path(self.compute_scores_key(cell))
                write_json(cost_path, asdict(costs_by_branches[branch_names]))

    def _open_run(self, task: str) -> Run:
        return Run(
            self.directory, self.dataset, task=task, device=self.device, **self.evaluation_settings
        )

    def _score_cells(self, run: Run, cells: list[GridCell]) -> None:
        decisions = _select_decisions(run, cells)
        frontiers = {}
        if tuned_cells := [cell for cell in cells if cell.is_tuned]:
            tuned_decisions = [decisions[cell] for cell in tuned_cells]
            points = compute_frontiers(run.create_scorer("test"), tuned_decisions)
            frontiers = dict(zip(tuned_cells, points.tolist(), strict=True))
        results = run.compare(list(decisions.values()), brief=True)
        for cell, scores in zip(cells, results, strict=True):
            self._write_scores(
                cell, scores, decision=decisions[cell].format_name(), frontier=frontiers.get(cell)
            )


def _group_by_task(cells: list[GridCell]) -> dict[str, list[GridCell]]:
    tasks = dict.fromkeys(cell.task for cell in cells)
    return {task: [cell for cell in cells if cell.task == task] for task in tasks}


def _select_decisions(run: Run, cells: list[GridCell]) -> dict[GridCell, Decision]:
    """Return the decision of each cell's method, or for a tuned cell the best on validation."""
    decisions = {cell: get_method(cell.method).decision for cell in cells}
    if tuned_cells := [cell for cell in cells if cell.is_tuned]:
        builtin_effects = list(EFFECTS.builtin_entries)  # a registered rule has its own row
        effect_groups = [
            builtin_effects if cell.is_effect_tuned else [decisions[cell].effect]
            for cell in tuned_cells
        ]
        decisions.update(zip(tuned_cells, run.tune_decisions(effect_groups), strict=True))
    return decisions
