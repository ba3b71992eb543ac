"""Formatting of a grid's results as table cells and footnotes."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property

import pandas as pd

from workbench.common.errors import format_list
from workbench.metrics.grouping import align_zero_shot_rows, collect_warnings, describe_zero_shot
from workbench.metrics.scores import Scores
from workbench.runs.grid.grid import GridResults
from workbench.runs.grid.jobs import GridCell
from workbench.views.tables.published_results import TASK_NAMES, format_model_name
from workbench.views.tables.table import format_seed_mean

MethodRows = Sequence[tuple[str, str]]  # the model and the method of each row
PUBLISHED_COLUMNS_NOTE = (
    'Columns marked "paper" are the figures of {}, on VG150, and were not measured here.'
)


class GridFormatter:
    """Formats the cells of one table, and then builds the notes for those cells."""

    def __init__(self, results: GridResults) -> None:
        self._results = results
        self._cells: dict[GridCell, None] = {}  # an ordered set
        self._marker_by_reason: dict[str, str] = {}
        self._has_zero_shot = False
        self._has_deviation = False

    @cached_property
    def _aligned_scores(self) -> dict[GridCell, list[Scores]]:
        return align_zero_shot_rows(self._results.scores)

    def get_seeds(self, cell: GridCell, metric: str) -> list[Scores]:
        """Return the scores to read `metric` from. The whole grid uses one zero-shot set."""
        if "zR@" not in metric:
            return self._results.scores.get(cell, [])
        self._has_zero_shot = True
        return self._aligned_scores.get(cell, [])

    def format_cell(self, cell: GridCell, metrics: Iterable[str]) -> str:
        """Format each metric's mean and deviation, with a footnote if any seed is missing."""
        texts = []
        for metric in metrics:
            if seeds := self.get_seeds(cell, metric):
                texts.append(format_seed_mean([x[metric] for x in seeds if metric in x]))
        self._has_deviation |= any("±" in text for text in texts)
        return f"{' / '.join(texts)} {self.register_cell(cell)}".strip()

    def register_cell(self, cell: GridCell) -> str:
        """Include `cell` in the notes, and return its footnote marker, or "" if it is complete."""
        self._cells[cell] = None
        reason = self._results.reasons.get(cell)
        if not reason:
            return ""
        return self._marker_by_reason.setdefault(reason, f"({len(self._marker_by_reason) + 1})")

    def build_notes(self, *extra_notes: str) -> list[str]:
        """Return the description of the registered cells, `extra_notes`, footnotes and warnings."""
        results = self._results
        measured = {cell: seeds for cell in self._cells if (seeds := results.scores.get(cell))}
        if measured:
            notes = [_describe_measurements(measured), results.settings_description]
        else:
            notes = [f"Measured here on {results.dataset}: nothing in this table."]
        if self._has_deviation:
            notes.append("± is the standard deviation over seeds.")
        if any(cell.task == "sgdet" for cell in measured):
            notes.append(results.box_description)
        if measured and self._has_zero_shot:
            notes.append(describe_zero_shot([self._aligned_scores[cell][0] for cell in measured]))
        seeds_by_name = {
            f"{format_model_name(cell.model)} {cell.name}, {TASK_NAMES[cell.task]}": seeds
            for cell, seeds in measured.items()
        }
        footnotes = [f"{marker} {reason}" for reason, marker in self._marker_by_reason.items()]
        return [*notes, *extra_notes, *footnotes, *collect_warnings(seeds_by_name)]


def _describe_measurements(measured: dict[GridCell, list[Scores]]) -> str:
    """Describe the data, and the seeds of most models followed by those of the others."""
    about = next(iter(measured.values()))[0].about
    image_counts = dict.fromkeys(f"{seeds[0].about['images']:,}" for seeds in measured.values())
    models_by_seeds: dict[str, dict[str, None]] = {}
    for cell, seeds in measured.items():
        seed_list = format_list(scores.about["seed"] for scores in seeds)
        models_by_seeds.setdefault(seed_list, {})[format_model_name(cell.model)] = None
    common_seeds, *other_seeds = sorted(models_by_seeds, key=lambda key: -len(models_by_seeds[key]))
    exceptions = "".join(
        f"; for {format_list(models_by_seeds[seed_list])}, seeds {seed_list}"
        for seed_list in other_seeds
    )
    protocols = dict.fromkeys(seeds[0].about["protocol"] for seeds in measured.values())
    return (
        f"Percent, measured here on {about['dataset']}, {about['split']} split, "
        f"{' or '.join(protocols)} protocol, {' or '.join(image_counts)} images. "
        f"Means over the seeds {common_seeds}{exceptions}."
    )


def build_method_frame(rows: MethodRows, records: list[dict[str, str]]) -> pd.DataFrame:
    """Build a frame from one record per row, indexed by model name and method."""
    names = [(format_model_name(model), method) for model, method in rows]
    return pd.DataFrame(records, pd.MultiIndex.from_tuples(names, names=["Model", "Method"]))


def format_p_value(p_value: float) -> str:
    """Format a p-value with three decimals, or NaN as "-"."""
    if math.isnan(p_value):
        return "-"
    return "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"
