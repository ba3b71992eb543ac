"""Naming a run directory after its data and settings, so that each model is trained once."""

import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from workbench.common.errors import WorkbenchError
from workbench.common.fingerprints import (
    compute_file_digest,
    compute_fingerprint,
    compute_legacy_file_signature,
)
from workbench.common.registry import get_user_components
from workbench.common.settings import (
    DETECTION_SETTINGS,
    INTERVENTION_SETTINGS,
    DetectorSettings,
    Settings,
)
from workbench.data.dataset import Dataset
from workbench.runs.leakage import MAX_LEGACY_OVERLAP, find_leaking_images
from workbench.runs.storage.metadata import (
    PATH_FIELDS,
    WEIGHTS_FILENAME,
    DetectorMetadata,
    RunMetadata,
    read_metadata,
    resolve_setting_paths,
)
from workbench.runs.storage.registered_code import (
    adopt_registered_code,
    list_unverified_code,
    match_settings,
)
from workbench.runs.training.initialization import resolve_settings


class RunLocation(NamedTuple):
    """A run's directory, and the requested settings, split by their consumer.

    Attributes:
        directory: Where the run is, or will be.
        training_settings: The settings that the directory is named after.
        evaluation_settings: The settings that only evaluation reads, which `Run` takes.
    """

    directory: Path
    training_settings: dict[str, Any]
    evaluation_settings: dict[str, Any]


def resolve_run_location(
    dataset: Dataset, root_directory: Path, setting_overrides: dict[str, Any]
) -> RunLocation:
    """Return the location below `root_directory` of the relation model with these settings."""
    requested = resolve_settings(dataset, setting_overrides)
    if requested.auxiliary_tau and "auxiliary_tau" not in setting_overrides:
        # A run that was stored before this default existed remains the run of these overrides, and
        # further seeds are trained as seed 0 was, since their scores are averaged.
        stored_overrides = setting_overrides | {"auxiliary_tau": None}
        stored = resolve_run_location(dataset, root_directory, stored_overrides)
        first = resolve_run_location(dataset, root_directory, stored_overrides | {"seed": 0})
        if stored.directory.exists() or first.directory.exists():
            return stored
    is_sgdet = requested.task == "sgdet"
    component_names = [*get_user_components("metric")]
    if not is_sgdet:
        component_names += get_user_components("detector")
    _, setting_overrides = Settings.extract_hyperparameters(setting_overrides, component_names)
    evaluation_names = (
        INTERVENTION_SETTINGS if is_sgdet else INTERVENTION_SETTINGS + DETECTION_SETTINGS
    )
    training = {
        name: value for name, value in setting_overrides.items() if name not in evaluation_names
    }
    evaluation = {
        name: value for name, value in setting_overrides.items() if name in evaluation_names
    }
    evaluation |= {
        f"{name}.{parameter_name}": value
        for name, values in requested.hyperparameters.items()
        if name in component_names
        for parameter_name, value in values.items()
    }
    settings = resolve_settings(dataset, resolve_setting_paths(training))
    paths = [path for name in PATH_FIELDS["settings"] if (path := getattr(settings, name))]
    paths += _list_hyperparameter_paths(settings)

    def compute_key(
        stored_settings: object, compute_signature: Callable[[str], str], data_fingerprint: str
    ) -> str:
        return compute_fingerprint(
            stored_settings,
            [*map(compute_signature, paths)],
            data_fingerprint,
            dataset.held_out_ids,
        )

    content_inputs = _compute_model_digest, dataset.compute_fingerprint(include_images=True)

    def is_legacy_key(key: str, stored_settings: object) -> bool:
        """Compare with `stored_settings`, whose code hash may be of another Python version."""
        if settings.features == "layout" and not any(map(os.path.exists, paths)):
            return True  # run.json describes every input
        if compute_key(stored_settings, *content_inputs).startswith(key):
            return True
        legacy_key = compute_key(
            stored_settings, compute_legacy_file_signature, dataset.compute_legacy_fingerprint()
        )
        return legacy_key.startswith(key)

    directory = _select_directory(
        root_directory,
        f"{settings.task}-{settings.model}-{settings.fusion}-{settings.loss}-seed{settings.seed}",
        compute_key(settings, *content_inputs),
        is_legacy_key,
        lambda metadata: _has_inputs(metadata, settings, dataset),
    )
    return RunLocation(directory, training, resolve_setting_paths(evaluation))


def resolve_detector_directory(
    dataset: Dataset, root_directory: Path, setting_overrides: dict[str, Any]
) -> Path:
    """Return the directory below `root_directory` of the detector with these settings."""
    settings = DetectorSettings.create(**resolve_setting_paths(setting_overrides))
    digests = [compute_file_digest(settings.backbone)] if os.path.exists(settings.backbone) else []

    def is_legacy_key(key: str, stored_settings: object) -> bool:
        unresolved_settings = DetectorSettings.create(**setting_overrides)
        return compute_fingerprint(
            unresolved_settings, dataset.compute_legacy_fingerprint()
        ).startswith(key)

    return _select_directory(
        root_directory,
        "detector",
        compute_fingerprint(settings, dataset.compute_fingerprint(include_images=True), *digests),
        is_legacy_key,
        lambda metadata: _has_inputs(metadata, settings, dataset),
    )


def _list_hyperparameter_paths(settings: Settings) -> list[str]:
    """List the values of hyper-parameters of the type `Path`, whose content enters the key."""
    paths = []
    for name, values in settings.hyperparameters.items():
        schema = settings.build_schema(name)
        parsed = schema.parse_values(values) if schema else {}
        paths += [str(value) for value in parsed.values() if isinstance(value, Path)]
    return paths


def _compute_model_digest(path: str) -> str:
    """Hash a model. For a run, only the weights count, so that added files change no key."""
    weights_path = os.path.join(path, WEIGHTS_FILENAME)
    return compute_file_digest(weights_path if os.path.isfile(weights_path) else path)


def _has_inputs(
    metadata: RunMetadata | DetectorMetadata,
    settings: Settings | DetectorSettings,
    dataset: Dataset,
) -> bool:
    return (
        match_settings(metadata.settings, settings)
        and metadata.data is not None
        and metadata.data.validation_ids == dataset.held_out_ids
        and metadata.data.fingerprint == dataset.compute_fingerprint()
        and not (
            metadata.excluded_images and metadata.excluded_images.is_legacy and _has_leak(dataset)
        )
    )


@lru_cache(maxsize=1)
def _has_leak(dataset: Dataset) -> bool:
    """Return whether a run of version 0.2.0, which excluded no image, is refused for scoring."""
    masks = find_leaking_images(dataset.split("train"), dataset)
    return any(
        mask.sum() > MAX_LEGACY_OVERLAP * len(dataset.used_splits[name])
        for name, mask in masks.items()
    )


def _select_directory(
    root_directory: Path,
    prefix: str,
    key: str,
    is_legacy_key: Callable[[str, object], bool],
    has_inputs: Callable[[RunMetadata | DetectorMetadata], bool],
) -> Path:
    """Return the directory whose run.json has the requested inputs, or else a free one.

    Version 0.2.0 computed its keys from file metadata, and could store a run under the key of
    other settings. So a name alone never decides.
    """
    preferred, alternative = (root_directory / f"{prefix}-{key[:size]}" for size in (8, 12))
    is_preferred_in_use, unverified = False, []
    for directory in preferred, alternative, *sorted(root_directory.glob(f"{prefix}-{'?' * 8}")):
        try:
            metadata = read_metadata(directory)
        except WorkbenchError:  # no run; training reports it if this directory is selected
            continue
        if not has_inputs(metadata):
            is_preferred_in_use |= directory == preferred
        elif directory in (preferred, alternative) or is_legacy_key(
            directory.name[-8:], metadata.settings
        ):
            if not list_unverified_code(metadata.settings):
                return directory
            unverified.append((directory, metadata.settings))
    if len(unverified) == 1:  # several are versions of the code, and none is known to be this one
        adopt_registered_code(*unverified[0])
        return unverified[0][0]
    return alternative if is_preferred_in_use else preferred
