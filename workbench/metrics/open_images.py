"""The weighted mean average precisions that scene graph papers report on Open Images."""

from typing import Self

import numpy as np

from workbench.metrics.average_precision import AveragePrecision
from workbench.metrics.base import METRICS, TOP_K, BatchMetric, MetricConfig
from workbench.metrics.batch import MatchedBatch

SCORE_WEIGHTS = {"R@50": 0.2, "wmAP_rel": 0.4, "wmAP_phr": 0.4}  # the terms of score_wtd


@METRICS.register_entry("open_images", protocol="oi")
class OpenImagesMetric(BatchMetric):
    """wmAP_rel and wmAP_phr (Zhang et al. 2019), in which both boxes or their union must match."""

    def __init__(self, config: MetricConfig) -> None:
        super().__init__(config)
        self.detections = {"wmAP_rel": AveragePrecision(), "wmAP_phr": AveragePrecision()}

    def update_batch(self, batch: MatchedBatch) -> None:
        """Add the detections of one batch."""
        scores = batch.ranked.triplet_scores
        for name, result in ("wmAP_rel", batch.result), ("wmAP_phr", batch.phrase_result):
            self.detections[name].add_matches(result, scores, TOP_K, requires_higher_iou=True)

    def merge_state(self, other: Self) -> None:
        """Add the detections of `other`."""
        for name, detections in self.detections.items():
            detections.merge_state(other.detections[name])

    def compute(self) -> dict[str, float]:
        """Average the predicates' APs, weighted by their ground-truth counts, in percent."""
        metrics = {}
        for name, detections in self.detections.items():
            values, counts = detections.compute()
            metrics[name] = float(np.nansum(values * counts) / counts.sum())
        return metrics
