"""The trainable layers that the extractors with a frozen backbone share."""

from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from workbench.batching.batch import Batch
from workbench.common.devices import Float32Linear
from workbench.common.errors import WorkbenchError
from workbench.data.graphs import SceneGraphs
from workbench.features.base import ObjectFeatures, PaddedGrid
from workbench.features.layout import LayoutExtractor
from workbench.features.pooling import OBJECT_WINDOWS, PAIR_REGIONS, FeatureCache
from workbench.features.tokens import TokenCache


class RegionFeatures(Protocol):
    """The backbone features of the pairs of one batch."""

    def gather_features(self, grid: PaddedGrid, pair_indices: Tensor) -> Tensor:
        """Return the (P, regions, C) float32 features of (P, 2) box rows."""
        ...


class ZeroInitializedLinear(nn.Linear):
    """A linear layer that starts at zero, with its output scaled by gain / sqrt(in_features).

    It learns slowly. With a few thousand training relations, a standard layer overfits the backbone
    features, and scores lower than the layout alone.
    """

    def __init__(self, in_features: int, out_features: int, gain: float = 1) -> None:
        super().__init__(in_features, out_features)
        self.scale = gain / in_features**0.5

    def reset_parameters(self) -> None:
        """Set the weight and the bias to zero."""
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, features: Tensor) -> Tensor:
        """Map (..., in_features) to (..., out_features)."""
        return super().forward(features) * self.scale


class AppearanceState(NamedTuple):
    """The `extractor_state` of `AppearanceExtractor`.

    Attributes:
        windows: (N, windows, C) standardized features of each box's windows, with unit norm.
        role_features: (N, 2, feature_width) term of each box as a subject and as an object.
        regions: The features of the pairs' regions.
    """

    windows: Tensor
    role_features: Tensor
    regions: RegionFeatures


class AppearanceExtractor(LayoutExtractor):
    """Adds projections of cached backbone features to the layout features.

    A subclass implements `preprocessor` and `pool_regions`.

    Args:
        feature_width: The width of object and union features.
        cache: The backbone's cached output.
        channel_count: The backbone's channel count.
        class_count: The number of object classes, including the background.
        dropout: The dropout probability of a box's backbone features.
    """

    def __init__(
        self,
        feature_width: int,
        cache: FeatureCache | TokenCache,
        channel_count: int,
        class_count: int,
        dropout: float,
    ) -> None:
        super().__init__(feature_width)
        box_width = len(OBJECT_WINDOWS) * channel_count
        pair_width = len(PAIR_REGIONS) * channel_count
        similarity_count = len(OBJECT_WINDOWS) * (len(OBJECT_WINDOWS) + 2 * len(PAIR_REGIONS))
        self.cache = cache
        self.channel_count = channel_count
        self.dropout = nn.Dropout(dropout)
        self.object_norm = nn.BatchNorm1d(box_width, affine=False)
        self.pair_norm = nn.BatchNorm1d(pair_width, affine=False)
        self.object_hint = ZeroInitializedLinear(box_width, feature_width)
        self.end_hint = ZeroInitializedLinear(box_width, 2 * feature_width, gain=3)
        self.pair_hint = ZeroInitializedLinear(pair_width, feature_width)
        self.likeness = nn.Sequential(
            nn.BatchNorm1d(similarity_count, affine=False),
            nn.Linear(similarity_count, feature_width),
        )
        self.classifier = Float32Linear(box_width, class_count)

    def fill_cache(self, graphs: SceneGraphs) -> None:
        """Run the backbone on the images whose features are not cached."""
        self.cache.fill_entries(graphs)

    def pool_regions(self, batch: Batch) -> tuple[Tensor, RegionFeatures]:
        """Return the (N, windows, C) features of the boxes, and the source of the pairs'."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> ObjectFeatures:
        """Compute the object features and, unless the labels are given, the class logits."""
        layout = super().forward(batch)
        windows, regions = self.pool_regions(batch)
        if (channel_count := windows.shape[2]) != self.channel_count:
            raise WorkbenchError(
                f"backbone={self.cache.name!r} gives {channel_count} channels, and the model was "
                f"trained on {self.channel_count}. Train a new run."
            )
        standardized = self.object_norm(windows.flatten(1).float())
        appearance = self.dropout(standardized)
        role_features = self.end_hint(appearance).unflatten(1, (2, -1))
        unit_windows = F.normalize(standardized.view_as(windows), dim=2)
        return replace(
            layout,
            features=layout.features + self.object_hint(appearance),
            logits=None if batch.task == "predcls" else self.classifier(appearance),
            extractor_state=AppearanceState(unit_windows, role_features, regions),
        )

    def compute_pair_inputs(self, objects: ObjectFeatures, pair_indices: Tensor) -> Tensor:
        """Add the appearance terms to the hidden layer of the pair MLP."""
        state: AppearanceState = objects.extractor_state
        subject_rows, object_rows = pair_indices.T
        regions = state.regions.gather_features(objects.grid, pair_indices)
        standardized = self.pair_norm(regions.flatten(1))
        # The box that is more similar to the overlap is in front, whatever the two classes are.
        unit_regions = F.normalize(standardized.view_as(regions), dim=2).mT
        subject_windows = state.windows.index_select(0, subject_rows)
        object_windows = state.windows.index_select(0, object_rows)
        similarities = [
            subject_windows @ object_windows.mT,
            subject_windows @ unit_regions,
            object_windows @ unit_regions,
        ]
        subject_terms = state.role_features[:, 0].index_select(0, subject_rows)
        object_terms = state.role_features[:, 1].index_select(0, object_rows)
        role_terms = subject_terms + object_terms
        similarity_terms = self.likeness(torch.cat(similarities, 2).flatten(1))
        appearance_terms = similarity_terms + self.pair_hint(standardized) + role_terms
        return super().compute_pair_inputs(objects, pair_indices) + appearance_terms
