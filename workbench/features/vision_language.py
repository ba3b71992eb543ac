"""The extractor of `features="vision_language"`: SigLIP's attention head, masked to each region."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.batching.batch import Batch, PreprocessedInputs, Preprocessor
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.features.appearance import AppearanceExtractor, RegionFeatures
from workbench.features.base import PaddedGrid
from workbench.features.integral_images import IntegralImages, build_integral_images
from workbench.features.layout import preprocess_layout
from workbench.features.pooling import compute_object_windows, compute_pair_regions
from workbench.features.tokens import TokenCache

MIN_LOGIT = -10  # relative to the image's highest; a lower weight is lost in float32 sums


@dataclass(frozen=True)
class TokenPreprocessor:
    """Adds the patch tokens of each image to its layout.

    Attributes:
        cache: The token cache to read.
    """

    cache: TokenCache
    reads_files = True

    def __call__(self, graphs: SceneGraphs, is_flipped: Array) -> PreprocessedInputs:
        """Preprocess B images, given their (B,) flip flags. Flipping changes only the layout."""
        arrays = self.cache.read_tokens(graphs)
        file_sizes = arrays.pop("file_size")
        image_sizes = np.where(graphs.sizes.all(1, keepdims=True), graphs.sizes, file_sizes)
        scales = np.tile(image_sizes[graphs.box_image_indices], 2)
        arrays["boxes"] = (np.add(graphs.boxes, (0, 0, 1, 1)) / scales).astype(np.float32)
        arrays["windows"] = compute_object_windows(torch.from_numpy(arrays["boxes"])).numpy()
        return preprocess_layout(graphs, is_flipped)._replace(cached_features=arrays)


class MaskedAttention(NamedTuple):
    """Attention over the part of each patch that lies inside a box, for N boxes of B images.

    The result is sum(weight * value) / sum(weight). Summed-area tables give both sums at a constant
    cost per box.
    """

    integral_images: IntegralImages  # per head: the weighted values, and then the weight
    head_count: int
    boxes: Tensor  # (N, 4) as fractions of the image sides

    @classmethod
    def from_tokens(cls, values: Tensor, logits: Tensor, boxes: Tensor) -> "MaskedAttention":
        """Prepare the (B, T, C) values and (B, T, heads) logits of a square grid of T patches."""
        image_count, token_count, head_count = logits.shape
        weights = logits.float().clamp(min=MIN_LOGIT).exp()[..., None]
        terms = torch.cat([values.unflatten(2, (head_count, -1)) * weights, weights], 3)
        side = math.isqrt(token_count)
        maps = terms.view(image_count, side, side, -1)
        return cls(build_integral_images([maps], torch.float32), head_count, boxes)

    def pool_boxes(self, boxes: Tensor, image_indices: Tensor) -> Tensor:
        """Return the (M, K, C) attention outputs of (M, K, 4) fractional boxes in (M,) images."""
        means = self.integral_images.pool_boxes(boxes, image_indices)
        means = means.unflatten(2, (self.head_count, -1))
        return (means[..., :-1] / means[..., -1:].clamp(min=math.exp(MIN_LOGIT))).flatten(2)

    def gather_features(self, grid: PaddedGrid, pair_indices: Tensor) -> Tensor:
        """Return the (P, regions, C) float32 features of (P, 2) box rows."""
        regions = compute_pair_regions(*self.boxes[pair_indices.T])
        return self.pool_boxes(regions, grid.image_indices[pair_indices[:, 0]])


class VisionLanguageExtractor(AppearanceExtractor):
    """Pools the patch tokens in `cache` over each region, with the encoder's own attention."""

    cache: TokenCache

    @property
    def preprocessor(self) -> Preprocessor:
        """The host-side preprocessing, which reads the token cache."""
        return TokenPreprocessor(self.cache)

    def pool_regions(self, batch: Batch) -> tuple[Tensor, RegionFeatures]:
        """Pool the windows of each box, and return the attention that pools the pairs."""
        features = batch.cached_features
        attention = MaskedAttention.from_tokens(
            features["values"], features["logits"], features["boxes"]
        )
        return attention.pool_boxes(features["windows"], batch.image_indices), attention
