"""Locations of the repository and of the test data."""

from pathlib import Path

TESTS_DIRECTORY = Path(__file__).parents[1]
REPOSITORY_ROOT = TESTS_DIRECTORY.parent
CASES_DIRECTORY = TESTS_DIRECTORY / "cases"
PARITY_DIRECTORY = TESTS_DIRECTORY / "parity"
STORED_DIRECTORY = TESTS_DIRECTORY / "stored"
SHARED_DATA_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "data"
