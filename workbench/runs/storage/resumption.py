"""The conditions under which a resumed run equals an uninterrupted one."""

import logging
from pathlib import Path
from typing import Any

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.fingerprints import compute_file_digest
from workbench.common.weights import read_tensors
from workbench.data.dataset import Dataset
from workbench.runs.storage.metadata import (
    CHECKPOINT_FILENAME,
    LOG_FILENAME,
    WEIGHTS_FILENAME,
    DataReference,
    DetectorMetadata,
    RunMetadata,
)

RETRAIN_HINT = "Train it again with --overwrite, or in another directory."


def check_resume_request(
    directory: Path,
    metadata: RunMetadata | DetectorMetadata,
    kind: str,
    dataset: Dataset,
    settings: dict[str, Any],
    init: Path | None,
) -> None:
    """Raise unless the run in `directory` began with the requested data, settings and code.

    Args:
        directory: The run directory, for messages.
        metadata: Its run.json.
        kind: The requested kind of run, "relations" or "detector".
        dataset: The requested data.
        settings: The settings that the caller gave. All others are the run's.
        init: The checkpoint to fine-tune, if the caller gave one.
    """
    if metadata.kind != kind or not metadata.data or metadata.imported:
        raise WorkbenchError(
            f"{directory} is not a training run of kind {kind!r}, so it cannot be resumed."
        )
    if metadata.data.fingerprint != dataset.compute_fingerprint():
        raise WorkbenchError(
            f"{directory} began on other data ({metadata.data.name}, before any later edit)."
        )
    if metadata.data.validation_ids != dataset.held_out_ids:
        raise WorkbenchError(f"{directory} began with other validation images. {RETRAIN_HINT}")
    if isinstance(metadata, RunMetadata):  # hyper-parameters are validated only by unedited code
        metadata.settings.check_registered_code(directory)
    stored = metadata.settings.to_keywords()
    requested = metadata.settings.create(**stored | settings).to_keywords()
    # A hyper-parameter's key, such as "focal.gamma", is no field.
    names = dict.fromkeys(name if name in stored else "hyperparameters" for name in settings)
    if conflicts := [f"{name}={stored[name]}" for name in names if requested[name] != stored[name]]:
        raise WorkbenchError(
            f"{directory} began with {format_list(conflicts)}. Resume with the same values."
        )
    if isinstance(metadata, RunMetadata):
        # Formats 1 and 2 stored no digest of `init`.
        is_legacy = metadata.excluded_images and metadata.excluded_images.is_legacy
        if init and init.exists() and not is_legacy:
            _check_init(directory, metadata, init)
    if isinstance(metadata, DetectorMetadata) or metadata.settings.features != "layout":
        _check_images(directory, metadata.data, dataset)


def _check_init(directory: Path, metadata: RunMetadata, init: Path) -> None:
    if (
        compute_file_digest(init / WEIGHTS_FILENAME if init.is_dir() else init)
        != metadata.init_digest
    ):
        raise WorkbenchError(
            f"{directory} began with init={metadata.init}, not with the present weights of {init}. "
            + RETRAIN_HINT
        )


def _check_images(directory: Path, reference: DataReference, dataset: Dataset) -> None:
    if dataset.matches_image_fingerprint(reference.with_photos):
        return
    if reference.image_signatures == "content":
        raise WorkbenchError(
            f"Image files of {dataset.title} have been edited, added or removed since {directory} "
            f"began, so it cannot be resumed on them. {RETRAIN_HINT}"
        )
    logging.getLogger("workbench").warning(
        "The images have been moved, copied or edited since %s began. Version 0.2.0 stored no "
        "checksum of them.",
        directory,
    )


def check_resume_files(directory: Path) -> None:
    """Raise unless an unfinished run has the intact files that its progress implies."""
    required_names: tuple[str, ...] = ()
    if (directory / LOG_FILENAME).exists():  # the weights are no longer the initial ones
        required_names = CHECKPOINT_FILENAME, WEIGHTS_FILENAME
    elif (directory / CHECKPOINT_FILENAME).exists():
        required_names = (WEIGHTS_FILENAME,)
    if missing_names := [name for name in required_names if not (directory / name).exists()]:
        raise WorkbenchError(
            f"{directory} cannot be resumed: {format_list(missing_names)} is missing. "
            + RETRAIN_HINT
        )
    if (directory / CHECKPOINT_FILENAME).exists():
        read_tensors(directory / CHECKPOINT_FILENAME)  # raises for a damaged file
