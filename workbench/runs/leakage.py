"""Detection of images that are both trained on and evaluated on."""

from collections.abc import Callable, Collection

import numpy as np

from workbench.common.errors import format_list
from workbench.common.ragged import Array
from workbench.data.dataset import Dataset
from workbench.data.duplicates import find_duplicates, find_split_duplicates
from workbench.data.graphs import SceneGraphs
from workbench.data.signatures import ImageSignatures, get_file_sizes
from workbench.runs.caveats import TRAINED_IMAGES, require_allowed
from workbench.runs.storage.training_statistics import TrainingStatistics, hash_images

# Version 0.2.0 kept the few duplicates of an official split in training. Its runs still score on
# their own data, with a caveat, up to this fraction of the scored images.
MAX_LEGACY_OVERLAP = 0.01


def find_leaking_images(train: SceneGraphs, dataset: Dataset) -> dict[str, Array]:
    """Find the images of `train` that are also in the validation or test split of `dataset`.

    Returns:
        A boolean mask over `train` for each of "val" and "test".
    """
    splits = {
        name: dataset.stored.get(name) or dataset.used_splits[name] for name in ("val", "test")
    }
    file_sizes = np.concatenate([get_file_sizes(graphs) for graphs in splits.values()])
    signatures = ImageSignatures.from_graphs(train, dataset.vocabulary, file_sizes)
    masks = {name: np.zeros(len(train), bool) for name in splits}
    remaining = np.arange(len(train))
    # A removal changes which boxes count as templates. Repeating the search until it finds
    # nothing guarantees that `check_trained_images` accepts both splits afterwards.
    while len(remaining):
        reference = signatures[remaining]
        for name, graphs in splits.items():
            masks[name][remaining] = find_duplicates(graphs, dataset.vocabulary, reference)[1]
        remaining = np.flatnonzero(~(masks["val"] | masks["test"]))
        if len(remaining) == len(reference):
            break
    return masks


def check_trained_images(
    statistics: TrainingStatistics | None,
    graphs: SceneGraphs,
    dataset: Dataset,
    split: str,
    allowed: Collection[str],
    load_training_data: Callable[[], Dataset | None] = lambda: None,
) -> list[str]:
    """Return the caveats for scoring a model on `graphs`.

    Args:
        statistics: What the model was trained on; None if that is unknown.
        graphs: The scored images.
        dataset: The dataset that `graphs` is from.
        split: The name of their split. Naming "train" allows training images.
        allowed: The conditions that the user allows.
        load_training_data: Returns the data that the model was trained on, if it is available.
            Called only for a run that stores hashes without signatures.

    Raises:
        WorkbenchError: If the model was trained on any of the images, and that is not allowed.
    """
    if statistics is None:
        return []
    is_trained = np.zeros(len(graphs), bool)
    if statistics.signatures:
        is_trained = find_duplicates(graphs, dataset.vocabulary, statistics.signatures)[0]
    is_tolerated = False
    if len(hashes := statistics.unsigned_images):
        reference = _recover_signatures(hashes, load_training_data() or dataset, graphs)
        is_legacy = find_duplicates(graphs, dataset.vocabulary, reference)[0]
        train = dataset.stored.get("train", SceneGraphs.create_empty())
        is_tolerated = not is_trained.any() and bool(
            is_legacy.mean() <= MAX_LEGACY_OVERLAP and np.isin(hashes, hash_images(train)).all()
        )
        is_trained |= is_legacy
    if not is_trained.any():
        return []
    caveat = (
        f"The model was trained on {is_trained.sum():,} of the {len(graphs):,} images of the "
        f"{split} split of {dataset.title}: {format_list(graphs.ids[is_trained], 5)}."
    )
    if is_tolerated or split == "train":
        return [caveat]
    hint = "Score it on images outside its train split, or train a new run on this data."
    return [require_allowed(TRAINED_IMAGES, caveat, allowed, hint)]


def check_validation_overlap(test: SceneGraphs, dataset: Dataset) -> list[str]:
    """Return a caveat if images of `test` are also validation images of `dataset`."""
    splits = {"test": test, "val": dataset.used_splits["val"]}
    if not (ids := find_split_duplicates(splits, dataset.vocabulary).get(("test", "val"))):
        return []
    return [
        f"{len(ids):,} of the {len(test):,} test images are also validation images, on which "
        f"weights and decisions are selected: {format_list(ids, 5)}."
    ]


def _recover_signatures(hashes: Array, dataset: Dataset, query: SceneGraphs) -> ImageSignatures:
    """Compute the signatures of the images of `dataset` that have one of these `hashes`."""
    graphs = SceneGraphs.concat(
        [split[np.isin(hash_images(split), hashes)] for split in dataset.stored.values()]
    )
    return ImageSignatures.from_graphs(graphs, dataset.vocabulary, get_file_sizes(query))
