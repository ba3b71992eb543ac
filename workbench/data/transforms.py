"""Label transforms: the `DatasetTransform` base class, vocabulary truncation and flipping."""

import logging
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from workbench.common.errors import WorkbenchError
from workbench.common.files import get_cache_root
from workbench.common.ragged import Array
from workbench.common.settings import Settings
from workbench.data.constants import RECIPE_HINT
from workbench.data.dataset import Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import Vocabulary

if TYPE_CHECKING:  # reading data needs no torch
    import torch

MAX_OPEN_VOCABULARY_SIZE = 100_000_000  # classes² × predicates; stored runs rely on this value
# The vocabulary sizes of VG150.
DEFAULT_CLASS_COUNT = 150
DEFAULT_PREDICATE_COUNT = 50


class DatasetTransform:
    """The base class of the transforms that the setting `transforms` applies to training images.

    A transform runs once when training starts or resumes, before any count or prior is computed.
    Its result may depend only on its arguments and on `settings.seed`, which seeds torch.

    Args:
        settings: The run's settings.
        device: The device that the run trains on.
    """

    def __init__(self, settings: Settings, device: "torch.device") -> None:
        self.settings = settings
        self.device = device

    @property
    def cache_directory(self) -> Path:
        """A directory for results that runs can share, such as the `root` of `train_once`."""
        return get_cache_root() / "transforms"

    def transform_graphs(self, graphs: SceneGraphs, vocabulary: Vocabulary) -> SceneGraphs:
        """Return the images to train on. Images, boxes and relations may be added or removed.

        Args:
            graphs: A copy of the training images, without the validation images.
            vocabulary: The names of their labels, which the result must also use.
        """
        raise NotImplementedError


def truncate_vocabulary(
    dataset: Dataset, max_classes: int | None, max_predicates: int | None, is_open: bool
) -> Dataset:
    """Keep the most frequent classes and predicates, and drop the other boxes and relations.

    Args:
        dataset: The data. Frequencies are counted over all of its splits.
        max_classes: The number of classes to keep, excluding the background; None for all.
        max_predicates: The number of predicates to keep, likewise. They are counted over the
            relations between the kept classes.
        is_open: Whether the format has an open vocabulary. If that exceeds
            `MAX_OPEN_VOCABULARY_SIZE`, a limit of None defaults to VG150's, with a warning.

    Raises:
        WorkbenchError: If no relation remains.
    """
    class_count = len(dataset.vocabulary.classes) - 1
    predicate_count = len(dataset.vocabulary.predicates) - 1
    class_limit = min(max_classes or class_count, class_count)
    predicate_limit = min(max_predicates or predicate_count, predicate_count)
    is_too_large = (class_limit + 1) ** 2 * (predicate_limit + 1) > MAX_OPEN_VOCABULARY_SIZE
    uses_default_limits = is_open and is_too_large and not (max_classes and max_predicates)
    if uses_default_limits:
        class_limit = max_classes or DEFAULT_CLASS_COUNT
        predicate_limit = max_predicates or DEFAULT_PREDICATE_COUNT
    if class_limit == class_count and predicate_limit == predicate_count:
        return dataset

    all_graphs = SceneGraphs.concat(list(dataset.stored.values()))
    class_mask = _select_most_frequent(all_graphs.labels, class_count, class_limit)
    pair_labels = all_graphs.triplets[:, :2]
    has_kept_classes = class_mask[pair_labels].all(1)
    if not has_kept_classes.any():
        raise WorkbenchError(
            f"No relation is between its {class_limit:,} most frequent classes. "
            "Raise --max-classes."
        )
    predicates = all_graphs.relations[has_kept_classes, 2]
    predicate_mask = _select_most_frequent(predicates, predicate_count, predicate_limit)
    vocabulary = Vocabulary(
        tuple(compress(dataset.vocabulary.classes, class_mask)),
        tuple(compress(dataset.vocabulary.predicates, predicate_mask)),
    )
    stored = {
        split: _filter_labels(graphs, class_mask, predicate_mask)
        for split, graphs in dataset.stored.items()
    }

    box_count = len(all_graphs.boxes)
    relation_count = len(all_graphs.relations)
    dropped_boxes = box_count - sum(len(graphs.boxes) for graphs in stored.values())
    dropped_relations = relation_count - sum(len(graphs.relations) for graphs in stored.values())
    note = (
        f"The vocabulary was cut to the most frequent {class_mask.sum() - 1:,} of {class_count:,} "
        f"classes and {predicate_mask.sum() - 1:,} of {predicate_count:,} predicates, which "
        f"dropped {dropped_boxes:,} of {box_count:,} boxes and {dropped_relations:,} of "
        f"{relation_count:,} relations. --max-classes and --max-predicates set the limits."
    )
    dataset = replace(dataset, vocabulary=vocabulary, stored=stored)
    if not uses_default_limits:
        return dataset.add_note(note)
    logging.getLogger("workbench").warning("%s %s", note, RECIPE_HINT)
    return dataset.add_warning(note)


def _select_most_frequent(labels: Array, name_count: int, limit: int) -> Array:
    """Return a (name_count + 1,) mask of the background and the `limit` most frequent labels.

    Ties go to the lower index. If any name is dropped, so are all that never occur.
    """
    counts = np.bincount(labels, minlength=name_count + 1)[1:]
    order = np.argsort(-counts, kind="stable")
    mask = np.zeros(name_count, bool)
    mask[order[:limit]] = True
    if limit < name_count:
        mask &= counts > 0
    return np.append(True, mask)


def _filter_labels(graphs: SceneGraphs, class_mask: Array, predicate_mask: Array) -> SceneGraphs:
    """Keep the boxes and relations whose labels are in the masks, and renumber the labels."""
    box_mask = class_mask[graphs.labels]
    pairs = graphs.relations[:, :2]
    relation_mask = box_mask[pairs].all(1) & predicate_mask[graphs.relations[:, 2]]
    relations = graphs.relations[relation_mask]
    new_box_rows = np.cumsum(box_mask) - 1
    relations[:, :2] = new_box_rows[relations[:, :2]]
    filtered = replace(
        graphs,
        box_counts=np.bincount(graphs.box_image_indices[box_mask], minlength=len(graphs)),
        boxes=graphs.boxes[box_mask],
        labels=graphs.labels[box_mask],
        scores=graphs.scores[box_mask],
        relations=relations,
    )
    return filtered.remap_labels(np.cumsum(class_mask) - 1, np.cumsum(predicate_mask) - 1)


class LabelFlip:
    """The label part of horizontal flip augmentation, which swaps "left" and "right" in names.

    The pixels and boxes are flipped separately, when the batch is built.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.class_map, self.predicate_map = vocabulary.compute_flip_maps()

    def __call__(self, graphs: SceneGraphs, is_selected: Array) -> tuple[SceneGraphs, Array]:
        """Relabel the selected images whose flipped labels are all in the vocabulary.

        Args:
            graphs: B images.
            is_selected: (B,) bool, the images to flip.

        Returns:
            The relabeled graphs, and the (B,) bool mask of the images that were relabeled.
        """
        box_images = graphs.box_image_indices
        relation_images = graphs.relation_image_indices
        predicates = graphs.relations[:, 2]
        flipped_labels = self.class_map[graphs.labels]
        flipped_predicates = self.predicate_map[predicates]
        is_flipped = is_selected.copy()
        is_flipped[box_images[flipped_labels < 0]] = False
        is_flipped[relation_images[flipped_predicates < 0]] = False
        labels = np.where(is_flipped[box_images], flipped_labels, graphs.labels)
        predicates = np.where(is_flipped[relation_images], flipped_predicates, predicates)
        relations = np.column_stack([graphs.relations[:, :2], predicates])
        return replace(graphs, labels=labels, relations=relations), is_flipped
