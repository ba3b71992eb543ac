"""Reading of checkpoints: run directories, the shipped model and SGB .pth files."""

import json
import logging
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from workbench.common.errors import WorkbenchError
from workbench.common.files import PathLike, get_cache_root, read_json, resolve_path
from workbench.common.fingerprints import compute_file_digest
from workbench.common.validation import validate_schema
from workbench.common.weights import NamedTensors, Weights, read_tensors
from workbench.data.dataset import Dataset
from workbench.data.vocabulary import Vocabulary
from workbench.detection.config import DetectorShape
from workbench.runs.caveats import UNFINISHED, require_allowed
from workbench.runs.storage.directory import complete_replacement
from workbench.runs.storage.metadata import (
    CHECKPOINT_FILENAME,
    LOG_FILENAME,
    METADATA_FILENAME,
    METRICS_FILENAME,
    WEIGHTS_FILENAME,
    DetectorMetadata,
    RunMetadata,
    read_metadata,
)
from workbench.runs.storage.training_statistics import STATISTICS_PREFIX

# A file, not a directory, so that a Run stores its evidence in the cache and not in the package.
SHIPPED_MODEL_PATH = Path(__file__).resolve().parents[1] / "default.safetensors"


class Checkpoint(NamedTuple):
    """A checkpoint in memory: its resolved path, metadata and state dict."""

    path: Path
    metadata: RunMetadata | DetectorMetadata
    weights: Weights


def read_checkpoint(checkpoint: PathLike | Checkpoint, dataset: Dataset | None) -> Checkpoint:
    """Read a checkpoint.

    Args:
        checkpoint: A run directory, "default", or an SGB .pth file. A `Checkpoint` is returned
            unchanged.
        dataset: May supply the class and predicate names, which an SGB file does not store.

    Raises:
        WorkbenchError: If the checkpoint is missing or damaged, or has no trained weights yet.
    """
    if isinstance(checkpoint, Checkpoint):
        return checkpoint
    path = resolve_checkpoint_path(checkpoint)
    return Checkpoint(path, *_read_metadata_and_weights(path, dataset))


def resolve_checkpoint_path(checkpoint: PathLike) -> Path:
    """Return the absolute path. "default" is the shipped model, unless a run here has that name."""
    path = resolve_path(checkpoint)
    if os.fspath(checkpoint) != "default":
        return path
    if (path / METADATA_FILENAME).exists():
        logging.getLogger("workbench").warning("Using the run %s, not the shipped model.", path)
        return path
    return SHIPPED_MODEL_PATH


def _read_metadata_and_weights(
    path: Path, dataset: Dataset | None
) -> tuple[RunMetadata | DetectorMetadata, Weights]:
    if not path.exists():
        raise WorkbenchError(f"There is no run directory or checkpoint at {path}.")
    if (
        path.name in (METADATA_FILENAME, WEIGHTS_FILENAME, CHECKPOINT_FILENAME)
        and (path.parent / METADATA_FILENAME).exists()
    ):
        raise WorkbenchError(f"{path} is only a part of a run. Give its directory, {path.parent}.")
    if path == SHIPPED_MODEL_PATH:
        weights = read_tensors(path)
        metadata_json = weights.pop(METADATA_FILENAME).numpy().tobytes()
        return RunMetadata.model_validate_json(metadata_json), weights
    if path.is_file():
        # Imported here, because torchvision takes seconds to import.
        from workbench.runs.storage.sgb_import import import_sgb_checkpoint

        return import_sgb_checkpoint(path, dataset)
    complete_replacement(path)
    metadata = read_metadata(path)
    if metadata.status != "finished" and not read_history(path):
        raise WorkbenchError(f"{path} has no trained weights yet. {metadata.reason}")
    return metadata, read_tensors(path / WEIGHTS_FILENAME)


def extract_detector(checkpoint: Checkpoint) -> tuple[Vocabulary, DetectorShape, Weights]:
    """Return the vocabulary, architecture and state dict of a checkpoint's Faster R-CNN.

    Raises:
        WorkbenchError: If the checkpoint has none.
    """
    path, metadata, weights = checkpoint
    if metadata.shape is None:
        raise WorkbenchError(f"{path} has no Faster R-CNN.")
    if metadata.kind == "relations":
        tensors = NamedTensors(weights, path).with_prefix("source.detector.")
        weights = {name: tensors[name] for name in tensors.list_names()}
    weights = {
        name: tensor for name, tensor in weights.items() if not name.startswith(STATISTICS_PREFIX)
    }
    shape = metadata.shape.model_copy(update={"twin_extractors": False})
    return metadata.vocabulary, shape, weights


def check_training(
    path: Path, metadata: RunMetadata | DetectorMetadata, allowed: Collection[str]
) -> list[str]:
    """Return the caveats that follow from how the checkpoint at `path` was trained.

    Raises:
        WorkbenchError: If training can still be resumed, and `allowed` lacks "unfinished".
    """
    caveats = [*metadata.warnings]
    if metadata.excluded_images and (count := metadata.excluded_images.missing_photo_count):
        caveats.append(f"Training left out {count:,} train and val images that had no file.")
    if path.is_dir() and metadata.status != "finished":
        caveat = f"The run {path.name} is unfinished. {metadata.reason}"
        # A diverged run cannot continue, and its best weights have been finalized and validated.
        is_final = metadata.status == "stopped" and (path / METRICS_FILENAME).exists()
        hint = "Finish its training with --resume."
        caveats.append(caveat if is_final else require_allowed(UNFINISHED, caveat, allowed, hint))
    return caveats


def compute_weights_digest(path: Path) -> str:
    """Hash the weights of a run directory or checkpoint file."""
    return compute_file_digest(path / WEIGHTS_FILENAME if path.is_dir() else path)


def get_writable_directory(path: Path) -> Path:
    """Return the run directory `path`, or the cache for a checkpoint file or a read-only run."""
    return path if path.is_dir() and os.access(path, os.W_OK) else get_cache_root()


def read_metrics(path: Path) -> dict[str, Any]:
    """Read the validation scores of the run directory `path`."""
    return read_json(path / METRICS_FILENAME, dict[str, Any])


def read_history(path: Path) -> list[dict[str, float]]:
    """Read one row per validation from log.jsonl. An imported or shipped model has none."""
    log_path = path / LOG_FILENAME
    rows = []
    lines = log_path.read_bytes().splitlines() if log_path.exists() else []
    for line_number, line in enumerate(lines, 1):
        location = f"{log_path}, line {line_number}"
        try:
            rows.append(json.loads(line))
        except (ValueError, RecursionError):
            raise WorkbenchError(f"{location} is damaged: it is not valid JSON.") from None
        validate_schema(location, rows[-1], dict[str, float])
    return rows
