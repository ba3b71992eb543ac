"""Selection of the images of a split that a model can use."""

import logging

import numpy as np

from workbench.common.component_names import BUILTIN_NAMES
from workbench.common.errors import WorkbenchError, format_list
from workbench.common.registry import get_user_component
from workbench.common.settings import DetectorSettings, Settings
from workbench.data.dataset import Dataset
from workbench.data.graphs import SceneGraphs
from workbench.models.sampling import drop_self_relations
from workbench.runs.leakage import find_leaking_images
from workbench.runs.storage.metadata import DetectorMetadata, ExcludedImages, RunMetadata

log = logging.getLogger("workbench")


def requires_image_files(settings: Settings | DetectorSettings) -> bool:
    """Return whether a model with these settings reads pixels."""
    if isinstance(settings, DetectorSettings):
        return True
    if settings.task == "sgdet":
        return True
    if settings.qualify_name("features", settings.features) in BUILTIN_NAMES["features"]:
        return settings.features != "layout"
    return get_user_component("features", settings.features).reads_images


def has_image_files(dataset: Dataset) -> bool:
    """Return whether any image of `dataset` has pixel data."""
    return any(graphs.has_image.any() for graphs in dataset.stored.values())


def describe_missing_images(dataset: Dataset, split: str, graphs: SceneGraphs) -> str:
    """Return a sentence that counts the images of `graphs` without a file, or "" if none."""
    if not len(ids := graphs.ids[~graphs.has_image]):
        return ""
    total_count = sum(int((~stored.has_image).sum()) for stored in dataset.stored.values())
    total_note = f" ({total_count:,} in all splits)" if total_count > len(ids) else ""
    return (
        f"No image file was found for {len(ids):,} of the {len(graphs):,} images of the {split} "
        f"split of {dataset.title}{total_note}: {format_list(ids, 5)}."
    )


def select_images_with_files(
    dataset: Dataset, split: str, unrelated: bool = False, skip_missing: bool = False
) -> SceneGraphs:
    """Return `dataset.split(split, unrelated)`, whose images must all have a file.

    With `skip_missing`, images without a file are dropped instead.

    Raises:
        WorkbenchError: If a file is missing without `skip_missing`, or if all are missing.
    """
    graphs = dataset.split(split, unrelated)
    if not (description := describe_missing_images(dataset, split, graphs)):
        return graphs
    message = (
        f"{description} Give their directory with --images. PredCls can be trained without image "
        "files with --features layout."
    )
    has_image = graphs.has_image
    if has_image.any():
        if skip_missing:
            return graphs[has_image]
        message += " --set skip_missing_photos=true leaves these images out."
    raise WorkbenchError(message)


def select_usable_images(
    dataset: Dataset, split: str, settings: Settings, unrelated: bool = False
) -> SceneGraphs:
    """Return `dataset.split(split, unrelated)`, checked for image files if `settings` need them."""
    if not requires_image_files(settings):
        return dataset.split(split, unrelated)
    return select_images_with_files(dataset, split, unrelated, settings.skip_missing_photos)


def select_training_images(
    dataset: Dataset, metadata: RunMetadata | DetectorMetadata
) -> tuple[SceneGraphs, SceneGraphs]:
    """Return the training and validation images of a run, and record exclusions in `metadata`.

    Exclusions that `metadata` already has are applied again, so that a resumed run is exact.
    """
    is_detector = metadata.kind == "detector"
    excluded = metadata.excluded_images
    train, validation = dataset.split("train", is_detector), dataset.split("val")
    image_count = len(train) + len(validation)
    if requires_image_files(metadata.settings):
        is_legacy = excluded is not None and excluded.is_legacy
        skip_missing = metadata.settings.skip_missing_photos or is_legacy
        train = select_images_with_files(dataset, "train", is_detector, skip_missing)
        validation = select_images_with_files(dataset, "val", False, skip_missing)
    missing_count = image_count - len(train) - len(validation)
    train = (
        train[train.box_counts > 0]
        if is_detector
        else _select_images_with_relations(train, dataset)
    )
    if excluded is None:
        ids = find_leaking_ids(train, dataset)
        excluded = metadata.excluded_images = ExcludedImages(
            duplicate_count=len(ids), duplicate_ids=ids, missing_photo_count=missing_count
        )
    return exclude_images(train, excluded.duplicate_ids), validation


def find_leaking_ids(train: SceneGraphs, dataset: Dataset) -> tuple[str, ...]:
    """Return and log the ids of the images of `train` that are also validation or test images.

    Raises:
        WorkbenchError: If every image of `train` is among them.
    """
    masks = find_leaking_images(train, dataset)
    if not len(ids := train.ids[masks["val"] | masks["test"]]):
        return ()
    splits = " or ".join(name for name, mask in masks.items() if mask.any())
    overlap = (
        f"{len(ids):,} of the {len(train):,} images of the train split of {dataset.title} are "
        f"also in its {splits} split: {format_list(ids, 5)}."
    )
    if len(ids) == len(train):
        raise WorkbenchError(f"{overlap} None is left to train on. Separate the splits.")
    log.warning("%s Training leaves them out.", overlap)
    return tuple(ids)


def exclude_images(graphs: SceneGraphs, ids: tuple[str, ...]) -> SceneGraphs:
    """Return `graphs` without the images that have these `ids`."""
    if not ids:
        return graphs
    excluded_ids = set(ids)
    return graphs[np.array([image_id not in excluded_ids for image_id in graphs.ids], bool)]


def _select_images_with_relations(graphs: SceneGraphs, dataset: Dataset) -> SceneGraphs:
    if not len(relations := drop_self_relations(graphs)):
        raise WorkbenchError(f"{dataset.title} has no training relation between two boxes.")
    return graphs[graphs.count_pairs(relations) > 0]
