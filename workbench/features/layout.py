"""The extractor of `features="layout"`, which uses only boxes and needs no image files."""

import numpy as np
from torch import Tensor, nn

from workbench.batching.batch import Batch, PreprocessedInputs, Preprocessor
from workbench.common.boxes import flip_boxes
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.features.base import FeatureExtractor, ObjectFeatures
from workbench.features.geometry import (
    BOX_GEOMETRY_WIDTH,
    RELATIVE_GEOMETRY_WIDTH,
    compute_box_geometry,
    compute_relative_geometry,
)


class LayoutExtractor(FeatureExtractor):
    """Two small MLPs: one on the geometry of a box, and one on that of a pair."""

    geometry_width = RELATIVE_GEOMETRY_WIDTH

    def __init__(self, feature_width: int) -> None:
        super().__init__()
        self.feature_width = feature_width
        self.box_network = nn.Sequential(
            nn.Linear(BOX_GEOMETRY_WIDTH, feature_width),
            nn.ReLU(),
            nn.Linear(feature_width, feature_width),
        )
        self.pair_input = nn.Linear(RELATIVE_GEOMETRY_WIDTH, feature_width)
        self.pair_output = nn.Linear(feature_width, feature_width)

    @property
    def preprocessor(self) -> Preprocessor:
        """The host-side preprocessing, which reads no file."""
        return preprocess_layout

    def forward(self, batch: Batch) -> ObjectFeatures:
        """Compute (N, feature_width) object features from the box geometry alone."""
        image_sizes = batch.image_sizes.index_select(0, batch.image_indices)
        geometry = compute_box_geometry(batch.boxes, image_sizes)
        return ObjectFeatures(
            batch.graphs,
            batch.labels,
            batch.image_indices,
            batch.boxes,
            image_sizes,
            features=self.box_network(2 * geometry - 1).relu(),
            logits=None,
        )

    def compute_union_features(self, objects: ObjectFeatures, pair_indices: Tensor) -> Tensor:
        """Compute the (P, feature_width) output of the pair MLP."""
        return self.pair_output(self.compute_pair_inputs(objects, pair_indices).relu()).relu()

    def compute_pair_inputs(self, objects: ObjectFeatures, pair_indices: Tensor) -> Tensor:
        """Compute the (P, feature_width) hidden layer of the pair MLP, before its ReLU."""
        return self.pair_input(self.compute_pair_geometry(objects, pair_indices))

    def compute_pair_geometry(self, objects: ObjectFeatures, pair_indices: Tensor) -> Tensor:
        """Return the (P, 39) features of `compute_relative_geometry`."""
        subject_boxes, object_boxes = objects.boxes[pair_indices.T]
        image_sizes = objects.image_sizes[pair_indices[:, 0]]
        return compute_relative_geometry(subject_boxes, object_boxes, image_sizes)


def preprocess_layout(graphs: SceneGraphs, is_flipped: Array) -> PreprocessedInputs:
    """Crop each of B images to the rectangle that encloses its boxes, and flip it if requested.

    Args:
        graphs: The images. Their sizes and files are not required.
        is_flipped: (B,) bool.
    """
    image_indices = graphs.box_image_indices
    origins = np.full((len(graphs), 2), np.inf, np.float32)
    np.minimum.at(origins, image_indices, graphs.boxes[:, :2])
    boxes = graphs.boxes - np.tile(origins[image_indices], 2)
    image_sizes = graphs.box_extents - origins
    is_box_flipped = is_flipped[image_indices]
    widths = image_sizes[image_indices[is_box_flipped], :1]
    boxes[is_box_flipped] = flip_boxes(boxes[is_box_flipped], widths)
    return PreprocessedInputs(boxes, image_sizes)
