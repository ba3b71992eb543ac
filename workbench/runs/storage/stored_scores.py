"""The scores that grids and sweeps store in a run directory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench.common.cache import CacheDirectory
from workbench.common.errors import WorkbenchError
from workbench.common.fingerprints import compute_file_digest, compute_fingerprint
from workbench.common.settings import DETECTION_SETTINGS
from workbench.metrics.evaluator import compute_metrics_fingerprint
from workbench.metrics.scores import Scores
from workbench.runs.storage.metadata import SCORES_DIRECTORY

# Part of the key of stored scores. Increase it with any change to how a run is scored.
SCORING_VERSION = "0.3.0"


def compute_scores_key(
    parts: Sequence[object], task: str, evaluation_settings: Mapping[str, Any]
) -> str:
    """Hash `parts`, the evaluation settings that `task` reads, and the registered metrics."""
    key_parts = list(parts)
    for name, value in sorted(evaluation_settings.items()):
        if name not in DETECTION_SETTINGS or task == "sgdet":
            is_model_path = name == "open_vocabulary" and value
            key_parts.append((name, compute_file_digest(value) if is_model_path else value))
    return compute_fingerprint(*key_parts, compute_metrics_fingerprint())


def get_scores_cache(run_directory: Path) -> CacheDirectory:
    """Return the run's stored scores, by `compute_scores_key`."""
    return CacheDirectory(run_directory / SCORES_DIRECTORY, ".npz")


def read_scores(run_directory: Path, key: str) -> Scores | None:
    """Return the stored scores with this key, or None if they are missing or damaged."""
    return get_scores_cache(run_directory).read_entry(key, _read_scores_file)


def write_scores(run_directory: Path, key: str, scores: Scores) -> None:
    """Store `scores` atomically."""
    with get_scores_cache(run_directory).write_entry(key) as temporary_path:
        np.savez_compressed(temporary_path, **scores.to_arrays())


def _read_scores_file(path: Path) -> Scores:
    try:
        with np.load(path) as archive:
            if archive.zip.testzip() is None:  # otherwise, a record has the wrong CRC-32
                return Scores.from_arrays(archive)
    except Exception as error:  # zipfile, zlib and NumPy raise many types for a damaged archive
        raise WorkbenchError(f"{path} is damaged: {error}") from error
    raise WorkbenchError(f"{path} is damaged: its checksum does not match.")
