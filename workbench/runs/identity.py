"""Fingerprints of a run's outputs, for cache keys and for comparisons between runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench.common.fingerprints import compute_fingerprint
from workbench.common.hub import PINNED_REVISIONS, resolve_model
from workbench.common.registry import UserComponent
from workbench.detection.open_vocabulary import RESCORED
from workbench.models.base import RelationModel
from workbench.runs.storage.metadata import PATH_FIELDS, RunMetadata
from workbench.runs.storage.revisions import list_pretrained_models


def compute_inference_key(
    model: RelationModel, weights_digest: str, components: Sequence[UserComponent] = ()
) -> str:
    """Hash the weights, code, settings and pretrained models, but no path and no precision.

    `components` are the registered ones that `model` was built with.
    """
    settings = model.settings
    metric_names = {code.name for code in settings.own if code.kind == "metric"}
    without_metrics = {
        "own": tuple(code for code in settings.own if code.name not in metric_names),
        "hyperparameters": {
            name: values
            for name, values in settings.hyperparameters.items()
            if name not in metric_names
        },
    }
    setting_values = settings.model_copy(update=without_metrics).model_dump(
        exclude={"precision", *PATH_FIELDS["settings"]}
    )
    model_names = list_pretrained_models(settings)
    used_settings = {"backbone", "open_vocabulary"} if settings.task == "sgdet" else {"backbone"}
    revisions = [
        resolve_model(model_names[setting], model.model_revisions.get(setting)).cache_key
        for setting in sorted(used_settings & model_names.keys())
    ]
    box_source = (
        settings.open_vocabulary_detector is None,
        settings.open_vocabulary_detector == RESCORED,
    )
    code_fingerprints = [component.fingerprint for component in components]
    return compute_fingerprint(
        weights_digest, setting_values, revisions, box_source, code_fingerprints
    )


def describe_settings(metadata: RunMetadata) -> dict[str, Any]:
    """Return, as JSON values, what two runs must share for their scores to be averaged."""
    settings = metadata.settings.model_dump(mode="json", exclude={"seed", "hyperparameters"})
    for component_name, values in metadata.settings.hyperparameters.items():
        settings |= {f"{component_name}.{name}": value for name, value in values.items()}
    data = None if metadata.imported else metadata.data
    settings["training_data"] = data and compute_fingerprint(data.fingerprint, data.validation_ids)
    settings["init"] = metadata.init_digest and metadata.init_digest[:12]
    for setting, revision in metadata.model_revisions.items():
        if settings.get(setting) not in (None, RESCORED, *PINNED_REVISIONS):
            settings[setting] = f"{Path(settings[setting]).name}@{revision[:12]}"
    return settings
