"""The extractor of `features="paper"`: a frozen Faster R-CNN with trainable RoI heads."""

import math
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from workbench.batching.batch import Batch, Preprocessor
from workbench.common.boxes import compute_union_boxes
from workbench.common.devices import autocast, cast_weights, select_compute_dtype
from workbench.common.settings import Settings
from workbench.detection.assignment import assign_labels
from workbench.detection.config import DetectorShape
from workbench.detection.faster_rcnn import FasterRCNN, build_box_extractor
from workbench.features.base import FeatureExtractor, ObjectFeatures
from workbench.features.geometry import SGB_GEOMETRY_WIDTH, compute_sgb_geometry
from workbench.features.twin_extractor import TwinExtractor

MASK_SIDE = 27


def rasterize_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Rasterize each box on a 27 x 27 grid that covers its image.

    SGB checkpoints require a grid over the whole image, not over the pair's union box.

    Args:
        boxes: (N, 4) float32 x1, y1, x2, y2, in pixels of the resized input image.
        image_sizes: (N, 2) float32 width and height of each box's image, in the same pixels.

    Returns:
        (N, 27, 27) float32 masks, indexed by row and column: 1 inside the box and 0 outside.
    """
    x1, y1, x2, y2 = (boxes * (MASK_SIDE / image_sizes).repeat(1, 2))[..., None].unbind(1)
    cells = torch.arange(MASK_SIDE, device=boxes.device)
    columns = (cells >= x1.floor()) & (cells <= x2.ceil())
    rows = (cells >= y1.floor()) & (cells <= y2.ceil())
    return (rows[:, :, None] & columns[:, None]).float()


class FasterRCNNExtractor(FeatureExtractor):
    """The object and union features of Tang et al., pooled from a frozen detector's pyramid.

    Args:
        shape: The sizes of the detector.
        class_count: The number of object classes, including the background.
        settings: Gives `precision`, `max_boxes` and `score_threshold`.
    """

    geometry_width = SGB_GEOMETRY_WIDTH
    shares_union_boxes = True

    def __init__(self, shape: DetectorShape, class_count: int, settings: Settings) -> None:
        super().__init__()
        self.feature_width = shape.head
        self.settings = settings
        self._inference_dtype: torch.dtype | None = None
        self.detector = FasterRCNN(shape, class_count).requires_grad_(False)
        build_extractor = TwinExtractor if shape.twin_extractors else build_box_extractor
        self.object_extractor = build_extractor(shape)
        self.union_extractor = build_extractor(shape)
        union_channels = shape.pyramid * (2 if shape.twin_extractors else 1)
        self.reduce = nn.Conv2d(4 * shape.pyramid, union_channels, 3, padding=1)
        nn.init.kaiming_normal_(self.reduce.weight, mode="fan_out", nonlinearity="relu")
        self.mask_network = nn.Sequential(
            nn.Conv2d(2, shape.pyramid // 2, 7, stride=2, padding=3),
            nn.ReLU(inplace=True),
            nn.BatchNorm2d(shape.pyramid // 2),
            nn.MaxPool2d(3, stride=2, padding=1),
            nn.Conv2d(shape.pyramid // 2, union_channels, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.BatchNorm2d(union_channels),
        )

    @property
    def dtype(self) -> torch.dtype:
        """The autocast type of the detector and the extractors."""
        return self._inference_dtype or select_compute_dtype(self.settings.precision, self.device)

    @cached_property
    def images_per_pass(self) -> int:  # type: ignore[override]
        """The maximum image count of one inference batch."""
        return self.detector.images_per_pass

    @cached_property
    def pairs_per_pass(self) -> int:
        """The pair count of one inference chunk. A pair takes up to 400 kB at the paper's size."""
        return 8192 if self.device.type == "cuda" else 512

    def load_detector_weights(self, weights: dict[str, Tensor]) -> None:
        """Load a trained detector, and copy its fc6 and fc7 into both trainable extractors."""
        self.detector.load_state_dict(weights)
        for extractor in self.object_extractor, self.union_extractor:
            extractor.load_state_dict(self.detector.extractor.state_dict())

    @property
    def preprocessor(self) -> Preprocessor:
        """The host-side preprocessing of the detector."""
        return self.detector.preprocessor

    def optimize_for_inference(self) -> None:
        """Cast the weights to the detector's inference dtype."""
        self._inference_dtype = self.detector.select_inference_dtype(self.settings.precision)
        cast_weights(self, self.dtype)

    def run_backbone(self, batch: Batch) -> Batch:
        """Return the batch with its feature pyramids as `backbone_output`."""
        if batch.backbone_output is not None:
            return batch
        counts = batch.graphs.box_counts
        max_pooled_boxes = math.inf if batch.task == "sgdet" else (counts * (counts + 1) / 2).sum()
        with autocast(self.dtype, self.device):
            pyramids = self.detector.compute_pyramids(batch, max_pooled_boxes)
        return replace(batch, backbone_output=pyramids)

    def forward(self, batch: Batch) -> ObjectFeatures:
        """Compute (N, width) features of the given boxes or, in SGDet, of the detected ones."""
        batch = self.run_backbone(batch)
        with autocast(self.dtype, self.device):
            return self._extract_objects(batch)

    def _extract_objects(self, batch: Batch) -> ObjectFeatures:
        detector = self.detector
        pyramids = batch.backbone_output
        graphs = batch.graphs
        boxes, labels, image_indices = batch.boxes, batch.labels, batch.image_indices
        logits = class_boxes = None
        if batch.task == "sgdet":
            # Training adds the annotated boxes to the proposals, and labels them before regression.
            detections = detector(batch, self.settings.max_boxes, self.settings.score_threshold)
            map_to_original = partial(
                batch.get_transform().map_to_original, graphs, detections.counts
            )
            assigned_labels = assign_labels(map_to_original(detections.proposals), graphs)
            graphs = replace(map_to_original(detections.boxes), labels=assigned_labels)
            boxes = detections.boxes
            logits = detections.logits
            class_boxes = detections.class_boxes
            labels = detector.upload_array(graphs.labels)
            image_indices = detector.upload_array(graphs.box_image_indices)
        pooled = pyramids.pool_boxes(boxes, image_indices)
        if batch.task == "sgcls":
            logits = detector.classifier(detector.extractor(pooled))
        assert batch.image_scales is not None
        return ObjectFeatures(
            graphs,
            labels,
            image_indices,
            boxes,
            image_sizes=batch.image_sizes.index_select(0, image_indices),
            features=self.object_extractor(pooled).float(),
            logits=logits,
            class_boxes=class_boxes,
            extractor_state=pyramids,
            image_scales=batch.image_scales.index_select(0, image_indices),
        )

    def compute_union_features(self, objects: ObjectFeatures, pair_indices: Tensor) -> Tensor:
        """Compute the features of Table 4 in Tang et al., with SGB's ReLU after its step 6."""
        # Each distinct union box is pooled once. Both directions of a pair have the same one, as
        # do all pairs of a large box with the boxes inside it.
        image_indices = objects.image_indices[pair_indices[:, 0]]
        union_boxes = compute_union_boxes(*objects.boxes[pair_indices.T])
        rois = torch.cat([image_indices[:, None], union_boxes], 1)
        unique_rois, roi_indices = rois.unique(dim=0, return_inverse=True)
        masks = rasterize_boxes(objects.boxes, objects.image_sizes)[pair_indices]
        masks = masks.contiguous(memory_format=torch.channels_last)
        pyramids = objects.extractor_state
        with autocast(self.dtype, self.device):
            pooled = pyramids.pool_all_levels(unique_rois[:, 1:], unique_rois[:, 0].long())
            visual = self.reduce(pooled).relu_().permute(0, 2, 3, 1).index_select(0, roi_indices)
            combined = self.mask_network(masks).add_(visual.permute(0, 3, 1, 2))
            return self.union_extractor(combined).float()

    def compute_pair_geometry(self, objects: ObjectFeatures, pair_indices: Tensor) -> Tensor:
        """Return the (P, 32) features of `compute_sgb_geometry`."""
        subject_boxes, object_boxes = objects.boxes[pair_indices.T]
        image_sizes = objects.image_sizes[pair_indices[:, 0]]
        return compute_sgb_geometry(subject_boxes, object_boxes, image_sizes)
