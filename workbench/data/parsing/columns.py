"""Locating the header of a CSV table, and assigning a role to each of its columns."""

import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import ClassVar, Self

from workbench.common.errors import WorkbenchError, format_list
from workbench.data.parsing.csv_files import DELIMITERS, read_rows

PAIR_ROLES = "subject", "object"
CORNERS = "x1", "y1", "x2", "y2"
MAX_HEADER_ROW = 50  # The header must be among this many non-empty rows.

# The patterns match a column name in lower case, without spaces and punctuation.
COORDINATE_PATTERNS = {
    "x1": "x1|x0|x|xmin|left",
    "y1": "y1|y0|y|ymin|top",
    "x2": "x2|xmax|right",
    "y2": "y2|ymax|bottom",
    "w": "w|width",
    "h": "h|height",
}
IMAGE_ROLE_PATTERNS = {
    "image": "(image|img)(id)?|photoid",
    "file": "(image|img|photo)(file|filename|name|path)|file(name|path)?|path|photo|picture",
}


def compile_role_pattern(role_patterns: dict[str, str]) -> re.Pattern[str]:
    """Combine a pattern for each role into one, whose `lastgroup` is the role that matched."""
    return re.compile("|".join(f"(?P<{role}>{pattern})" for role, pattern in role_patterns.items()))


def _build_relation_role_patterns() -> dict[str, str]:
    patterns = IMAGE_ROLE_PATTERNS | {
        "predicate": "(predicate|relation|relationship)(name|label)?",
        "width": "(image|img|photo)?width",
        "height": "(image|img|photo)?height",
        "split": "split|subset",
    }
    # Open Images appends 1 to the subject's column names, and 2 to the object's.
    for role, abbreviations, digit in ("subject", "subj|sub|s", 1), ("object", "obj|o", 2):
        prefix = f"({role}|{abbreviations})"
        patterns[role] = f"{prefix}(name|label|class|category)?|labelname{digit}"
        for coordinate, aliases in COORDINATE_PATTERNS.items():
            numbered = "|".join(f"{alias}{digit}" for alias in aliases.split("|") if len(alias) > 2)
            patterns[f"{role}_{coordinate}"] = f"{prefix}(b?box)?({aliases})|{numbered}"
    return patterns


@dataclass(frozen=True)
class TableHeader:
    """The header row of a CSV table. A subclass defines the roles that its columns can have.

    Attributes:
        path: The CSV file.
        delimiter: Its cell delimiter.
        line_number: The header's line, from 1.
        column_names: The header's cells.
    """

    ROLE_PATTERN: ClassVar[re.Pattern[str]]

    path: Path
    delimiter: str
    line_number: int
    column_names: list[str]

    @classmethod
    def from_file(cls, path: Path, encoding: str | None) -> Self:
        """Return the header whose row and delimiter give the most recognized column names."""
        candidates = []
        for delimiter in DELIMITERS:
            rows = islice(read_rows(path, delimiter, encoding, strict=False), MAX_HEADER_ROW)
            candidates += [cls(path, delimiter, line_number, cells) for line_number, cells in rows]
        empty_header = cls(path, ",", 1, [])
        return max(candidates, key=lambda header: len(header.column_indices), default=empty_header)

    @property
    def roles(self) -> list[str | None]:
        """The role of each column, or None if its name is not recognized."""
        roles = []
        for name in self.column_names:
            # Remove a unit in parentheses, spaces and punctuation.
            match = self.ROLE_PATTERN.fullmatch(re.sub(r"\(.*\)$|[\W_]", "", name[:100].lower()))
            roles.append(match.lastgroup if match else None)
        return roles

    @property
    def column_indices(self) -> dict[str, int]:
        """The index of the last column of each role."""
        return {role: index for index, role in enumerate(self.roles) if role}

    def read_cells(
        self, encoding: str | None, max_row_count: int | None = None
    ) -> tuple[dict[str, list[str]], list[int]]:
        """Read the rows below the header, or the first `max_row_count` of them.

        Returns:
            The cells of each recognized column by role, and the line number of each row.

        Raises:
            WorkbenchError: A row has more cells than the header.
        """
        column_indices = self.column_indices
        column_count = len(self.column_names)
        cells: dict[str, list[str]] = {role: [] for role in column_indices}
        columns = [(cells[role], index) for role, index in column_indices.items()]
        line_numbers = []
        for line_number, row in read_rows(self.path, self.delimiter, encoding):
            # Concatenated files repeat their header.
            if line_number <= self.line_number or row == self.column_names:
                continue
            if any(row[column_count:]):
                raise WorkbenchError(
                    f"{self.path}, line {line_number}: it has {len(row)} cells, and the header "
                    f"has {column_count}. Quote each cell that contains {self.delimiter!r}."
                )
            row += [""] * (column_count - len(row))
            line_numbers.append(line_number)
            for column, index in columns:
                column.append(row[index])
            if len(line_numbers) == max_row_count:
                break
        return cells, line_numbers


class RelationTableHeader(TableHeader):
    """The header of a table with one relation per row."""

    ROLE_PATTERN = compile_role_pattern(_build_relation_role_patterns())

    @property
    def has_box_columns(self) -> bool:
        """Whether any column is a box coordinate, even if other required columns are missing."""
        return any(role.startswith(("subject_", "object_")) for role in self.column_indices)

    def check_columns(self) -> None:
        """Raise a WorkbenchError if a required column is missing, or two columns share a role."""
        column_indices = self.column_indices
        available_roles = set(column_indices)
        if "file" in available_roles:
            available_roles.add("image")
        required_roles = ["image", *PAIR_ROLES, "predicate"]
        for pair_role in PAIR_ROLES:
            required_roles += [f"{pair_role}_{corner}" for corner in CORNERS]
            if {f"{pair_role}_w", f"{pair_role}_h"} <= available_roles:
                available_roles |= {f"{pair_role}_x2", f"{pair_role}_y2"}
        if missing_roles := [role for role in required_roles if role not in available_roles]:
            names = format_list([name[:30] for name in self.column_names if name], 20)
            raise WorkbenchError(
                f"{self.path} is not a table of relations between boxes: it lacks the columns "
                f"{format_list(missing_roles, 12)}. "
                f"Line {self.line_number} has {names or 'no column names'}."
            )
        for index, role in enumerate(self.roles):
            if role and index != column_indices[role]:
                raise WorkbenchError(
                    f"{self.path}, line {self.line_number}: both {self.column_names[index]!r} and "
                    f"{self.column_names[column_indices[role]]!r} could be the {role} column. "
                    "Rename one."
                )
