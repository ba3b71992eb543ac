"""Fits the constants of detection/rescoring.py: `python -m workbench.runs.refit DATA`.

DATA is a dataset with image files, in the shipped model's vocabulary. Its test split is not read.
"""

import sys

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from workbench.common.boxes import compute_iou
from workbench.common.errors import WorkbenchError
from workbench.common.ragged import Array
from workbench.common.settings import DEFAULT_OPEN_VOCABULARY_DETECTOR
from workbench.data.graphs import SceneGraphs
from workbench.data.load import DataLike
from workbench.detection.open_vocabulary import MAX_STORED_BOXES, OpenVocabularyDetector
from workbench.detection.rescoring import WEIGHTS, compute_rescoring_features
from workbench.metrics.matching import MIN_IOU
from workbench.runs.run import Run
from workbench.runs.storage.checkpoints import SHIPPED_MODEL_PATH

TRAINING_IMAGE_COUNT = 190  # with the validation images, enough for six parameters


def match_detections(detections: SceneGraphs, targets: SceneGraphs) -> Array:
    """Match each target box of one image to the best unmatched detection of its class.

    Returns:
        (N,) bool: whether each detection, in descending order of score, was matched.
    """
    has_overlap = compute_iou(targets.boxes[:, None], detections.boxes[None]) >= MIN_IOU
    has_label = targets.labels[:, None] == detections.labels
    is_matched = np.zeros(len(detections.boxes), bool)
    for is_candidate in has_overlap & has_label:
        candidate_indices = np.flatnonzero(is_candidate & ~is_matched)
        is_matched[candidate_indices[:1]] = True
    return is_matched


def fit_logistic_regression(inputs: Array, targets: Array) -> Array:
    """Fit (N, D) inputs to (N,) boolean targets, and return D weights followed by the bias."""
    inputs = np.column_stack([inputs, np.ones(len(inputs))])

    def compute_loss_and_gradient(weights: Array) -> tuple[float, Array]:
        logits = inputs @ weights
        loss = (np.logaddexp(0, logits) - targets * logits).sum()
        return loss, inputs.T @ (expit(logits) - targets)

    return minimize(compute_loss_and_gradient, np.zeros(inputs.shape[1]), jac=True).x


def fit_rescoring_weights(data: DataLike) -> dict[str, float]:
    """Return the fitted weight of each rescoring feature, and the "bias"."""
    run = Run(SHIPPED_MODEL_PATH, data, task="sgdet")
    graphs = SceneGraphs.concat([run.split("val"), run.split("train")[:TRAINING_IMAGE_COUNT]])
    detector = OpenVocabularyDetector(
        DEFAULT_OPEN_VOCABULARY_DETECTOR, run.vocabulary.classes, device=run.model.source.device
    )
    class_frequencies = run.predictor.get_class_frequencies()
    inputs, targets = [], []
    for detections, image_targets in zip(
        detector.detect_objects(graphs, MAX_STORED_BOXES, 0), graphs, strict=True
    ):
        features = compute_rescoring_features(
            {"boxes": detections.boxes, "labels": detections.labels, "scores": detections.scores},
            class_frequencies,
        )
        inputs.append(np.column_stack([features[name] for name in WEIGHTS]))
        targets.append(match_detections(detections, image_targets))
    fitted = fit_logistic_regression(np.vstack(inputs), np.concatenate(targets)).round(2).tolist()
    return dict(zip([*WEIGHTS, "bias"], fitted, strict=True))


if __name__ == "__main__":
    try:
        if len(sys.argv) != 2:
            raise WorkbenchError("Give the directory of a dataset with image files.")
        print(fit_rescoring_weights(sys.argv[1]))
    except WorkbenchError as error:
        sys.exit(f"Error: {error}")
