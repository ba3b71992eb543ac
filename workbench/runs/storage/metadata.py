"""The file names of a run, and run.json, which describes its model, data and status."""

import operator
import os
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from workbench.common.errors import WorkbenchError
from workbench.common.files import read_json, write_json
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.settings import UNREGULARIZED_SETTINGS, DetectorSettings, Settings
from workbench.data.dataset import Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import Vocabulary
from workbench.detection.config import DetectorShape

RUN_FORMAT = 3
METADATA_FILENAME = "run.json"
WEIGHTS_FILENAME = "weights.safetensors"
CHECKPOINT_FILENAME = "checkpoint.pt"
LOG_FILENAME = "log.jsonl"
METRICS_FILENAME = "metrics.json"
TRAINING_FILENAMES = CHECKPOINT_FILENAME, LOG_FILENAME, METRICS_FILENAME
RUN_FILENAMES = METADATA_FILENAME, WEIGHTS_FILENAME, *TRAINING_FILENAMES
EVIDENCE_DIRECTORY = "evidence"
SCORES_DIRECTORY = "scores"
RETRIEVAL_DIRECTORY = "retrieval"
TUNING_DIRECTORY = "tuning"
TENSORBOARD_DIRECTORY = "tensorboard"
# The fields of run.json that may hold a path, by section.
PATH_FIELDS = {
    "settings": ("backbone", "word_vectors", "detector", "open_vocabulary"),
    "data": ("path", "images"),
}


class DataReference(BaseModel):
    """The location and fingerprints of the dataset that a run was trained on."""

    name: str
    path: str | None  # None for data that was made in memory
    images: str | None
    fingerprint: str  # of the annotations
    with_photos: str  # changes too when an image is edited
    image_signatures: Literal["metadata", "content"] = "metadata"  # what `with_photos` hashes
    photo_fingerprints: dict[str, str] = {}  # of the content of the val and test images
    validation_ids: tuple[str, ...]
    options: dict[str, Any] = {}  # the keywords of `load_dataset`; format 1 has none

    @classmethod
    def from_dataset(cls, dataset: Dataset, hash_image_files: bool = True) -> Self:
        """Create a reference to `dataset`. Without `hash_image_files`, no image file is read."""
        splits = ("val", "test") if hash_image_files else ()
        return cls(
            name=dataset.title,
            path=str(dataset.path) if dataset.path else None,
            images=str(dataset.images) if dataset.images else None,
            fingerprint=dataset.compute_fingerprint(),
            with_photos=(
                dataset.compute_fingerprint(True)
                if hash_image_files
                else dataset.compute_legacy_fingerprint()
            ),
            image_signatures="content" if hash_image_files else "metadata",
            photo_fingerprints={
                name: fingerprint_image_files(dataset.used_splits[name]) for name in splits
            },
            validation_ids=dataset.held_out_ids,
            options=dataset.options,
        )


def fingerprint_image_files(graphs: SceneGraphs) -> str:
    """Hash the content of the image files of `graphs`."""
    return compute_fingerprint(graphs.image_signatures)


class ExcludedImages(BaseModel):
    """The images that were excluded from training."""

    duplicate_count: int = 0
    duplicate_ids: tuple[str, ...] = ()  # training images that are also in val or test
    missing_photo_count: int | None = None  # of train and val; formats 1 and 2 did not count

    @property
    def is_legacy(self) -> bool:
        """Whether the run began in format 1 or 2, which kept duplicates and recorded nothing."""
        return self.missing_photo_count is None


class BaseMetadata(BaseModel):
    """The fields of run.json that relation runs and detector runs share."""

    format: int = RUN_FORMAT
    status: Literal["running", "finished", "stopped"] = "running"
    reason: str = "Training is under way, or its process was killed."
    imported: bool = False  # read from an SGB checkpoint, and not trained here
    vocabulary: Vocabulary
    data: DataReference | None = None
    excluded_images: ExcludedImages | None = None  # None until the images have been selected
    model_revisions: dict[str, str] = {}  # commit or digest of each pretrained model, by setting
    warnings: list[str] = []  # caveats of the checkpoints that training started from

    def write(self, directory: Path) -> None:
        """Write run.json. Paths are stored relative to `directory`, with a leading "./"."""
        content = self.model_dump(mode="json")
        for section, name, value in _find_path_fields(content):
            if os.path.isabs(value):
                section[name] = "./" + Path(os.path.relpath(value, directory.resolve())).as_posix()
        write_json(directory / METADATA_FILENAME, content)


class RunMetadata(BaseMetadata):
    """The run.json of a relation model."""

    kind: Literal["relations"] = "relations"
    settings: Settings
    labels_boxes: bool = True  # whether it was trained to predict object labels
    init: str | None = None  # the checkpoint that was fine-tuned
    init_digest: str | None = None  # of that checkpoint's weights
    channels: int | None = None  # of the frozen backbone
    shape: DetectorShape | None = None  # with `paper` features
    # Of the training images after the setting `transforms`.
    transformed_fingerprint: str | None = Field(default=None, exclude_if=operator.not_)


class DetectorMetadata(BaseMetadata):
    """The run.json of a Faster R-CNN."""

    kind: Literal["detector"] = "detector"
    settings: DetectorSettings
    shape: DetectorShape


def read_metadata(directory: Path) -> RunMetadata | DetectorMetadata:
    """Read the run.json of `directory`, upgraded to the current format and with absolute paths.

    Raises:
        WorkbenchError: If the file is missing, damaged or of a newer format.
    """
    path = directory / METADATA_FILENAME
    if not path.is_file():
        raise WorkbenchError(f"{directory} is not a run: it has no {METADATA_FILENAME}.")
    content = read_json(path, dict[str, Any])
    if type(content.get("format")) is not int:
        raise WorkbenchError(f"{path} is damaged or not a run's: it has no format number.")
    if content["format"] not in range(1, RUN_FORMAT + 1):
        raise WorkbenchError(
            f"{directory} has run format {content['format']}, and this workbench reads formats "
            f"up to {RUN_FORMAT}. Upgrade the workbench."
        )
    metadata_class: type[RunMetadata | DetectorMetadata] = (
        DetectorMetadata if content.get("kind") == "detector" else RunMetadata
    )
    stored = read_json(path, metadata_class)
    content = stored.model_dump() | {"format": RUN_FORMAT}
    if stored.format == 1 and metadata_class is RunMetadata:  # these settings did not exist
        content["settings"] |= UNREGULARIZED_SETTINGS
    if stored.format < 3:
        content["excluded_images"] = ExcludedImages()
    for section, name, value in _find_path_fields(content):
        if value.startswith("./"):
            section[name] = os.path.normpath(directory.resolve() / value)
    return metadata_class(**content)


def resolve_setting_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings`, with each value that names an existing file or directory made absolute."""
    paths = {
        name: Path(settings[name]).expanduser()
        for name in PATH_FIELDS["settings"]
        if settings.get(name)
    }
    return settings | {
        name: str(path.resolve()) if path.exists() else str(settings[name])
        for name, path in paths.items()
    }


def _find_path_fields(content: dict[str, Any]) -> list[tuple[dict[str, Any], str, str]]:
    """Return the section, name and value of each non-empty path field of run.json."""
    sections = [(content[key] or {}, names) for key, names in PATH_FIELDS.items()]
    sections.append((content, ("init",)))
    return [
        (section, name, section[name])
        for section, names in sections
        for name in names
        if section.get(name)
    ]
