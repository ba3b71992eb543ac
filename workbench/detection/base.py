"""The interface of object detectors."""

from typing import NamedTuple

import torch
from torch import Tensor

from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import Vocabulary


class Detections(NamedTuple):
    """The N detections of B images with C classes, ordered by image.

    Attributes:
        counts: (B,) host array of each image's detection count.
        boxes: (N, 4) x1, y1, x2, y2 in input pixels.
        labels: (N,) int64 classes.
        scores: (N,) probabilities of those classes.
        proposals: (N, 4) boxes before regression.
        logits: (N, C) class logits, computed on the proposals.
        class_boxes: (N, C, 4) regressed box for each class.
    """

    counts: Array
    boxes: Tensor
    labels: Tensor
    scores: Tensor
    proposals: Tensor
    logits: Tensor
    class_boxes: Tensor


class ObjectDetector:
    """The base class of registered detectors. Each loads and preprocesses images in its own way.

    Args:
        vocabulary: The relation model's names, which the detected labels index.
        device: The device that the relation model runs on.
    """

    def __init__(self, vocabulary: Vocabulary, device: torch.device) -> None:
        self.vocabulary = vocabulary
        self.device = device

    def detect_objects(
        self, graphs: SceneGraphs, max_boxes: int, score_threshold: float
    ) -> SceneGraphs:
        """Return the same images with detected boxes in original pixels, labels and scores.

        Args:
            graphs: The images. Their boxes are ignored.
            max_boxes: The maximum number of detections per image.
            score_threshold: The score that a detection must exceed.
        """
        raise NotImplementedError
