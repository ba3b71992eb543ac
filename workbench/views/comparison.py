"""A comparison of several methods, as a table and a figure for notebooks and papers."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import pandas as pd

from workbench.common.errors import WorkbenchError
from workbench.common.files import PathLike, resolve_path
from workbench.common.outputs import check_output_paths, stage_output_files
from workbench.metrics.base import TOP_K
from workbench.metrics.directions import get_metric_sign
from workbench.metrics.grouping import align_zero_shot_rows, collect_warnings, group_seeds
from workbench.metrics.results import check_scores, list_notes, select_default_metrics
from workbench.metrics.score_tables import average_predicate_recalls
from workbench.metrics.scores import Scores
from workbench.metrics.significance import Gain, describe_gains, paired_gain
from workbench.views.export.figures import SERIES_COLORS, plot_bars
from workbench.views.tables.table import (
    TEXT_FORMATS,
    Table,
    find_file_format,
    format_seed_mean,
    get_figure_formats,
)

GAIN_METRICS = ("mR@100", "F@100")
MAX_PLOTTED_PREDICATES = 30
TABLE_NAME = "comparison"
FIGURE_NAME = "recall-by-predicate"


class Comparison:
    """The scores of several methods, with their gains over the first.

    Zero-shot recall is over the triplets that no compared model was trained on.

    Args:
        results: Each row's name and its `Scores`, or a list with one `Scores` per seed. A list
            whose runs differ in more than the seed becomes several rows, labelled by the
            difference.
        metrics: The table's columns. By default, those that papers report under the protocol.

    Raises:
        WorkbenchError: The rows were not scored on the same images with the same protocol.
    """

    def __init__(
        self,
        results: Mapping[str, Scores | Sequence[Scores]],
        metrics: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(results, Mapping) or not results:
            raise WorkbenchError(
                "results must be a non-empty dict. Name each row, as in "
                'wb.Comparison({"mine": run.evaluate()}).'
            )
        rows = {
            str(name): check_scores(scores if isinstance(scores, Sequence) else [scores])
            for name, scores in results.items()
        }
        captions = {scores.caption: name for name, seeds in rows.items() for scores in seeds}
        if len(captions) > 1:
            cases = "; ".join(f"{name} on {caption}" for caption, name in captions.items())
            raise WorkbenchError(
                f"These scores do not compare: {cases}. Evaluate all on the same images with the "
                "same protocol."
            )
        [self.caption] = captions
        if metrics is None:
            metrics = select_default_metrics(seeds[0] for seeds in rows.values())
        self.metrics = [metrics] if isinstance(metrics, str) else metrics
        self.results: dict[str, list[Scores]] = {}
        for name, row_scores in align_zero_shot_rows(rows).items():
            for suffix, seeds in group_seeds(row_scores, are_declared_seeds=True).items():
                if suffix and name + suffix in rows:
                    raise WorkbenchError(
                        f"The runs of the row {name!r} differ in more than the seed, and the "
                        f"name {name + suffix!r} for some of them is taken. Rename that row."
                    )
                self.results[name + suffix] = seeds

    def __repr__(self) -> str:
        return f"Comparison({', '.join(self.results)})"

    def _repr_html_(self) -> str:
        return self.table._repr_html_() + self.figure._repr_html_()

    @cached_property
    def gains(self) -> dict[str, dict[str, Gain]]:
        """The gains of each later row over the first, by row name and metric."""
        (_, baseline_seeds), *other_rows = self.results.items()
        return {
            name: {metric: paired_gain(seeds, baseline_seeds, metric) for metric in GAIN_METRICS}
            for name, seeds in other_rows
        }

    @cached_property
    def table(self) -> Table:
        """The metrics and gains of each row, in percent."""
        rows = {}
        for name, seeds in self.results.items():
            row = {
                metric: format_seed_mean([scores[metric] for scores in seeds])
                for metric in self.metrics
            }
            for metric, gain in self.gains.get(name, {}).items():
                row[f"{metric} gain"] = f"{gain} *" if gain.is_significant else str(gain)
            rows[name] = row
        frame = pd.DataFrame.from_dict(rows, "index").fillna("").rename_axis("method")
        signs = {metric: get_metric_sign(metric) for metric in self.metrics}
        title = f"Percent, on {self.caption}"
        return Table(TABLE_NAME, title, frame, self._build_notes(), ranked_columns=signs)

    def _build_notes(self) -> list[str]:
        gains = [gain for row in self.gains.values() for gain in row.values()]
        notes = ["Gains are over the first row.", *describe_gains(gains)] if gains else []
        if any(gain.is_significant for gain in gains):
            notes.append("* marks a significant gain or loss: its interval excludes 0.")
        seed_counts = [
            f"{name}: {len(seeds)}" for name, seeds in self.results.items() if len(seeds) > 1
        ]
        if seed_counts:
            notes.append(f"Mean ± deviation over seeds ({'; '.join(seed_counts)}).")
        return notes + list_notes(self.results, self.metrics)

    @cached_property
    def figure(self) -> Table:
        """A bar chart of each predicate's R@100, with the table of its values."""
        recalls = average_predicate_recalls(self.results)
        plotted = recalls.iloc[:MAX_PLOTTED_PREDICATES, : len(SERIES_COLORS)]
        figure = plot_bars(self.caption, {"": plotted}, "commonest first", f"R@{TOP_K} (%)")
        notes = []
        if plotted.shape != recalls.shape:
            predicate_count, method_count = plotted.shape
            notes.append(
                f"The figure shows the first {predicate_count} predicates and {method_count} "
                "methods."
            )
        notes += collect_warnings(self.results)
        title = f"R@{TOP_K} of each predicate, on {self.caption}"
        return Table(FIGURE_NAME, title, recalls.map("{:.1f}".format), notes, figure)

    def save(self, folder: PathLike, svg: bool = False) -> None:
        """Write the table and the figure as HTML, Markdown and LaTeX.

        Args:
            folder: The output directory. It may hold a paper's files, so only the unmodified
                files of an earlier call are replaced. A file name, as for `Table.save`, gets the
                table alone.
            svg: Write the figure as SVG, instead of PNG and PDF.
        """
        if find_file_format(folder):
            self.table.save(folder)
            return
        with stage_output_files(folder) as staging_directory:
            self.table.save(staging_directory)
            self.figure.save(staging_directory, svg)


def check_comparison_paths(directory: PathLike, svg: bool = False) -> None:
    """Raise if `Comparison.save` would refuse to write to `directory`, before any evaluation."""
    names = [f"{stem}.{suffix}" for stem in (TABLE_NAME, FIGURE_NAME) for suffix in TEXT_FORMATS]
    names += [f"{FIGURE_NAME}.{suffix}" for suffix in get_figure_formats(svg)]
    check_output_paths(resolve_path(directory), names)
