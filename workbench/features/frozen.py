"""The extractor of `features="frozen"`: layout features plus those of a pretrained backbone."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.batching.batch import Batch, PreprocessedInputs, Preprocessor
from workbench.common import ragged
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.features.appearance import AppearanceExtractor, RegionFeatures
from workbench.features.base import PaddedGrid
from workbench.features.integral_images import IntegralImages, build_integral_images
from workbench.features.layout import preprocess_layout
from workbench.features.pooling import FeatureCache, compute_pair_regions


class PairRegions(NamedTuple):
    """The region features of a batch of B images with N boxes, on the device."""

    stored: Tensor  # (unordered pairs, regions, C) float16, of the images without a feature map
    first_rows: Tensor  # (B,) each image's first row in `stored`
    integral_images: IntegralImages | None = None  # of the other images, if there are any
    map_indices: Tensor | None = None  # (B,) into `integral_images`; -1 for stored features
    boxes: Tensor | None = None  # (N, 4) as fractions of the image sides

    def gather_features(self, grid: PaddedGrid, pair_indices: Tensor) -> Tensor:
        """Return the (P, regions, C) float32 features of (P, 2) box rows."""
        image_indices = grid.image_indices[pair_indices[:, 0]]
        low, high = grid.slot_indices[pair_indices].aminmax(dim=1)
        rows = self.first_rows[image_indices] + high * (high - 1) // 2 + low
        if self.integral_images is None or self.map_indices is None or self.boxes is None:
            return self.stored[rows].float()
        map_indices = self.map_indices[image_indices]
        regions = compute_pair_regions(*self.boxes[pair_indices.T])
        pooled = self.integral_images.pool_boxes(regions, map_indices.clamp(min=0))
        if not len(self.stored):
            return pooled
        has_map = map_indices >= 0
        return pooled.where(has_map[:, None, None], self.stored[rows.masked_fill(has_map, 0)])


@dataclass(frozen=True)
class CachedFeaturePreprocessor:
    """Adds the pooled backbone features of each image to its layout.

    Attributes:
        cache: The feature cache to read.
    """

    cache: FeatureCache
    reads_files = True

    def __call__(self, graphs: SceneGraphs, is_flipped: Array) -> PreprocessedInputs:
        """Preprocess B images, given their (B,) flip flags. Flipping changes only the layout."""
        features = self.cache.read_features(graphs)
        counts, has_map = graphs.box_counts, features.has_feature_map
        arrays = {
            "objects": features.objects,
            "pairs": features.pairs,
            "first_rows": ragged.compute_offsets(counts * (counts - 1) // 2 * ~has_map),
        }
        if has_map.any():
            arrays["map_indices"] = np.where(has_map, has_map.cumsum() - 1, -1)
            arrays["boxes"] = features.boxes
            for index, feature_map in enumerate(features.feature_maps):
                arrays[f"feature_map/{index}"] = feature_map
        return preprocess_layout(graphs, is_flipped)._replace(cached_features=arrays)


def build_pair_regions(features: dict[str, Tensor]) -> PairRegions:
    """Build the region features of a device batch from its `cached_features`."""
    stored = features["pairs"], features["first_rows"]
    maps = [tensor for name, tensor in features.items() if name.startswith("feature_map/")]
    if not maps:
        return PairRegions(*stored)
    integral_images = build_integral_images([x[None] for x in maps], torch.float32)
    return PairRegions(*stored, integral_images, features["map_indices"], features["boxes"])


class FrozenBackboneExtractor(AppearanceExtractor):
    """Reads the mean of a backbone's feature map over each region from `cache`."""

    cache: FeatureCache

    @property
    def preprocessor(self) -> Preprocessor:
        """The host-side preprocessing, which reads the feature cache."""
        return CachedFeaturePreprocessor(self.cache)

    def pool_regions(self, batch: Batch) -> tuple[Tensor, RegionFeatures]:
        """Return the cached features of the boxes and of their pairs."""
        return batch.cached_features["objects"], build_pair_regions(batch.cached_features)
