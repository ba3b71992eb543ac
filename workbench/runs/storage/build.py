"""Construction of a relation model from run metadata."""

import torch

from workbench.common.component_names import BUILTIN_NAMES
from workbench.common.weights import Weights, load_weights
from workbench.features.registry import ExtractorConfig
from workbench.models.base import RelationModel
from workbench.models.frequency_prior import match_stored_layout
from workbench.models.registry import build_relation_model
from workbench.runs.storage.metadata import RunMetadata


def build_model(metadata: RunMetadata, device: torch.device) -> RelationModel:
    """Build a model with random weights, to run on `device`.

    The tensors are created on torch's default device, so that a seed gives the same weights for
    every `device`. Initialize or load them, and then call `move_to_device`.
    """
    config = ExtractorConfig(
        metadata.settings,
        len(metadata.vocabulary.classes),
        device,
        detector_shape=metadata.shape,
        channel_count=metadata.channels,
        backbone_revision=metadata.model_revisions.get("backbone"),
    )
    model = build_relation_model(config, len(metadata.vocabulary.predicates))
    model.model_revisions = metadata.model_revisions
    return model


def restore_model(
    metadata: RunMetadata,
    weights: Weights,
    origin: object,
    device: torch.device,
    trainable: bool = False,
) -> RelationModel:
    """Build the model of `metadata` and load its weights, without consuming random numbers.

    Args:
        metadata: The run's metadata.
        weights: The state dict.
        origin: Where the weights are from, for error messages.
        device: The device to move the model to.
        trainable: Guarantee that the parameters own their memory, aligned as a new model's is.
    """
    # Initializing 370 M parameters that are about to be replaced would take seconds and gigabytes.
    # A registered module may hold tensors that are not stored, so it is always allocated.
    use_meta_device = (
        metadata.shape
        and not trainable
        and metadata.settings.qualified_model in BUILTIN_NAMES["model"]
    )
    with torch.device("meta" if use_meta_device else "cpu"), torch.random.fork_rng([]):
        model = build_model(metadata, device)
    match_stored_layout(model, weights)
    load_weights(model, weights, origin)
    return move_to_device(model, device)


def move_to_device[Model: torch.nn.Module](model: Model, device: torch.device) -> Model:
    """Move `model` to `device`, in the channels-last memory format."""
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
