"""Drawing of a `TablePanel` with matplotlib, with the horizontal rules of a booktabs table."""

import textwrap
import unicodedata
from functools import cache
from itertools import accumulate

from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ft2font import LoadFlags

from workbench.views import colors
from workbench.views.export.panels import TablePanel
from workbench.views.markup import EmphasizedText, split_emphasis

# In points.
FONT_SIZE = 10
NOTE_FONT_SIZE = 8
LINE_HEIGHT = 13
NOTE_LINE_HEIGHT = 11
ROW_PADDING = 3
COLUMN_GAP = 14
MARGIN = 6
MIN_TEXT_WIDTH = 360  # of the title and the notes
MAX_CELL_LENGTH = 48  # in characters; a longer cell wraps


@cache
def _measure_character(character: str, is_bold: bool) -> float:
    """Return the advance width in ems, which is 1 for a character of a fallback font."""
    font = get_font(findfont(FontProperties(weight="bold" if is_bold else "normal")))
    if not font.get_char_index(ord(character)):
        return 0 if unicodedata.combining(character) else 1
    font.set_size(1, 72)
    return font.load_char(ord(character), LoadFlags.NO_HINTING).linearHoriAdvance / 2**16


def measure_text(text: str, size: float, is_bold: bool = False) -> float:
    """Return the width of a line, in the unit of the font size `size`."""
    return size * sum(_measure_character(character, is_bold) for character in text)


def wrap_text(text: str, width: float, size: float, is_bold: bool = False) -> list[str]:
    """Break `text` into lines of at most `width` points."""
    if not text.strip():
        return []
    length = max(1, int(len(text) * width / max(measure_text(text, size, is_bold), 1)))
    while True:
        lines = textwrap.wrap(text, length)
        if length == 1 or all(measure_text(line, size, is_bold) <= width for line in lines):
            return lines
        length = max(1, int(0.95 * length))


def _wrap_cell(cell: str, is_header: bool) -> list[list[tuple[str, bool]]]:
    """Return the lines of a cell, each as its parts and whether they are bold."""
    if isinstance(cell, EmphasizedText):
        return [[part for part in split_emphasis(cell) if part[0]]]
    return [[(line, is_header)] for line in textwrap.wrap(cell, MAX_CELL_LENGTH) or [""]]


class TablePainter:
    """Lays out a table, whose size in points is then `width` by `height`."""

    def __init__(self, panel: TablePanel) -> None:
        self.panel = panel
        self.cell_lines = [
            [_wrap_cell(cell, is_header=index == 0) for cell in row]
            for index, row in enumerate(panel.rows)
        ]
        column_widths = [
            max(
                sum(measure_text(text, FONT_SIZE, is_bold) for text, is_bold in line)
                for lines in column
                for line in lines
            )
            + COLUMN_GAP
            for column in zip(*self.cell_lines, strict=True)
        ]
        self.column_offsets = list(accumulate(column_widths, initial=0.0))
        text_width = self.column_offsets[-1]
        if panel.title or panel.notes:
            text_width = max(text_width, MIN_TEXT_WIDTH)
        self.title_lines = wrap_text(panel.title, text_width, FONT_SIZE, is_bold=True)
        self.note_lines = [
            line for note in panel.notes for line in wrap_text(note, text_width, NOTE_FONT_SIZE)
        ]
        row_heights = [
            LINE_HEIGHT * max(map(len, row), default=1) + ROW_PADDING for row in self.cell_lines
        ]
        table_top = LINE_HEIGHT * len(self.title_lines) + ROW_PADDING
        self.row_offsets = list(accumulate(row_heights, initial=table_top))
        self.width = text_width + 2 * MARGIN
        notes_height = ROW_PADDING + NOTE_LINE_HEIGHT * len(self.note_lines)
        self.height = self.row_offsets[-1] + notes_height + 2 * MARGIN

    def draw(self, figure: Figure, rectangle: tuple[float, float, float, float]) -> None:
        """Draw into `rectangle`: left, bottom, width and height, as fractions of `figure`."""
        axes = figure.add_axes(rectangle)
        axes.set(xlim=(-MARGIN, self.width - MARGIN), ylim=(self.height - MARGIN, -MARGIN))
        axes.set_axis_off()

        def draw_text(x: float, top: float, text: str, size: float, is_bold: bool) -> None:
            weight = "bold" if is_bold else "normal"
            axes.text(x, top + size, text, size=size, weight=weight, color=colors.DARK)

        for index, line in enumerate(self.title_lines):
            draw_text(0, LINE_HEIGHT * index, line, FONT_SIZE, True)
        for row_index, row in enumerate(self.cell_lines):
            for column_index, lines in enumerate(row):
                for index, parts in enumerate(lines):
                    x = self.column_offsets[column_index] + COLUMN_GAP / 2
                    top = self.row_offsets[row_index] + LINE_HEIGHT * index + ROW_PADDING / 2
                    for text, is_bold in parts:
                        # SVG viewers drop leading spaces.
                        indent = measure_text(text.removesuffix(text.lstrip()), FONT_SIZE)
                        draw_text(x + indent, top, text.strip(), FONT_SIZE, is_bold)
                        x += measure_text(text, FONT_SIZE, is_bold)
        if self.cell_lines:
            rule_offsets = [self.row_offsets[index] for index in (0, 1, -1)]
            axes.hlines(rule_offsets, 0, self.column_offsets[-1], colors.DARK, lw=[0.9, 0.5, 0.9])
        for index, line in enumerate(self.note_lines):
            top = self.row_offsets[-1] + ROW_PADDING + NOTE_LINE_HEIGHT * index
            draw_text(0, top, line, NOTE_FONT_SIZE, False)
