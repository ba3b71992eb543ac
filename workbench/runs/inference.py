"""Inference on images that belong to no dataset."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np

from workbench.batching.loader import map_images
from workbench.common.devices import Device
from workbench.common.errors import WorkbenchError, resolve_choice
from workbench.common.files import PathLike
from workbench.common.progress import create_progress_bar
from workbench.common.settings import TASKS
from workbench.data.graphs import SceneGraphs, open_image
from workbench.data.images.memory import MemoryImage
from workbench.data.images.video import VideoFrame
from workbench.decision.decision import Decision
from workbench.decision.predictions import Predictions
from workbench.evidence.evidence import Evidence
from workbench.evidence.predictor import Predictor
from workbench.runs.image_inputs import ImageInputs, open_images
from workbench.runs.run import Run
from workbench.runs.user_boxes import BoxesLike, attach_user_boxes

ImagePaths = PathLike | Sequence[PathLike]
CUDA_BATCH_SIZE = 16  # images that are decoded and predicted together
CPU_BATCH_SIZE = 1  # a CPU gains nothing from batches


def open_run(checkpoint: Run | PathLike, device: Device = None, **settings: Any) -> Run:
    """Open a checkpoint with `settings`, or return an open `Run` on `device`.

    Raises:
        WorkbenchError: If `checkpoint` is a `Run` and a setting is not None.
    """
    if not isinstance(checkpoint, Run):
        return Run(checkpoint, device=device, **settings)
    if given_names := [name for name, value in settings.items() if value is not None]:
        raise WorkbenchError(f"The run is open already. Give {given_names[0]} to Run(...) instead.")
    return checkpoint.open_on_device(device)


class ImageInference:
    """Runs a model on images, in uncached batches and in constant memory and disk space.

    Args:
        run: The model.
        images: See `open_images`.
        boxes: The boxes of the images; see `attach_user_boxes`. None detects them.
        categories: A file with the class names for `boxes`.
        task: "sgcls" ignores the labels of `boxes`. None infers the task from `boxes`.
        frame_interval: See `open_images`.

    Attributes:
        batch_size: The maximum number of images per pass.
        read_errors: The error message of each image that could not be read so far, by id.

    Raises:
        WorkbenchError: If `task` or `categories` conflicts with `boxes`.
    """

    def __init__(
        self,
        run: Run,
        images: ImageInputs,
        boxes: BoxesLike | None = None,
        categories: PathLike | None = None,
        task: str | None = None,
        frame_interval: float | None = None,
    ) -> None:
        task = task and resolve_choice("task", task, TASKS)
        if task and (task == "sgdet") != (boxes is None):
            raise WorkbenchError(
                "The task for images without boxes is sgdet. With --boxes, it is predcls or sgcls."
            )
        if categories and boxes is None:
            raise WorkbenchError("--categories names the classes of --boxes. Give both.")
        self.run = run
        self.task = "sgdet"
        self.images = open_images(images, frame_interval=frame_interval)
        if boxes is not None:
            self.images = attach_user_boxes(self.images, boxes, run.vocabulary, categories)
            if task == "sgcls":
                self.images = replace(self.images, labels=np.zeros_like(self.images.labels))
            self.task = task or ("predcls" if self.images.labels.all() else "sgcls")
        self.batch_size = CUDA_BATCH_SIZE if run.device.type == "cuda" else CPU_BATCH_SIZE
        self.read_errors: dict[str, str] = {}
        # An image is often displayed and then saved.
        self._get_batch_evidence = lru_cache(1)(self._compute_batch_evidence)

    def predict(self, images: SceneGraphs, decision: Decision) -> Iterator[Predictions]:
        """Yield the predictions of consecutive batches. An unreadable image is logged and skipped.

        Raises:
            WorkbenchError: If no image can be read.
        """
        branch_names = decision.get_required_branches(self.run.model.fusion)
        image_ids = images.ids
        with create_progress_bar(None, "Predicting", total=len(images), unit="image") as progress:
            for start in range(0, len(images), self.batch_size):
                batch_ids = tuple(image_ids[start : start + self.batch_size])
                batches = self._get_batch_evidence(batch_ids, branch_names)
                for message in self._list_read_errors(batch_ids):
                    if len(image_ids) == 1:
                        raise WorkbenchError(message)
                    logging.getLogger("workbench").warning("%s", message)
                yield from map(decision, batches)
                progress.update(len(batch_ids))
        if all(image_id in self.read_errors for image_id in image_ids):
            raise WorkbenchError(f"None of the {len(image_ids):,} images could be read.")

    def get_evidence(self, image_id: str, branch_names: Collection[str]) -> Evidence:
        """Return the evidence of one image.

        Raises:
            WorkbenchError: If the image cannot be read.
        """
        batches = self._get_batch_evidence((image_id,), frozenset(branch_names))
        if messages := self._list_read_errors([image_id]):
            raise WorkbenchError(messages[0])
        return batches[0]

    def _list_read_errors(self, image_ids: Sequence[str]) -> list[str]:
        messages = [self.read_errors[key] for key in image_ids if key in self.read_errors]
        if messages:
            self._get_batch_evidence.cache_clear()  # the next access reads the files again
        return messages

    def _compute_batch_evidence(
        self, image_ids: Sequence[str], branch_names: Collection[str]
    ) -> list[Evidence]:
        images = self._decode_images(self.images[[self.images.index_by_id[x] for x in image_ids]])
        batches = []
        for predictor, group in self._assign_predictors(images) if len(images) else ():
            for evidence in predictor(group, branch_names, cache=False):
                # A result must not keep the decoded pixels alive.
                sources = [image.source for image in evidence.objects.images]
                objects = replace(evidence.objects, images=np.array(sources, object))
                batches.append(replace(evidence, objects=objects))
        return batches

    def _decode_images(self, images: SceneGraphs) -> SceneGraphs:
        """Return the readable images as `MemoryImage`, and update `read_errors`."""

        def decode_image(graphs: SceneGraphs, index: int) -> MemoryImage | None:
            self.read_errors.pop(graphs.ids[index], None)
            try:
                return MemoryImage(graphs.images[index].open(), graphs.images[index])
            except WorkbenchError as error:
                errors[index] = str(error)
                return None

        errors: dict[int, str] = {}
        if any(isinstance(image, VideoFrame) for image in images.images):  # faster in order
            decoded = [decode_image(images, index) for index in range(len(images))]
        else:
            decoded = map_images(decode_image, images)
        self.read_errors.update({images.ids[index]: errors[index] for index in sorted(errors)})
        images = replace(images, images=np.array(decoded, object))
        return images[images.has_image]

    def _assign_predictors(self, images: SceneGraphs) -> Iterator[tuple[Predictor, SceneGraphs]]:
        """Yield consecutive groups of images, each with the predictor of its task."""
        predictor = self.run.predictor
        if self.task == "sgdet":
            yield predictor.with_detected_boxes(), images
            return
        prepared = []
        for image in images:
            _check_boxes_inside_image(image)
            # A model that labels boxes does so in the same pass, unless some labels are given.
            if self.task == "sgcls" and (image.labels.any() or not predictor.can_label_boxes):
                image = predictor.fill_missing_labels(image)
            prepared.append(image)
        groups = groupby(prepared, lambda image: self.task == "predcls" or bool(image.labels.all()))
        for has_labels, group in groups:
            yield predictor.with_given_boxes(has_labels), SceneGraphs.concat([*group])


def _check_boxes_inside_image(image: SceneGraphs) -> None:
    _, size = open_image(image, 0)
    if len(outside_indices := np.flatnonzero((image.boxes[:, :2] > size).any(1))):
        raise WorkbenchError(
            f"Box {outside_indices[0]} of {image.ids[0]} lies outside the image's {size[0]:g} × "
            f"{size[1]:g} pixels. A box is x1, y1, x2, y2 in the image after its EXIF rotation."
        )
