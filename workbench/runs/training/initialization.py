"""The start of a training run: its resolved settings and its initial weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.common.devices import Device, select_device
from workbench.common.errors import WorkbenchError, format_list
from workbench.common.files import PathLike
from workbench.common.registry import find_user_component, get_user_components
from workbench.common.settings import UNREGULARIZED_SETTINGS, Settings
from workbench.common.weights import Weights
from workbench.data.dataset import Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.transforms import LabelFlip
from workbench.data.vocabulary import Vocabulary
from workbench.features.backbones import PIXELS_BACKBONE
from workbench.features.registry import create_backbone_cache
from workbench.features.word_vectors import load_word_vectors
from workbench.models.base import RelationModel
from workbench.models.contexts.registry import CONTEXT_ENCODERS
from workbench.models.heads.registry import HEADS
from workbench.models.px2graph import presets
from workbench.runs.caveats import CONDITIONS
from workbench.runs.image_selection import has_image_files, select_training_images
from workbench.runs.leakage import check_trained_images
from workbench.runs.storage.build import build_model, move_to_device, restore_model
from workbench.runs.storage.checkpoints import (
    check_training,
    compute_weights_digest,
    extract_detector,
    read_checkpoint,
)
from workbench.runs.storage.metadata import RunMetadata
from workbench.runs.storage.revisions import resolve_revisions, retain_revisions
from workbench.runs.storage.training_statistics import TrainingStatistics
from workbench.runs.training.memory import check_new_model_memory
from workbench.runs.training.transforms import apply_transforms
from workbench.runs.training.weight_transfer import LabelMatch, WeightTransfer

SMALL_DATASET_IMAGE_COUNT = 2000
# IMP+ sums messages over its input pairs, so training must sample most of them.
SMALL_PRESET_OVERRIDES: dict[str, dict[str, Any]] = {
    "imp": {"hidden_width": 48, "max_pairs": 128},
    "kern": {"hidden_width": 32},
}
PAPER_PRESET_OVERRIDES: dict[str, dict[str, Any]] = {
    "kern": {"optimizer": "adamw", "learning_rate": 2e-5, "batch_size": 2, "weight_decay": 0},
    "transformer": {"batch_size": 16, "learning_rate": 0.016, "steps": 16_000, "schedule": "steps"},
    "penet": {
        "batch_size": 8,
        "learning_rate": 0.008,
        "steps": 60_000,
        "schedule": "steps",
        "max_pairs": 512,
        "embedding_width": 300,
    },
}
LAYOUT_AUXILIARY_TAU = 0.5
REWEIGHTING_LOSSES = ("reweight", "class_balanced", "rwt")
VISION_LANGUAGE_DEFAULTS = {"backbone": "google/siglip-base-patch16-224", "input_side": 176}
ARCHITECTURE_SETTINGS = {
    "model",
    "fusion",
    "features",
    "backbone",
    "detector",
    "preset",
    "refine_logits",
    "input_side",
    "stacks",
    "x_only",
    "shortcut",
}


class InitialState(NamedTuple):
    """A model before its first training step.

    Attributes:
        metadata: The metadata of the new or resumed run.
        model: The model, on the training device.
        statistics: What the initial weights were trained on; None for random weights.
        transformed_images: The result of `apply_transforms`, if initialization has needed it.
    """

    metadata: RunMetadata
    model: RelationModel
    statistics: TrainingStatistics | None = None
    transformed_images: SceneGraphs | None = None

    def build_statistics(self, train: SceneGraphs) -> TrainingStatistics:
        """Return the statistics of `train`, merged with those of the initial weights."""
        settings, vocabulary = self.metadata.settings, self.metadata.vocabulary
        statistics = TrainingStatistics.from_graphs(train, vocabulary)
        if self.metadata.excluded_images and self.metadata.excluded_images.is_legacy:
            # A run of format 1 or 2 resumes with its duplicates, so it gets no signatures.
            statistics = TrainingStatistics.from_graphs_unsigned(train, statistics.counts)
        if settings.mirror and settings.model != "freq":  # a flipped "left of" trains "right of"
            flipped = LabelFlip(vocabulary)(train, np.ones(len(train), bool))[0]
            statistics |= TrainingStatistics.from_graphs_unsigned(flipped)
        return statistics | self.statistics if self.statistics else statistics

    def check_validation(self, validation: SceneGraphs, dataset: Dataset) -> list[str]:
        """Return the caveats of the validation scores, such as images in the initial training."""
        caveats = check_trained_images(self.statistics, validation, dataset, "val", CONDITIONS)
        return [*dataset.warnings, *caveats]


def resolve_settings(
    dataset: Dataset, setting_overrides: dict[str, Any], is_trained: bool = False
) -> Settings:
    """Complete the caller's settings with defaults that suit the dataset and the model.

    The default features are `frozen` if the dataset has images. Generated data needs no download.

    Args:
        dataset: The training data.
        setting_overrides: The settings that the caller gave.
        is_trained: Whether the model exists already, and so contains its detector.

    Raises:
        WorkbenchError: If the settings are invalid or incompatible.
    """
    settings = Settings.create(**_select_defaults(dataset, setting_overrides) | setting_overrides)
    _check_compatibility(settings, is_trained)
    return settings


def _select_defaults(dataset: Dataset, setting_overrides: dict[str, Any]) -> dict[str, Any]:
    requested = Settings.create(**setting_overrides)
    defaults: dict[str, Any] = {}
    if requested.model == "px2graph":
        if requested.preset == "balanced":
            raise WorkbenchError(
                "model='px2graph' requires preset='small' or 'paper'; got preset='balanced'."
            )
        defaults |= UNREGULARIZED_SETTINGS
        defaults |= presets.get_default_settings(requested.preset, setting_overrides)
    elif requested.preset != "paper":
        if has_image_files(dataset):
            defaults["features"] = "frozen"
        # A small dataset would otherwise get too few steps.
        if len(dataset.split("train")) < SMALL_DATASET_IMAGE_COUNT:
            defaults |= {"batch_size": 16, "learning_rate": 0.004}
            if requested.preset == "small" and not setting_overrides.get("steps"):
                defaults["epochs"] = 8
        defaults |= SMALL_PRESET_OVERRIDES.get(requested.qualified_model, {})
    else:
        defaults |= PAPER_PRESET_OVERRIDES.get(requested.qualified_model, {})
    if setting_overrides.get("detector"):
        defaults["features"] = "paper"
    if dataset.is_generated:
        defaults |= {"backbone": PIXELS_BACKBONE, "word_vectors": None}
    features = requested.features if "features" in setting_overrides else defaults.get("features")
    if features == "vision_language":
        defaults |= VISION_LANGUAGE_DEFAULTS
    if features in (None, "layout") and requested.preset != "paper" and _repeats_prior(requested):
        defaults["auxiliary_tau"] = LAYOUT_AUXILIARY_TAU
    return defaults


def _repeats_prior(settings: Settings) -> bool:
    """Return whether three branches would each learn the predicates' frequencies."""
    has_branches = settings.qualified_model in CONTEXT_ENCODERS and settings.fusion == "sum"
    return (
        has_branches and not settings.x_only and settings.qualified_loss not in REWEIGHTING_LOSSES
    )


def _check_compatibility(settings: Settings, is_trained: bool) -> None:
    if settings.features == "layout" and settings.task != "predcls":
        raise WorkbenchError(
            "features='layout' has no information on the content of a box, so it trains only "
            f"predcls. task={settings.task!r} requires images, and any other features."
        )
    if settings.detector and settings.detector in get_user_components("detector"):
        raise WorkbenchError(
            "The setting detector names a Faster R-CNN run. Select the registered detector with "
            f"--set open_vocabulary={settings.detector}."
        )
    if settings.resample and settings.image_sampler:
        raise WorkbenchError(
            f"resample=True and image_sampler={settings.image_sampler!r} both select the images. "
            "Set only one."
        )
    if settings.pair_sampler and settings.model == "px2graph":
        raise WorkbenchError(
            f"model='px2graph' samples no pairs; got pair_sampler={settings.pair_sampler!r}."
        )
    if settings.detector and settings.features != "paper":
        raise WorkbenchError(
            f"A detector gives paper features; got features={settings.features!r}."
        )
    if settings.features == "paper" and not settings.detector and not is_trained:
        raise WorkbenchError(
            "Paper features need --detector, or --set detector=RUN: a run directory from "
            "`workbench train-detector`, or an SGB .pth file."
        )
    if (settings.model == "px2graph") != (settings.features == "hourglass"):
        raise WorkbenchError(
            "model='px2graph' and features='hourglass' require each other; got "
            f"model={settings.model!r} and features={settings.features!r}."
        )
    training_label = settings.model_copy(update={"transforms": ()}).training_label
    if settings.model == "freq" and training_label:
        raise WorkbenchError(
            f"The freq model is counted, so it cannot be trained with {training_label.lower()}."
        )
    if settings.x_only and (
        settings.qualified_model not in CONTEXT_ENCODERS or settings.fusion != "sum"
    ):
        raise WorkbenchError(f"x_only needs the sum fusion of {format_list(CONTEXT_ENCODERS)}.")


def initialize_new_model(
    dataset: Dataset, setting_overrides: dict[str, Any], device: Device = None
) -> InitialState:
    """Create a seeded model, with the pretrained detector and word vectors of its settings.

    Raises:
        WorkbenchError: If the settings are invalid, or the training would not fit in memory.
    """
    settings = resolve_settings(dataset, setting_overrides)
    device = select_device(device)
    metadata = RunMetadata(
        settings=settings, vocabulary=dataset.vocabulary, labels_boxes=settings.task != "predcls"
    )
    detector_weights, statistics = _read_initial_detector(metadata, dataset)
    train, _ = select_training_images(
        dataset.remap_labels(metadata.vocabulary, "The detector"), metadata
    )
    metadata.model_revisions = resolve_revisions(settings)
    train = apply_transforms(train, metadata, device)
    if settings.has_frozen_backbone:
        cache = create_backbone_cache(settings, metadata.model_revisions.get("backbone"), device)
        metadata.channels = cache.measure_channel_count(train[0])
    model = _build_initialized_model(metadata, train, device, detector_weights)
    return InitialState(metadata, move_to_device(model, device), statistics, train)


def _build_initialized_model(
    metadata: RunMetadata, train: SceneGraphs, device: torch.device, detector_weights: Weights
) -> RelationModel:
    """Build a seeded host model, and initialize it from the training images and word vectors."""
    settings, vocabulary = metadata.settings, metadata.vocabulary
    check_new_model_memory(metadata, train, device)
    class_vectors = _load_label_vectors(metadata, vocabulary.classes)
    predicate_vectors = None
    if settings.qualified_model in HEADS:
        torch.manual_seed(settings.seed + 1)  # for the entries that the source does not determine
        predicate_vectors = _load_label_vectors(metadata, vocabulary.predicates, average_words=True)
    torch.manual_seed(settings.seed)  # only an uncached backbone consumes random numbers
    model = build_model(metadata, device)
    if detector_weights:
        model.source.load_detector_weights(detector_weights)
    model.initialize_parameters(train, class_vectors, predicate_vectors)
    return model


def restore_initial_state(
    metadata: RunMetadata, weights: Weights, origin: Path, device: Device = None
) -> InitialState:
    """Create a trainable model from stored weights. `origin` names them in error messages."""
    statistics = TrainingStatistics.pop_from_weights(weights)
    return InitialState(
        metadata,
        restore_model(metadata, weights, origin, select_device(device), trainable=True),
        statistics,
    )


def initialize_from_checkpoint(
    init: PathLike, dataset: Dataset, setting_overrides: dict[str, Any], device: Device = None
) -> InitialState:
    """Load the checkpoint `init` for fine-tuning.

    The defaults are the checkpoint's settings, with a tenth of its learning rate. If the data has
    names that the checkpoint lacks, the model gets the data's vocabulary, and keeps its weights for
    the names that both have.

    Raises:
        WorkbenchError: If `init` is a detector, or `setting_overrides` changes the architecture.
    """
    path, initial_metadata, weights = read_checkpoint(init, dataset)
    if not isinstance(initial_metadata, RunMetadata):
        raise WorkbenchError(
            f"{path} is a detector. Give it as --detector, to train a new model on it."
        )
    not_inherited = {"own", "skip_missing_photos"}
    initial_settings = {
        name: value
        for name, value in initial_metadata.settings.to_keywords().items()
        if name not in not_inherited
    }
    absent_names = {
        code.name for code in initial_metadata.settings.own if not find_user_component(code.name)
    }
    _, initial_settings = Settings.extract_hyperparameters(initial_settings, absent_names)
    duration = (
        {"epochs": None, "steps": None} if setting_overrides.keys() & {"epochs", "steps"} else {}
    )
    defaults = (
        initial_settings | duration | {"learning_rate": initial_settings["learning_rate"] / 10}
    )
    settings = Settings.create(**Settings.merge_overrides(defaults, setting_overrides))
    keywords = settings.to_keywords()
    fixed_names = [
        name
        for name in setting_overrides
        if name in ARCHITECTURE_SETTINGS or name.endswith("_width")
    ]
    conflicts = [
        f"{name}={initial_settings[name]}"
        for name in fixed_names
        if keywords[name] != initial_settings[name]
    ]
    if conflicts:
        raise WorkbenchError(
            f"{path} has {format_list(conflicts)}, which fine-tuning cannot change."
        )
    resolve_settings(dataset, keywords, is_trained=True)
    inherited_fields = initial_metadata.model_dump(include={"vocabulary", "channels", "shape"})
    labels_boxes = initial_metadata.labels_boxes or settings.task != "predcls"
    metadata = RunMetadata(
        settings=settings,
        labels_boxes=labels_boxes,
        init_digest=compute_weights_digest(path),
        model_revisions=retain_revisions(
            initial_metadata.model_revisions, initial_metadata.settings, settings
        ),
        **inherited_fields,
    )
    old_vocabulary = metadata.vocabulary
    metadata.vocabulary = _select_vocabulary(old_vocabulary, dataset.vocabulary, settings)
    dataset = dataset.remap_labels(metadata.vocabulary, "The checkpoint's Faster R-CNN")
    if metadata.vocabulary == old_vocabulary:
        return restore_initial_state(metadata, weights, path, device)
    device = select_device(device)
    train = apply_transforms(select_training_images(dataset, metadata)[0], metadata, device)
    statistics = TrainingStatistics.pop_from_weights(weights)
    model = _build_initialized_model(metadata, train, device, {})
    transfer = WeightTransfer(old_vocabulary, metadata)
    transfer.copy_weights(weights, model, path)
    statistics = statistics and transfer.map_statistics(statistics)
    return InitialState(metadata, move_to_device(model, device), statistics, train)


def _select_vocabulary(initial: Vocabulary, data: Vocabulary, settings: Settings) -> Vocabulary:
    """Return the vocabulary of a fine-tuned model: the initial one if it has every name."""
    classes = LabelMatch.from_names(initial.classes, data.classes)
    predicates = LabelMatch.from_names(initial.predicates, data.predicates)
    if all(len(match.new_indices) == match.new_count for match in (classes, predicates)):
        return initial
    # The frozen detector's logits determine the class indices.
    return Vocabulary(initial.classes, data.predicates) if settings.features == "paper" else data


def _read_initial_detector(
    metadata: RunMetadata, dataset: Dataset
) -> tuple[Weights, TrainingStatistics | None]:
    """Read the `detector` setting's checkpoint, and copy its shape and classes to `metadata`.

    Returns:
        The detector's weights, and the images that it was trained on.
    """
    if not metadata.settings.detector:
        return {}, None

    checkpoint = read_checkpoint(metadata.settings.detector, dataset)
    metadata.warnings = check_training(checkpoint.path, checkpoint.metadata, allowed=CONDITIONS)
    statistics = TrainingStatistics.pop_from_weights(checkpoint.weights)
    detector_vocabulary, metadata.shape, weights = extract_detector(checkpoint)
    # The detector's logits determine the class indices.
    metadata.vocabulary = Vocabulary(detector_vocabulary.classes, dataset.vocabulary.predicates)
    return weights, statistics and replace(statistics, triplets=statistics.triplets[:0])


def _load_label_vectors(
    metadata: RunMetadata, names: tuple[str, ...], average_words: bool = False
) -> Tensor | None:
    settings, revision = metadata.settings, metadata.model_revisions.get("word_vectors")
    if not settings.word_vectors or settings.model == "freq":
        return None
    try:
        return load_word_vectors(
            settings.word_vectors, names, settings.embedding_width, revision, average_words
        )
    except WorkbenchError as error:
        raise WorkbenchError(
            f"{error} To initialize the label embeddings randomly instead, pass "
            "--set word_vectors=none (word_vectors=None in Python)."
        ) from None
