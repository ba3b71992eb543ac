"""The tuned decisions of a model, stored so that they can be used without the data."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from workbench.common.cache import CacheDirectory
from workbench.common.errors import WorkbenchError
from workbench.common.files import get_cache_root, read_json, write_json
from workbench.common.fingerprints import compute_fingerprint
from workbench.decision.decision import Decision
from workbench.runs.caveats import MIN_TUNING_IMAGES
from workbench.runs.storage.checkpoints import get_writable_directory
from workbench.runs.storage.metadata import TUNING_DIRECTORY


@dataclass(frozen=True)
class TunedDecision:
    """A decision, and what it was tuned on.

    Attributes:
        decision: The decision with the best validation F@100.
        dataset: The title of the dataset.
        data_fingerprint: Identifies the validation images and the search space.
        image_count: The number of validation images.
        is_training_data: Whether the model was trained on this dataset.
        warnings: The caveats of the validation scores.
    """

    decision: Decision
    dataset: str
    data_fingerprint: str
    image_count: int
    is_training_data: bool
    warnings: Sequence[str]

    def list_caveats(self, split: str) -> list[str]:
        """Return the caveats of this decision's scores on `split`."""
        caveats = [*self.warnings]
        if split == "val":
            caveats.append("The decision was tuned on the validation split that it is scored on.")
        if self.image_count < MIN_TUNING_IMAGES:
            caveats.append(f"The decision was tuned on only {self.image_count} validation images.")
        return caveats


class TunedDecisionStore:
    """Stores one JSON file per `key` and data fingerprint, in the run or else in the cache.

    Args:
        checkpoint_path: The run directory or checkpoint file.
        key: Identifies the weights, the settings and the effects that tuning chose among.
    """

    def __init__(self, checkpoint_path: Path, key: str) -> None:
        self.key = key
        self._checkpoint_path = checkpoint_path
        self._output_cache = _open_cache(get_writable_directory(checkpoint_path))
        self._caches = [_open_cache(root) for root in (checkpoint_path, get_cache_root())]

    def write_decision(self, tuned: TunedDecision) -> None:
        """Store `tuned` under its data fingerprint."""
        content = asdict(tuned)
        with self._output_cache.write_entry(f"{self.key}-{tuned.data_fingerprint}") as path:
            write_json(path, content | {"checksum": compute_fingerprint(content)})

    def find_decision(self, data_fingerprint: str) -> TunedDecision | None:
        """Return the decision for this data, or None if it is absent or damaged."""
        for cache in self._caches:
            if tuned := cache.read_entry(f"{self.key}-{data_fingerprint}", _read_decision):
                return tuned
        return None

    def read_default_decision(self, data_error: WorkbenchError) -> TunedDecision:
        """Return the decision for the model's training data, or else the most recent one.

        Args:
            data_error: Why the validation data is unavailable, for the error message.

        Raises:
            WorkbenchError: If no decision is stored, or a file is damaged.
        """
        paths = [
            cache.get_path(key)
            for cache in self._caches
            for key in cache.list_keys(f"{self.key}-*")
        ]
        if not paths:
            raise WorkbenchError(
                f"--tuned needs validation data, since {self._checkpoint_path} has no stored "
                "decision for this task and effect. `evaluate --tuned --data DATA` stores one. "
                f"{data_error}"
            )
        paths.sort(key=lambda path: -path.stat().st_mtime)
        return max(map(_read_decision, paths), key=lambda tuned: tuned.is_training_data)


def _open_cache(root_directory: Path) -> CacheDirectory:
    return CacheDirectory(root_directory / TUNING_DIRECTORY, ".json")


def _read_decision(path: Path) -> TunedDecision:
    content = read_json(path, dict[str, Any])
    if content.pop("checksum", None) != compute_fingerprint(content):
        raise WorkbenchError(f"{path} is damaged: its checksum does not match. Tune again.")
    content["decision"] = Decision(**content["decision"])
    return TunedDecision(**content)
