"""The cache of decision-independent data: image backgrounds and node layouts."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from workbench.data.graphs import SceneGraphs
from workbench.decision.decision import Decision
from workbench.views.analysis.image_evaluation import match_boxes
from workbench.views.drawing.graph import MAX_EDGES
from workbench.views.drawing.image_overlay import ImageBackground
from workbench.views.drawing.layout import Layout, compute_layout
from workbench.views.sources.base import PredictionSource


class LayoutCache:
    """Backgrounds and layouts of the recent images, so that nodes stay fixed as controls change."""

    def __init__(self, sources: Sequence[PredictionSource]) -> None:
        self._sources = sources
        self._images = sources[0].images
        self.get_background = lru_cache(4)(self._load_background)
        self._get_cached_layout = lru_cache(16)(self._compute_layout)

    def get_layout(self, objects: SceneGraphs) -> Layout:
        """Return the layout of one image's boxes."""
        return self._get_cached_layout(objects.ids[0], objects.boxes.tobytes())

    def _load_background(self, image_id: str) -> ImageBackground:
        source = self._sources[0]
        if len(source.targets) or source.has_model:
            return ImageBackground.from_image(self._images[image_id])
        # If the image file is missing, only the predicted boxes give its size.
        return ImageBackground.from_image(source.predict_image(image_id, Decision()).objects)

    def _compute_layout(self, image_id: str, box_bytes: bytes) -> Layout:
        """Lay out the nodes for the ground truth and for the top edges of common decisions."""
        boxes = np.frombuffer(box_bytes, np.float32).reshape(-1, 4)
        targets = self._images[image_id]
        # The extra row and column receive the index -1 of unmatched boxes.
        edge_weights = np.zeros((len(boxes) + 1, len(boxes) + 1))
        matched_indices = match_boxes(targets.boxes, boxes)
        subjects, objects = matched_indices[targets.relations[:, :2].T]
        edge_weights[subjects, objects] = 0.6
        for source in self._sources:
            for effect in {"none", "tde"}.intersection(source.effects):
                predictions = source.predict_image(image_id, Decision(effect))
                if not np.array_equal(predictions.objects.boxes, boxes):
                    continue
                for nrf in None, 0.9:
                    pairs = predictions.filter_pairs(nrf, MAX_EDGES).pairs
                    rank_weights = 1 / (1 + (np.arange(len(pairs)) / 10) ** 3)
                    np.maximum.at(edge_weights, tuple(pairs.T), rank_weights)
        return compute_layout(boxes, edge_weights[:-1, :-1])
