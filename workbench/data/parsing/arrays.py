"""Conversion of the number lists in JSON records to validated NumPy arrays."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.ragged import Array

MAX_NORMALIZED_COORDINATE = 1.5  # Above 1, because a box may extend past the image's edge.
MAX_EXACT_INTEGER = 1 << 24  # In float32.
_SCORE_MATRIX_KEYS = {"predicate_scores", "rel_all_scores"}


def normalize_record(record: Any) -> Any:
    """Lower-case the keys of a JSON object and drop its null values; an `object_hook`.

    Score matrices become float32 arrays, which take an eighth of the memory of nested lists.
    """
    if not isinstance(record, dict):
        return record
    record = {key.strip().lower(): value for key, value in record.items() if value is not None}
    for key in record.keys() & _SCORE_MATRIX_KEYS:
        with suppress(WorkbenchError):  # Reported later, when the image id is known.
            record[key] = parse_floats(record[key], key)
    return record


def parse_floats(values: Any, name: str) -> Array:
    """Convert nested lists to a float32 array of the same shape.

    Raises:
        WorkbenchError: A value is not a finite number, or the rows differ in length. The message
            calls the values `name`.
    """
    with suppress(TypeError, ValueError, OverflowError), np.errstate(over="ignore"):
        array = np.asarray(values, np.float32)
        if np.isfinite(array).all():
            return array
    raise WorkbenchError(f"{name} must be finite numbers, in rows of equal length")


def parse_float_array(values: Any, name: str, column_count: int | None = None) -> Array:
    """Convert a list to a float32 vector or matrix.

    Args:
        values: Numbers. The list may be flat, or have extra axes of length 1.
        name: The name of `values` in error messages.
        column_count: The number of columns, or None for a vector.

    Returns:
        A float32 array of shape (N,), or (N, column_count).

    Raises:
        WorkbenchError: The values are not finite numbers of that shape.
    """
    array = parse_floats(values, name)
    if column_count is None:
        if array.squeeze().ndim > 1 and array.size:
            raise WorkbenchError(f"{name} must be one list of numbers")
        return array.reshape(-1)
    has_other_width = array.ndim > 1 and array.size and array.shape[-1] != column_count
    if array.size % column_count or has_other_width:
        raise WorkbenchError(f"{name} must have {column_count} numbers in each row")
    return array.reshape(-1, column_count)


def parse_integer_array(values: Any, name: str, column_count: int | None = None) -> Array:
    """Convert a list to an int64 vector or matrix, with the arguments of `parse_float_array`."""
    array = parse_float_array(values, name, column_count)
    if (array % 1).any() or (np.abs(array) > MAX_EXACT_INTEGER).any():
        raise WorkbenchError(f"{name} must be whole numbers, below {MAX_EXACT_INTEGER:,}")
    return array.astype(np.int64)


def stack_rows(rows: Iterable[Iterable[float]], dtype: type, column_count: int) -> Array:
    """Convert validated rows to an (N, column_count) array, twice as fast as `np.array` does."""
    return np.fromiter(chain.from_iterable(rows), dtype).reshape(-1, column_count)


def check_pixel_units(box_arrays: Iterable[Array]) -> None:
    """Raise a WorkbenchError if all boxes of a file, as (N, 4) arrays, appear to be normalized."""
    has_fractions = False
    for boxes in box_arrays:
        if (np.abs(boxes) > MAX_NORMALIZED_COORDINATE).any():
            return
        has_fractions |= bool((boxes % 1).any())
    if has_fractions:
        raise WorkbenchError(
            f"no box coordinate exceeds {MAX_NORMALIZED_COORDINATE}, so the boxes look like "
            "fractions of the image size. Convert them to pixels."
        )


def check_boxes_key(records: Iterable[Mapping[str, Any]], known_keys: Collection[str]) -> None:
    """Raise a WorkbenchError if no record has `boxes`, and one has a list under an unknown key.

    A record without `boxes` is an image without detections, so a misspelled key would otherwise
    empty every image.
    """
    unknown_keys: dict[str, None] = {}
    for record in records:
        if "boxes" in record:
            return
        for key, value in record.items():
            if key not in known_keys and isinstance(value, list | np.ndarray) and len(value):
                unknown_keys[key] = None
    if unknown_keys:
        raise WorkbenchError(
            f"no image has the key boxes. Unknown keys: {format_list(unknown_keys)}."
        )


def check_probabilities(scores: Array) -> Array:
    """Return `scores`, or raise a WorkbenchError if one is outside [0, 1] beyond rounding error."""
    if ((scores < 0) | (scores > 1.001)).any():
        raise WorkbenchError("scores must be probabilities, not logits or percentages")
    return scores
