"""Rendering of rows of strings as plain text, HTML and Markdown.

The command line imports this module at startup, so it imports neither pandas nor plotly.
"""

import html
import re
from collections.abc import Collection, Iterable, Sequence

from workbench.views import colors
from workbench.views.markup import Html, escape_text, split_emphasis

Rows = Sequence[Sequence[str]]  # the header, then the body; all of equal length

_TABLE_STYLE = (
    "border-collapse:collapse;table-layout:auto;font-size:12px;line-height:1.3;margin:4px 0"
)
_CELL_STYLE = (
    f"padding:3px 6px;text-align:left;vertical-align:top;border-bottom:1px solid {colors.GRID}"
)


def render_text_table(rows: Rows, text_column_count: int = 1) -> str:
    """Render a fixed-width table. The first `text_column_count` columns are left-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [
            cell.ljust(width) if index < text_column_count else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def render_html_table(
    header: Iterable[object],
    rows: Iterable[Iterable[object]],
    row_keys: Sequence[str] = (),
    selected_keys: Collection[str] = (),
) -> Html:
    """Render an HTML table. Each cell goes through `escape_text`.

    Args:
        header: The column titles.
        rows: The cells of the body.
        row_keys: Empty, or for each row the key that a widget sends when the row is clicked.
        selected_keys: The keys of the rows to highlight.
    """
    body = []
    for index, row in enumerate(rows):
        attributes = ""
        if row_keys:
            attributes = f' data-key="{html.escape(row_keys[index])}" tabindex="0"'
            if row_keys[index] in selected_keys:
                attributes += ' class="selected"'
        body.append(f"<tr{attributes}>{_render_html_cells('td', row)}</tr>")
    return Html(
        f'<table style="{_TABLE_STYLE}">'
        f"<thead><tr>{_render_html_cells('th', header)}</tr></thead>"
        f"<tbody>{''.join(body)}</tbody></table>"
    )


def _render_html_cells(tag: str, values: Iterable[object]) -> str:
    return "".join(f'<{tag} style="{_CELL_STYLE}">{escape_text(value)}</{tag}>' for value in values)


def escape_markdown(text: str) -> str:
    """Escape Markdown syntax, and collapse whitespace to single spaces."""
    return re.sub(r"[\\`*_\[\]<>|$&~]", r"\\\g<0>", re.sub(r"\s+", " ", text))


def _render_markdown_cell(cell: str) -> str:
    parts = [(escape_markdown(text), is_bold) for text, is_bold in split_emphasis(cell)]
    return "".join(f"**{text}**" if is_bold else text for text, is_bold in parts)


def render_markdown_table(rows: Rows) -> str:
    """Render a GitHub-flavored Markdown table."""
    header, *body = (list(map(_render_markdown_cell, row)) for row in rows)
    separator = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, separator, *body))
