"""The frequency prior: the distribution of predicates given the subject and object classes.

A table has one row per label pair, and a pair's key is subject * class_count + object. A small
vocabulary has a dense table, indexed by key. A large one has a sparse table: `label_pairs` lists
the sorted keys of the pairs that have a training relation, and ends with class_count ** 2, the key
of a constant row that all other pairs share. Counting gives both layouts the same values.
"""

from collections.abc import Callable, Mapping
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from workbench.common import ragged
from workbench.common.boxes import compute_intersection_areas
from workbench.common.devices import autocast
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.features.base import PaddedGrid

MAX_DENSE_ENTRIES = 1 << 22  # 16 MB; 200 classes and 100 predicates fit
MAX_SOFT_LOOKUP_VALUES = 1 << 23  # pairs x sparse rows in one matrix product: 32 MB
IMAGES_PER_CHUNK = 2000  # whose pairs are enumerated at a time


@runtime_checkable
class LabelPairTable(Protocol):
    """A module that owns a table with one row per label pair, and its `label_pairs` buffer."""

    def allocate_table(self, label_pairs: Tensor | None) -> None:
        """Replace the table with zeros, in the layout that `label_pairs` describes."""


def select_label_pairs(train: SceneGraphs, class_count: int, predicate_count: int) -> Tensor | None:
    """Return the `label_pairs` of a new table, or None if the table is small enough to be dense."""
    if class_count**2 * predicate_count <= MAX_DENSE_ENTRIES:
        return None
    return _list_related_label_pairs(train, class_count)


def _list_related_label_pairs(train: SceneGraphs, class_count: int) -> Tensor:
    subjects, objects, _ = train.triplets.T
    return torch.from_numpy(np.union1d(subjects * class_count + objects, [class_count**2]))


def find_rows(label_pairs: Tensor | None, keys: Tensor) -> Tensor:
    """Return the table row of each key, without host synchronization."""
    if label_pairs is None:
        return keys
    rows = torch.searchsorted(label_pairs, keys)
    return rows.masked_fill(label_pairs[rows] != keys, len(label_pairs) - 1)


def create_placeholder_table(class_count: int, predicate_count: int) -> Tensor:
    """Return dense zeros. If the table is large, they are a view that `allocate_table` replaces."""
    zeros = torch.zeros(()).expand(class_count**2, predicate_count)
    return zeros.contiguous() if zeros.numel() <= MAX_DENSE_ENTRIES else zeros


def match_stored_layout(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Allocate each label pair table of a new `model` in the layout that `weights` has."""
    for name, module in model.named_modules():
        if isinstance(module, LabelPairTable):
            module.allocate_table(weights.get(f"{name}.label_pairs".removeprefix(".")))


def count_triplets(
    train: SceneGraphs, class_count: int, predicate_count: int, label_pairs: Tensor | None = None
) -> Array:
    """Count the predicates of each label pair as SGB does: on boxes that overlap.

    Returns:
        (rows, predicate_count) int32 counts, in the layout of the host tensor `label_pairs`.
    """
    row_count = class_count**2 if label_pairs is None else len(label_pairs)
    counts = np.zeros((row_count, predicate_count), np.int32)

    def find_label_rows(subjects: Array, objects: Array) -> Array:
        return find_rows(label_pairs, torch.from_numpy(subjects * class_count + objects)).numpy()

    subject_boxes, object_boxes = train.boxes[train.relations[:, :2].T]
    is_counted = compute_intersection_areas(subject_boxes, object_boxes) > 0
    subjects, objects, predicates = train.triplets[is_counted].T
    np.add.at(counts, (find_label_rows(subjects, objects), predicates), 1)

    counted_images = np.unique(train.relation_image_indices[is_counted])
    for image_indices in np.array_split(counted_images, len(train) // IMAGES_PER_CHUNK + 1):
        chunk = train[image_indices]
        subjects, objects = _select_background_pairs(chunk)
        rows = find_label_rows(chunk.labels[subjects], chunk.labels[objects])
        counts[:, 0] += np.bincount(rows, minlength=row_count)
    counts[:, 0] += 1
    return counts


def _select_background_pairs(graphs: SceneGraphs) -> tuple[Array, Array]:
    """Return the subject rows and the object rows of the pairs that count as background.

    They are an image's overlapping pairs, related or not, or all its pairs if none overlap.
    """
    subjects, objects = ragged.enumerate_ordered_pairs(graphs.box_counts).T
    is_overlapping = np.ones(len(subjects), bool)
    for axis in 0, 1:  # twice as fast as on whole boxes
        low, high = graphs.boxes[:, axis], graphs.boxes[:, 2 + axis]
        start = np.maximum(low[subjects], low[objects])
        end = np.minimum(high[subjects], high[objects])
        is_overlapping &= start < end
    image_indices = graphs.box_image_indices[subjects]
    overlap_counts = np.bincount(image_indices[is_overlapping], minlength=len(graphs))
    is_counted = is_overlapping | (overlap_counts[image_indices] == 0)
    return subjects[is_counted], objects[is_counted]


def compute_predicate_probabilities(
    train: SceneGraphs, class_count: int, predicate_count: int, label_pairs: Tensor | None
) -> Tensor:
    """Return P(predicate | subject class, object class), in the rows of `count_triplets`."""
    counts = count_triplets(train, class_count, predicate_count, label_pairs)
    return torch.from_numpy(counts).float().div_(torch.from_numpy(counts.sum(1, keepdims=True)))


class FrequencyPrior(nn.Module):
    """A trainable table T of predicate logits. No lookup synchronizes with the host."""

    label_pairs: Tensor | None

    def __init__(self, class_count: int, predicate_count: int) -> None:
        super().__init__()
        self.shape = class_count, class_count, predicate_count
        self.table = nn.Parameter(create_placeholder_table(class_count, predicate_count))
        self.register_buffer("label_pairs", None)

    def allocate_table(self, label_pairs: Tensor | None) -> None:
        """Replace the table with zeros, in the layout that `label_pairs` describes."""
        row_count = self.shape[0] ** 2 if label_pairs is None else len(label_pairs)
        zeros = self.table.new_zeros(row_count, self.shape[2])
        self.table = nn.Parameter(zeros, self.table.requires_grad)
        self.label_pairs = None if label_pairs is None else label_pairs.to(zeros.device, copy=True)

    @torch.no_grad()
    def initialize_from_counts(self, train: SceneGraphs) -> None:
        """Set T = ln(P(predicate | labels) + 0.001), as SGB initializes it."""
        label_pairs = select_label_pairs(train, *self.shape[1:])
        self.allocate_table(label_pairs)
        probabilities = compute_predicate_probabilities(train, *self.shape[1:], label_pairs)
        self.table.copy_(probabilities.add_(1e-3).log_())

    @torch.no_grad()
    def add_label_pairs(self, train: SceneGraphs) -> None:
        """Give each related label pair of `train` a trainable row. No lookup changes its result."""
        if self.label_pairs is None:
            return
        related = _list_related_label_pairs(train, self.shape[0]).to(self.table.device)
        label_pairs = torch.cat([self.label_pairs, related]).unique()
        if len(label_pairs) > len(self.label_pairs):
            values = self.table[find_rows(self.label_pairs, label_pairs)]
            self.allocate_table(label_pairs)
            self.table.copy_(values)

    def sum_predicates(self) -> Tensor:
        """Return the (class_count, class_count) sums of T over the predicates."""
        keys = torch.arange(self.shape[0] ** 2, device=self.table.device)
        return self.table.sum(1)[find_rows(self.label_pairs, keys)].view(self.shape[:2])

    def forward(self, labels: Tensor, pairs: Tensor) -> Tensor:
        """Return the (P, R) hard lookup T[z_i, z_j], for (N,) labels z and (P, 2) box rows."""
        keys = labels[pairs[:, 0]] * self.shape[0] + labels[pairs[:, 1]]
        # The shared row has only background targets, so training would suppress every unseen pair.
        constant_row = None if self.label_pairs is None else len(self.table) - 1
        return F.embedding(find_rows(self.label_pairs, keys), self.table, constant_row)

    def build_soft_lookup(
        self, probabilities: Tensor, grid: PaddedGrid
    ) -> Callable[[Tensor], Tensor]:
        """Build the soft lookup: the sum of p_i[s] p_j[o] T[s, o], for (N, C) probabilities p.

        Returns:
            A function from (P, 2) rows to (P, R) logits.
        """
        if self.label_pairs is not None:
            return lambda pairs: self._sum_sparse_rows(probabilities, *pairs.T)
        with autocast(torch.float32, probabilities.device):
            by_subject = torch.einsum("ns,sor->nor", probabilities, self.table.view(self.shape))
            by_object = grid.pad(probabilities)[grid.image_indices] @ by_subject  # (N, slots, R)
        return lambda pairs: by_object[pairs[:, 0], grid.slot_indices[pairs[:, 1]]]

    def build_constant_soft_lookup(self, probabilities: Tensor) -> Callable[[Tensor], Tensor]:
        """Build the soft lookup for (N, C) label probabilities whose rows are all equal."""
        first = probabilities[:1]
        if self.label_pairs is None:
            with autocast(torch.float32, first.device):
                row = torch.einsum("ns,no,sor->nr", first, first, self.table.view(self.shape))
        else:
            indices = torch.arange(len(first), device=first.device)
            row = self._sum_sparse_rows(first, indices, indices)
        return lambda pairs: row.expand(pairs.shape[0], -1)

    def _sum_sparse_rows(self, probabilities: Tensor, subjects: Tensor, objects: Tensor) -> Tensor:
        """Add to the shared row each other row's difference from it, weighted by p_i[s] p_j[o]."""
        assert self.label_pairs is not None
        class_count = self.shape[0]
        shared_row = self.table[-1]
        totals = probabilities.sum(1)
        logits = (totals[subjects] * totals[objects])[:, None] * shared_row
        subject_probabilities, object_probabilities = (
            probabilities.T[:, indices].contiguous() for indices in (subjects, objects)
        )
        chunk_size = max(1, MAX_SOFT_LOOKUP_VALUES // max(len(subjects), self.shape[2]))
        chunks = self.label_pairs[:-1].split(chunk_size), self.table[:-1].split(chunk_size)
        for keys, rows in zip(*chunks, strict=True):
            weights = subject_probabilities.index_select(0, keys // class_count)
            weights = weights * object_probabilities.index_select(0, keys % class_count)
            with autocast(torch.float32, logits.device):
                logits = logits.addmm(weights.T, rows - shared_row)
        return logits
