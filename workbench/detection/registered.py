"""The adapter that runs a detector from `register_detector` in place of the open-vocabulary one."""

from functools import cached_property

import numpy as np
import torch

from workbench.common.errors import WorkbenchError
from workbench.common.ragged import Array, select_top_per_group
from workbench.common.registry import Hyperparameters, Registry, UserComponent
from workbench.common.settings import MAX_DETECTIONS
from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import Vocabulary
from workbench.detection.base import ObjectDetector
from workbench.detection.rescoring import vote_labels

DETECTORS = Registry[type[ObjectDetector]]("detector", adapt=UserComponent.bind_implementation)


class RegisteredDetector:
    """A registered detector, with the methods of `OpenVocabularyDetector`.

    It is constructed at its first use. Its results are validated, and kept in memory only, since
    they may depend on files that no fingerprint covers.

    Args:
        name: The registered name.
        hyperparameters: `Settings.hyperparameters`.
        vocabulary: The model's names.
        device: The device that the model runs on.
    """

    def __init__(
        self,
        name: str,
        hyperparameters: Hyperparameters,
        vocabulary: Vocabulary,
        device: torch.device,
    ) -> None:
        self.name = name
        self.vocabulary = vocabulary
        self.device = device
        class_count = len(vocabulary.classes)
        self.uniform_frequencies = np.full(class_count, 1 / (class_count - 1))
        # A later edit of the code does not affect this model. PredCls needs no registered detector.
        self._build_detector = (
            DETECTORS.bind_entry(name, hyperparameters) if name in DETECTORS else None
        )
        self._results: dict[tuple[object, ...], SceneGraphs] = {}

    @cached_property
    def _detector(self) -> ObjectDetector:
        if self._build_detector is None:
            raise WorkbenchError(
                f"The detector {self.name!r} was not registered when the run was opened."
            )
        return self._build_detector(self.vocabulary, self.device)

    def detect_objects(
        self,
        graphs: SceneGraphs,
        max_boxes: int,
        score_threshold: float,
        cache: bool = True,
        class_frequencies: Array | None = None,
    ) -> SceneGraphs:
        """Return each image's best detections. `class_frequencies` is ignored."""
        images = graphs.replace_boxes(np.zeros(len(graphs)), [], [], [])  # hides the annotations
        keys = [
            (image_id, signature, *size, max_boxes, score_threshold)
            for image_id, signature, size in zip(
                images.ids, images.image_signatures, images.sizes.tolist(), strict=True
            )
        ]
        results = self._results if cache else {}
        if indices := [index for index, key in enumerate(keys) if key not in results]:
            detections = self._run_detector(images[indices], max_boxes, score_threshold)
            results.update(zip([keys[index] for index in indices], detections, strict=True))
        found = SceneGraphs.concat([results[key] for key in keys])
        return graphs.replace_boxes(found.box_counts, found.boxes, found.labels, found.scores)

    def label_boxes(self, image: SceneGraphs) -> tuple[Array, Array]:
        """Return an (N,) label and its (N,) score for each of the N boxes of one image."""
        found = self.detect_objects(image, MAX_DETECTIONS, 0, cache=False)
        detections = {"boxes": found.boxes, "labels": found.labels, "scores": found.scores}
        return vote_labels(image.boxes, detections, len(self.vocabulary.classes) - 1)

    def _run_detector(
        self, images: SceneGraphs, max_boxes: int, score_threshold: float
    ) -> SceneGraphs:
        with torch.no_grad(), torch.random.fork_rng([]):
            found = self._detector.detect_objects(images, max_boxes, score_threshold)
        subject = f"The detector {self.name!r}"
        if not isinstance(found, SceneGraphs) or not np.array_equal(found.ids, images.ids):
            raise WorkbenchError(
                f"{subject} must return the same images, as `graphs.replace_boxes` does; got "
                f"{found!r}."
            )
        class_count = len(self.vocabulary.classes)
        if ((found.labels < 1) | (found.labels >= class_count)).any():
            raise WorkbenchError(f"{subject} must return labels from 1 to {class_count - 1}.")
        if not ((found.scores >= 0) & (found.scores <= 1)).all():
            raise WorkbenchError(f"{subject} must return scores from 0 to 1.")
        image_indices = found.box_image_indices
        rows = select_top_per_group(image_indices, found.scores, max_boxes)
        rows = rows[found.scores[rows] > score_threshold]
        counts = np.bincount(image_indices[rows], minlength=len(found))
        return images.replace_boxes(
            counts, found.boxes[rows], found.labels[rows], found.scores[rows]
        )
