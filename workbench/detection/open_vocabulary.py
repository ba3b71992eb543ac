"""The open-vocabulary detector: a pretrained zero-shot model, prompted with the class names."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from workbench.batching.loader import map_images
from workbench.batching.samplers import group_equal_shapes
from workbench.common.cache import SHARD_SIZE, ArrayCache, CacheEntry
from workbench.common.devices import CPU, select_compute_dtype
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.hub import PretrainedModel, resolve_model
from workbench.common.ragged import Array
from workbench.common.settings import DEFAULT_OPEN_VOCABULARY_DETECTOR
from workbench.common.transfers import copy_to_device
from workbench.data.graphs import SceneGraphs, open_image
from workbench.data.vocabulary import normalize_spelling
from workbench.detection.rescoring import rescore_detections, vote_labels
from workbench.detection.zero_shot_models import load_zero_shot_model

RESCORED = "rescored"  # the default detector, with its boxes scored by `rescore_detections`
CLASS_NMS_THRESHOLD = 0.5
MAX_STORED_BOXES = 300  # cached per image, so another box limit or threshold needs no detection
BYTES_PER_BOX = 28  # four float32 corners, an int64 label and a float32 score
MIN_REDUCED_SIDE = 1000  # on an image's short side
CUDA_BATCH_SIZE = 8  # images per forward pass; a CPU is fastest with one
OpenImage = tuple[Image.Image, tuple[float, float]]  # with the size that its boxes refer to


class OpenVocabularyDetector:
    """A zero-shot object detector, which is loaded only for images that are not cached.

    Args:
        name: A Hugging Face hub name, a directory, or "rescored".
        classes: The class names, with the background first.
        precision: The value of the `precision` setting.
        revision: The detector's revision, if a run has stored one.
        device: The device that runs the detector.
        batch_size: The maximum number of images per forward pass.
    """

    def __init__(
        self,
        name: str,
        classes: Sequence[str],
        precision: str = "auto",
        revision: str | None = None,
        device: torch.device = CPU,
        batch_size: int | None = None,
    ) -> None:
        self.is_rescoring = name == RESCORED
        self.name = DEFAULT_OPEN_VOCABULARY_DETECTOR if self.is_rescoring else name
        self.dtype = select_compute_dtype(precision, device)
        self.device = device
        self._revision = revision
        self.prompts = [normalize_spelling(label) for label in classes[1:]]
        self.uniform_frequencies = np.full(len(classes), 1 / len(self.prompts))
        self.batch_size = batch_size or (CUDA_BATCH_SIZE if device.type == "cuda" else 1)

    def detect_objects(
        self,
        graphs: SceneGraphs,
        max_boxes: int,
        score_threshold: float,
        cache: bool = True,
        class_frequencies: Array | None = None,
    ) -> SceneGraphs:
        """Implement `ObjectDetector`.

        Args:
            graphs: The images.
            max_boxes: The maximum number of detections per image.
            score_threshold: The score that a detection must exceed.
            cache: Whether new detections are stored in the cache.
            class_frequencies: (C,) each class's fraction of the training boxes, for rescoring.
                None is uniform.
        """
        if class_frequencies is None:
            class_frequencies = self.uniform_frequencies
        counts, columns = [], []
        for detections in self._iterate_detections(graphs, cache):
            if self.is_rescoring:
                detections = rescore_detections(detections, class_frequencies)
            count = min(max_boxes, int((detections["scores"] > score_threshold).sum()))
            counts.append(count)
            columns.append([detections[name][:count] for name in ("boxes", "labels", "scores")])
        boxes, labels, scores = map(np.concatenate, zip(*columns, strict=True))
        return graphs.replace_boxes(counts, boxes, labels, scores)

    def label_boxes(self, image: SceneGraphs) -> tuple[Array, Array]:
        """Return an (N,) label and its (N,) score for each of the N boxes of one image."""
        [detections] = self._iterate_detections(image, cache=False)
        return vote_labels(image.boxes, detections, len(self.prompts))

    @cached_property
    def _model(self) -> PretrainedModel:
        return resolve_model(self.name, self._revision)

    @cached_property
    def _cache(self) -> ArrayCache:
        settings = self.prompts, self.dtype, CLASS_NMS_THRESHOLD, MAX_STORED_BOXES, MIN_REDUCED_SIDE
        return ArrayCache("boxes", self._model.cache_key, *settings)

    def _iterate_detections(self, graphs: SceneGraphs, cache: bool) -> Iterator[CacheEntry]:
        def compute_entries(offset: int, indices: list[int]) -> Iterator[CacheEntry]:
            selected = graphs[np.add(indices, offset)]
            for window in selected.split_into_batches(self.batch_size):
                yield from self._detect_batch(map_images(open_image, window))

        keys = [*map(compute_fingerprint, graphs.image_signatures, graphs.sizes)]
        if cache:
            entry_bytes = MAX_STORED_BOXES * BYTES_PER_BOX
            self._cache.store_missing_entries(
                keys, partial(compute_entries, 0), lambda x: len(x) * entry_bytes
            )
        for start in range(0, len(keys), SHARD_SIZE):
            chunk = keys[start : start + SHARD_SIZE]
            yield from self._cache.read_entries(chunk, partial(compute_entries, start))

    @torch.inference_mode()
    def _detect_batch(self, images: Sequence[OpenImage]) -> list[CacheEntry]:
        """Detect objects in a batch, with one pass per input size and one copy to the host."""
        model = load_zero_shot_model(self._model, self.dtype, self.device, tuple(self.prompts))
        # No detector uses more pixels, and averaging is far faster than a processor's resizing.
        reduced = [image.reduce(max(min(image.size) // MIN_REDUCED_SIDE, 1)) for image, _ in images]
        inputs = [model.preprocess_image(image) for image in reduced]
        order, results = [], []
        for indices in group_equal_shapes((x.shape for x in inputs), self.batch_size):
            pixel_values = copy_to_device(torch.stack([inputs[x] for x in indices]), self.device)
            parts = [
                torch.cat([boxes.float(), scores[..., None], labels[..., None]], 2)
                for boxes, scores, labels in model.predict_candidates(pixel_values)
            ]
            order += indices
            results.append(torch.cat(parts, 1))
        candidates = torch.cat(results).cpu()[torch.tensor(order).argsort()]
        return [
            _select_boxes(rows, np.divide(model.get_box_scale(image), image.size), image_size)
            for rows, image, (_, image_size) in zip(candidates, reduced, images, strict=True)
        ]


def _select_boxes(
    candidates: Tensor, box_scale: Array, image_size: tuple[float, float]
) -> CacheEntry:
    """Apply NMS within each class to one image's candidates.

    Args:
        candidates: (Q, 6) center x, center y, width, height, score and prompt index, on the host.
        box_scale: (2,) the extent that the boxes are fractions of, in multiples of the image size.
        image_size: The width and height that the result refers to.

    Returns:
        The best `boxes` (x1, y1, x2, y2), `labels` and `scores`, in descending order of score.
    """
    from torchvision.ops import batched_nms, box_convert  # seconds to import

    scores, labels = candidates[:, 4], candidates[:, 5].long() + 1
    limits = torch.tensor(image_size * 2)
    boxes = box_convert(candidates[:, :4], "cxcywh", "xyxy") * limits
    boxes = (boxes * torch.tensor(box_scale).float().tile(2)).clamp(min=0).minimum(limits - 1)
    kept = batched_nms(boxes, scores, labels, CLASS_NMS_THRESHOLD)[:MAX_STORED_BOXES]
    return {
        "boxes": boxes[kept].numpy(),
        "labels": labels[kept].numpy(),
        "scores": scores[kept].numpy(),
    }
