"""The upper bounds that a detector's boxes put on SGDet, measured before relation training."""

import logging

import numpy as np

from workbench.common import distributed
from workbench.data.graphs import SceneGraphs
from workbench.evidence.predictor import Predictor
from workbench.features.paper import FasterRCNNExtractor
from workbench.metrics.detector_recall import BoxCoverage
from workbench.metrics.matching import BoxMatches

MAX_IMAGE_COUNT = 500  # detection then takes a tenth of one validation on VG150
logger = logging.getLogger("workbench")


def report_detector_ceiling(predictor: Predictor, validation: SceneGraphs) -> dict[str, float]:
    """Log the detector's recall and the ceilings on R@K and mR@K. Every rank must call this.

    Args:
        predictor: Has the model to train.
        validation: The validation images. Of more than `MAX_IMAGE_COUNT`, evenly spaced ones are
            used.

    Returns:
        The percentages of `BoxCoverage.compute`. Empty if no detector gives the model its boxes.
    """
    if predictor.settings.task != "sgdet":
        return {}
    indices = np.linspace(0, len(validation) - 1, min(len(validation), MAX_IMAGE_COUNT))
    targets = validation[indices.round().astype(int)]
    detections = _detect_objects(predictor, targets)
    if detections is None:
        return {}
    coverage = BoxCoverage()
    coverage.add_images(targets, BoxMatches.from_graphs(targets, detections))
    values = coverage.compute()
    if distributed.is_main_process():
        logger.warning(
            "Detector on %s validation images: detector_recall %.1f. With its boxes and labels, "
            "R@K is at most %.1f and mR@K at most %.1f.",
            f"{len(targets):,}",
            values["detector_recall"],
            values["R_ceiling"],
            values["mR_ceiling"],
        )
    return values


def _detect_objects(predictor: Predictor, images: SceneGraphs) -> SceneGraphs | None:
    if predictor.box_detector:
        return predictor.select_input_boxes(images)
    extractor = predictor.model.source
    if not isinstance(extractor, FasterRCNNExtractor):
        return None  # Pixels2Graphs learns its boxes together with the relations
    settings = predictor.settings
    was_training = extractor.detector.training
    detections = extractor.detector.detect_objects(
        images, settings.max_boxes, settings.score_threshold, dtype=extractor.dtype
    )
    extractor.detector.train(was_training)
    return detections
