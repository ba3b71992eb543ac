"""A frozen backbone's features for each box and each pair of boxes, computed once and cached."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from workbench.batching.loader import map_images
from workbench.batching.samplers import group_equal_shapes
from workbench.common.boxes import compute_intersection_boxes, compute_union_boxes
from workbench.common.cache import ArrayCache, CacheEntry
from workbench.common.devices import CPU, autocast
from workbench.common.errors import WorkbenchError
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.hub import PretrainedModel, resolve_model
from workbench.common.ragged import Array
from workbench.common.transfers import copy_to_device
from workbench.data.graphs import SceneGraphs, open_image
from workbench.features.backbones import INPUT_AREA, PIXELS_BACKBONE, Backbone, load_backbone
from workbench.features.integral_images import build_integral_images

# An object's features are the means over these parts of its box: whole, center and top half.
# Each is horizontally symmetric, so a flipped layout can keep the cached features.
OBJECT_WINDOWS = ((0, 0, 1, 1), (0.25, 0.25, 0.75, 0.75), (0, 0, 1, 0.5))
PAIR_REGIONS = ("union", "between")  # of a pair
CUDA_BATCH_SIZE = 64  # images per backbone pass; a CPU is fastest with one
MIN_IMAGES_PER_TRANSFER = 16  # whose features return to the host in one copy


class CachedFeatures(NamedTuple):
    """The features of B images with N boxes. Each image has pair features or a feature map."""

    objects: Array  # (N, windows, C) float16
    pairs: Array  # (pairs, regions, C) float16, for each i > j of the images without a map
    has_feature_map: Array  # (B,) bool
    feature_maps: list[Array]  # (height, width, C) float16 each
    boxes: Array  # (N, 4) float32 as fractions of the image sides; 0 in images without a map


class BackboneInput(NamedTuple):
    """One image, on the host."""

    pixels: Tensor  # (H, W, 3) uint8
    boxes: Tensor  # (N, 4) float32 as fractions of the image sides


def compute_object_windows(boxes: Tensor) -> Tensor:
    """Return the (N, windows, 4) parts of (N, 4) host boxes."""
    corner = boxes[:, None, :2]
    size = boxes[:, None, 2:] - corner
    return corner.tile(2) + size.tile(2) * torch.tensor(OBJECT_WINDOWS)


def compute_pair_regions(first: Tensor, second: Tensor) -> Tensor:
    """Return (P, 2, 4): the union of two (P, 4) boxes, and their overlap or else their gap."""
    between = compute_intersection_boxes(first, second).view(-1, 2, 2).sort(1).values.flatten(1)
    return torch.stack([compute_union_boxes(first, second), between], 1)


def count_pair_regions(box_count: int) -> int:
    """Return the number of regions of all unordered pairs of `box_count` boxes."""
    return len(PAIR_REGIONS) * box_count * (box_count - 1) // 2


class FeatureCache:
    """Pooled features, keyed by the backbone's revision and each image's content and boxes.

    An entry holds each box's features, and the smaller of its pairs' features and the feature map
    that they are pooled from. Its size is therefore at most linear in the box count.

    Args:
        backbone: The value of the `backbone` setting.
        revision: The backbone's revision, if a run has stored one.
        batch_size: The maximum number of equal-sized images per backbone pass.
        device: The device that runs the backbone.
    """

    def __init__(
        self,
        backbone: str,
        revision: str | None = None,
        batch_size: int | None = None,
        device: torch.device = CPU,
    ) -> None:
        self.name = backbone
        self.device = device
        self._revision = revision
        self.batch_size = batch_size or (CUDA_BATCH_SIZE if device.type == "cuda" else 1)

    def __getstate__(self) -> dict[str, object]:
        """Pickle the cache without its backbone, which is loaded again when required."""
        return {name: value for name, value in vars(self).items() if name != "_backbone"}

    def fill_entries(self, graphs: SceneGraphs) -> None:
        """Store the features of all images, or raise before starting if the disk is too small."""
        self._cache.store_missing_entries(
            self._compute_keys(graphs),
            lambda indices: self._pool_features(graphs[indices]),
            lambda indices: self._estimate_bytes(graphs.box_counts[indices]),
        )

    def read_features(self, graphs: SceneGraphs) -> CachedFeatures:
        """Return the features of one or more images, computing those that are not stored."""
        entries = self._cache.read_entries(
            self._compute_keys(graphs), lambda indices: self._pool_features(graphs[indices])
        )
        objects = np.concatenate([entry["objects"] for entry in entries])
        no_pairs = np.zeros((0, len(PAIR_REGIONS), objects.shape[2]), np.float16)
        has_feature_map = np.array(["feature_map" in entry for entry in entries])
        boxes = np.zeros((len(objects), 4), np.float32)
        if map_entries := [entry for entry in entries if "feature_map" in entry]:
            rows = has_feature_map[graphs.box_image_indices]
            boxes[rows] = np.concatenate([entry["boxes"] for entry in map_entries])
        return CachedFeatures(
            objects,
            np.concatenate([entry.get("pairs", no_pairs) for entry in entries]),
            has_feature_map,
            [entry["feature_map"] for entry in map_entries],
            boxes,
        )

    def measure_channel_count(self, image: SceneGraphs) -> int:
        """Return the channel count of one image's features, which loads no cached backbone."""
        self.fill_entries(image)
        return self.read_features(image).objects.shape[-1]

    @cached_property
    def _model(self) -> PretrainedModel | None:
        return None if self.name == PIXELS_BACKBONE else resolve_model(self.name, self._revision)

    @cached_property
    def _cache(self) -> ArrayCache:
        model_key = self._model.cache_key if self._model else PIXELS_BACKBONE
        return ArrayCache("features", model_key, INPUT_AREA, OBJECT_WINDOWS, PAIR_REGIONS)

    @cached_property
    def _backbone(self) -> Backbone:
        return load_backbone(self._model, self.device)

    def _compute_keys(self, graphs: SceneGraphs) -> list[str]:
        boxes = np.split(graphs.boxes, graphs.box_offsets[1:])
        return [*map(compute_fingerprint, graphs.image_signatures, graphs.sizes, boxes)]

    def _estimate_bytes(self, box_counts: Array) -> int:
        vector_count = sum(
            len(OBJECT_WINDOWS) * count + min(count_pair_regions(count), self._backbone.cell_count)
            for count in box_counts.tolist()
        )
        return vector_count * self._backbone.channel_count * torch.float16.itemsize

    def _pool_features(self, graphs: SceneGraphs) -> Iterator[CacheEntry]:
        if get_worker_info() is not None:  # the main process then loads the batch itself
            raise WorkbenchError("A data loader worker cannot run the backbone.")
        resize_image = self._backbone.resize_image

        def read_input(batch: SceneGraphs, index: int) -> BackboneInput:
            image, image_size = open_image(batch, index)
            boxes = np.add(batch[index].boxes, (0, 0, 1, 1)) / (image_size * 2)
            return BackboneInput(resize_image(image), torch.tensor(boxes, dtype=torch.float32))

        window_size = max(self.batch_size, MIN_IMAGES_PER_TRANSFER)
        for window in graphs.split_into_batches(window_size):
            yield from self._compute_entries(map_images(read_input, window))

    @torch.inference_mode()
    def _compute_entries(self, inputs: list[BackboneInput]) -> list[CacheEntry]:
        with autocast(torch.float32, self.device):  # 16 bits would change some labels
            features = [
                _pool_image(feature_map, image.boxes)
                for feature_map, image in zip(self._compute_maps(inputs), inputs, strict=True)
            ]
        flat_tensors = [tensor.flatten() for image in features for tensor in image.values()]
        values = torch.cat(flat_tensors).cpu()
        if not values.isfinite().all():
            raise WorkbenchError(
                f"backbone={self.name!r} gives features that are not finite in float16."
            )
        parts = iter(values.split([len(tensor) for tensor in flat_tensors]))
        entries = [
            {name: next(parts).view(tensor.shape).numpy() for name, tensor in image.items()}
            for image in features
        ]
        for entry, image in zip(entries, inputs, strict=True):
            if "feature_map" in entry:
                entry["boxes"] = image.boxes.numpy()
        return entries

    def _compute_maps(self, inputs: list[BackboneInput]) -> list[Tensor]:
        """Return each image's (height, width, C) map. Images of equal size share a pass."""
        feature_maps: dict[int, Tensor] = {}
        shapes = [image.pixels.shape for image in inputs]
        for indices in group_equal_shapes(shapes, self.batch_size):
            pixels = torch.stack([inputs[index].pixels for index in indices])
            maps = self._backbone.compute_maps(copy_to_device(pixels, self.device))
            feature_maps.update(zip(indices, maps.permute(0, 2, 3, 1), strict=True))
        return [feature_maps[index] for index in range(len(inputs))]


def _pool_image(feature_map: Tensor, boxes: Tensor) -> dict[str, Tensor]:
    """Return the float16 tensors of one entry, from a device feature map and host boxes."""
    tensors = {}
    regions = {"objects": compute_object_windows(boxes)}
    if count_pair_regions(len(boxes)) > feature_map.shape[:2].numel():
        tensors["feature_map"] = feature_map.half()
    else:
        pair_indices = torch.tril_indices(len(boxes), len(boxes), -1)
        regions["pairs"] = compute_pair_regions(*boxes[pair_indices])
    integral_images = build_integral_images([feature_map[None]], torch.float64)
    for name, region_boxes in regions.items():
        device_boxes = copy_to_device(region_boxes, feature_map.device)
        map_indices = device_boxes.new_zeros(len(device_boxes), dtype=torch.long)
        tensors[name] = integral_images.pool_boxes(device_boxes, map_indices).half()
    return tensors
