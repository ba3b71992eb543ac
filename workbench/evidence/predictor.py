"""The inference loop, from a data loader to Evidence."""

import copy
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from workbench.batching.batch import Batch
from workbench.batching.loader import BatchDataset, load_windows
from workbench.batching.samplers import MAX_PADDED_PAIRS, split_into_windows
from workbench.common import distributed
from workbench.common.boxes import clamp_inverted_boxes
from workbench.common.devices import autocast
from workbench.common.errors import WorkbenchError
from workbench.common.progress import create_progress_bar
from workbench.common.ragged import Array
from workbench.common.settings import DEFAULT_OPEN_VOCABULARY_DETECTOR
from workbench.common.transfers import start_copy_to_host
from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import Vocabulary
from workbench.detection.open_vocabulary import OpenVocabularyDetector
from workbench.detection.registered import RegisteredDetector
from workbench.evidence.evidence import FACTUAL_BRANCHES, Evidence
from workbench.models.base import RelationModel, RelationOutput
from workbench.models.interventions import Intervention, MeanAccumulator
from workbench.models.label_decoding import decode_labels

T = TypeVar("T")
Result = TypeVar("Result")
# Queues the work on a device batch, and returns a function that waits for its host result.
StartBatch = Callable[[Batch], Callable[[], Result]]
MAX_LOGITS = 10_100_000  # of one branch in a batch; it lowers MAX_PADDED_PAIRS above 100 predicates


class Predictor:
    """Runs a relation model on images, with the task and intervention of its settings.

    Feature extractors use 16 bits where they can. The relation head, which is cheap and whose
    logits are subtracted from each other, runs in float32.

    Args:
        model: The model, on its device.
        vocabulary: The model's class and predicate names.
        can_label_boxes: Whether the model was trained to classify boxes.
        loader_workers: The number of data loader processes. None selects it automatically.

    Attributes:
        box_detector: The open-vocabulary detector that gives the input boxes, if any does.
        input_task: The `task` of the model's batches. With a `box_detector`, it is not "sgdet".
    """

    def __init__(
        self,
        model: RelationModel,
        vocabulary: Vocabulary,
        can_label_boxes: bool,
        loader_workers: int | None = None,
    ) -> None:
        settings = model.settings
        self.model = model
        self.settings = settings
        self.intervention = Intervention.from_name(settings.intervention, settings.fill)
        self.can_label_boxes = can_label_boxes
        self.loader_workers = loader_workers
        # The detector loads its weights at its first use.
        name = settings.open_vocabulary_detector or DEFAULT_OPEN_VOCABULARY_DETECTOR
        revision = model.model_revisions.get("open_vocabulary")
        device = model.source.device
        self._detector = (
            RegisteredDetector(name, settings.hyperparameters, vocabulary, device)
            if settings.has_registered_detector
            else OpenVocabularyDetector(
                name, vocabulary.classes, settings.precision, revision, device
            )
        )
        self._set_task(settings.task)

    def _set_task(self, task: str) -> None:
        self.box_detector = None
        self.input_task = task
        if task == "sgdet" and self.settings.open_vocabulary_detector:
            self.box_detector = self._detector
            self.input_task = "sgcls" if self.can_label_boxes else "predcls"
        if self.input_task != "predcls" and not self.can_label_boxes:
            raise WorkbenchError(
                f"This model was trained for predcls and cannot label boxes, as task={task!r} "
                f"requires. Use a model trained for {task}, or sgdet with an open-vocabulary "
                f"detector, as in --set open_vocabulary={DEFAULT_OPEN_VOCABULARY_DETECTOR}."
            )

    def with_detected_boxes(self) -> "Predictor":
        """Return a predictor for SGDet."""
        predictor = copy.copy(self)
        predictor._set_task("sgdet")
        return predictor

    def with_given_boxes(self, has_labels: bool) -> "Predictor":
        """Return a predictor for PredCls if `has_labels`, and else for SGCls."""
        predictor = copy.copy(self)
        predictor.box_detector = None
        predictor.input_task = "predcls" if has_labels else "sgcls"
        return predictor

    def fill_missing_labels(self, image: SceneGraphs) -> SceneGraphs:
        """Label the unlabeled boxes of one image with the model, or else with the detector."""
        if (has_label := image.labels > 0).all():
            return image
        if self.can_label_boxes:
            predictor = self.with_given_boxes(has_labels=False)
            [evidence] = predictor(image, FACTUAL_BRANCHES, cache=False)
            labels, scores = evidence.objects.labels, evidence.objects.scores
        else:
            labels, label_scores = self._detector.label_boxes(image)
            scores = image.scores * label_scores
        labels = np.where(has_label, image.labels, labels)
        return replace(image, labels=labels, scores=np.where(has_label, image.scores, scores))

    def select_input_boxes(self, graphs: SceneGraphs, cache: bool = True) -> SceneGraphs:
        """Return the images with the model's input boxes: their own, or the `box_detector`'s.

        Args:
            graphs: The images.
            cache: Whether to store new detections.

        Raises:
            WorkbenchError: If the task is PredCls and a box has no label.
        """
        if self.box_detector and len(graphs):
            limits = self.settings.max_boxes, self.settings.score_threshold
            frequencies = self.get_class_frequencies()
            return self.box_detector.detect_objects(graphs, *limits, cache, frequencies)
        if self.input_task == "predcls" and (is_unlabeled := graphs.labels == 0).any():
            image_index = graphs.box_image_indices[is_unlabeled.argmax()]
            raise WorkbenchError(
                f"predcls needs labels, and a box of {graphs.ids[image_index]} has none."
            )
        return graphs

    def get_class_frequencies(self) -> Array:
        """Return the (C,) class fractions of the training boxes; uniform ones if unknown."""
        label_point = getattr(self.model, "label_node", None)
        if label_point is None or not label_point.is_measured:
            return self._detector.uniform_frequencies
        return label_point.mean.cpu().numpy()

    def __call__(
        self, graphs: SceneGraphs, branch_names: Collection[str], cache: bool = True
    ) -> Iterator[Evidence]:
        """Yield the Evidence of consecutive batches.

        Args:
            graphs: The images.
            branch_names: The branches to compute.
            cache: Whether to store new features and detections.
        """
        dataset, windows = self._plan_batches(graphs, cache)
        start_batch = partial(self._start_prediction, branch_names)
        yield from self._run_batches(dataset, windows, "Predicting", start_batch)

    def map_evidence(
        self,
        graphs: SceneGraphs,
        branch_names: Collection[str],
        function: Callable[[slice, Evidence], T],
    ) -> Iterator[T]:
        """Yield `function(window, evidence)` of consecutive batches, sharded across the ranks."""
        start_batch = partial(self._start_prediction, branch_names)
        return self._map_sharded(graphs, "Predicting", start_batch, function)

    def measure_means(self, train: SceneGraphs) -> None:
        """Set each intervention point's mean to its exact value over the images of `train`."""
        accumulator = MeanAccumulator()

        def accumulate_batch(batch: Batch) -> Callable[[], None]:
            self.model.visit_intervention_points(self.model.source(batch), accumulator)
            return lambda: None

        with distributed.propagate_errors():
            deque(self._map_sharded(train, "Measuring means", accumulate_batch, lambda *_: None), 0)
            accumulator.store_means(self.model)

    def _map_sharded(
        self,
        graphs: SceneGraphs,
        description: str,
        start_batch: StartBatch[Result],
        function: Callable[[slice, Result], T],
    ) -> Iterator[T]:
        """Shard the batches of a single process, since a batch's composition affects rounding."""
        dataset, windows = self._plan_batches(graphs, cache=True)
        local_windows = distributed.get_shard(windows)
        results = self._run_batches(dataset, local_windows, description, start_batch)
        return distributed.gather_in_order(map(function, local_windows, results), len(windows))

    def _plan_batches(self, graphs: SceneGraphs, cache: bool) -> tuple[BatchDataset, list[slice]]:
        self.model.eval()
        extractor = self.model.source
        inputs = self.select_input_boxes(graphs, cache)
        if cache:
            extractor.fill_cache(inputs)
        max_padded_pairs = min(MAX_PADDED_PAIRS, MAX_LOGITS // len(self.model.trained))
        windows = split_into_windows(inputs.box_counts, extractor.images_per_pass, max_padded_pairs)
        return BatchDataset(inputs, extractor.preprocessor, self.input_task), windows

    def _run_batches(
        self,
        dataset: BatchDataset,
        windows: list[slice],
        description: str,
        start_batch: StartBatch[Result],
    ) -> Iterator[Result]:
        """Yield each batch's result. The caller processes it while a GPU runs the next backbone."""
        extractor = self.model.source
        device = extractor.device
        wait_for_result = None
        host_batches = load_windows(dataset, windows, device, self.loader_workers)
        for host_batch in create_progress_bar(host_batches, description, total=len(windows)):
            with torch.no_grad(), autocast(torch.float32, device):
                batch = extractor.run_backbone(host_batch.to(device))
            if wait_for_result:
                yield wait_for_result()
            with torch.no_grad(), autocast(torch.float32, device):
                wait_for_result = start_batch(batch)
            del batch  # frees the feature maps before the next are computed
        if wait_for_result:
            yield wait_for_result()

    def _start_prediction(
        self, branch_names: Collection[str], batch: Batch
    ) -> Callable[[], Evidence]:
        model = self.model
        output = model(batch, branch_names=branch_names, intervention=self.intervention)
        wait_for_copy = start_copy_to_host(
            pairs=output.pair_indices,
            branches=output.branch_logits,
            columns=_compute_object_columns(output),
            trained=model.trained,
        )
        graphs = output.objects.graphs  # the closure must not keep the feature maps

        def wait_for_evidence() -> Evidence:
            host = wait_for_copy()
            return Evidence(
                objects=_replace_columns(graphs, host["columns"]),
                pairs=host["pairs"].numpy(),
                branches=host["branches"],
                fusion=model.fusion,
                sigmoid=model.settings.uses_sigmoid,
                untrained=~host["trained"].numpy(),
                counts=model.predicate_counts,
            )

        return wait_for_evidence


def _compute_object_columns(output: RelationOutput) -> dict[str, Tensor]:
    """Return those of the (N,) labels, (N,) scores and (N, 4) boxes that the model predicts."""
    objects, logits = output.objects, output.object_logits
    if logits is None:
        return {}
    labels = decode_labels(objects, logits)
    rows = torch.arange(len(labels), device=labels.device)
    columns = {"labels": labels, "scores": logits.softmax(1)[rows, labels]}
    if objects.class_boxes is None or objects.image_scales is None:
        return columns
    return columns | {
        "boxes": objects.class_boxes[rows, labels] / objects.image_scales.repeat(1, 2)
    }


def _replace_columns(graphs: SceneGraphs, columns: dict[str, Tensor]) -> SceneGraphs:
    arrays = {name: column.numpy() for name, column in columns.items()}
    return replace(
        graphs,
        relations=graphs.relations[:0],
        labels=arrays.get("labels", graphs.labels),
        scores=graphs.scores * arrays.get("scores", 1),
        boxes=clamp_inverted_boxes(arrays["boxes"]) if "boxes" in arrays else graphs.boxes,
    )
