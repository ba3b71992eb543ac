"""The context encoders, by their value of the `model` setting."""

from collections.abc import Callable
from functools import partial

from workbench.common.registry import Registry
from workbench.common.settings import Settings
from workbench.models.contexts.adapter import RegisteredContext
from workbench.models.contexts.base import ContextEncoder
from workbench.models.contexts.motifs import MotifsContext
from workbench.models.contexts.transformer import TransformerContext
from workbench.models.contexts.vctree import VCTreeContext
from workbench.models.contexts.vtranse import VTransEContext

# Each entry is called with (settings, feature_width, class_count).
CONTEXT_ENCODERS = Registry[Callable[[Settings, int, int], ContextEncoder]](
    "context",
    {
        "motifs": MotifsContext,
        "vctree": VCTreeContext,
        "vtranse": VTransEContext,
        "transformer": TransformerContext,
    },
    adapt=lambda component: partial(RegisteredContext, component),
)


def build_context_encoder(
    settings: Settings, feature_width: int, class_count: int
) -> ContextEncoder:
    """Build the context encoder that `settings.model` names, with its hyper-parameters."""
    build_encoder = CONTEXT_ENCODERS.bind_entry(settings.qualified_model, settings.hyperparameters)
    return build_encoder(settings, feature_width, class_count)
