"""Atomic writes, JSON files and the location of the cache directory."""

import errno
import gc
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from workbench.common.errors import WorkbenchError
from workbench.common.validation import convert_json_errors, validate_schema

PathLike = str | os.PathLike[str]
DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
TEMPORARY_NAME_PATTERN = re.compile(r"\.partial-[0-9a-f]{32}")


def resolve_path(path: PathLike) -> Path:
    """Return the absolute path, with "~" expanded and symbolic links resolved."""
    return Path(path).expanduser().resolve()


def is_temporary_path(path: Path) -> bool:
    """Return whether `path` is, or is inside, a path from `reserve_temporary_path`."""
    return any(TEMPORARY_NAME_PATTERN.match(part) for part in path.parts)


@contextmanager
def reserve_temporary_path(
    directory: Path, suffix: str = "", *, description: Path
) -> Iterator[Path]:
    """Yield an unused path in `directory`, and delete whatever is left at it afterwards.

    Args:
        directory: Created if it does not exist.
        suffix: The file name extension, with its dot.
        description: The final path, which the error for a full disk names.
    """
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f".partial-{uuid.uuid4().hex}{suffix}"
    try:
        yield path
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS or is_temporary_path(description):
            raise  # if this is part of a larger write, that one reports the final path
        raise WorkbenchError(
            f"Not enough disk space to write {description} ({os.strerror(error.errno)}). No "
            "partial file is left. Free some space, and run again or resume."
        ) from None
    finally:
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: PathLike, replace_directory: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block succeeds.

    This is for caches and the files of a run. Results go through `common.outputs`.

    Args:
        path: The file or directory to write.
        replace_directory: Whether to replace a directory that is not empty.
    """
    path = resolve_path(path)
    with reserve_temporary_path(path.parent, path.suffix, description=path) as temporary_path:
        yield temporary_path
        if replace_directory and path.is_dir():
            _replace_directory(temporary_path, path)
        else:
            temporary_path.replace(path)


def _replace_directory(source: Path, target: Path) -> None:
    """Rename `source` to `target`. If that fails, the existing `target` is restored."""
    backup = target.rename(source.with_name(f"{source.name}-old"))
    try:
        source.rename(target)
    except BaseException:
        backup.rename(target)
        raise
    shutil.rmtree(backup)


def write_text(path: PathLike, text: str) -> None:
    """Write a UTF-8 file atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: PathLike, value: object) -> None:
    """Write an indented JSON file atomically."""
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def read_json[T](path: Path, schema: type[T], object_hook: Callable[[Any], Any] | None = None) -> T:
    """Read a JSON file, and validate it with pydantic.

    Args:
        path: The file to read.
        schema: The type to return.
        object_hook: As for `json.loads`.

    Raises:
        WorkbenchError: If the file is unreadable or invalid. It names the record and the cause.
    """
    with convert_json_errors(path):
        content = json.loads(path.read_bytes(), object_hook=object_hook)
    return validate_schema(path, content, schema)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector within the block.

    Parsed records contain no cycles, and scanning millions of them doubles the parsing time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def get_cache_root() -> Path:
    """Return the directory of all caches: WORKBENCH_CACHE, or the platform's user cache."""
    return Path(os.environ.get("WORKBENCH_CACHE") or user_cache_path("sgg-workbench"))
