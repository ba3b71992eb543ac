"""`Detector` and `train_detector`: a Faster R-CNN that is stored as a run."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from workbench.batching.loader import TrainingBatches
from workbench.common import distributed
from workbench.common.devices import Device, cast_weights, select_compute_dtype, select_device
from workbench.common.errors import WorkbenchError
from workbench.common.files import PathLike, resolve_path, write_json
from workbench.common.hub import resolve_model
from workbench.common.processes import launch_distributed
from workbench.common.settings import MAX_DETECTIONS, SCORE_THRESHOLD, DetectorSettings
from workbench.common.weights import (
    NamedTensors,
    Weights,
    load_weights,
    read_tensors,
    write_weights,
)
from workbench.data.dataset import Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.load import DataLike, load_dataset
from workbench.data.transforms import LabelFlip
from workbench.data.vocabulary import Vocabulary
from workbench.detection.backbone import fold_resnet, read_stages
from workbench.detection.config import DetectorShape
from workbench.detection.faster_rcnn import FasterRCNN
from workbench.detection.losses import DetectorLoss
from workbench.engine.callbacks import Validation
from workbench.engine.reproducibility import use_seed
from workbench.engine.trainer import Callback, Trainer
from workbench.metrics.detection import compute_mean_average_precision, strip_images
from workbench.runs.caveats import AllowedConditions, parse_allowed_conditions
from workbench.runs.data_checks import select_detector_images
from workbench.runs.evaluation import check_ranks_agree_on_evaluation
from workbench.runs.image_selection import select_training_images
from workbench.runs.imagenet_backbone import check_plain_resnet
from workbench.runs.storage.build import move_to_device
from workbench.runs.storage.checkpoints import (
    Checkpoint,
    extract_detector,
    read_checkpoint,
    read_history,
)
from workbench.runs.storage.directory import RunTarget, lock_training_directory, record_status
from workbench.runs.storage.metadata import (
    METRICS_FILENAME,
    WEIGHTS_FILENAME,
    DataReference,
    DetectorMetadata,
    resolve_setting_paths,
)
from workbench.runs.storage.training_statistics import TrainingStatistics
from workbench.runs.training.execution import ExecutionOptions, fit_in_directory

IMAGENET_NORMALIZATION: dict[str, Any] = {
    "pixel_mean": (123.675, 116.28, 103.53),
    "pixel_deviation": (58.395, 57.12, 57.375),
}
BACKBONE_FILENAME = "model.safetensors"
STANDALONE_MAX_DETECTIONS = 256  # SGB's limit for a detector without a relation head


class Detector:
    """A trained Faster R-CNN, opened for detection and evaluation.

    Args:
        checkpoint: A detector run, a relation run with `paper` features, or an SGB .pth file.
        data: The dataset for `evaluate`, or its path.
        precision: The `precision` setting for inference.
        allow: Conditions that give a warning in `evaluate` instead of an error; see `Run`.
        device: "cpu", "cuda" or "cuda:N". None selects CUDA if it is available.

    Raises:
        WorkbenchError: If the checkpoint has no Faster R-CNN.
    """

    def __init__(
        self,
        checkpoint: PathLike | Checkpoint,
        data: DataLike | None = None,
        precision: str = "auto",
        *,
        allow: AllowedConditions = None,
        device: Device = None,
    ) -> None:
        self.device = select_device(device)
        self.allowed_conditions = parse_allowed_conditions(allow)
        self.dataset = None if data is None else load_dataset(data)
        stored = read_checkpoint(checkpoint, self.dataset)
        self.path = stored.path
        self._metadata = stored.metadata
        self._statistics = TrainingStatistics.pop_from_weights(dict(stored.weights))
        vocabulary, shape, weights = extract_detector(stored)
        self.vocabulary = vocabulary
        self.model = _restore_detector(
            shape, len(self.vocabulary.classes), weights, self.path, self.device
        )
        self.dtype = self.model.select_inference_dtype(precision)
        cast_weights(self.model, self.dtype)

    @property
    def history(self) -> list[dict[str, float]]:
        """The losses and mAP at each validation during training."""
        return read_history(self.path)

    def detect(self, graphs: SceneGraphs, score_threshold: float = SCORE_THRESHOLD) -> SceneGraphs:
        """Detect objects.

        Args:
            graphs: The images. Their annotations are ignored.
            score_threshold: The lowest score that a detection may have.

        Returns:
            The same images with detected labels, scores and boxes. Boxes are x1, y1, x2, y2 in
            pixels of the original image.
        """
        return self.model.detect_objects(graphs, MAX_DETECTIONS, score_threshold, dtype=self.dtype)

    def evaluate(self, split: str = "test") -> dict[str, Any]:
        """Score the detector alone, by SGB's detector protocol, on every image with a box.

        Returns:
            "mAP" at an IoU of 0.5 in percent, with the dataset, split, image count, and the
            "proposals" and "max_detections" of each image, and the caveats in "warnings".
        """
        if self.dataset is None:
            raise WorkbenchError("Detector.evaluate requires a dataset. Pass data= to Detector.")
        vocabulary = Vocabulary(self.vocabulary.classes, self.dataset.vocabulary.predicates)
        dataset = self.dataset.remap_labels(vocabulary, "The detector")
        targets, warnings = select_detector_images(
            self.path, self._metadata, self._statistics, dataset, split, self.allowed_conditions
        )
        score = _compute_map(self.model, targets, self.dtype, is_standalone=True)
        return _describe_score(score, self.dataset, split, targets) | {
            "proposals": self.model.shape.standalone_proposals,
            "max_detections": STANDALONE_MAX_DETECTIONS,
            "warnings": warnings,
        }


def _describe_score(
    score: float, dataset: Dataset, split: str, targets: SceneGraphs
) -> dict[str, Any]:
    return {
        "mAP": score,
        "dataset": dataset.title,
        "split": split,
        "images": len(targets),
        "protocol": "COCO",
    }


def train_detector(
    data: DataLike,
    out: PathLike,
    *,
    resume: bool = False,
    overwrite: bool = False,
    processes: int = 1,
    deterministic: bool | None = None,
    device: Device = None,
    loader_workers: int | None = None,
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> Detector:
    """Train a Faster R-CNN and open it.

    Args:
        data: The dataset, or its path.
        out: The run directory.
        resume: Continue the run in `out`, if there is one, with its stored settings.
        overwrite: Replace the run in `out` once the new one has finished.
        processes: See `train`.
        deterministic: See `train`.
        device: See `train`.
        loader_workers: See `train`.
        callbacks: See `train`.
        **settings: Fields of `DetectorSettings`.
    """
    options = ExecutionOptions(processes, deterministic, device, loader_workers, callbacks)
    dataset = load_dataset(data)
    directory = resolve_path(out)
    setting_overrides = resolve_setting_paths(settings)
    with lock_training_directory(
        directory, "detector", dataset, setting_overrides, resume=resume, overwrite=overwrite
    ) as target:
        if not target.is_finished:
            detector_settings = (
                target.metadata.settings
                if target.metadata
                else DetectorSettings.create(**setting_overrides)
            )
            launch_distributed(
                partial(_train_rank, dataset, target, detector_settings, options), processes
            )
    return Detector(directory, dataset, device=device)


@distributed.propagate_errors()
def _train_rank(
    dataset: Dataset, target: RunTarget, settings: DetectorSettings, options: ExecutionOptions
) -> None:
    directory, stored_metadata = target.directory, target.metadata
    device = select_device(options.device)
    dtype = select_compute_dtype(settings.precision, device)
    with use_seed(settings.seed, options.deterministic, device):
        revision = stored_metadata.model_revisions.get("backbone") if stored_metadata else None
        backbone = resolve_model(settings.backbone, revision, BACKBONE_FILENAME)
        path = backbone.fetch_file(BACKBONE_FILENAME)
        backbone_tensors = _read_backbone(path, settings.backbone)
        model = _build_pretrained_detector(
            settings, len(dataset.vocabulary.classes), backbone_tensors, device
        )
        if not target.has_weights:
            check_plain_resnet(backbone_tensors, path)
        metadata = DetectorMetadata(
            settings=settings,
            shape=model.shape,
            vocabulary=dataset.vocabulary,
            data=DataReference.from_dataset(dataset),
            model_revisions={"backbone": backbone.revision},
            excluded_images=stored_metadata.excluded_images if stored_metadata else None,
        )
        train, validation = select_training_images(dataset, metadata)
        distributed.check_ranks_agree("the image files that they find", train.compute_fingerprint)
        statistics = TrainingStatistics.from_graphs(train, dataset.vocabulary)

        def save_weights() -> None:
            write_weights(
                directory / WEIGHTS_FILENAME, model.state_dict() | statistics.to_tensors()
            )

        with record_status(directory, metadata):
            if not target.has_weights:
                # Once the initial weights are stored, the run can be resumed.
                distributed.run_on_main_process(save_weights)
            batches = TrainingBatches(
                train,
                LabelFlip(dataset.vocabulary),
                settings,
                model.preprocessor,
                device,
                loader_workers=options.loader_workers,
            )
            trainer = Trainer(
                DetectorLoss(model, settings.proposals, settings.box_samples),
                batches,
                settings,
                step_count=batches.step_count,
                steps_per_epoch=batches.steps_per_epoch,
                device=device,
                dtype=dtype,
            )
            validation_callback = Validation(
                lambda: {"mAP": _compute_map(model, validation, dtype)}, save_weights
            )
            metadata.reason = fit_in_directory(
                trainer, directory, validation_callback, options.callbacks
            )
            best_score = max(row["mAP"] for row in trainer.history)
            metrics = _describe_score(best_score, dataset, "val", validation)
            metrics |= {"proposals": model.shape.proposals, "max_detections": MAX_DETECTIONS}
            metrics["warnings"] = [*dataset.warnings]
            distributed.run_on_main_process(
                lambda: write_json(directory / METRICS_FILENAME, metrics)
            )


def _read_backbone(path: Path, name: str) -> NamedTensors:
    tensors = read_tensors(path)
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise WorkbenchError(f"backbone={name!r} must hold a state dict: tensors by name.")
    return NamedTensors(tensors, name)


def _build_pretrained_detector(
    settings: DetectorSettings,
    class_count: int,
    backbone_tensors: NamedTensors,
    device: torch.device,
) -> FasterRCNN:
    """Build a detector on an ImageNet ResNet or ResNeXt with torchvision's tensor names."""
    shape = DetectorShape(
        stem=len(backbone_tensors["conv1.weight"]),
        stages=read_stages(backbone_tensors),
        pyramid=settings.pyramid_width,
        head=settings.head_width,
        short_side=settings.short_side,
        long_side=settings.long_side,
        proposals=max(1, settings.proposals // 2),
        **IMAGENET_NORMALIZATION,
    )
    model = FasterRCNN(shape, class_count)
    model.body.load_state_dict(fold_resnet(model.body, backbone_tensors, stem="", epsilon=1e-5))
    move_to_device(model, device).body.unfreeze()
    return model


def _restore_detector(
    shape: DetectorShape, class_count: int, weights: Weights, origin: Path, device: torch.device
) -> FasterRCNN:
    with torch.device("meta"):
        model = FasterRCNN(shape, class_count)
    load_weights(model, weights, origin)
    return move_to_device(model, device).requires_grad_(False)


def _compute_map(
    model: FasterRCNN, targets: SceneGraphs, dtype: torch.dtype, is_standalone: bool = False
) -> float:
    """Return the mAP in percent. In a process group, the ranks divide the images."""
    with distributed.propagate_errors():
        check_ranks_agree_on_evaluation(model, targets)
        max_boxes = STANDALONE_MAX_DETECTIONS if is_standalone else MAX_DETECTIONS
        detections = model.detect_objects(
            distributed.get_shard(targets),
            max_boxes,
            SCORE_THRESHOLD,
            dtype=dtype,
            standalone=is_standalone,
        )
        local_detections = map(strip_images, detections)
        gathered = SceneGraphs.concat(
            [*distributed.gather_in_order(local_detections, len(targets))]
        )
    return compute_mean_average_precision(targets, gathered)
