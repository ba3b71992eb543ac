"""The feature extractors, by their value of the `features` setting."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from workbench.common.errors import WorkbenchError
from workbench.common.registry import Registry, UserComponent
from workbench.common.settings import Settings
from workbench.detection.config import DetectorShape
from workbench.features.base import FeatureExtractor
from workbench.features.frozen import FrozenBackboneExtractor
from workbench.features.layout import LayoutExtractor
from workbench.features.pooling import FeatureCache
from workbench.features.tokens import TokenCache
from workbench.features.vision_language import VisionLanguageExtractor


@dataclass(frozen=True)
class ExtractorConfig:
    """The values of a run from which its feature extractor is built.

    Attributes:
        settings: The run's settings.
        class_count: The number of object classes, including the background.
        device: The device that runs a frozen backbone. Parameters are not moved to it.
        detector_shape: The sizes of the Faster R-CNN, for `features="paper"`.
        channel_count: The backbone's channel count, if the features have a frozen backbone.
        backbone_revision: The backbone's revision, if the run has stored one.
    """

    settings: Settings
    class_count: int
    device: torch.device
    detector_shape: DetectorShape | None = None
    channel_count: int | None = None
    backbone_revision: str | None = None


# `models.registry` adds "hourglass", whose extractor is a part of Pixels2Graphs.
FEATURE_EXTRACTORS = Registry[Callable[[ExtractorConfig], FeatureExtractor]](
    "features", adapt=UserComponent.bind_implementation
)


@FEATURE_EXTRACTORS.register_entry("layout")
def _build_layout_extractor(config: ExtractorConfig) -> FeatureExtractor:
    return LayoutExtractor(config.settings.feature_width)


def create_backbone_cache(
    settings: Settings, revision: str | None, device: torch.device
) -> FeatureCache | TokenCache:
    """Return the cache of the backbone of `frozen` or `vision_language` features."""
    if settings.features == "frozen":
        return FeatureCache(settings.backbone, revision, device=device)
    return TokenCache(settings.backbone, settings.input_side, revision, device)


@FEATURE_EXTRACTORS.register_entry("frozen")
@FEATURE_EXTRACTORS.register_entry("vision_language")
def _build_appearance_extractor(config: ExtractorConfig) -> FeatureExtractor:
    settings = config.settings
    if not config.channel_count:
        raise WorkbenchError(
            f"features={settings.features!r} requires the key 'channels' in run.json."
        )
    cache = create_backbone_cache(settings, config.backbone_revision, config.device)
    is_frozen = settings.features == "frozen"
    extractor_class = FrozenBackboneExtractor if is_frozen else VisionLanguageExtractor
    return extractor_class(
        settings.feature_width, cache, config.channel_count, config.class_count, settings.dropout
    )


@FEATURE_EXTRACTORS.register_entry("paper")
def _build_faster_rcnn_extractor(config: ExtractorConfig) -> FeatureExtractor:
    # It imports torchvision, which takes seconds.
    from workbench.features.paper import FasterRCNNExtractor

    if config.detector_shape is None:
        raise WorkbenchError("features='paper' requires the key 'shape' in run.json.")
    return FasterRCNNExtractor(config.detector_shape, config.class_count, config.settings)
