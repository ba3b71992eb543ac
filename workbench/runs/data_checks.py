"""Opening the data that a run refers to, and detecting changes to it since training."""

from collections.abc import Collection
from pathlib import Path

from workbench.common.errors import WorkbenchError
from workbench.data.dataset import Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.load import load_dataset, read_dataset
from workbench.runs.caveats import CHANGED_DATA, MISSING_PHOTOS, require_allowed
from workbench.runs.image_selection import describe_missing_images, select_images_with_files
from workbench.runs.leakage import check_trained_images
from workbench.runs.storage.checkpoints import check_training
from workbench.runs.storage.metadata import (
    BaseMetadata,
    DataReference,
    DetectorMetadata,
    RunMetadata,
    fingerprint_image_files,
)
from workbench.runs.storage.training_statistics import TrainingStatistics


def open_training_data(
    reference: DataReference | None, run_path: Path, allowed: Collection[str]
) -> tuple[Dataset, list[str]]:
    """Read the data of the run at `run_path`.

    Returns:
        The dataset, and a caveat if its annotations have changed.

    Raises:
        WorkbenchError: If it is missing, or it has changed and `allowed` lacks "changed-data".
    """
    if reference is None:
        raise WorkbenchError(
            f"{run_path} names no dataset. Give one with --data, or data= in Python."
        )
    if (dataset := _read_reference(reference)) is None:
        raise WorkbenchError(
            f"{reference.name}, the data of {run_path}, is no longer at its path. Give it with "
            "--data, or data= in Python."
        )
    if dataset.compute_fingerprint() == reference.fingerprint:
        return dataset, []
    hint = f"Restore {reference.path}, or train a new run on it."
    return dataset, [require_allowed(CHANGED_DATA, _describe_change(reference), allowed, hint)]


def check_given_data(reference: DataReference | None, dataset: Dataset) -> list[str]:
    """Return a caveat if the user named the run's own data, and that has changed on disk."""
    if reference is None or reference.path != str(dataset.path):
        return []
    # The caller may have remapped the labels of `dataset`, or read it with other options.
    if dataset.compute_fingerprint() == reference.fingerprint or find_training_data(reference):
        return []
    return [_describe_change(reference)]


def find_training_data(reference: DataReference | None) -> Dataset | None:
    """Return the referenced data, or None if it is missing, unreadable or changed."""
    try:
        dataset = _read_reference(reference) if reference else None
    except WorkbenchError:
        return None
    is_unchanged = reference and dataset and dataset.compute_fingerprint() == reference.fingerprint
    return dataset if is_unchanged else None


def check_missing_images(
    metadata: BaseMetadata, dataset: Dataset, split: str, unrelated: bool, allowed: Collection[str]
) -> list[str]:
    """Return a caveat if images of `dataset.split(split, unrelated)` have no file.

    Raises:
        WorkbenchError: If a file is missing, and `allowed` lacks "missing-photos".
    """
    if not (caveat := describe_missing_images(dataset, split, dataset.split(split, unrelated))):
        return []
    # Version 0.2.0 skipped such images silently. With the same files, its runs score as before.
    is_legacy = metadata.excluded_images and metadata.excluded_images.is_legacy
    if not (
        is_legacy and metadata.data and dataset.matches_image_fingerprint(metadata.data.with_photos)
    ):
        require_allowed(MISSING_PHOTOS, caveat, allowed, "Give their directory with --images.")
    return [f"{caveat} They are left out."]


def check_image_content(metadata: BaseMetadata, dataset: Dataset, split: str) -> list[str]:
    """Return a caveat if the image files of a split of the training data have been edited."""
    stored = metadata.data.photo_fingerprints.get(split) if metadata.data else None
    if stored is None or stored == fingerprint_image_files(dataset.used_splits[split]):
        return []
    return [f"The images of the {split} split of {dataset.title} have changed since training."]


def select_detector_images(
    path: Path,
    metadata: RunMetadata | DetectorMetadata,
    statistics: TrainingStatistics | None,
    dataset: Dataset,
    split: str,
    allowed: Collection[str],
) -> tuple[SceneGraphs, list[str]]:
    """Return the images of `split` that the detector at `path` is scored on, and the caveats.

    Raises:
        WorkbenchError: If a caveat's condition is not in `allowed`.
    """
    if metadata.settings.skip_missing_photos:
        allowed = {*allowed, MISSING_PHOTOS}
    graphs = select_images_with_files(dataset, split, unrelated=True, skip_missing=True)
    graphs = graphs[graphs.box_counts > 0]
    return graphs, [
        *check_training(path, metadata, allowed),
        *check_given_data(metadata.data, dataset),
        *dataset.warnings,
        *check_missing_images(metadata, dataset, split, True, allowed),
        *check_trained_images(statistics, graphs, dataset, split.lower(), allowed),
    ]


def _read_reference(reference: DataReference) -> Dataset | None:
    if reference.path is None:
        demo = load_dataset("demo")
        return demo if reference.fingerprint == demo.compute_fingerprint() else None
    if not Path(reference.path).exists():
        return None
    return read_dataset(reference.path, reference.images, reference.options)


def _describe_change(reference: DataReference) -> str:
    return f"The dataset {reference.name} has changed since the run was trained."
