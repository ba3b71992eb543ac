"""Errors for invalid JSON files that name the file, the record and the cause."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from workbench.common.errors import WorkbenchError

HIDDEN_TAG = "<member>"  # the pydantic tag of a union's member, if error locations are to omit it
_get_type_adapter: Any = cache(TypeAdapter)  # building one is slower than validating a record


def validate_schema[T](source: object, content: object, schema: type[T], *parent_keys: object) -> T:
    """Validate parsed JSON with pydantic, and return it as `schema`.

    Args:
        source: The file that the error message names.
        content: The parsed value.
        schema: Any type that pydantic supports.
        *parent_keys: The keys that lead to `content`, if it is only a part of `source`.

    Raises:
        WorkbenchError: For the first invalid value, with the keys that lead to it.
    """
    try:
        return _get_type_adapter(schema).validate_python(content)
    except ValidationError as error:
        first_error = error.errors()[0]
        keys = [key for key in (*parent_keys, *first_error["loc"]) if key != HIDDEN_TAG]
        location = " > ".join(map(str, keys)) or "the top level"
        raise WorkbenchError(f"{source}, at {location}: {first_error['msg']}.") from None


@contextmanager
def convert_json_errors(path: Path | str) -> Iterator[None]:
    """Convert the I/O and syntax errors of a block that parses `path` to `WorkbenchError`."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise WorkbenchError(f"{path} is not valid JSON: {error}.") from None
    except OSError as error:
        raise WorkbenchError(f"Cannot read {path}: {error.strerror}.") from None


def parse_json_file(path: str) -> Any:
    """Return the unvalidated content of a JSON file, with little overhead for a small one."""
    with convert_json_errors(path), open(path, "rb", buffering=0) as file:
        return json.loads(file.read())
