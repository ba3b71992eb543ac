"""The types that all benchmark cases share."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

Workloads = list[Callable[[], object]]  # the slowest of these gives the case's time


class BenchmarkPaths(NamedTuple):
    """The directories of one benchmark run."""

    temporary_directory: Path  # shared by its cases, and deleted afterwards
    data_directory: Path  # holds the real datasets
