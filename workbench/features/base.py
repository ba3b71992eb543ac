"""The base class of feature extractors, and its output.

In the shapes of this package, B is the image count, N the box count and P the pair count.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.batching.batch import Batch, Preprocessor
from workbench.common import ragged
from workbench.common.devices import get_module_device
from workbench.common.ragged import Array
from workbench.common.transfers import copy_to_device
from workbench.data.graphs import SceneGraphs


class PaddedGrid(NamedTuple):
    """The position of each box in a padded (B, S) tensor, with S slots per image.

    Attributes:
        image_indices: (N,) int64 image of each box.
        slot_indices: (N,) int64 slot of each box within its image.
        shape: B and S.
    """

    image_indices: Tensor
    slot_indices: Tensor
    shape: tuple[int, int]

    def pad(self, rows: Tensor, fill: float = 0) -> Tensor:
        """Convert (N, ...) rows to (B, S, ...), with `fill` in the slots without a box."""
        padded = rows.new_full((self.shape[0] * self.shape[1], *rows.shape[1:]), fill)
        return padded.index_copy(0, self._compute_flat_indices(), rows).unflatten(0, self.shape)

    def unpad(self, padded: Tensor) -> Tensor:
        """Convert (B, S, ...) to (N, ...) rows."""
        return padded.flatten(0, 1).index_select(0, self._compute_flat_indices())

    def _compute_flat_indices(self) -> Tensor:
        return self.image_indices * self.shape[1] + self.slot_indices


@dataclass(frozen=True, eq=False)
class ObjectFeatures:
    """The N objects of a batch, ordered by image. All tensors are on the model's device.

    Attributes:
        graphs: The host copy of the boxes, in original pixels. Its labels are the given ones, or
            the training targets.
        labels: (N,) int64 labels of `graphs`.
        image_indices: (N,) int64 image of each box.
        boxes: (N, 4) x1, y1, x2, y2 in the extractor's input pixels.
        image_sizes: (N, 2) width and height of each box's image, in the same pixels.
        features: (N, feature_width) object features.
        logits: (N, C) class logits of the extractor; None where the labels are given.
        class_boxes: (N, C, 4) regressed box for each class, if a detector found the boxes.
        extractor_state: What the extractor needs for union features, such as its feature maps.
        image_scales: (N, 2) input pixels per original pixel, to convert `class_boxes`.
    """

    graphs: SceneGraphs
    labels: Tensor
    image_indices: Tensor
    boxes: Tensor
    image_sizes: Tensor
    features: Tensor
    logits: Tensor | None
    class_boxes: Tensor | None = None
    extractor_state: Any = None
    image_scales: Tensor | None = None

    def upload_array(self, array: Array) -> Tensor:
        """Copy a host array to the device of the boxes, without blocking."""
        return copy_to_device(array, self.boxes.device)

    @cached_property
    def decoded_labels(self) -> dict[Tensor, Tensor]:
        """The cache of `decode_labels`, keyed by the identity of the logits tensor."""
        return {}

    @cached_property
    def grid(self) -> PaddedGrid:
        """The padding of the boxes in their own order, with at least one slot per image."""
        slot_indices = ragged.compute_indices_within_groups(self.graphs.box_image_indices)
        shape = len(self.graphs), int(self.graphs.box_counts.max(initial=1))
        return PaddedGrid(self.image_indices, self.upload_array(slot_indices), shape)


class FeatureExtractor(nn.Module):
    """The base class of feature extractors, which every relation model stores as `source`.

    To add one (`layout.LayoutExtractor` is a short example):

    1. Subclass `FeatureExtractor`, and set `feature_width` and `geometry_width`.
    2. Implement `preprocessor`, which runs on the host in the data loader, and `forward`,
       `compute_union_features` and `compute_pair_geometry`, which run on the device.
    3. Register a function that builds it in `features/registry.py`, and add its name to
       `Settings.features` in `common/settings.py`. The `features` setting then selects it.

    Attributes:
        feature_width: The width of object features and of union features.
        geometry_width: The width of `compute_pair_geometry`.
        images_per_pass: The maximum image count of one inference batch.
        shares_union_boxes: Whether pairs with the same union box share work within a chunk.
    """

    feature_width: int
    geometry_width: int
    images_per_pass = 128
    shares_union_boxes = False

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return get_module_device(self)

    @cached_property
    def pairs_per_pass(self) -> int:
        """The pair count of one inference chunk. On a CPU, a chunk fits in the processor cache."""
        return 32_768 if self.device.type == "cuda" else 4096

    @property
    def preprocessor(self) -> Preprocessor:
        """The host-side preprocessing that produces this extractor's batches."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> ObjectFeatures:
        """Compute the object features of a device batch from `preprocessor`."""
        raise NotImplementedError

    def compute_union_features(self, objects: ObjectFeatures, pair_indices: Tensor) -> Tensor:
        """Compute the input of the visual branch.

        Args:
            objects: The result of `forward`.
            pair_indices: (P, 2) subject and object rows.

        Returns:
            (P, feature_width) float32 features of each pair's union box.
        """
        raise NotImplementedError

    def compute_pair_geometry(self, objects: ObjectFeatures, pair_indices: Tensor) -> Tensor:
        """Compute the (P, geometry_width) input of the spatial gate, for (P, 2) box rows."""
        raise NotImplementedError

    def run_backbone(self, batch: Batch) -> Batch:
        """Queue the part of `forward` that never waits for the device, if there is one.

        Calling it first is optional. It lets the host do other work while the backbone runs.

        Returns:
            The device batch, perhaps with a `backbone_output` that `forward` then uses.
        """
        return batch

    def fill_cache(self, graphs: SceneGraphs) -> None:
        """Compute and store the cacheable features of `graphs`. The default does nothing."""

    def load_detector_weights(self, weights: dict[str, Tensor]) -> None:
        """Load the state dict of a trained Faster R-CNN. The default does nothing."""

    def optimize_for_inference(self) -> None:
        """Speed up inference in a way that prevents further training. The default does nothing."""
