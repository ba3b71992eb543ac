"""Reading the rows and numbers of a CSV file, with any common delimiter and number format."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from unicodedata import normalize

import numpy as np

from workbench.common.errors import WorkbenchError
from workbench.common.ragged import Array
from workbench.data.constants import RECIPE_HINT
from workbench.data.parsing.fields import MAX_COORDINATE

DELIMITERS = ",;\t|"
MISSING_VALUES = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}
_GROUP_SEPARATOR_PATTERN = re.compile(r"[\s'\u2019]")  # As in 1 234 or 1'234.
# The comma in 1,234 may separate decimals or thousands. 123,456 is too large for a pixel position.
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[-+]?[1-9]\d?[.,]\d{3}")
# 1,234.5 or 1.234,5. The group captures the thousands separator.
_GROUPED_NUMBER_PATTERN = re.compile(r"[-+]?\d{1,3}(?:([.,])\d{3})+(?!\1)[.,]\d*")


def read_rows(
    path: Path, delimiter: str, encoding: str | None, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number (from 1) and the stripped cells of each non-empty row.

    Args:
        path: The CSV file.
        delimiter: The cell delimiter.
        encoding: The value of `--encoding`, or None if the command has no such option and the
            file must be UTF-8.
        strict: Whether malformed quoting is an error.

    Raises:
        WorkbenchError: The file cannot be read, decoded or parsed.
    """
    line_number = 1
    try:
        with path.open(encoding=encoding or "utf-8-sig", newline="") as file:
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=strict)
            for row in reader:
                cells = list(map(str.strip, row))
                if any(cells):
                    yield line_number, cells
                line_number = reader.line_num + 1
    except UnicodeError:
        if not encoding:
            raise WorkbenchError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
        raise WorkbenchError(
            f"{path} is not {encoding.upper().removesuffix('-SIG')} text. Save it as CSV UTF-8, "
            f"or pass its --encoding, such as cp1252 or utf-16. {RECIPE_HINT}"
        ) from None
    except (LookupError, ValueError):
        raise WorkbenchError(
            f"Cannot read {path}: there is no text encoding named {encoding!r}."
        ) from None
    except csv.Error as error:
        raise WorkbenchError(
            f"{path}, line {line_number}: a quote is not closed, or the row is malformed ({error})."
        ) from None
    except OSError as error:
        raise WorkbenchError(f"Cannot read {path}: {error.strerror}.") from None


def parse_numeric_columns(
    columns: Mapping[str, Sequence[str]], line_numbers: Sequence[int], delimiter: str
) -> dict[str, Array]:
    """Parse columns of numbers that share one decimal separator.

    Args:
        columns: The cells by column name.
        line_numbers: The line of each row, for error messages.
        delimiter: The file's delimiter. With a comma, the decimal separator defaults to a point.

    Returns:
        A float64 array by column name, with NaN for a missing value.

    Raises:
        WorkbenchError: A cell is not a number, is ambiguous, or exceeds `MAX_COORDINATE`.
    """
    values: dict[str, Array] = {}
    if delimiter == ",":  # The fast path, for the usual file.
        with suppress(ValueError):
            values = {name: np.array(list(map(float, cells))) for name, cells in columns.items()}
    if not values:
        values = _parse_localized_columns(columns, delimiter)
    for name, column in values.items():
        invalid_rows = np.flatnonzero(np.abs(column) > MAX_COORDINATE)
        if not len(invalid_rows):
            continue
        row = int(invalid_rows[0])
        cell = columns[name][row]
        cause = "is not a valid pixel coordinate"
        if _AMBIGUOUS_NUMBER_PATTERN.fullmatch(_normalize_number_text(cell)):
            cause = (
                "has an ambiguous separator (decimal or thousands). Write numbers without a "
                "thousands separator, or with another number of decimal places"
            )
        raise WorkbenchError(f"line {line_numbers[row]}, {name}: {cell!r} {cause}.")
    return values


def infer_decimal_separator(cells: Iterable[str], delimiter: str) -> str | None:
    """Return the decimal separator of the unambiguous `cells`, or None if they do not decide it."""
    return _select_decimal_separator(map(_normalize_number_text, cells), delimiter)


def _select_decimal_separator(texts: Iterable[str], delimiter: str) -> str | None:
    unambiguous_texts = filterfalse(_AMBIGUOUS_NUMBER_PATTERN.fullmatch, texts)
    separators = set(map(_find_last_separator, unambiguous_texts)) - {""}
    if not separators and delimiter == ",":
        return "."
    return separators.pop() if len(separators) == 1 else None


def _parse_localized_columns(
    columns: Mapping[str, Sequence[str]], delimiter: str
) -> dict[str, Array]:
    """Infer the decimal separator from the unambiguous cells, and parse each distinct cell once."""
    distinct_cells = set[str]().union(*columns.values())
    text_by_cell = {cell: _normalize_number_text(cell) for cell in distinct_cells}
    separator = _select_decimal_separator(text_by_cell.values(), delimiter)
    value_by_cell = {cell: _parse_number(text, separator) for cell, text in text_by_cell.items()}
    return {
        name: np.array([value_by_cell[cell] for cell in cells]) for name, cells in columns.items()
    }


def _normalize_number_text(cell: str) -> str:
    """Return the cell in ASCII digits without spaces or apostrophes, or "" for a missing value."""
    if cell.lower() in MISSING_VALUES:
        return ""
    return _GROUP_SEPARATOR_PATTERN.sub("", normalize("NFKC", cell)).replace("−", "-")


def _find_last_separator(text: str) -> str:
    """Return the last "." or "," of `text`, or "" if it has neither."""
    index = max(text.rfind("."), text.rfind(","))
    return text[index] if index >= 0 else ""


def _parse_number(text: str, decimal_separator: str | None) -> float:
    """Return the value of `text`: NaN if it is empty, and infinity if invalid or ambiguous."""
    if not text:
        return np.nan
    if match := _GROUPED_NUMBER_PATTERN.fullmatch(text):
        text = text.replace(match[1], "")
    elif _AMBIGUOUS_NUMBER_PATTERN.fullmatch(text):
        if decimal_separator is None:
            return np.inf
        if decimal_separator not in text:
            text = text.replace(_find_last_separator(text), "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return np.inf
