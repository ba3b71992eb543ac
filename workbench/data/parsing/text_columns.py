"""`TextColumn`: a column of strings that is processed once for each distinct value."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from workbench.common.ragged import Array


@dataclass(frozen=True, eq=False)
class TextColumn:
    """N strings, stored as indices into their distinct values.

    Attributes:
        values: The distinct strings, in the order of their first occurrence.
        codes: (N,) the index in `values` of each row.
    """

    values: list[str]
    codes: Array

    @classmethod
    def from_cells(cls, cells: Sequence[str]) -> "TextColumn":
        """Encode a list of strings."""
        values = list(dict.fromkeys(cells))
        if len(values) == len(cells):
            return cls(values, np.arange(len(cells)))
        code_by_value = dict(zip(values, range(len(values)), strict=True))
        return cls(values, np.fromiter(map(code_by_value.__getitem__, cells), np.intp, len(cells)))

    @classmethod
    def create_empty(cls, row_count: int) -> "TextColumn":
        """Return a column of empty strings."""
        return cls([""][:row_count], np.zeros(row_count, np.intp))

    def map_values(self, convert: Callable[[str], str]) -> "TextColumn":
        """Convert each distinct string, in order. Strings with the same result are merged."""
        values = list(map(convert, self.values))
        if values == self.values:
            return self
        converted = self.from_cells(values)
        return TextColumn(converted.values, converted.codes[self.codes])

    def test_values(self, predicate: Callable[[str], object] = bool) -> Array:
        """Return the (N,) truth value of `predicate`; by default, whether a row is not empty."""
        return np.fromiter(map(predicate, self.values), bool, len(self.values))[self.codes]

    def select_rows(self, rows: Array) -> "TextColumn":
        """Select rows by their indices or by a mask, and drop the values that they lack."""
        if rows.dtype == bool and rows.all():
            return self
        codes = self.codes[rows]
        first_rows = find_first_rows(codes, len(self.values))
        kept_codes = codes[np.sort(first_rows[first_rows < len(codes)])]
        new_codes = np.zeros(len(self.values), np.intp)
        new_codes[kept_codes] = np.arange(len(kept_codes))
        return TextColumn(list(self._look_up(kept_codes)), new_codes[codes])

    def list_cells(self, rows: Array) -> list[str]:
        """Return the strings of the rows with these indices."""
        return list(self._look_up(self.codes[rows]))

    def count_values(self) -> dict[str, int]:
        """Return the number of rows of each distinct string."""
        counts = np.bincount(self.codes, minlength=len(self.values)).tolist()
        return dict(zip(self.values, counts, strict=True))

    def _look_up(self, codes: Array) -> Iterable[str]:
        return map(self.values.__getitem__, codes.tolist())


def interleave_columns(first: TextColumn, second: TextColumn) -> TextColumn:
    """Return the 2N rows `first[0]`, `second[0]`, `first[1]` and so on."""
    merged = TextColumn.from_cells(first.values + second.values)
    codes = np.column_stack([first.codes, second.codes + len(first.values)]).ravel()
    return TextColumn(merged.values, merged.codes[codes]).select_rows(np.arange(len(codes)))


def concatenate_columns(columns: Sequence[TextColumn]) -> TextColumn:
    """Return the rows of all `columns`, in order."""
    merged = TextColumn.from_cells([value for column in columns for value in column.values])
    offsets = np.cumsum([0, *(len(column.values) for column in columns[:-1])])
    codes = [column.codes + offset for column, offset in zip(columns, offsets, strict=True)]
    return TextColumn(merged.values, merged.codes[np.concatenate(codes)])


def find_first_rows(codes: Array, code_count: int) -> Array:
    """Return the (code_count,) first row of each code, or `len(codes)` for an absent code."""
    first_rows = np.full(code_count, len(codes))
    np.minimum.at(first_rows, codes, np.arange(len(codes)))
    return first_rows
