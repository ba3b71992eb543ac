"""Marking of the best value in a column of formatted cells."""

import re
from collections.abc import Sequence

from workbench.views.markup import EmphasizedText

VALUE_SEPARATOR = " / "  # between the values of several metrics in one cell
MEAN_PATTERN = re.compile(r"-?\d+(\.\d+)?(?= ±| \(|$)")
BOLD_NOTE = "Bold marks the best measured value of each metric."


def mark_best_values(cells: Sequence[str], sign: int) -> list[str]:
    """Emphasize the best mean of a column, as displayed, so that equal texts are treated equally.

    Args:
        cells: Texts such as "12.3", "12.3 ± 0.4 (1)" or "12.3 / 14.5", whose values are ranked
            separately. A cell without a number is ignored.
        sign: 1 if higher is better, and -1 if lower is better.

    Returns:
        The same texts. A metric whose values are all equal has no best value.
    """
    parts_by_cell = [cell.split(VALUE_SEPARATOR) for cell in cells]
    values: dict[int, set[float]] = {}
    for parts in parts_by_cell:
        for index, part in enumerate(parts):
            if match := MEAN_PATTERN.match(part):
                values.setdefault(index, set()).add(sign * float(match[0]))
    best_values = {index: max(column) for index, column in values.items() if len(column) > 1}
    marked_cells: list[str] = []
    for cell, parts in zip(cells, parts_by_cell, strict=True):
        spans = []
        offset = 0
        for index, part in enumerate(parts):
            match = MEAN_PATTERN.match(part)
            if match and sign * float(match[0]) == best_values.get(index):
                spans.append((offset, offset + match.end()))
            offset += len(part) + len(VALUE_SEPARATOR)
        marked_cells.append(EmphasizedText(cell, spans) if spans else cell)
    return marked_cells
