"""Faster R-CNN with a feature pyramid, as SGB defines it."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.detection.faster_rcnn import TwoMLPHead

from workbench.batching.batch import Batch
from workbench.batching.loader import BatchDataset, load_windows
from workbench.common import ragged
from workbench.common.devices import Float32Linear, autocast, select_compute_dtype
from workbench.common.progress import create_progress_bar
from workbench.common.ragged import Array
from workbench.common.transfers import copy_to_device
from workbench.data.graphs import SceneGraphs
from workbench.detection import ops
from workbench.detection.backbone import ResNet
from workbench.detection.base import Detections
from workbench.detection.config import DetectorShape
from workbench.detection.fpn import FeaturePyramids, PyramidNetwork
from workbench.detection.postprocessing import apply_class_nms, select_detections, threshold_scores
from workbench.detection.preprocessing import ResizePreprocessor, compute_padded_sizes, group_images
from workbench.detection.roi_align import POOLED_SIZE
from workbench.detection.rpn import ProposalNetwork, select_proposals

DELTA_WEIGHTS = (10.0, 10.0, 5.0, 5.0)
SMALL_DETECTOR_PARAMETERS = 20_000_000  # Tang et al.'s detector has 160 million


def build_box_extractor(shape: DetectorShape) -> nn.Module:
    """Build fc6 and fc7, which map (N, channels, 7, 7) pooled boxes to (N, shape.head)."""
    return TwoMLPHead(shape.pyramid * POOLED_SIZE**2, shape.head)


class FasterRCNN(nn.Module):
    """A backbone, a feature pyramid, a region proposal network and a box head.

    Args:
        shape: The architecture.
        class_count: The number of object classes, including the background.
    """

    def __init__(self, shape: DetectorShape, class_count: int) -> None:
        super().__init__()
        self.shape = shape
        self.body = ResNet(shape.stem, shape.stages)
        widths = [stage.outputs for stage in shape.stages]
        self.fpn = PyramidNetwork(widths, shape.pyramid)
        self.rpn = ProposalNetwork(shape.pyramid)
        self.extractor = build_box_extractor(shape)
        self.classifier = Float32Linear(shape.head, class_count)
        self.regressor = Float32Linear(shape.head, 4 * class_count)
        for layer, deviation in (self.classifier, 0.01), (self.regressor, 0.001):
            nn.init.normal_(layer.weight, std=deviation)
            nn.init.zeros_(layer.bias)

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return self.classifier.weight.device

    @property
    def images_per_pass(self) -> int:
        """The maximum image count of one inference batch. A CPU gains nothing from batches."""
        return 16 if self.device.type == "cuda" else 1

    @property
    def preprocessor(self) -> ResizePreprocessor:
        """The host-side preprocessing of this detector's batches."""
        return ResizePreprocessor(self.shape)

    def select_inference_dtype(self, precision: str) -> torch.dtype:
        """Return the autocast dtype for the `precision` setting; float32 for a small detector.

        16-bit rounding reorders near-ties, which changes recall on a few hundred images by up to
        half a point. A small detector is fast enough without it.
        """
        parameter_count = sum(parameter.numel() for parameter in self.parameters())
        is_small = parameter_count < SMALL_DETECTOR_PARAMETERS
        return select_compute_dtype("fp32" if is_small else precision, self.device)

    def upload_array(self, values: Array) -> Tensor:
        """Copy a host array to the model's device, without blocking."""
        return copy_to_device(values, self.device)

    def forward(
        self, batch: Batch, max_boxes: int, score_threshold: float, *, standalone: bool = False
    ) -> Detections:
        """Detect the objects of a device batch. `DetectorLoss` computes the training losses.

        Args:
            batch: Images from `preprocessor`, perhaps with their `backbone_output`.
            max_boxes: The maximum number of detections per image.
            score_threshold: The score that a detection must exceed.
            standalone: Whether to follow SGB's protocol for a detector without a relation head,
                which orders detections by score. Otherwise they are in proposal order, and in
                training mode the annotated boxes are added to the proposals.
        """
        pyramids = batch.backbone_output or self.compute_pyramids(batch)
        detect = self._detect_standalone if standalone else self._detect_for_relations
        return detect(batch, pyramids, max_boxes, score_threshold)

    @torch.no_grad()
    def detect_objects(
        self,
        graphs: SceneGraphs,
        max_boxes: int,
        score_threshold: float,
        *,
        dtype: torch.dtype = torch.float32,
        standalone: bool = False,
    ) -> SceneGraphs:
        """Implement `ObjectDetector`, in evaluation mode.

        Args:
            graphs: The images.
            max_boxes: See `forward`.
            score_threshold: See `forward`.
            dtype: The autocast type.
            standalone: See `forward`.
        """
        self.eval()
        size = self.images_per_pass
        windows = [slice(start, start + size) for start in range(0, len(graphs), size)]
        dataset = BatchDataset(graphs, self.preprocessor, "sgdet")
        batches = load_windows(dataset, windows, self.device)
        parts = []
        for batch in create_progress_bar(batches, "Detecting", total=len(windows)):
            with autocast(dtype, self.device):
                detections = self(
                    batch.to(self.device), max_boxes, score_threshold, standalone=standalone
                )
            transform = batch.get_transform()
            part = transform.map_to_original(batch.graphs, detections.counts, detections.boxes)
            labels = detections.labels.cpu().numpy()
            parts.append(replace(part, labels=labels, scores=detections.scores.cpu().numpy()))
        return SceneGraphs.concat(parts)

    def compute_pyramids(self, batch: Batch, max_pooled_boxes: float = math.inf) -> FeaturePyramids:
        """Queue the backbone passes of a device batch, without waiting for the device.

        Args:
            batch: Images from `preprocessor`.
            max_pooled_boxes: An upper bound on the boxes that will be pooled. The proposal
                network requires the default.
        """
        sizes = batch.get_transform().sizes
        is_cpu = self.classifier.weight.is_cpu
        # P2's last convolution is a tenth of all the work, and a few boxes read few of its cells.
        p2_cell_count = sizes.prod(1).sum() / 4**2
        is_sparse = is_cpu and 2 * max_pooled_boxes * POOLED_SIZE**2 < p2_cell_count
        if is_cpu:  # the maps of several images would be allocated from the system in every layer
            groups = [[index] for index in range(len(sizes))]
        else:
            groups = group_images(sizes, by_orientation=self.training)
        batches = (self._collate_images(batch, group) for group in groups)
        maps = [self.fpn(self.body(images), is_sparse) for images in batches]
        return FeaturePyramids(maps, groups, self.fpn.layer_blocks[0][0] if is_sparse else None)

    def _collate_images(self, batch: Batch, indices: list[int]) -> Tensor:
        """Return normalized, zero-padded (len(indices), 3, H, W) float32 channels-last images."""
        assert batch.images is not None
        statistics = np.array([self.shape.pixel_mean, self.shape.pixel_deviation], np.float32)
        mean, deviation = self.upload_array(statistics)
        width, height = compute_padded_sizes(batch.get_transform().sizes[indices]).max(0)
        images = mean.new_zeros(len(indices), height, width, 3)
        for target, index in zip(images, indices, strict=True):
            pixels = batch.images[index].permute(1, 2, 0)
            torch.div(pixels - mean, deviation, out=target[: len(pixels), : pixels.shape[1]])
        return images.permute(0, 3, 1, 2)

    def propose_boxes(
        self, anchors: list[Tensor], batch: Batch, count: int, add_targets: bool
    ) -> tuple[Tensor, Tensor]:
        """Return (B, S, 4) proposals in input pixels, and a (B, S) mask of the valid ones.

        Args:
            anchors: The proposal network's output for each level.
            batch: The B images.
            count: The maximum number of proposals per image.
            add_targets: Whether the batch's annotated boxes follow the proposals, as in training.
        """
        boxes, is_valid = select_proposals(anchors, batch.image_sizes, count)
        if not add_targets:
            return boxes, is_valid
        padded = ragged.pad_groups(np.arange(len(batch.boxes)), batch.graphs.box_counts)
        rows, is_present = map(self.upload_array, padded)
        targets = batch.boxes[rows] * is_present[..., None]
        return torch.cat([boxes, targets], 1), torch.cat([is_valid, is_present], 1)

    def _detect_for_relations(
        self, batch: Batch, pyramids: FeaturePyramids, max_boxes: int, score_threshold: float
    ) -> Detections:
        """Detect as SGB does before a relation head: one class per proposal, in proposal order."""
        anchors = self.rpn(pyramids)
        proposals, is_valid = self.propose_boxes(
            anchors, batch, self.shape.proposals, self.training
        )
        logits, class_boxes = self._apply_box_head(batch, pyramids, proposals)
        probabilities = logits.softmax(2) * is_valid[..., None]
        scores, labels = select_detections(probabilities, class_boxes, max_boxes, score_threshold)
        indices = scores.nonzero(as_tuple=True)
        labels = labels[indices]
        return Detections(
            counts=scores.count_nonzero(1).cpu().numpy(),
            boxes=class_boxes[*indices, labels],
            labels=labels,
            scores=scores[indices],
            proposals=proposals[indices],
            logits=logits[indices],
            class_boxes=class_boxes[indices],
        )

    def _detect_standalone(
        self, batch: Batch, pyramids: FeaturePyramids, max_boxes: int, score_threshold: float
    ) -> Detections:
        """Detect as SGB does without a relation head, in descending order of score.

        It takes `shape.standalone_proposals` proposals, and a proposal gives one detection
        for each of its classes that survives NMS.
        """
        proposals, is_valid = select_proposals(
            self.rpn(pyramids),
            batch.image_sizes,
            self.shape.standalone_proposals,
            self.shape.proposals,
        )
        logits, class_boxes = self._apply_box_head(batch, pyramids, proposals)
        candidates = threshold_scores(logits.softmax(2) * is_valid[..., None], score_threshold)
        kept_scores = apply_class_nms(candidates, class_boxes).flatten(1)
        scores, flat_indices = kept_scores.topk(min(max_boxes, kept_scores.shape[1]))
        image_indices, ranks = scores.nonzero(as_tuple=True)
        rows, labels = torch.unravel_index(flat_indices[image_indices, ranks], logits.shape[1:])
        return Detections(
            counts=scores.count_nonzero(1).cpu().numpy(),
            boxes=class_boxes[image_indices, rows, labels],
            labels=labels,
            scores=scores[image_indices, ranks],
            proposals=proposals[image_indices, rows],
            logits=logits[image_indices, rows],
            class_boxes=class_boxes[image_indices, rows],
        )

    def _apply_box_head(
        self, batch: Batch, pyramids: FeaturePyramids, proposals: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Map (B, S, 4) proposals to (B, S, C) logits and (B, S, C, 4) regressed boxes."""
        shape = proposals.shape[:2]
        boxes = proposals.flatten(0, 1)
        image_indices = torch.arange(len(proposals), device=boxes.device)[:, None].expand(shape)
        features = self.extractor(pyramids.pool_boxes(boxes, image_indices.flatten()))
        class_boxes = ops.decode_boxes(self.regressor(features), boxes, DELTA_WEIGHTS)
        image_sizes = batch.image_sizes[:, None, None]
        class_boxes = ops.clip_boxes(class_boxes.unflatten(0, shape), image_sizes)
        return self.classifier(features).unflatten(0, shape), class_boxes
