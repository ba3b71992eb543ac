"""The dataset of an opened run, and the checks of its splits against the run's training."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from workbench.common.errors import WorkbenchError
from workbench.common.ragged import Array
from workbench.data.dataset import Dataset
from workbench.data.graphs import SceneGraphs
from workbench.runs.data_checks import (
    check_given_data,
    check_image_content,
    check_missing_images,
    find_training_data,
    open_training_data,
)
from workbench.runs.image_selection import requires_image_files, select_images_with_files
from workbench.runs.leakage import check_trained_images, check_validation_overlap
from workbench.runs.storage.metadata import RunMetadata
from workbench.runs.storage.training_statistics import TrainingStatistics


@dataclass(frozen=True)
class RunData:
    """The data that a run is applied to. Its files are read on first use.

    Attributes:
        run_path: The run directory or checkpoint file, for error messages.
        metadata: The run's metadata, with the settings that it was opened with.
        statistics: What the model was trained on; None for an SGB checkpoint.
        given_dataset: The caller's dataset. None selects the one that `metadata` refers to.
        allowed_conditions: The conditions that give a caveat instead of an error.
    """

    run_path: Path
    metadata: RunMetadata
    statistics: TrainingStatistics | None
    given_dataset: Dataset | None
    allowed_conditions: Collection[str]

    @cached_property
    def _source(self) -> tuple[Dataset, list[str]]:
        """The dataset with its own label indices, and caveats about changes since training."""
        if self.given_dataset:
            return self.given_dataset, check_given_data(self.metadata.data, self.given_dataset)
        return open_training_data(self.metadata.data, self.run_path, self.allowed_conditions)

    @cached_property
    def is_training_data(self) -> bool:
        """Whether the dataset has exactly the annotations that the run was trained with."""
        reference = self.metadata.data
        return bool(reference and reference.fingerprint == self._source[0].compute_fingerprint())

    @cached_property
    def dataset(self) -> Dataset:
        """The dataset, with the model's label indices and the run's validation images."""
        dataset, _ = self._source
        validation_ids = self.metadata.data.validation_ids if self.metadata.data else ()
        train = dataset.stored.get("train")
        if train and any(train.find_index(image_id) is not None for image_id in validation_ids):
            dataset = replace(dataset, validation_ids=validation_ids)
        return dataset.remap_labels(self.metadata.vocabulary)

    @property
    def has_stored_counts(self) -> bool:
        """Whether the checkpoint stores the predicate counts of its training."""
        return self.statistics is not None and self.statistics.counts is not None

    def count_predicates(self) -> Array | None:
        """Return the (R,) training count of each predicate, or None if it is unavailable.

        SGB checkpoints and runs of format 1 store no counts, so the train split is counted.
        """
        if self.statistics and self.has_stored_counts:
            return self.statistics.counts
        with suppress(WorkbenchError):  # only `Decision.tau` requires them, and it reports that
            train = self.dataset.split("train")
            if self.statistics:
                train = train[self.statistics.contains_images(train)]
            if len(train):
                predicate_count = len(self.metadata.vocabulary.predicates)
                return np.bincount(train.relations[:, 2], minlength=predicate_count)
        return None

    def select_images(self, split: str, unrelated: bool) -> SceneGraphs:
        """Return the images of `Dataset.split` that the model can process."""
        graphs = self.dataset.split(split, unrelated)
        if not requires_image_files(self.metadata.settings):
            return graphs
        if graphs.has_image.any():
            source, _ = self._source
            check_missing_images(self.metadata, source, split, unrelated, self.allowed_conditions)
        return select_images_with_files(self.dataset, split, unrelated, skip_missing=True)

    def check_images(self, split: str, unrelated: bool, allowed: Collection[str]) -> list[str]:
        """Return the caveats about the images of `select_images(split, unrelated)`.

        Raises:
            WorkbenchError: If the condition of a caveat is not in `allowed`.
        """
        graphs = self.select_images(split, unrelated)
        source, change_caveats = self._source
        caveats = [*change_caveats, *source.warnings]
        if requires_image_files(self.metadata.settings):
            missing_caveats = check_missing_images(self.metadata, source, split, unrelated, allowed)
            caveats += missing_caveats
            if self.is_training_data and not missing_caveats:
                caveats += check_image_content(self.metadata, self.dataset, split)
        if split == "test" and self.is_training_data and not self.metadata.imported:
            caveats += check_validation_overlap(graphs, self.dataset)
        return caveats + check_trained_images(
            self.statistics, graphs, self.dataset, split, allowed, self._load_training_data
        )

    def _load_training_data(self) -> Dataset | None:
        return self.dataset if self.is_training_data else find_training_data(self.metadata.data)
