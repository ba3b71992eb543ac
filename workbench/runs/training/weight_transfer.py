"""Transfer of a model's weights to a model with other class and predicate names.

No module declares which of its axes are indexed by label. They are found by building the model
with one more class, and with one more predicate, and comparing the shapes.
"""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.ragged import Array
from workbench.common.weights import Weights
from workbench.data.vocabulary import Vocabulary, find_indices
from workbench.models.base import RelationModel
from workbench.runs.storage.build import build_model
from workbench.runs.storage.metadata import RunMetadata
from workbench.runs.storage.training_statistics import TrainingStatistics

LABEL_PAIRS = "label_pairs"  # the buffer that indexes the rows of a sparse table


class LabelMatch(NamedTuple):
    """The K classes or predicates that two vocabularies share, including the background.

    Attributes:
        old_indices: (K,) their indices in the checkpoint.
        new_indices: (K,) their indices in the new model.
        old_count: The checkpoint's number of labels.
        new_count: The new model's number of labels.
    """

    old_indices: Array
    new_indices: Array
    old_count: int
    new_count: int

    @classmethod
    def from_names(cls, old_names: tuple[str, ...], new_names: tuple[str, ...]) -> "LabelMatch":
        """Match names as datasets are matched to a model."""
        old_indices = find_indices(new_names, old_names)
        new_indices = np.flatnonzero(old_indices >= 0)
        return cls(old_indices[new_indices], new_indices, len(old_names), len(new_names))

    def map_to_new(self, old_indices: Array) -> Array:
        """Return the new index of each old one, or -1 if its name is not shared."""
        index_map = np.full(self.old_count, -1)
        index_map[self.old_indices] = self.new_indices
        return index_map[old_indices]

    def match_blocks(self, size: int, block_size: int) -> tuple[Array, Array]:
        """Match an axis of the new `size` that ends with `block_size` entries per label."""
        offset = size - block_size * self.new_count
        old, new = (
            (offset + indices[:, None] * block_size + np.arange(block_size)).ravel()
            for indices in (self.old_indices, self.new_indices)
        )
        return np.append(np.arange(offset), old), np.append(np.arange(offset), new)

    def match_pairs(self, old_keys: Tensor | None, new_keys: Tensor | None) -> tuple[Array, Array]:
        """Match the rows of two label pair tables, given their `label_pairs`; None if dense."""
        keys = np.arange(self.old_count**2) if old_keys is None else old_keys[:-1].numpy()
        subjects, objects = map(self.map_to_new, np.divmod(keys, self.old_count))
        old_rows = np.flatnonzero((subjects >= 0) & (objects >= 0))
        mapped_keys = subjects[old_rows] * self.new_count + objects[old_rows]
        if new_keys is None:
            return old_rows, mapped_keys
        _, matched, new_rows = np.intersect1d(mapped_keys, new_keys.numpy(), return_indices=True)
        return old_rows[matched], new_rows


class WeightTransfer:
    """Copies what a checkpoint has learned for the names that a new model also has.

    Args:
        old_vocabulary: The checkpoint's names.
        metadata: That of the new run.
    """

    def __init__(self, old_vocabulary: Vocabulary, metadata: RunMetadata) -> None:
        self.metadata = metadata
        self.classes = LabelMatch.from_names(old_vocabulary.classes, metadata.vocabulary.classes)
        self.predicates = LabelMatch.from_names(
            old_vocabulary.predicates, metadata.vocabulary.predicates
        )

    def map_statistics(self, statistics: TrainingStatistics) -> TrainingStatistics:
        """Return the statistics with the triplets whose three names are shared, in new indices."""
        pair_labels = self.classes.map_to_new(statistics.triplets[:, :2])
        predicates = self.predicates.map_to_new(statistics.triplets[:, 2])
        triplets = np.column_stack([pair_labels, predicates])
        return replace(statistics, triplets=triplets[(triplets >= 0).all(1)], counts=None)

    def copy_weights(self, weights: Weights, model: RelationModel, origin: object) -> None:
        """Overwrite the entries of an initialized host `model` that `weights` also has.

        Raises:
            WorkbenchError: If the checkpoint `origin` does not fit the model's architecture.
        """
        shapes = [self._probe_shapes(*extra) for extra in ((0, 0), (1, 0), (0, 1))]
        state = model.state_dict()
        skipped_names = []
        for name, target in state.items():
            if name.endswith(LABEL_PAIRS) or (
                self.metadata.settings.model == "freq" and name.startswith("prior.")
            ):
                continue  # these are counted on the new data
            if name not in weights or weights[name].ndim != target.ndim:
                raise WorkbenchError(f"{origin} has no weights that fit {name}.")
            source = weights[name]
            keys_name = f"{name.rpartition('.')[0]}.{LABEL_PAIRS}"
            label_pairs = weights.get(keys_name), state.get(keys_name)
            axis_sizes = zip(*(probe[name] for probe in shapes), strict=True)
            try:
                matches = [self._match_axis(name, sizes, label_pairs) for sizes in axis_sizes]
            except LookupError:
                skipped_names.append(name)
                continue
            if not _copy_entries(source, target, matches):
                raise WorkbenchError(
                    f"{origin} has the shape {tuple(source.shape)} for {name}, which does not fit "
                    f"the model's {tuple(target.shape)}."
                )
        if skipped_names:
            logging.getLogger("workbench").warning(
                "These weights depend on the vocabulary in an unknown layout, and are initialized "
                "anew: %s.",
                format_list(skipped_names),
            )

    def _probe_shapes(self, extra_classes: int, extra_predicates: int) -> dict[str, torch.Size]:
        vocabulary = self.metadata.vocabulary
        vocabulary = Vocabulary(
            vocabulary.classes + ("extra class",) * extra_classes,
            vocabulary.predicates + ("extra predicate",) * extra_predicates,
        )
        metadata = self.metadata.model_copy(update={"vocabulary": vocabulary})
        # A registered module's constructor may need real tensors.
        device = "cpu" if metadata.settings.has_registered_modules else "meta"
        with torch.device(device), torch.random.fork_rng([]):
            model = build_model(metadata, torch.device("cpu"))
        return {name: tensor.shape for name, tensor in model.state_dict().items()}

    def _match_axis(
        self, name: str, sizes: tuple[int, ...], label_pairs: tuple[Tensor | None, Tensor | None]
    ) -> tuple[Array, Array] | None:
        """Return the matching old and new indices of one axis; None if no label indexes it.

        Args:
            name: The tensor's key in the state dict.
            sizes: The size of the axis in the new model, with one more class, and with one more
                predicate.
            label_pairs: The `label_pairs` of the tensor's module, in the old and the new model.

        Raises:
            LookupError: If the layout of the axis is unknown.
        """
        size = sizes[0]
        per_class, per_predicate = sizes[1] - size, sizes[2] - size
        if not per_class and not per_predicate:
            return None
        class_count = self.classes.new_count
        if sizes == (class_count**2, (class_count + 1) ** 2, size):
            return self.classes.match_pairs(*label_pairs)
        labels = self.classes if per_class else self.predicates
        block_size = per_class or per_predicate
        # In built-in modules, entries without a label precede those with one.
        is_registered = self.metadata.settings.has_registered_modules and name.startswith(
            self._list_registered_prefixes()
        )
        is_known = (size, block_size) == (labels.new_count, 1) or not is_registered
        if not is_known or (per_class and per_predicate):
            raise LookupError(name)
        return labels.match_blocks(size, block_size)

    def _list_registered_prefixes(self) -> tuple[str, ...]:
        kinds = {code.kind for code in self.metadata.settings.own}
        prefixes = {"head": "head.", "features": "source."}
        return tuple(prefix for kind, prefix in prefixes.items() if kind in kinds)


def _copy_entries(
    source: Tensor, target: Tensor, matches: list[tuple[Array, Array] | None]
) -> bool:
    """Copy the matching entries, and return whether the unmatched axes have equal sizes."""
    if any(
        match is None and source.shape[axis] != target.shape[axis]
        for axis, match in enumerate(matches)
    ):
        return False
    if not any(matches):
        target.copy_(source)
        return True
    index_pairs = [
        match or (np.arange(size),) * 2 for match, size in zip(matches, target.shape, strict=True)
    ]
    old_grid, new_grid = (
        torch.meshgrid(*map(torch.from_numpy, indices), indexing="ij")
        for indices in zip(*index_pairs, strict=True)
    )
    target[new_grid] = source[old_grid].to(target.dtype)
    return True
