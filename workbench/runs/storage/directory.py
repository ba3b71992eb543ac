"""Locking, resuming and replacing a run directory, and recording how its job ends.

`overwrite` builds the new run in a hidden subdirectory. The old run stays usable until the new one
has finished, and files that are not part of a run are never deleted.
"""

import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.common import distributed
from workbench.common.errors import WorkbenchError, format_list
from workbench.common.files import TEMPORARY_NAME_PATTERN, write_text
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.outputs import lock_directory
from workbench.data.dataset import Dataset
from workbench.runs.storage.metadata import (
    CHECKPOINT_FILENAME,
    EVIDENCE_DIRECTORY,
    LOG_FILENAME,
    METADATA_FILENAME,
    METRICS_FILENAME,
    RETRIEVAL_DIRECTORY,
    SCORES_DIRECTORY,
    TENSORBOARD_DIRECTORY,
    TRAINING_FILENAMES,
    TUNING_DIRECTORY,
    WEIGHTS_FILENAME,
    BaseMetadata,
    DetectorMetadata,
    RunMetadata,
    read_metadata,
)
from workbench.runs.storage.resumption import check_resume_files, check_resume_request

REPLACEMENT_DIRECTORY = ".replacement"
DERIVED_FILE_PATTERN = re.compile(  # results of the weights, relative to the run directory
    rf"{EVIDENCE_DIRECTORY}/[0-9a-f]{{20}}/(\d+\.safetensors|index\.json)"
    rf"|{SCORES_DIRECTORY}/[0-9a-f]{{20}}\.(npz|json)"
    rf"|{TENSORBOARD_DIRECTORY}/events\.out\.tfevents\.\d+"
    rf"|{TUNING_DIRECTORY}/[0-9a-f]{{20}}-[0-9a-f]{{20}}\.json"
    rf"|{RETRIEVAL_DIRECTORY}/[\w-]+-[0-9a-f]{{12}}\.safetensors"
)


@dataclass(frozen=True)
class RunTarget:
    """Where a job writes its run.

    Attributes:
        directory: The run directory, or its subdirectory for a replacement.
        metadata: The run.json of the run to resume; None for a new run.
        has_weights: False if the run is new, or stopped before its initial weights were written.
    """

    directory: Path
    metadata: Any = None
    has_weights: bool = False

    @property
    def is_replacement(self) -> bool:
        """Whether the run will replace another once it has finished."""
        return self.directory.name == REPLACEMENT_DIRECTORY

    @property
    def is_finished(self) -> bool:
        """Whether the run to resume has already finished."""
        return self.metadata is not None and self.metadata.status == "finished"


def is_finished(directory: Path) -> bool:
    """Return whether `directory` holds a finished run."""
    return (directory / METADATA_FILENAME).exists() and read_metadata(
        directory
    ).status == "finished"


@contextmanager
def lock_run_directory(directory: Path, *, overwrite: bool) -> Iterator[RunTarget]:
    """Lock a directory for a new run, waiting for any other job in it.

    Args:
        directory: The resolved run directory.
        overwrite: Whether to replace the run that it holds, once the block has finished a new one.

    Raises:
        WorkbenchError: If it holds other files and no run, or a run and `overwrite` is False.
    """
    # Checked before locking too, so that a rejected directory gets no lock file.
    distributed.run_on_main_process(lambda: _check_available(directory, overwrite))
    with _lock_and_select_target(
        directory, lambda: _select_new_target(directory, overwrite)
    ) as target:
        yield target


@contextmanager
def lock_training_directory(
    directory: Path,
    kind: str,
    dataset: Dataset,
    settings: dict[str, Any],
    *,
    resume: bool,
    overwrite: bool,
    init: Path | None = None,
) -> Iterator[RunTarget]:
    """Lock a directory for a new run or, with `resume`, for the run that it holds.

    Args:
        directory: The resolved run directory.
        kind: "relations" or "detector".
        dataset: The training data.
        settings: The settings that the caller gave, which a resumed run must have.
        resume: Whether to continue the directory's run, or its unfinished replacement.
        overwrite: See `lock_run_directory`.
        init: The checkpoint to fine-tune, if the caller gave one.

    Raises:
        WorkbenchError: As in `lock_run_directory`, or if the run cannot be resumed exactly.
    """
    if resume and overwrite:
        raise WorkbenchError("resume and overwrite are mutually exclusive. Choose one.")

    def read_target(path: Path) -> RunTarget:
        metadata = _read_existing_metadata(path)
        if metadata:
            check_resume_request(path, metadata, kind, dataset, settings, init)
        return RunTarget(path, metadata, (path / WEIGHTS_FILENAME).exists())

    def select_target() -> RunTarget:
        try:
            target = (
                read_target(directory / REPLACEMENT_DIRECTORY)
                if has_replacement(directory)
                else None
            )
        except WorkbenchError as error:
            try:  # the request may be for the old run
                target = read_target(directory)
            except WorkbenchError:
                raise error from None
        target = target or read_target(directory)
        if target.metadata and not target.is_finished:
            check_resume_files(target.directory)
        return target

    def read_finished_target() -> RunTarget | None:
        metadata = _read_existing_metadata(directory)
        is_final = metadata and metadata.status == "finished" and not has_replacement(directory)
        return read_target(directory) if is_final else None

    with distributed.propagate_errors():
        distributed.check_ranks_agree(
            "their data or settings",
            lambda: compute_fingerprint(dataset.compute_fingerprint(), sorted(settings.items())),
        )
    if not resume:
        with lock_run_directory(directory, overwrite=overwrite) as target:
            yield target
    elif finished_target := distributed.run_on_main_process(read_finished_target):
        yield finished_target  # without a lock, since the directory may be read-only
    else:
        with _lock_and_select_target(directory, select_target) as target:
            yield target


def has_replacement(directory: Path) -> bool:
    """Return whether a job with `overwrite` has begun a run that is not yet swapped in."""
    return (directory / REPLACEMENT_DIRECTORY / METADATA_FILENAME).exists()


@contextmanager
def record_status(directory: Path, metadata: BaseMetadata) -> Iterator[None]:
    """Write run.json, and record in it whether the block finished or why it stopped.

    Args:
        directory: `RunTarget.directory`.
        metadata: The run's metadata. The block sets `metadata.reason` if it succeeds.
    """

    def mark_finished() -> None:
        metadata.write(directory)
        (directory / CHECKPOINT_FILENAME).unlink(missing_ok=True)

    running_status = {"status": "running", "reason": BaseMetadata.model_fields["reason"].default}
    distributed.run_on_main_process(
        lambda: metadata.model_copy(update=running_status).write(directory)
    )
    try:
        with distributed.propagate_errors():
            yield
    except BaseException as error:
        cause = "Interrupted." if isinstance(error, KeyboardInterrupt) else str(error)
        metadata.status, metadata.reason = "stopped", cause or type(error).__name__
        if distributed.is_main_process():
            with suppress(WorkbenchError):  # a full disk must not hide the cause
                metadata.write(directory)
        raise
    metadata.status = "finished"
    distributed.run_on_main_process(mark_finished)


def complete_replacement(directory: Path) -> None:
    """Swap in a finished replacement whose job was killed. Call it before reading a run."""
    if is_finished(directory / REPLACEMENT_DIRECTORY):
        with lock_directory(directory):
            _swap_finished_replacement(directory)


def discard_replacement(directory: Path) -> None:
    """Delete the replacement of the locked run `directory`, if there is one."""
    # run.json is deleted first, so that an interruption leaves nothing that looks like a run.
    (directory / REPLACEMENT_DIRECTORY / METADATA_FILENAME).unlink(missing_ok=True)
    shutil.rmtree(directory / REPLACEMENT_DIRECTORY, ignore_errors=True)


@contextmanager
def _lock_and_select_target(
    directory: Path, select_target: Callable[[], RunTarget]
) -> Iterator[RunTarget]:
    """Rank 0 holds the lock for all processes, and selects the target while it does."""
    with ExitStack() as stack:

        def acquire_target() -> RunTarget:
            stack.enter_context(lock_directory(directory))
            _swap_finished_replacement(directory)
            target = select_target()
            for path in target.directory.glob(".partial-*"):  # left by a killed job
                if TEMPORARY_NAME_PATTERN.match(path.name) and path.is_file():
                    path.unlink()
            return target

        target = distributed.run_on_main_process(acquire_target)
        if distributed.get_world_size() > 1:
            _check_shared_by_ranks(directory)
        yield target
        distributed.run_on_main_process(lambda: _swap_finished_replacement(directory))


def _check_shared_by_ranks(directory: Path) -> None:
    name = distributed.run_on_main_process(lambda: f".partial-{uuid.uuid4().hex}")
    distributed.run_on_main_process(lambda: write_text(directory / name, ""))
    with distributed.propagate_errors():
        directory.mkdir(parents=True, exist_ok=True)  # with the listing, it refreshes NFS's view
        is_visible = distributed.all_gather(name in os.listdir(directory))
    distributed.run_on_main_process(lambda: (directory / name).unlink(missing_ok=True))
    if not all(is_visible):
        raise WorkbenchError(
            f"Process {is_visible.index(False)} does not see what process 0 writes to {directory}. "
            "All processes need the same run directory, on a file system that their machines share."
        )


def _read_existing_metadata(directory: Path) -> RunMetadata | DetectorMetadata | None:
    """Return the run's metadata, or None if a new run may begin in `directory`."""
    is_empty = not directory.is_file() and not any(directory.glob("[!.]*"))
    if is_empty:
        return None
    cause = ""
    if (directory / METADATA_FILENAME).is_file():
        try:
            return read_metadata(directory)
        except WorkbenchError as error:
            cause = f" Its {METADATA_FILENAME} is another program's, damaged or too new: {error}"
    raise WorkbenchError(
        f"{directory} exists and is not a run. Name a new or empty directory.{cause}"
    )


def _check_available(directory: Path, overwrite: bool) -> bool:
    """Raise unless a new run may be written. Return whether it replaces another."""
    if not (metadata := _read_existing_metadata(directory)):
        return False
    if not overwrite:
        raise WorkbenchError(
            f"{directory} already holds a run. Add --resume or --overwrite, or name another."
        )
    if metadata.imported and (
        names := [name for name in TRAINING_FILENAMES if (directory / name).exists()]
    ):
        raise WorkbenchError(
            f"Replacing {directory} would delete {format_list(names)}, which is not part of the "
            "imported run. Move that first."
        )
    return True


def _select_new_target(directory: Path, overwrite: bool) -> RunTarget:
    is_replacement = _check_available(directory, overwrite)
    discard_replacement(directory)
    return RunTarget(directory / REPLACEMENT_DIRECTORY if is_replacement else directory)


def _swap_finished_replacement(directory: Path) -> None:
    """Idempotent: if the process is killed at any line, the next call completes the swap."""
    replacement = directory / REPLACEMENT_DIRECTORY
    if not is_finished(replacement):
        return
    if (replacement / WEIGHTS_FILENAME).exists():  # no new file has been moved yet
        _delete_derived_files(directory)
        for name in TRAINING_FILENAMES:
            (directory / name).unlink(missing_ok=True)
    for name in WEIGHTS_FILENAME, LOG_FILENAME, METRICS_FILENAME:
        if (replacement / name).exists():
            (replacement / name).replace(directory / name)
    for path in sorted(replacement.glob(f"{TENSORBOARD_DIRECTORY}/*")):
        with suppress(FileExistsError, NotADirectoryError):  # a user's file has the name
            (directory / TENSORBOARD_DIRECTORY).mkdir(exist_ok=True)
            path.replace(directory / TENSORBOARD_DIRECTORY / path.name)
    read_metadata(replacement).write(directory)  # not moved, since it holds relative paths
    discard_replacement(directory)


def _delete_derived_files(directory: Path) -> None:
    for path in [*directory.glob("*/*"), *directory.glob(f"{EVIDENCE_DIRECTORY}/*/*")]:
        if DERIVED_FILE_PATTERN.fullmatch(path.relative_to(directory).as_posix()):
            path.unlink()
            with suppress(OSError):  # it holds other files
                path.parent.rmdir()
