"""Notebook parameters, which papermill's command line passes as strings."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from workbench.common.errors import WorkbenchError, check_count

INTEGER = r"[-+]?(0|[1-9][0-9]*)"
SCALAR_PATTERNS = {  # replace those of YAML 1.1, which reads 0017 as 15 and 1:30 as 90
    "null": r"~|null|Null|NULL|None|",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "int": INTEGER,
    "float": rf"({INTEGER}(\.[0-9]*)?|[-+]?\.[0-9]+)([eE][-+]?[0-9]+)?",
}


class DecimalLoader(yaml.SafeLoader):
    """A YAML loader whose scalars are those of `SCALAR_PATTERNS`."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [
            (f"tag:yaml.org,2002:{tag}", re.compile(rf"({pattern})\Z"))
            for tag, pattern in SCALAR_PATTERNS.items()
        ]
    }


def parse_value(name: str, text: str) -> Any:
    """Parse the parameter `name` as YAML or JSON, in which numbers are decimal and None is null."""
    try:
        return yaml.load(text, DecimalLoader)
    except (yaml.YAMLError, ValueError, RecursionError):
        raise WorkbenchError(f"Cannot read the parameter {name}={text} as YAML.") from None


def parse_mapping(name: str, value: object) -> dict[str, Any]:
    """Return the parameter `name` as a dict. In a string, `none` means None, as with `--set`."""
    parsed = parse_value(name, value) if isinstance(value, str) else value
    if parsed is None:
        return {}
    if not isinstance(parsed, Mapping):
        raise WorkbenchError(f'{name} must be a mapping, such as {{"name": 1}}; got {value!r}.')
    is_text = isinstance(value, str)
    return {str(key): None if is_text and item == "none" else item for key, item in parsed.items()}


def parse_list(name: str, value: Any) -> Any:
    """Parse a string in square brackets as a list, unless it is a path. Return any other value."""
    is_list = isinstance(value, str) and value.startswith("[") and not os.path.exists(value)
    return parse_value(name, value) if is_list else value


def parse_names(name: str, value: object) -> list[str]:
    """Return the names in a sequence, a string with commas or a YAML list; none for None."""
    value = parse_list(name, value) or []
    names = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    return [part.strip() for item in names for part in str(item).split(",")]


def parse_count(name: str, value: object) -> int:
    """Return the parameter `name` as a positive integer."""
    return check_count(name, parse_value(name, value) if isinstance(value, str) else value)


def parse_path(value: Any) -> Any:
    """Undo papermill's conversion of a file name such as 2024 to a number."""
    return str(value) if isinstance(value, int | float) else value
