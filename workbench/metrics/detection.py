"""Object detection mAP at IoU 0.5, by the rules of COCO's evaluator."""

from dataclasses import replace
from typing import Self

import numpy as np

from workbench.common import ragged
from workbench.common.accumulator import ChunkedAccumulator
from workbench.common.boxes import compute_box_sizes, compute_iou
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.metrics.base import METRICS, BatchMetric, MetricConfig
from workbench.metrics.batch import MatchedBatch
from workbench.metrics.matching import MIN_IOU, assign_greedily, join_boxes

MAX_DETECTIONS = 100  # of one class in one image
RECALL_POINTS = np.linspace(0, 1, 101)
CHUNK_IMAGE_COUNT = 256  # images matched at once, which bounds the number of box pairs


class BoxAveragePrecision:
    """Matches boxes as they arrive, and keeps nine bytes of each detection."""

    def __init__(self) -> None:
        self._target_labels: ChunkedAccumulator[Array] = ChunkedAccumulator()
        self._keys: ChunkedAccumulator[Array] = ChunkedAccumulator()  # by label and then by score
        self._is_true: ChunkedAccumulator[Array] = ChunkedAccumulator()

    def add_images(self, targets: SceneGraphs, detections: SceneGraphs) -> None:
        """Assign each detection, by descending score, the free box that it overlaps most."""
        groups = detections.box_image_indices * (detections.labels.max(initial=0) + 1)
        rows = ragged.select_top_per_group(
            groups + detections.labels, detections.scores, MAX_DETECTIONS
        )
        ranks = np.full(len(detections.boxes), -1)
        ranks[rows] = np.arange(len(rows))
        target_rows, detection_rows = join_boxes(targets, detections)
        ious = compute_iou(
            _widen_boxes(targets.boxes).take(target_rows, 0),
            _widen_boxes(detections.boxes).take(detection_rows, 0),
        )
        is_link = (ious >= MIN_IOU) & (ranks[detection_rows] >= 0)
        target_rows, link_ranks = target_rows[is_link], ranks[detection_rows[is_link]]
        # Of two boxes with the same IoU, COCO's evaluator assigns the later one.
        order = np.lexsort((-target_rows, -ious[is_link], link_ranks))
        accepted_links = order[assign_greedily(link_ranks[order], target_rows[order])]
        is_true = np.zeros(len(rows), bool)
        is_true[link_ranks[accepted_links]] = True
        keys = ragged.compute_ranking_keys(detections.labels[rows], detections.scores[rows])
        self._target_labels.extend([targets.labels])
        self._keys.extend([keys])
        self._is_true.extend([is_true])

    def merge_state(self, other: Self) -> None:
        """Append the images of `other`. Their order decides between equal scores."""
        self._target_labels.extend(other._target_labels.chunks)
        self._keys.extend(other._keys.chunks)
        self._is_true.extend(other._is_true.chunks)

    @property
    def has_images(self) -> bool:
        """Whether any batch was added."""
        return bool(self._keys.chunks)

    def compute(self) -> float:
        """Compute the mean AP in percent, over the classes that have a ground-truth box."""
        labels, target_counts = np.unique(self._target_labels.concatenate(), return_counts=True)
        keys = self._keys.concatenate()
        order = ragged.argsort_stably(keys)
        keys, is_true = keys[order], self._is_true.concatenate()[order]
        infinite_scores = np.full(len(labels), np.inf)
        starts = np.searchsorted(keys, ragged.compute_ranking_keys(labels, infinite_scores))
        ends = np.searchsorted(keys, ragged.compute_ranking_keys(labels + 1, infinite_scores))
        average_precisions = [
            _compute_average_precision(is_true[start:end], int(target_count))
            for start, end, target_count in zip(starts, ends, target_counts, strict=True)
        ]
        return 100 * float(np.mean(average_precisions))


@METRICS.register_entry("detection", task="sgdet")
class DetectionMetric(BatchMetric):
    """The mAP of the final boxes and labels."""

    def __init__(self, config: MetricConfig) -> None:
        super().__init__(config)
        self.boxes = BoxAveragePrecision()

    def update_batch(self, batch: MatchedBatch) -> None:
        """Match the boxes of one batch. Those of a triplet list have no scores, and so no AP."""
        if len(batch.targets) and not batch.predictions.is_triplet_list:
            self.boxes.add_images(batch.targets, batch.predictions.objects)

    def merge_state(self, other: Self) -> None:
        """Append the boxes of `other`."""
        self.boxes.merge_state(other.boxes)

    def compute(self) -> dict[str, float]:
        """Compute "mAP" in percent, if any image was accumulated."""
        return {"mAP": self.boxes.compute()} if self.boxes.has_images else {}


def strip_images(graphs: SceneGraphs) -> SceneGraphs:
    """Drop the image sources, which may hold pixels, so that `graphs` is cheap to pickle."""
    return replace(graphs, images=np.full(len(graphs), None))


def compute_mean_average_precision(targets: SceneGraphs, detections: SceneGraphs) -> float:
    """Compute the mean AP at IoU 0.5 in percent, over the classes that occur in `targets`.

    Args:
        targets: The ground-truth boxes.
        detections: The scored boxes of the same images, in the same order and coordinates.
    """
    boxes = BoxAveragePrecision()
    for start in range(0, len(targets), CHUNK_IMAGE_COUNT):
        images = slice(start, start + CHUNK_IMAGE_COUNT)
        boxes.add_images(targets[images], detections[images])
    return boxes.compute()


def _widen_boxes(boxes: Array) -> Array:
    """Return the float64 corners that COCO's evaluator derives from a corner and a size."""
    corners = boxes[:, :2].astype(float)
    return np.hstack([corners, corners + compute_box_sizes(boxes) - 1])


def _compute_average_precision(is_true: Array, target_count: int) -> float:
    """Average the interpolated precision of one class's ranked detections at `RECALL_POINTS`."""
    true_ranks = np.flatnonzero(is_true) + 1
    true_counts = np.arange(1, len(true_ranks) + 1)
    precisions = np.append(true_counts / true_ranks, 0)  # 0 for a recall that is never reached
    interpolated = np.maximum.accumulate(precisions[::-1])[::-1]
    return float(interpolated[np.searchsorted(true_counts / target_count, RECALL_POINTS)].mean())
