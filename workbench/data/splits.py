"""Assignment of a deterministic test split to data that has none."""

from dataclasses import replace

import numpy as np

from workbench.common.errors import WorkbenchError
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.ragged import Array
from workbench.data.dataset import Dataset
from workbench.data.graphs import SceneGraphs

DEFAULT_TEST_FRACTION = 0.2


def assign_test_split(dataset: Dataset, test_fraction: float | None) -> Dataset:
    """Return `dataset` with a test split, and a note if one was assigned.

    Args:
        dataset: The data as it was read.
        test_fraction: The fraction of the training images, or of the only split, to test on. If
            None, an existing test split is kept; else the validation split becomes the test
            split; else `DEFAULT_TEST_FRACTION` applies.

    Raises:
        WorkbenchError: If `test_fraction` is given for data with a test split and another split.
    """
    stored = dataset.stored
    has_several_splits = len(stored) > 1
    if "test" in stored and has_several_splits:
        if test_fraction is not None:
            raise WorkbenchError(f"{dataset.name} has its own test split. Leave out --test-share.")
        return dataset
    if "test" in stored and test_fraction is None:
        return dataset.add_note(
            f"All images are the test split. To train, give --test-share {DEFAULT_TEST_FRACTION}."
        )
    if test_fraction is None and has_several_splits:
        splits = {"train": stored["train"], "test": stored["val"]}
        return _replace_splits(dataset, splits, source_split="val").add_warning(
            "The data has no test split, so its validation split is scored as one."
        )

    source_split = "train" if has_several_splits else next(iter(stored))
    graphs = stored[source_split]
    is_test = _select_test_images(
        graphs, DEFAULT_TEST_FRACTION if test_fraction is None else test_fraction
    )
    splits = {"train": graphs[~is_test]}
    if source_split != "val" and "val" in stored:
        splits["val"] = stored["val"]
    splits["test"] = graphs[is_test]
    non_empty_splits = {name: split for name, split in splits.items() if split}
    return _replace_splits(dataset, non_empty_splits, source_split).add_note(
        f"The files define no train/test split, so {is_test.sum():,} of "
        f"{len(graphs):,} images are the test split, fixed by a hash of their ids. "
        "--test-share sets the fraction."
    )


def _select_test_images(graphs: SceneGraphs, test_fraction: float) -> Array:
    """Return a (B,) mask of test images, stratified by whether an image has a relation."""
    is_test = np.zeros(len(graphs), bool)
    has_relations = graphs.relation_counts > 0
    for indices in np.flatnonzero(has_relations), np.flatnonzero(~has_relations):
        # The salt makes this order independent of the one that selects the validation images.
        sort_keys = [compute_fingerprint("test", image_id) for image_id in graphs.ids[indices]]
        shuffled_indices = indices[np.argsort(sort_keys)]
        min_count = int(test_fraction > 0 and len(indices) > 1)
        test_count = max(round(test_fraction * len(indices)), min_count)
        is_test[shuffled_indices[:test_count]] = True
    return is_test


def _replace_splits(dataset: Dataset, splits: dict[str, SceneGraphs], source_split: str) -> Dataset:
    """Replace the splits, and list the file names of `source_split` under "train" and "test"."""
    moved_names = {
        (new_split, image_id): file_name
        for (split, image_id), file_name in dataset.file_names.items()
        if split == source_split
        for new_split in ("train", "test")
    }
    return replace(dataset, stored=splits, file_names=moved_names | dataset.file_names)
