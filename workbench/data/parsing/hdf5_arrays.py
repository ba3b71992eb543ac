"""Validated reading of the numeric arrays in an HDF5 annotation file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np

from workbench.common.errors import WorkbenchError
from workbench.common.ragged import Array
from workbench.data.parsing.fields import MAX_COORDINATE, add_error_context

# An array whose declared size exceeds the file's by more than this factor is corrupt.
MAX_COMPRESSION_RATIO = 2000


class Hdf5Arrays:
    """The arrays of an open HDF5 file, in any numeric dtype, axis order and letter case.

    Args:
        file: The open file.
        file_size: Its size in bytes.
    """

    def __init__(self, file: h5py.File, file_size: int) -> None:
        self._file = file
        self._file_size = file_size
        self._keys = {key.lower(): key for key in file}

    def __contains__(self, name: str) -> bool:
        """Return whether the file has an entry with the lower-case `name`."""
        return name in self._keys

    def read_numbers(self, name: str, column_count: int = 1) -> Array:
        """Read the array with the lower-case `name`.

        Returns:
            An (N, column_count) array, usually in the file's dtype.

        Raises:
            WorkbenchError: The array is absent, has another shape, or has a value that is not a
                number within `MAX_COORDINATE`.
        """
        array = self._file[self._keys[name]] if name in self._keys else None
        if not isinstance(array, h5py.Dataset) or array.shape is None:
            raise WorkbenchError(f"The file has no array named {name}.")
        if array.dtype.kind not in "biuf":
            raise WorkbenchError(f"{name} must have a numeric dtype; got {array.dtype}.")
        if array.nbytes > MAX_COMPRESSION_RATIO * self._file_size:
            raise WorkbenchError(
                f"{name} declares the shape {array.shape}, which is too large for the file."
            )
        values = np.squeeze(array[()])
        if values.dtype.kind == "u" and name.startswith("img_to"):
            # The sentinel -1 wraps around in an unsigned dtype.
            is_sentinel = values == np.iinfo(values.dtype).max
            values = np.where(is_sentinel, -1, values.astype(np.int64))
        if values.ndim == 2 and values.shape[1] != column_count == values.shape[0]:
            values = values.T  # MATLAB writes column-major arrays.
        has_other_width = values.shape[1:] not in ((), (column_count,))
        if values.size and (values.size % column_count or has_other_width):
            raise WorkbenchError(f"{name} has the shape {array.shape}, not (rows, {column_count}).")
        values = values.reshape(-1, column_count)
        bound = np.float64(MAX_COORDINATE)
        check_rows(~((values >= -bound) & (values <= bound)), name, "is too large, or is NaN")
        return values

    def read_integers(self, name: str, column_count: int = 1) -> Array:
        """Read an array as int64, of shape (N,) for one column and else (N, column_count)."""
        values = self.read_numbers(name, column_count)
        integers = values.astype(np.int64)
        check_rows(values != integers, name, "is not an integer")
        return integers if column_count > 1 else integers[:, 0]


@contextmanager
def open_hdf5_arrays(path: Path, format_name: str) -> Iterator[Hdf5Arrays]:
    """Open an HDF5 file, and convert errors in the block to WorkbenchErrors that name the file.

    Args:
        path: The file.
        format_name: What the file is read as, for error messages.
    """
    try:
        with h5py.File(path, "r") as file, add_error_context(path):
            yield Hdf5Arrays(file, path.stat().st_size)
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:  # All from h5py.
        raise WorkbenchError(f"Cannot read {path} as {format_name}: {error}.") from None


def check_rows(is_invalid: Array, name: str, cause: str) -> None:
    """Raise a WorkbenchError for the first row of the array `name` in which `is_invalid` is set."""
    if is_invalid.any():
        raise WorkbenchError(f"Row {np.argwhere(is_invalid)[0, 0]:,} of {name} {cause}.")
