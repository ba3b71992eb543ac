"""LaTeX floats, which need only the packages booktabs and graphicx."""

import math
import re
import unicodedata
from collections.abc import Sequence
from itertools import accumulate, groupby

from workbench.views.markup import split_emphasis
from workbench.views.tables.published_results import TASK_NAMES
from workbench.views.tables.renderers import Rows

# A larger table is continued in further floats, since scaling it would make it illegible.
MAX_WIDTH = 160  # in characters other than spaces
MAX_LINE_COUNT = 44
COLUMN_GAP = 2  # in characters
MAX_CELL_LENGTH = 60  # a column with a longer cell wraps
WRAPPED_LINE_LENGTH = 45
SUBHEADERS = ("ours", "paper", "p")  # as in "mR@100, ours"
DEVIATION_PATTERN = re.compile(r" ± (\d+\.\d+)")
NUMERIC_CELL_PATTERN = re.compile(r"[-+<(\d]|$")
_SYMBOLS = {
    "±": r"\pm",
    "×": r"\times",
    "−": "-",
    "→": r"\rightarrow",
    "≥": r"\geq",
    "≤": r"\leq",
    "·": r"\cdot",
    "★": r"\star",
    "Δ": r"\Delta",
    **{letter: "\\" + unicodedata.name(letter).split()[-1].lower() for letter in "αβγδθκμπστ"},
}
_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        **{character: f"${command}$" for character, command in _SYMBOLS.items()},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row, these two would be parsed as arguments of the preceding \\.
        "[": "{[}",
        "*": "{*}",
        "“": "``",
        "”": "''",
    }
)
_GREEK_WORD_PATTERN = re.compile(r"([\u0370-\u03ff\u1f00-\u1fff]{2,})")


def escape_latex(text: str) -> str:
    """Escape LaTeX syntax, and collapse whitespace. A single Greek letter becomes a symbol."""
    text = re.sub(r"[\s\x00-\x1f\x7f]+", " ", unicodedata.normalize("NFC", text))
    text = re.sub(r'"([^"]*)"', r"“\1”", text)
    parts = _GREEK_WORD_PATTERN.split(text)
    parts[::2] = [part.translate(_ESCAPES) for part in parts[::2]]
    return re.sub(r"-(?=-)", "-{}", "".join(parts))  # two hyphens would become a dash


def _render_cell(cell: str) -> str:
    parts = []
    for text, is_bold in split_emphasis(cell):
        pieces = DEVIATION_PATTERN.split(text)
        pieces[::2] = map(escape_latex, pieces[::2])
        pieces[1::2] = [rf"{{\scriptsize\,$\pm$\,{deviation}}}" for deviation in pieces[1::2]]
        parts.append(rf"\textbf{{{''.join(pieces)}}}" if is_bold else "".join(pieces))
    return "".join(parts)


def _split_header(title: str) -> tuple[str, str]:
    """Return the title that spans several columns, or "", and the column's own title."""
    group, _, subheader = title.rpartition(", ")
    if group and subheader in SUBHEADERS:
        return group, subheader
    task, _, metric = title.partition(" ")
    return (task, metric) if metric and task in TASK_NAMES.values() else ("", title)


def _render_header(header: Sequence[str]) -> list[str]:
    groups, titles = zip(*map(_split_header, header), strict=True)
    lines = []
    if any(groups):
        cells, rules = [], []
        first = 1
        for group, members in groupby(groups):
            count = len(list(members))
            cells.append(rf"\multicolumn{{{count}}}{{c}}{{{escape_latex(group)}}}")
            if group:
                rules.append(rf"\cmidrule(lr){{{first}-{first + count - 1}}}")
            first += count
        lines.append(" & ".join(cells) + r" \\ " + "".join(rules))
    return [*lines, " & ".join(map(escape_latex, titles)) + r" \\ \midrule"]


def render_latex_table(rows: Rows, label_column_count: int = 1) -> str:
    """Render a `tabular`. Numbers are right-aligned, except in the first label columns."""
    header, *body = rows
    alignments = []
    for index in range(len(header)):
        cells = [row[index] for row in body]
        if index >= label_column_count and all(map(NUMERIC_CELL_PATTERN.match, cells)):
            alignments.append("r")
        else:
            alignments.append(
                "p{22em}" if max(map(len, cells), default=0) > MAX_CELL_LENGTH else "l"
            )
    lines = [
        rf"\begin{{tabular}}{{{''.join(alignments)}}}\toprule",
        *_render_header(header),
        *(" & ".join(map(_render_cell, row)) + r" \\" for row in body),
        r"\bottomrule\end{tabular}",
    ]
    return "\n".join(lines)


def _estimate_line_count(cell: str) -> int:
    return 1 if len(cell) <= MAX_CELL_LENGTH else math.ceil(len(cell) / WRAPPED_LINE_LENGTH)


def _split_table(rows: Rows, label_column_count: int) -> list[Rows]:
    """Split a table into parts that fit a page. Each has the header and the label columns."""
    header, *body = rows
    widths = []
    for title, *cells in zip(*rows, strict=True):
        length = max(len(text.replace(" ", "")) for text in (_split_header(title)[1], *cells))
        widths.append(min(length, WRAPPED_LINE_LENGTH) + COLUMN_GAP)
    label_columns = list(range(label_column_count))
    column_sets = [label_columns.copy()]
    # The columns below one spanning title stay together.
    for _, members in groupby(
        range(label_column_count, len(header)), lambda i: _split_header(header[i])[0] or i
    ):
        columns = list(members)
        is_too_wide = sum(widths[i] for i in column_sets[-1] + columns) > MAX_WIDTH
        if is_too_wide and column_sets[-1] != label_columns:
            column_sets.append(label_columns.copy())
        column_sets[-1] += columns
    row_line_counts = [max(map(_estimate_line_count, row)) for row in body]
    page_indices = [(total - 1) // MAX_LINE_COUNT for total in accumulate(row_line_counts)]
    pages = [
        [row for row, index in zip(body, page_indices, strict=True) if index == page_index]
        for page_index in dict.fromkeys(page_indices or [0])
    ]
    return [
        [[row[i] for i in columns] for row in (header, *page)]
        for columns in column_sets
        for page in pages
    ]


def render_latex_floats(
    name: str,
    title: str,
    rows: Rows,
    label_column_count: int,
    notes: Sequence[str],
    figure_command: str | None,
) -> str:
    """Render a table as floats of the page's width.

    Args:
        name: The labels are "tab:`name`" and "fig:`name`", and the figure's file has this stem.
        title: The caption.
        rows: The header and the body.
        label_column_count: The number of leading columns that name a row.
        notes: The text below the table.
        figure_command: "includegraphics" or "includesvg" to show a figure before the table.
    """
    caption = escape_latex(title.removesuffix("."))
    label = re.sub(r"[^\w.:-]", "-", name)
    lines = []
    if figure_command:
        size = r"width=\linewidth,height=0.8\textheight,keepaspectratio"
        lines += [
            r"\begin{figure*}[tp]\centering",
            rf"\{figure_command}[{size}]{{{name}}}",
            rf"\caption{{{caption}.}}\label{{fig:{label}}}",
            r"\end{figure*}",
        ]
    parts = _split_table(rows, label_column_count) if rows[0] else [[]]
    for index, part in enumerate(parts):
        lines.append(r"\begin{table*}[tp]\centering\footnotesize\setlength{\tabcolsep}{4pt}")
        if index:
            lines.append(rf"\addtocounter{{table}}{{-1}}\caption[]{{{caption} (continued).}}")
        else:
            lines.append(rf"\caption{{{caption}.}}\label{{tab:{label}}}")
        if part:
            lines += [
                r"\smallskip\sbox0{%",
                render_latex_table(part, label_column_count) + "}%",
                r"\ifdim\wd0>\linewidth\resizebox{\linewidth}{!}{\usebox0}\else\usebox0\fi",
            ]
        if notes and index == len(parts) - 1:
            text = escape_latex(" ".join(notes))
            lines.append(rf"\par\smallskip\parbox{{\linewidth}}{{\scriptsize {text}}}")
        lines.append(r"\end{table*}")
    packages = "booktabs, graphicx" + (", svg" if figure_command == "includesvg" else "")
    comments = [rf"% \usepackage{{{packages}}}"]
    if any(ord(character) > 0x17F and character.isalpha() for character in "".join(lines)):
        comments.append(
            "% Some names are not in Latin script. Compile with LuaLaTeX or XeLaTeX, and select a "
            "font that has them with fontspec."
        )
    return "\n".join([*comments, *lines]) + "\n"
