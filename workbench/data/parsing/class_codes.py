"""Lookup files that map the class and predicate codes of a table to names, as in Open Images."""

import re
from collections import Counter
from pathlib import Path

from workbench.data.diagnostics import Diagnostics
from workbench.data.matching import compute_name_key, normalize_id, normalize_name
from workbench.data.parsing.csv_files import DELIMITERS, read_rows

CLASS_FILE_PATTERN = r"class-descriptions|(^|[_-])class(es|[_-]names)"
PREDICATE_FILE_PATTERN = r"relationships-description|(^|[_-])predicate(s|[_-]names)"
_CODE_PATTERN = re.compile(r"[\d.]+|/m/\S+")


class CodeNames:
    """The names of the codes in a table's class or predicate cells.

    Args:
        paths: CSV files, of which those that match `file_pattern` are read.
        file_pattern: A regular expression for the lower-case name of a lookup file.
        encoding: The files' text encoding.
        diagnostics: Receives a note for each code that is resolved, or that has no name.
    """

    def __init__(
        self, paths: list[Path], file_pattern: str, encoding: str, diagnostics: Diagnostics
    ) -> None:
        self.paths = [path for path in paths if re.search(file_pattern, path.name.lower())]
        self._diagnostics = diagnostics
        self._name_by_cell: dict[str, str] = {}
        self._name_by_code: dict[str, str] = {}
        for path in self.paths:
            self._name_by_code |= _read_lookup_file(path, encoding)
        name_counts = Counter(map(compute_name_key, self._name_by_code.values()))
        for code, name in self._name_by_code.items():
            if name_counts[compute_name_key(name)] > 1:  # Two codes remain two classes.
                self._name_by_code[code] = f"{name} ({code})"

    def get_name(self, cell: str) -> str:
        """Return the name of the code in `cell`, or the normalized cell if it is not listed."""
        if cell not in self._name_by_cell:
            code = normalize_id(cell)
            name = normalize_name(self._name_by_code.get(_compute_code_key(cell)) or code)
            if name.casefold() != normalize_name(code).casefold():
                self._diagnostics.add_note(
                    "Class codes resolved through a class name table", f"{cell} = {name}"
                )
            elif name.startswith("/m/"):
                self._diagnostics.add_note(
                    "Class codes absent from the class name tables, used as names", name
                )
            self._name_by_cell[cell] = name
        return self._name_by_cell[cell]


def _read_lookup_file(path: Path, encoding: str) -> dict[str, str]:
    """Return the names by code, using the delimiter that yields the most pairs."""
    candidates = [_read_pairs(path, delimiter, encoding) for delimiter in DELIMITERS]
    name_by_code = {}
    for code, name in max(candidates, key=len):
        if _CODE_PATTERN.fullmatch(name) and not _CODE_PATTERN.fullmatch(code):
            code, name = name, code  # The code may be in either column.
        name_by_code[_compute_code_key(code)] = name
    return name_by_code


def _read_pairs(path: Path, delimiter: str, encoding: str) -> list[tuple[str, str]]:
    """Return the first two non-empty cells of each row that has two."""
    pairs = []
    for _, row in read_rows(path, delimiter, encoding, strict=False):
        cells = [cell for cell in row if cell]
        if len(cells) > 1:
            pairs.append((cells[0], cells[1]))
    return pairs


def _compute_code_key(code: str) -> str:
    # `compute_name_key` turns the underscores of a /m/ code into spaces.
    return compute_name_key(normalize_id(code)).replace(" ", "_")
