"""The parsed and validated rows of a relation table."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from workbench.common.errors import WorkbenchError
from workbench.common.ragged import Array
from workbench.data.diagnostics import Diagnostics
from workbench.data.parsing.arrays import MAX_NORMALIZED_COORDINATE
from workbench.data.parsing.columns import PAIR_ROLES, RelationTableHeader
from workbench.data.parsing.fields import add_error_context
from workbench.data.parsing.table_columns import TEXT_ROLES, TableColumns, read_table_columns
from workbench.data.parsing.text_columns import TextColumn, find_first_rows


class RelationRows:
    """The values of the N rows of a relation table. An axis of length 2 is subject and object.

    Attributes:
        line_numbers: The line of each row, from 1.
        texts: The cells of each of `TEXT_ROLES`. They are "" if the column is absent.
        boxes: (N, 2, 4) float64 x1, y1, x2, y2, with NaN for a missing value.
        is_complete: (N, 2) bool; whether the box has a class name and all four coordinates.
        is_present: (N, 2) bool; whether the box has a class name or any coordinate.
        image_sizes: (N, 2) float64 width and height in pixels, with 0 for a missing value.
        is_normalized: Whether `boxes` are fractions of the image size, rather than pixels.
    """

    def __init__(self, columns: TableColumns, diagnostics: Diagnostics) -> None:
        texts, values, line_numbers = columns
        self.line_numbers = line_numbers
        empty_column = TextColumn.create_empty(len(line_numbers))
        self.texts = {role: texts.get(role, empty_column) for role in TEXT_ROLES}
        corners = np.array([_list_corners(values, role) for role in PAIR_ROLES], float)
        self.boxes = corners.transpose(2, 0, 1)  # With contiguous columns, NumPy can vectorize.
        has_name = np.array([self.texts[role].test_values() for role in PAIR_ROLES]).T
        is_missing = np.isnan(self.boxes)
        self.is_complete = has_name & ~is_missing.any(2)
        self.is_present = has_name | ~is_missing.all(2)
        sizes = [values.get(role, np.zeros(len(line_numbers))) for role in ("width", "height")]
        self.image_sizes = np.nan_to_num(np.column_stack(sizes))
        self.check_rows((self.image_sizes < 0).any(1), "the image's width or height is negative")
        self.is_normalized = self._detect_normalized_boxes()
        self._sort_corners(diagnostics)

    @classmethod
    def from_header(
        cls, header: RelationTableHeader, encoding: str, diagnostics: Diagnostics
    ) -> Self:
        """Read the rows below `header`, and record the corrected ones in `diagnostics`."""
        columns = read_table_columns(header, encoding)
        with add_error_context(header.path):
            return cls(columns, diagnostics)

    def check_rows(self, is_invalid: Array | Sequence[bool], cause: str) -> None:
        """Raise a WorkbenchError with `cause` for the first row in which `is_invalid` is set."""
        invalid_rows = np.flatnonzero(is_invalid)
        if len(invalid_rows):
            raise WorkbenchError(f"{self.format_location(int(invalid_rows[0]))}: {cause}.")

    def find_common_rows(self, image_codes: Array, values: Array, name: str) -> Array:
        """Find the row that gives each image a value, which all its other rows share or omit.

        Args:
            image_codes: (N,) the number of each row's image, from 0.
            values: (N, K) the value of each row. A row that contains a 0 omits the value.
            name: The name of the value in the error message.

        Returns:
            The first row with a value of each image, or -1 if there is none.

        Raises:
            WorkbenchError: Two rows of one image have different values.
        """
        filled_rows = np.flatnonzero(values.all(1))
        codes = image_codes[filled_rows]
        first_indices = find_first_rows(codes, image_codes.max(initial=-1) + 1)
        first_rows = np.append(filled_rows, -1)[first_indices]
        is_different = (values.take(filled_rows, 0) != values.take(first_rows[codes], 0)).any(1)
        for row in filled_rows[is_different]:
            first_location = self.format_location(first_rows[image_codes[row]])
            raise WorkbenchError(
                f"{self.format_location(row)}: {first_location} gives this image another {name}."
            )
        return first_rows

    def list_locations(self, is_selected: Array) -> list[str]:
        """Return the result of `format_location` for the rows of an (N,) mask."""
        return list(map(self.format_location, np.flatnonzero(is_selected).tolist()))

    def format_location(self, row: int) -> str:
        """Return the location of a row for messages, such as "line 3"."""
        return f"line {self.line_numbers[row]}"

    def _detect_normalized_boxes(self) -> bool:
        is_small = self.is_complete & (np.abs(self.boxes) <= MAX_NORMALIZED_COORDINATE).all(2)
        if (is_small == self.is_complete).all():
            return True
        self.check_rows(
            (is_small & (self.boxes % 1 > 0).any(2)).any(1),
            "its box is in fractions of the image size, and others are in pixels. Use one unit",
        )
        return False

    def _sort_corners(self, diagnostics: Diagnostics) -> None:
        """Swap the corners of inverted boxes. Many inverted boxes indicate mislabeled columns."""
        first_corners, second_corners = self.boxes[..., :2], self.boxes[..., 2:]
        is_inverted = self.is_complete & (second_corners < first_corners).any(2)
        inverted_count = is_inverted.sum()
        if inverted_count > max(1, self.is_complete.sum() / 5):
            self.check_rows(
                is_inverted.any(1),
                f"a box has x2 < x1 or y2 < y1, as {inverted_count:,} of the boxes do. If the "
                "columns are widths and heights, name them subject_w, subject_h and so on",
            )
        diagnostics.add_cases(
            "Rows with swapped box corners, reordered", self.list_locations(is_inverted.any(1))
        )
        top_left = np.minimum(first_corners, second_corners)
        second_corners[:] = np.maximum(first_corners, second_corners)
        first_corners[:] = top_left


def _list_corners(values: dict[str, Array], pair_role: str) -> list[Array]:
    """Return the subjects' or objects' x1, y1, x2, y2, from corners or from a corner and a size."""
    x1, y1 = values[f"{pair_role}_x1"], values[f"{pair_role}_y1"]
    x2, y2 = values.get(f"{pair_role}_x2"), values.get(f"{pair_role}_y2")
    if x2 is None:
        x2 = x1 + values[f"{pair_role}_w"]
    if y2 is None:
        y2 = y1 + values[f"{pair_role}_h"]
    return [x1, y1, x2, y2]
