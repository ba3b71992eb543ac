"""Reading the text and numeric columns of a relation table.

`csv_files` defines the result and every error message. pandas reads a large table several times as
fast, and is used wherever its result is the same.
"""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from workbench.common.ragged import Array
from workbench.data.parsing.columns import PAIR_ROLES, RelationTableHeader
from workbench.data.parsing.csv_files import (
    MISSING_VALUES,
    infer_decimal_separator,
    parse_numeric_columns,
)
from workbench.data.parsing.fields import MAX_COORDINATE, add_error_context
from workbench.data.parsing.text_columns import TextColumn

if TYPE_CHECKING:
    import pandas as pd

TEXT_ROLES = "image", "file", "split", "predicate", *PAIR_ROLES
MIN_PANDAS_BYTES = 1 << 20  # A smaller table is parsed in less time than importing pandas takes.
SAMPLE_ROW_COUNT = 50  # The rows from which the decimal separator is inferred.
NO_DECIMAL_SEPARATOR = "\x01"  # With it, pandas rejects every number that has a separator.
MISSING_SPELLINGS = ("NaN", "None", *MISSING_VALUES, *map(str.upper, MISSING_VALUES))


class TableColumns(NamedTuple):
    """The recognized columns of the N non-empty rows below a header.

    Attributes:
        texts: The stripped cells of each column of `TEXT_ROLES`, by role.
        values: (N,) float64 values of each other column by role, with NaN for a missing value.
        line_numbers: The line of each row, from 1.
    """

    texts: dict[str, TextColumn]
    values: dict[str, Array]
    line_numbers: Sequence[int] | Array


def read_table_columns(header: RelationTableHeader, encoding: str) -> TableColumns:
    """Read the rows below `header`.

    Raises:
        WorkbenchError: A row or a number is invalid. The message names its line and its column.
    """
    is_large = header.path.stat().st_size >= MIN_PANDAS_BYTES
    if is_large and (table := _read_with_pandas(header, encoding)):
        return table
    cells, line_numbers = header.read_cells(encoding)
    column_names = {
        role: header.column_names[index]
        for role, index in header.column_indices.items()
        if role not in TEXT_ROLES
    }
    columns = {name: cells[role] for role, name in column_names.items()}
    with add_error_context(header.path):
        values = parse_numeric_columns(columns, line_numbers, header.delimiter)
    return TableColumns(
        {role: TextColumn.from_cells(cells[role]) for role in TEXT_ROLES if role in cells},
        {role: values[name] for role, name in column_names.items()},
        line_numbers,
    )


def _read_with_pandas(header: RelationTableHeader, encoding: str) -> TableColumns | None:
    """Return the result of `read_table_columns`, or None if pandas could give another."""
    import pandas as pd

    sample, sample_line_numbers = header.read_cells(encoding, SAMPLE_ROW_COUNT)
    if not sample_line_numbers:
        return None
    first_line_number = sample_line_numbers[0]
    numeric_cells = {cell for role in sample.keys() - TEXT_ROLES for cell in sample[role]}
    decimal_separator = infer_decimal_separator(numeric_cells, header.delimiter)
    try:
        content = _read_lines(header.path, encoding, first_line_number)
        frame = _parse_frame(content, header, decimal_separator or NO_DECIMAL_SEPARATOR)
    except ValueError:
        return None

    texts, values = {}, {}
    for role, index in header.column_indices.items():
        column = frame[index].to_numpy()
        if role in TEXT_ROLES:
            codes, cells = pd.factorize(column)
            texts[role] = TextColumn(cells.tolist(), codes).map_values(str.strip)
        elif column.dtype.kind in "if":
            values[role] = column.astype(float, copy=False)
        else:
            return None
    if any((np.abs(numbers) > MAX_COORDINATE).any() for numbers in values.values()):
        return None
    table = TableColumns(texts, values, range(first_line_number, first_line_number + len(frame)))
    return _drop_empty_rows(table, content, header.delimiter)


def _read_lines(path: Path, encoding: str, first_line_number: int) -> bytes:
    """Return an empty line and the lines from `first_line_number`, in UTF-8 with LF line ends."""
    content = path.read_bytes().decode(encoding).encode()
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return b"\n" + content.split(b"\n", first_line_number - 1)[-1]


def _parse_frame(
    content: bytes, header: RelationTableHeader, decimal_separator: str
) -> "pd.DataFrame":
    """Parse each line of `content` after the first as one row.

    Raises:
        ValueError: `content` is malformed, or its lines are not rows of the header's width.
    """
    import pandas as pd

    if b"\0" in content or not _has_strict_quoting(content, header.delimiter):
        raise ValueError("pandas would read a cell that the csv module reads otherwise")
    text_indices = {index for role, index in header.column_indices.items() if role in TEXT_ROLES}
    numeric_indices = set(header.column_indices.values()) - text_indices
    # The caller rejects a column of mixed types.
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        frame = pd.read_csv(
            io.BytesIO(content),
            sep=header.delimiter,
            decimal=decimal_separator,
            header=None,
            skiprows=1,
            skipinitialspace=True,
            skip_blank_lines=False,
            dtype=dict.fromkeys(text_indices, object),
            na_values=dict.fromkeys(numeric_indices, MISSING_SPELLINGS),
            keep_default_na=False,
        )
    newline_count = np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n"))
    if frame.shape != (newline_count - content.endswith(b"\n"), len(header.column_names)):
        raise ValueError("a row spans several lines, or has another width than the header")
    return frame


def _has_strict_quoting(content: bytes, delimiter: str) -> bool:
    """Return whether each quote encloses a whole cell, or is doubled inside a quoted cell."""
    if b'"' not in content:
        return True
    characters = np.frombuffer(content + b"\n", np.uint8)
    quote_indices = np.flatnonzero(characters == ord('"'))
    outer_indices = np.concatenate([quote_indices[::2] - 1, quote_indices[1::2] + 1])
    outer_characters = characters[outer_indices].tobytes()
    is_balanced = len(quote_indices) % 2 == 0
    return is_balanced and not outer_characters.translate(None, f'{delimiter}\n"'.encode())


def _drop_empty_rows(table: TableColumns, content: bytes, delimiter: str) -> TableColumns | None:
    """Drop the rows without a value. Return None if the line of one has any other text."""
    is_kept = np.zeros(len(table.line_numbers), bool)
    for values in table.values.values():
        is_kept |= ~np.isnan(values)
    if is_kept.all():
        return table
    for column in table.texts.values():
        is_kept |= column.test_values()
    if is_kept.all():
        return table
    lines = content.split(b"\n")
    blank_characters = f"{delimiter} \t".encode()
    if any(lines[row + 1].strip(blank_characters) for row in np.flatnonzero(~is_kept)):
        return None
    return TableColumns(
        {role: column.select_rows(is_kept) for role, column in table.texts.items()},
        {role: values[is_kept] for role, values in table.values.items()},
        np.flatnonzero(is_kept) + table.line_numbers[0],
    )
