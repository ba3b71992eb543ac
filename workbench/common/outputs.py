"""Writing results without losing a file that the user wrote or edited.

A manifest lists the name and digest of every result that the workbench has written to a
directory. An existing file is replaced only if the manifest lists its present content. New files
are staged under temporary names, and renamed only when all of them are complete.
"""

import json
import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.files import (
    PathLike,
    get_cache_root,
    is_temporary_path,
    reserve_temporary_path,
    resolve_path,
    write_atomically,
)
from workbench.common.fingerprints import compute_file_digest, compute_fingerprint
from workbench.common.legacy_outputs import is_legacy_output

OUTPUT_MANIFEST_FILE = ".workbench-outputs.jsonl"
BACKUP_DIRECTORY = ".replaced"
LOCK_FILE = ".lock"
logger = logging.getLogger("workbench")


def read_manifest(directory: Path) -> dict[str, set[str]]:
    """Return every digest that was recorded for each relative file name in `directory`."""
    digests = defaultdict(set)
    for path in directory / OUTPUT_MANIFEST_FILE, _get_cached_manifest_path(directory):
        if not os.path.isfile(path):
            continue
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # a damaged line authorizes no replacement
                name, digest = json.loads(line)
                digests[name].add(digest)
    return dict(digests)


def append_manifest(manifest_path: Path, digests: Mapping[str, str]) -> None:
    """Record a digest for each file name. Concurrent jobs need no lock, since they only append."""
    manifest_path.parent.mkdir(parents=True, exist_ok=True)
    with manifest_path.open("a", encoding="ascii") as file:
        file.write("".join(f"\n{json.dumps(entry)}" for entry in digests.items()))


def _get_cached_manifest_path(directory: Path) -> Path:
    return get_cache_root() / "outputs" / f"{compute_fingerprint(str(directory))}.jsonl"


def check_output_paths(directory: Path, names: Iterable[str]) -> None:
    """Raise unless each file is absent, empty, or an unedited output of the workbench.

    Args:
        directory: The resolved output directory, which need not exist.
        names: The files to be written, relative to `directory`.

    Raises:
        WorkbenchError: It names every file that writing would destroy.
    """
    _find_unverified_outputs(directory, names)


def _find_unverified_outputs(directory: Path, names: Iterable[str]) -> list[str]:
    """Run `check_output_paths`, and return the outputs whose edits cannot be detected."""
    if directory.exists() and not directory.is_dir():
        raise WorkbenchError(f"The output directory {directory} is a file.")
    manifest = read_manifest(directory)
    protected = []
    unverified = []
    for name in names:
        path = directory / name
        if not path.exists():
            continue
        if not path.is_file():
            raise WorkbenchError(f"Cannot write the file {path}: it is a directory or a device.")
        if not path.stat().st_size:
            continue
        if name not in manifest and is_legacy_output(path, manifest):
            unverified.append(name)
        elif name not in manifest or compute_file_digest(path) not in manifest[name]:
            protected.append(name)
    if protected:
        raise WorkbenchError(
            f"Writing would replace {format_list(protected, 20)} in {directory}, which you wrote "
            "or edited. Rename or delete that, or choose another output path."
        )
    return unverified


@contextmanager
def stage_output_files(
    directory: PathLike, *, obsolete_names: Iterable[str] = ()
) -> Iterator[Path]:
    """Replace several files of an output directory together, if the block succeeds.

    Args:
        directory: The output directory. Its other files are never touched.
        obsolete_names: Files of an earlier result to delete, unless the block writes them or the
            user has written or edited them.

    Yields:
        An empty directory. The files written directly into it are moved to `directory`.

    Raises:
        WorkbenchError: As in `check_output_paths`. No file has then been replaced.
    """
    directory = resolve_path(directory)
    if is_temporary_path(directory):  # part of a larger output, which is checked as a whole
        yield directory
        return
    check_output_paths(directory, [])
    with reserve_temporary_path(directory, description=directory) as staging_directory:
        staging_directory.mkdir()
        yield staging_directory
        staged = {path.name: path for path in sorted(staging_directory.iterdir())}
        _commit_files(directory, staged, directory / OUTPUT_MANIFEST_FILE)
    delete_output_files(directory, set(obsolete_names) - set(staged))


def delete_output_files(directory: Path, names: Iterable[str]) -> None:
    """Delete those of the named files that the manifest shows to be unedited outputs."""
    manifest = read_manifest(directory)
    for name in names:
        if compute_file_digest(directory / name) in manifest.get(name, ()):
            (directory / name).unlink(missing_ok=True)


@contextmanager
def stage_output_file(path: PathLike) -> Iterator[Path]:
    """Replace one output file if the block succeeds. It is `write_atomically` for results.

    If the file's directory exists and has no manifest, it is the user's, and the file is recorded
    in the cache directory instead.

    Args:
        path: The file to write.

    Yields:
        A temporary path in the same directory, with the same suffix.

    Raises:
        WorkbenchError: As in `check_output_paths`, before the block runs.
    """
    path = resolve_path(path)
    if is_temporary_path(path):  # part of a larger output, which is checked as a whole
        with write_atomically(path) as temporary_path:
            yield temporary_path
        return
    directory = path.parent
    check_output_paths(directory, [path.name])
    manifest_path = directory / OUTPUT_MANIFEST_FILE
    if not directory.exists():
        append_manifest(manifest_path, {})
    elif not os.access(manifest_path, os.W_OK):
        with suppress(OSError):  # a read-only cache directory must not stop the job
            append_manifest(_get_cached_manifest_path(directory), {})
            manifest_path = _get_cached_manifest_path(directory)
    with reserve_temporary_path(directory, path.suffix, description=path) as temporary_path:
        yield temporary_path
        _commit_files(directory, {path.name: temporary_path}, manifest_path)


def write_output_text(path: PathLike, text: str) -> None:
    """Write a UTF-8 result file through `stage_output_file`."""
    with stage_output_file(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def _commit_files(directory: Path, staged: Mapping[str, Path], manifest_path: Path) -> None:
    digests = {name: compute_file_digest(path) for name, path in staged.items()}
    unverified = _find_unverified_outputs(directory, staged)
    changed = [
        name for name in unverified if compute_file_digest(directory / name) != digests[name]
    ]
    if changed:
        _back_up_files(directory, changed)
    # The manifest keeps the old digests too, so a job killed here leaves no file unknown.
    recorded = read_manifest(directory)
    new_digests = {
        name: digest for name, digest in digests.items() if digest not in recorded.get(name, ())
    }
    append_manifest(manifest_path, new_digests)
    for name, path in staged.items():
        path.replace(directory / name)


def _back_up_files(directory: Path, names: list[str]) -> None:
    backup_directory = directory / BACKUP_DIRECTORY
    backup_directory.mkdir(exist_ok=True)
    for name in names:
        candidates = (
            backup_directory / (f"{index}-{name}" if index else name) for index in count()
        )
        shutil.copy2(directory / name, next(path for path in candidates if not path.exists()))
    logger.warning(
        "Kept the earlier %s in %s, since no checksum shows that it is unedited.",
        format_list(names),
        backup_directory,
    )


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock a directory exclusively, waiting for any other job that holds the lock.

    A directory that this call created is removed again if nothing was written to it.
    """
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    lock = FileLock(directory / LOCK_FILE)
    is_blocking = False
    while not lock.is_locked:
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=is_blocking)
        except Timeout:
            logger.warning("Waiting for the other job in %s.", directory)
            is_blocking = True
        except FileNotFoundError:  # the other job has removed its unused directory
            continue
    try:
        yield
    finally:
        with suppress(OSError):  # another job has begun to use one of the directories
            if created and os.listdir(directory) == [LOCK_FILE]:
                (directory / LOCK_FILE).unlink()
                for path in created:
                    path.rmdir()
        lock.release()
