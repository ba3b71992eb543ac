"""Checks on the bytes of a JSON file, so that format detection does not have to parse it."""

import re
from pathlib import Path

from workbench.common.validation import convert_json_errors


def is_json_array(path: Path) -> bool:
    """Return whether the top-level value of a JSON file is an array."""
    with convert_json_errors(path), path.open("rb") as file:
        return re.match(rb'[^{"]*?\[', file.read(4096)) is not None


def has_json_key(path: Path, pattern: str) -> bool:
    """Return whether a JSON file has a key that matches the regex `pattern`, ignoring case."""
    with convert_json_errors(path):
        return re.search(b'"%s"' % pattern.encode(), path.read_bytes(), re.IGNORECASE) is not None
