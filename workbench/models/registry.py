"""The relation models, by their value of the `model` setting."""

from collections.abc import Callable

from workbench.common.registry import Registry
from workbench.common.settings import Settings
from workbench.features.base import FeatureExtractor
from workbench.features.registry import FEATURE_EXTRACTORS, ExtractorConfig
from workbench.models.base import RelationModel
from workbench.models.causal import CausalModel
from workbench.models.frequency import FrequencyModel
from workbench.models.heads.registry import HEADS
from workbench.models.imp import IterativeMessagePassing
from workbench.models.kern import KernModel
from workbench.models.plain import PlainModel
from workbench.models.px2graph.extractor import HourglassExtractor
from workbench.models.px2graph.model import Pixels2Graphs

# Each entry is called with (settings, extractor, class_count, predicate_count).
MODELS = Registry[Callable[[Settings, FeatureExtractor, int, int], RelationModel]](
    "model",
    {
        "imp": IterativeMessagePassing,
        "kern": KernModel,
        "freq": FrequencyModel,
        "px2graph": Pixels2Graphs,
    },
)


@FEATURE_EXTRACTORS.register_entry("hourglass")
def _build_hourglass_extractor(config: ExtractorConfig) -> FeatureExtractor:
    return HourglassExtractor(config.settings, config.class_count)


def build_relation_model(config: ExtractorConfig, predicate_count: int) -> RelationModel:
    """Build the model and the feature extractor that `config.settings` names, with random weights.

    A `model` that is not in `MODELS` names a head, which runs in `PlainModel`, or a context
    encoder, which runs in `CausalModel` or, with `fusion="none"`, in `PlainModel`.

    Args:
        config: The settings and sizes of the run.
        predicate_count: The number of predicates, including the background.
    """
    settings = config.settings
    features = settings.qualify_name("features", settings.features)
    extractor = FEATURE_EXTRACTORS.bind_entry(features, settings.hyperparameters)(config)
    arguments = settings, extractor, config.class_count, predicate_count
    if settings.qualified_model in MODELS:
        return MODELS.bind_entry(settings.qualified_model, settings.hyperparameters)(*arguments)
    if settings.qualified_model in HEADS or settings.fusion == "none":
        return PlainModel(*arguments)
    return CausalModel(*arguments)
