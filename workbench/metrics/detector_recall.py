"""The recall of a detector's boxes, and the upper bounds that it puts on SGDet's recalls."""

from typing import Self

import numpy as np

from workbench.common.accumulator import ChunkedAccumulator
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.metrics.base import METRICS, BatchMetric, MetricConfig
from workbench.metrics.batch import MatchedBatch
from workbench.metrics.matching import NO_RANK, BoxMatches
from workbench.metrics.recall import RelationRanks


class BoxCoverage:
    """Accumulates which ground-truth boxes, and so which relations, the detections cover."""

    def __init__(self) -> None:
        self.image_count = 0
        self.box_count = 0
        self.detected_count = 0
        self._rows: ChunkedAccumulator[Array] = ChunkedAccumulator()  # image, predicate, rank

    def add_images(self, targets: SceneGraphs, matches: BoxMatches) -> None:
        """Add one batch of ground truth, with the matches of its detections."""
        is_detected = np.bincount(matches.target_rows, minlength=len(targets.boxes)) > 0
        subjects, objects, predicates = targets.relations.T
        ranks = np.where(is_detected[subjects] & is_detected[objects], 0, NO_RANK)
        image_indices = targets.relation_image_indices + self.image_count
        self._rows.extend([np.column_stack([image_indices, predicates, ranks])])
        self.image_count += len(targets)
        self.box_count += len(is_detected)
        self.detected_count += int(is_detected.sum())

    def merge_state(self, other: Self) -> None:
        """Append the images of `other`."""
        offsets = np.array([self.image_count, 0, 0])
        self._rows.extend(chunk + offsets for chunk in other._rows.chunks)
        self.image_count += other.image_count
        self.box_count += other.box_count
        self.detected_count += other.detected_count

    def compute(self, is_pooled: bool = False) -> dict[str, float]:
        """Compute "detector_recall", "R_ceiling" and "mR_ceiling" in percent.

        The ceilings are the R@K and mR@K of a model that finds every relation between two
        detected boxes. With `is_pooled`, they are pooled over all relations.
        """
        image_indices, predicates, ranks = self._rows.concatenate().T
        columns = {"image": image_indices, "predicate": predicates, "R": ranks}
        ideal = RelationRanks(columns, int(predicates.max()) + 1, is_pooled)
        return {
            "detector_recall": 100 * self.detected_count / self.box_count,
            "R_ceiling": ideal.compute_recall(1),
            "mR_ceiling": ideal.compute_mean_recall(1),
        }


@METRICS.register_entry("detector_recall", task="sgdet")
class DetectorRecallMetric(BatchMetric):
    """The values of `BoxCoverage` for the final boxes and labels."""

    def __init__(self, config: MetricConfig) -> None:
        super().__init__(config)
        self.coverage = BoxCoverage()

    def update_batch(self, batch: MatchedBatch) -> None:
        """Add the boxes of one batch."""
        self.coverage.add_images(batch.targets, batch.box_matches)

    def merge_state(self, other: Self) -> None:
        """Append the images of `other`."""
        self.coverage.merge_state(other.coverage)

    def compute(self) -> dict[str, float]:
        """Compute "detector_recall", "R_ceiling" and "mR_ceiling" in percent."""
        return self.coverage.compute(self.config.options.rules.is_pooled)
