"""Construction of prediction sources from the arguments of `Analysis`."""

from collections.abc import Sequence

import numpy as np

from workbench.common.errors import WorkbenchError
from workbench.common.files import PathLike
from workbench.data.dataset import Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.load import DataLike, load_dataset
from workbench.runs.inference import ImageInference, ImagePaths, open_images
from workbench.runs.run import Run
from workbench.runs.user_boxes import BoxesLike
from workbench.views.sources.base import PredictionSource
from workbench.views.sources.files import FileSource, StoredPredictions, read_stored_predictions
from workbench.views.sources.runs import ImageSource, SplitSource

SourceLike = Run | StoredPredictions


def open_sources(
    inputs: Sequence[SourceLike],
    split: str,
    budget_bytes: int,
    data: DataLike | None = None,
    image_paths: ImagePaths | None = None,
    boxes: BoxesLike | None = None,
    categories: PathLike | None = None,
) -> Sequence[PredictionSource]:
    """Open a source for each of `inputs`, restricted to the images that all of them have.

    The other parameters are those of `Analysis`, where `image_paths` is `photos`.
    """
    runs = [item for item in inputs if isinstance(item, Run)]
    stored_predictions = [item for item in inputs if not isinstance(item, Run)]
    if data is not None and (runs or image_paths is not None):
        raise WorkbenchError(
            "data= cannot be combined with a run or with photos=. A run takes its own, as in "
            "wb.Run(path, data), and predictions beside it are scored on that."
        )
    if boxes is not None and (not runs or image_paths is None):
        raise WorkbenchError("boxes= requires both a run and photos=.")
    dataset = None if data is None else load_dataset(data)
    if runs and image_paths is None:
        dataset = _get_common_dataset(runs)
    vocabulary = None
    if dataset:
        vocabulary = dataset.vocabulary
    elif runs:
        vocabulary = runs[0].vocabulary

    # Stored predictions are opened first: they may be invalid, and inference may take long.
    images = open_images(image_paths) if stored_predictions and image_paths is not None else None
    file_sources = [
        FileSource(read_stored_predictions(item, vocabulary), dataset, split, images)
        for item in stored_predictions
    ]
    if len({source.label for source in file_sources}) < len(file_sources):
        for number, source in enumerate(file_sources, 1):
            source.label = f"{source.label} {number}"
    run_sources: list[PredictionSource] = []
    for run, label in zip(runs, _create_run_labels(runs), strict=True):
        if image_paths is None:
            run_sources.append(SplitSource(run, label, split, budget_bytes))
        else:
            inference = ImageInference(run, image_paths, boxes, categories)
            run_sources.append(ImageSource(inference, label))
    sources = [
        run_sources.pop(0) if isinstance(item, Run) else file_sources.pop(0) for item in inputs
    ]
    _align_sources(sources)
    return sources


def _get_common_dataset(runs: Sequence[Run]) -> Dataset:
    for run in runs:
        if run.dataset.compute_fingerprint() != runs[0].dataset.compute_fingerprint():
            raise WorkbenchError(
                f"{run.path.name} and {runs[0].path.name} differ in their data or vocabulary, "
                "so they cannot be compared. Explore each alone, or open both with the same data=."
            )
    return runs[0].dataset


def _align_sources(sources: Sequence[PredictionSource]) -> None:
    """Restrict the first source's images, and every source's targets, to the common ones."""
    first = sources[0]
    for source in sources:
        if source.vocabulary != first.vocabulary:
            raise WorkbenchError(
                f"{first.label!r} and {source.label!r} differ in their vocabulary. Explore each "
                "alone."
            )
    images = _intersect_images([source.images for source in sources])
    targets = _intersect_images([source.targets for source in sources])
    if not len(images) or (len(first.targets) and not len(targets)):
        raise WorkbenchError(
            "The runs or predictions have no stored image in common. Explore each alone."
        )
    warnings = []
    if any(source.is_sampled for source in sources):
        warnings.append(
            f"The scores are of a seeded sample of the split's {len(images):,} images, whose "
            "evidence does not fit the budget; the evaluate command scores them all."
        )
    max_image_count = max(len(source.images) for source in sources)
    if len(targets) and len(images) < max_image_count:
        warnings.append(
            f"Only {len(images):,} of {max_image_count:,} images are usable by every run, and the "
            "others are not scored."
        )
    for source in sources:
        source.targets = targets
        source.warnings = warnings
    first.images = images


def _intersect_images(image_sets: Sequence[SceneGraphs]) -> SceneGraphs:
    common, *others = image_sets
    for other in others:
        is_common = [image_id in other.index_by_id for image_id in common.ids]
        common = common[np.array(is_common, bool)]
    return common


def _create_run_labels(runs: Sequence[Run]) -> list[str]:
    """Label each run with its model and loss, and with any other setting that differs."""
    labels = [f"{run.model_name}, {run.settings.loss}" for run in runs]
    for name in "task", "features", "intervention", "seed":
        values = [getattr(run.settings, name) for run in runs]
        if len(set(values)) > 1:
            prefix = "seed " if name == "seed" else ""
            labels = [
                f"{label}, {prefix}{value}" for label, value in zip(labels, values, strict=True)
            ]
    if len(set(labels)) < len(labels):
        labels = [f"{number}. {run.path.name}" for number, run in enumerate(runs, 1)]
    return labels
