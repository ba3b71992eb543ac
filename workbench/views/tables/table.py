"""`Table`: formatted results with a title, notes and an optional figure."""

import math
import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from workbench.common.files import PathLike
from workbench.common.outputs import stage_output_file, stage_output_files
from workbench.metrics.score_tables import compute_seed_statistics
from workbench.views import markup
from workbench.views.export.base import DEFAULT_DPI, FIGURE_FORMATS, PanelGrid
from workbench.views.export.panels import TablePanel
from workbench.views.markup import Html
from workbench.views.tables.latex import render_latex_floats
from workbench.views.tables.ranking import BOLD_NOTE, mark_best_values
from workbench.views.tables.renderers import (
    escape_markdown,
    render_html_table,
    render_markdown_table,
)

if TYPE_CHECKING:
    from workbench.views.export.files import ExportedFigure

PAGE_CSS = f"body {{ font-family: {markup.FONT_FAMILY}; margin: 2em }}"
TEXT_FORMATS = ("html", "md", "tex")
FILE_FORMATS = (*FIGURE_FORMATS, *TEXT_FORMATS)
FOOTNOTE_MARKER = re.compile(r"\(\d+\)")  # a cell that starts with one has no measured value
MAX_NOWRAP_LENGTH = 28  # in characters; longer HTML cells may wrap


def get_figure_formats(svg: bool) -> tuple[str, ...]:
    """Return the file formats of a saved figure. HTML and Markdown refer to the first."""
    return ("svg",) if svg else ("png", "pdf")


def find_file_format(path: PathLike) -> str | None:
    """Return the one of FILE_FORMATS that `path` names, or None for an output directory."""
    path = Path(path).expanduser()
    suffix = path.suffix.lower().removeprefix(".")
    return suffix if suffix in FILE_FORMATS and not path.is_dir() else None


def format_seed_mean(values: Sequence[float]) -> str:
    """Format the mean of one value per seed, and for several seeds the standard deviation."""
    if all(map(math.isnan, values)):
        return "-"
    mean, deviation = compute_seed_statistics(values)
    if deviation is not None:
        return f"{mean:.1f} ± {deviation:.1f}"
    return f"{mean:.1f}"


def render_frame(frame: pd.DataFrame) -> Html:
    """Render a DataFrame with its index. Unlike `to_html`, this protects "$x$" from MathJax."""
    frame = frame.reset_index()
    return render_html_table(frame.columns, frame.itertuples(index=False))


def _render_html_cell(cell: str) -> str:
    """Prevent line breaks in a short cell, and before a deviation or a slash."""
    if len(cell) <= MAX_NOWRAP_LENGTH:
        return markup.render_nowrap(cell)
    return Html(markup.escape_text(cell).replace(" ± ", "&nbsp;±&nbsp;").replace(" / ", "&nbsp;/ "))


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """A table that displays in a notebook, and saves as HTML, Markdown and LaTeX.

    Attributes:
        name: The stem of the saved files.
        title: The heading.
        frame: The formatted cells. A named index becomes the first columns.
        notes: The paragraphs below the table.
        exported_figure: The figure whose values the table holds, if any.
        is_collapsed: Whether a notebook shows the cells below a figure only on a click.
        ranked_columns: The columns whose best value is bold, each with 1 if higher is better and
            -1 if lower is better.
        unranked_rows: The index labels of rows that cannot be the best, such as an upper bound.
    """

    name: str
    title: str
    frame: pd.DataFrame
    notes: Sequence[str] = ()
    exported_figure: "ExportedFigure | None" = None
    is_collapsed: bool = True
    ranked_columns: Mapping[str, int] = field(default_factory=dict)
    unranked_rows: Collection[Hashable] = ()

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, title: str = "", notes: Sequence[str] = ()) -> "Table":
        """Create a table of any DataFrame. A float gets two decimals."""
        cells = frame.map(lambda value: f"{value:.2f}" if isinstance(value, float) else str(value))
        return cls("table", title, cells, notes)

    def __repr__(self) -> str:
        return f"Table({self.title})"

    def _repr_html_(self) -> str:
        if self.exported_figure:
            return str(self._render_html(self.exported_figure.data_uri, self.is_collapsed))
        return str(self._render_html(None))

    def filled(self) -> "Table":
        """Return a copy without the rows and columns that have no measured value."""
        is_blank = self.frame.map(lambda text: bool(FOOTNOTE_MARKER.match(text)))
        is_missing = is_blank.filter(like=", ours")
        if is_missing.empty:
            is_missing = is_blank.loc[:, is_blank.any()]
        if is_missing.empty:
            return self
        # The prefix also matches the "paper" and "p" columns of the same metric.
        empty_prefixes = tuple(
            name.removesuffix("ours") for name in is_missing if is_missing[name].all()
        )
        is_column_kept = [not name.startswith(empty_prefixes) for name in is_blank.columns]
        frame = self.frame.loc[~is_missing.all(axis=1), is_column_kept]
        measured_cells = frame.filter(is_missing.columns).to_numpy().flat
        used_markers = set(FOOTNOTE_MARKER.findall(" ".join(measured_cells)))
        notes = []
        for note in self.notes:
            marker = FOOTNOTE_MARKER.match(note)
            if not marker or marker[0] in used_markers:
                notes.append(note)
        return replace(self, frame=frame, notes=notes)

    def list_rows(self) -> list[list[str]]:
        """Return the header, followed by each row, as strings. The best values are bold."""
        frame = self.frame.reset_index() if any(self.frame.index.names) else self.frame
        header = [
            ", ".join(filter(None, column)) if isinstance(column, tuple) else column
            for column in frame.columns
        ]
        rows = [list(map(str, row)) for row in frame.itertuples(index=False)]
        ranked_rows = [
            row
            for row, label in zip(rows, self.frame.index, strict=True)
            if label not in self.unranked_rows
        ]
        for index, title in enumerate(header):
            if sign := self.ranked_columns.get(title):
                cells = mark_best_values([row[index] for row in ranked_rows], sign)
                for row, cell in zip(ranked_rows, cells, strict=True):
                    row[index] = cell
        return [list(map(str, header)), *rows]

    def _list_notes(self) -> list[str]:
        has_bold = any(
            isinstance(cell, markup.EmphasizedText) for row in self.list_rows() for cell in row
        )
        return [*self.notes, BOLD_NOTE] if has_bold else list(self.notes)

    def _render_html(self, figure_uri: str | None, is_collapsed: bool = False) -> Html:
        header, *rows = self.list_rows()
        body = [list(map(_render_html_cell, row)) for row in rows]
        table = render_html_table(header, body)
        if is_collapsed:
            table = Html(f"<details><summary>The numbers</summary>{table}</details>")
        parts = [markup.render_paragraph(markup.render_bold(self.title))] if self.title else []
        if figure_uri:
            parts.append(Html(f'<img src="{figure_uri}" alt="The figure" style="max-width:100%">'))
        return markup.join_html(*parts, table, *map(markup.render_note, self._list_notes()))

    def render_markdown(self, svg: bool = False) -> str:
        """Render a Markdown section, which links to the figure's PNG file, or its SVG file."""
        parts = [f"## {escape_markdown(self.title)}"]
        if self.exported_figure:
            parts.append(f"![The figure]({self.name}.{get_figure_formats(svg)[0]})")
        parts.append(render_markdown_table(self.list_rows()))
        parts += map(escape_markdown, self._list_notes())
        return "\n\n".join(parts) + "\n"

    def render_latex(self, svg: bool = False) -> str:
        """Render floats that require the packages booktabs and graphicx, and with `svg`, svg."""
        rows = self.list_rows()
        label_column_count = max(len(rows[0]) - self.frame.shape[1], 1)
        command = ("includesvg" if svg else "includegraphics") if self.exported_figure else None
        notes = self._list_notes()
        return render_latex_floats(self.name, self.title, rows, label_column_count, notes, command)

    def build_panel(self) -> TablePanel:
        """Return the cells, the title and the notes, for a `PanelGrid`."""
        return TablePanel(self.list_rows(), self.title, self._list_notes())

    def render_file(self, file_format: str, dpi: int = DEFAULT_DPI) -> bytes:
        """Render a file of one of FILE_FORMATS. A figure format shows the figure, if any."""
        if file_format == "html":
            uri = self.exported_figure.data_uri if self.exported_figure else None
            return self._render_page(uri).encode()
        if file_format in TEXT_FORMATS:
            # A single file cannot refer to the figure's file.
            table = replace(self, exported_figure=None)
            return (
                table.render_latex() if file_format == "tex" else table.render_markdown()
            ).encode()
        if self.exported_figure:
            return self.exported_figure.render_file(file_format, dpi)
        return PanelGrid([[self.build_panel()]]).render_file(file_format, dpi)

    def _render_page(self, figure_uri: str | None) -> str:
        return f"{markup.render_page_head(self.title, PAGE_CSS)}{self._render_html(figure_uri)}\n"

    def save(self, folder: PathLike, svg: bool = False) -> "Table":
        """Write one file, or into a directory `name`.html, .md and .tex and the figure, if any.

        Args:
            folder: A file with the suffix .svg, .pdf, .png, .html, .md or .tex; or a directory.
            svg: In a directory, write the figure as SVG, instead of PNG and PDF.

        Returns:
            This table, so that a notebook displays it.
        """
        if file_format := find_file_format(folder):
            with stage_output_file(folder) as temporary_path:
                temporary_path.write_bytes(self.render_file(file_format))
            return self
        figure_formats = get_figure_formats(svg)
        figure_uri = f"{self.name}.{figure_formats[0]}" if self.exported_figure else None
        texts = self._render_page(figure_uri), self.render_markdown(svg), self.render_latex(svg)
        contents = dict(zip(TEXT_FORMATS, map(str.encode, texts), strict=True))
        if self.exported_figure:
            for suffix in figure_formats:
                contents[suffix] = self.exported_figure.render_file(suffix)
        # A figure file from an earlier call would not match this table.
        obsolete_names = [f"{self.name}.{suffix}" for suffix in ("png", "pdf", "svg")]
        with stage_output_files(folder, obsolete_names=obsolete_names) as staging_directory:
            for suffix, content in contents.items():
                (staging_directory / f"{self.name}.{suffix}").write_bytes(content)
        return self


class TableHtml(Html):
    """A table as an HTML string, which also saves as its `table` does."""

    table: Table

    @classmethod
    def from_table(cls, table: Table, suffix: str = "") -> "TableHtml":
        """Render `table` with its title as the first note, followed by the HTML in `suffix`."""
        notes = [table.title, *table.notes] if table.title else table.notes
        html = cls(replace(table, title="", notes=notes)._repr_html_() + suffix)
        html.table = table
        return html

    def save(self, path: PathLike) -> Table:
        """Write a file or a directory, as `Table.save` does."""
        return self.table.save(path)
