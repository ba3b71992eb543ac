"""Every metric of both sides under one protocol, overall and for each predicate."""

from dataclasses import dataclass

import pandas as pd

from workbench.metrics.annotated_frame import AnnotatedFrame
from workbench.metrics.scores import Scores
from workbench.views import markup
from workbench.views.base import StaticPart, View
from workbench.views.export.panels import Panel, TablePanel
from workbench.views.markup import Html
from workbench.views.tables.renderers import render_html_table

COLUMN_TITLES = {"recall": "R@100", "average_precision": "AP"}
NOTE = "In percent, except predicate_rank, for which 0 is best."


@dataclass(frozen=True, eq=False, repr=False)
class FullMetrics(View):
    """The result of `Dashboard.evaluate`.

    Attributes:
        sides: The scores of the baseline and of the debiased side, by name.
    """

    sides: dict[str, Scores]

    def __repr__(self) -> str:
        return f"FullMetrics({self.caption})"

    @property
    def file_stem(self) -> str:
        """The name of a downloaded file, without its suffix."""
        return "metrics"

    @property
    def caption(self) -> str:
        """The description of the data and the protocol."""
        return next(reversed(self.sides.values())).caption

    def table(self) -> pd.DataFrame:
        """Return every metric (rows) of each side (columns)."""
        columns = {name: scores.metrics for name, scores in self.sides.items()}
        return AnnotatedFrame(columns).rename_axis("metric")

    def predicate_table(self) -> pd.DataFrame:
        """Return `Scores.per_predicate` of both sides, with the columns (metric, side)."""
        tables = {name: scores.per_predicate() for name, scores in self.sides.items()}
        table = pd.concat(tables, axis=1).swaplevel(axis=1)
        return AnnotatedFrame(table[list(table.columns.unique(0))])

    def _list_rows(self) -> list[list[list[str]]]:
        """Return both tables as text. A cell of the second is "baseline → debiased"."""
        metrics = self.table().map(_format_value).reset_index()
        table = self.predicate_table().map(_format_value)
        columns = {}
        for name in table.columns.unique(0):
            values = table[name].to_numpy().tolist()
            is_shared = name in ("relations", "group")
            columns[COLUMN_TITLES.get(name, name)] = [
                row[-1] if is_shared else " → ".join(row) for row in values
            ]
        predicates = pd.DataFrame(columns, table.index).reset_index()
        return [[list(frame), *frame.to_numpy().tolist()] for frame in (metrics, predicates)]

    def _list_notes(self) -> list[str]:
        return [NOTE, " → ".join(self.sides)]

    def render_tables(self) -> list[Html]:
        """Render `table` and `predicate_table`, each below its note."""
        return [
            markup.join_html(markup.render_note(note), render_html_table(header, rows))
            for note, (header, *rows) in zip(self._list_notes(), self._list_rows(), strict=True)
        ]

    def build_panels(self) -> list[list[Panel]]:
        """Return both tables, side by side."""
        tables = zip(self._list_rows(), self._list_notes(), strict=True)
        panels: list[Panel] = [TablePanel(rows, notes=[note]) for rows, note in tables]
        return [[TablePanel(title=self.caption)], panels]

    def render_static(self) -> list[StaticPart]:
        """Return the caption and both tables."""
        return [markup.render_paragraph(self.caption), *self.render_tables()]


def _format_value(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return "n/a" if pd.isna(value) else f"{value:.1f}"
