"""The typed input of every model. B is the image count of a batch, and N its box count."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.common import ragged
from workbench.common.boxes import clamp_inverted_boxes, flip_boxes
from workbench.common.ragged import Array
from workbench.common.transfers import copy_to_device
from workbench.data.graphs import SceneGraphs

TENSOR_FIELDS = "boxes", "labels", "image_indices", "image_sizes", "image_scales", "is_flipped"


@dataclass(frozen=True, eq=False)
class ResizeTransform:
    """The host-side mapping between original pixels and resized, flipped input pixels.

    Attributes:
        sizes: (B, 2) float32 width and height in input pixels.
        scales: (B, 2) float32 input pixels per original pixel.
        is_flipped: (B,) bool, whether each image is flipped horizontally.
    """

    sizes: Array
    scales: Array
    is_flipped: Array

    def map_to_input(self, graphs: SceneGraphs) -> Array:
        """Return the (N, 4) boxes of `graphs` in input pixels."""
        image_indices = graphs.box_image_indices
        scaled = graphs.boxes * np.tile(self.scales[image_indices], 2)
        return self._flip_boxes(scaled, image_indices)

    def map_to_original(self, graphs: SceneGraphs, box_counts: Array, boxes: Tensor) -> SceneGraphs:
        """Return the images of `graphs` with other, unlabeled boxes in original pixels.

        Args:
            graphs: The B images.
            box_counts: (B,) the number of rows of `boxes` in each image.
            boxes: (N, 4) x1, y1, x2, y2 in input pixels, on any device.
        """
        image_indices = ragged.compute_group_indices(box_counts)
        unflipped = self._flip_boxes(boxes.cpu().numpy(), image_indices)
        original = clamp_inverted_boxes(unflipped / np.tile(self.scales[image_indices], 2))
        return graphs.replace_boxes(box_counts, original, np.zeros(len(boxes)), np.ones(len(boxes)))

    def _flip_boxes(self, boxes: Array, image_indices: Array) -> Array:
        widths = self.sizes[image_indices, :1]
        return np.where(self.is_flipped[image_indices, None], flip_boxes(boxes, widths), boxes)


class PreprocessedInputs(NamedTuple):
    """The result of a `Preprocessor`: the `Batch` fields of the same names, as host arrays.

    The `images` have the shape (H, W, 3). All arrays must be writable, without negative strides.
    """

    boxes: Array
    image_sizes: Array
    images: list[Array] | None = None
    transform: ResizeTransform | None = None
    cached_features: Mapping[str, Array] = {}


# Maps B images and (B,) flip flags to a model's inputs. It is picklable and uses no GPU.
Preprocessor = Callable[[SceneGraphs, Array], PreprocessedInputs]


@dataclass(frozen=True, eq=False)
class Batch:
    """The inputs of one forward pass. `to` is the only upload of input data.

    Attributes:
        graphs: The host copy of the images and their input boxes, in original pixels.
        targets: The host annotations. They differ from `graphs` where a detector gave the boxes.
        task: "predcls", "sgcls" or "sgdet": whether the model receives the labels and boxes.
        boxes: (N, 4) float32 x1, y1, x2, y2 in input pixels. The hourglass extractor, which
            augments on the device, receives them in original pixels.
        labels: (N,) int64 object classes.
        image_indices: (N,) int64 image of each box.
        image_sizes: (B, 2) float32 width and height in input pixels.
        is_flipped: (B,) bool, whether each image is flipped horizontally.
        images: B x (3, H, W) uint8 RGB, resized and flipped; None if the model reads no pixels.
        image_scales: (B, 2) float32 input pixels per original pixel, if there is a `transform`.
        transform: The host-side coordinate mapping of a Faster R-CNN's input.
        cached_features: The feature extractor's other input tensors, by name.
        backbone_output: The feature maps of `images`, if they were computed before `forward`.
        seed: The seed of torch's generators for this training step.
    """

    graphs: SceneGraphs
    targets: SceneGraphs
    task: str
    boxes: Tensor
    labels: Tensor
    image_indices: Tensor
    image_sizes: Tensor
    is_flipped: Tensor
    images: list[Tensor] | None = None
    image_scales: Tensor | None = None
    transform: ResizeTransform | None = None
    cached_features: dict[str, Tensor] = field(default_factory=dict)
    backbone_output: Any = None
    seed: int = 0

    @property
    def ids(self) -> list[str]:
        """The image ids. A rank that has no image in a training step has none."""
        return self.graphs.ids.tolist()

    def get_transform(self) -> ResizeTransform:
        """Return `transform`, for a model that requires one."""
        assert self.transform is not None, "the batch's preprocessor does not resize images"
        return self.transform

    def pin_memory(self) -> "Batch":
        """Return a copy whose tensors are in page-locked host memory."""
        return self._map_tensors(Tensor.pin_memory)

    def to(self, device: torch.device | str, non_blocking: bool = True) -> "Batch":
        """Return the batch with its tensors on `device`."""
        target = torch.device(device) if isinstance(device, str) else device
        if self.boxes.device == target:
            return self
        if non_blocking and self.boxes.is_cpu:
            return self._map_tensors(lambda tensor: copy_to_device(tensor, target))
        return self._map_tensors(lambda tensor: tensor.to(target))

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        changes: dict[str, Any] = {
            name: function(tensor)
            for name in TENSOR_FIELDS
            if (tensor := getattr(self, name)) is not None
        }
        if self.images is not None:
            changes["images"] = [function(image) for image in self.images]
        features = {name: function(tensor) for name, tensor in self.cached_features.items()}
        return replace(self, cached_features=features, **changes)


def collate_batch(
    graphs: SceneGraphs,
    preprocessor: Preprocessor,
    task: str,
    is_flipped: Array | None = None,
    targets: SceneGraphs | None = None,
    seed: int = 0,
) -> Batch:
    """Preprocess B images into a host `Batch`.

    Args:
        graphs: The images and their input boxes. B can be 0.
        preprocessor: The host-side preprocessing of the model.
        task: See `Batch`.
        is_flipped: (B,) bool, the images to flip. None flips no image.
        targets: The annotations, if they are not `graphs`.
        seed: See `Batch`.
    """
    is_flipped = np.zeros(len(graphs), bool) if is_flipped is None else is_flipped
    if len(graphs):
        inputs = preprocessor(graphs, is_flipped)
    else:
        inputs = PreprocessedInputs(graphs.boxes, graphs.sizes)
    images = None
    if inputs.images is not None:
        images = [torch.from_numpy(image).permute(2, 0, 1) for image in inputs.images]
    features = {name: torch.from_numpy(array) for name, array in inputs.cached_features.items()}
    return Batch(
        graphs=graphs,
        targets=graphs if targets is None else targets,
        task=task,
        boxes=torch.tensor(inputs.boxes),
        labels=torch.tensor(graphs.labels),
        image_indices=torch.tensor(graphs.box_image_indices),
        image_sizes=torch.tensor(inputs.image_sizes),
        is_flipped=torch.tensor(is_flipped),
        images=images,
        image_scales=torch.tensor(inputs.transform.scales) if inputs.transform else None,
        transform=inputs.transform,
        cached_features=features,
        seed=seed,
    )
