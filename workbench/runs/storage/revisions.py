"""The revisions of the pretrained models that a run uses, by the name of their setting."""

from collections.abc import Mapping

from workbench.common.hub import resolve_model
from workbench.common.settings import DEFAULT_OPEN_VOCABULARY_DETECTOR, Settings
from workbench.detection.open_vocabulary import RESCORED
from workbench.features.backbones import PIXELS_BACKBONE


def list_pretrained_models(settings: Settings) -> dict[str, str]:
    """Return the hub name or path of each pretrained model that these settings use."""
    uses_backbone = settings.has_frozen_backbone and settings.backbone != PIXELS_BACKBONE
    detector = settings.open_vocabulary or RESCORED  # any run can detect boxes in `predict`
    names = {
        "backbone": settings.backbone if uses_backbone else None,
        "word_vectors": None if settings.model == "freq" else settings.word_vectors,
        "open_vocabulary": DEFAULT_OPEN_VOCABULARY_DETECTOR if detector == RESCORED else detector,
    }
    if settings.has_registered_detector:
        del names["open_vocabulary"]
    return {setting: name for setting, name in names.items() if name}


def resolve_revisions(settings: Settings) -> dict[str, str]:
    """Return the revisions for a new run: a commit hash, or the digest of a local model."""
    names = list_pretrained_models(settings)
    return {setting: resolve_model(name).revision for setting, name in names.items()}


def retain_revisions(
    revisions: Mapping[str, str], old_settings: Settings, new_settings: Settings
) -> dict[str, str]:
    """Return the stored `revisions` of the models that `new_settings` has not replaced."""
    old_names, new_names = map(list_pretrained_models, (old_settings, new_settings))
    return {
        setting: revision
        for setting, revision in revisions.items()
        if old_names.get(setting) == new_names.get(setting)
    }
