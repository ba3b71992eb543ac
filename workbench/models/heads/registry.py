"""The relation heads, by their value of the `model` setting."""

from collections.abc import Callable

from workbench.common.registry import Registry, UserComponent
from workbench.common.settings import Settings
from workbench.models.heads.base import RelationHead
from workbench.models.heads.context_head import ContextHead
from workbench.models.heads.mlp import MlpHead
from workbench.models.heads.penet import PrototypeHead

# It is called with (settings, feature_width, class_count, predicate_count).
HeadBuilder = Callable[[Settings, int, int, int], RelationHead]
HEADS = Registry[HeadBuilder](
    "head", {"penet": PrototypeHead, "pair_mlp": MlpHead}, adapt=UserComponent.bind_implementation
)
# The head of a context encoder under `fusion="none"`. Its name prefixes its hyper-parameters.
CONTEXT_HEADS = Registry[HeadBuilder]("fusion", {"plain": ContextHead})


def select_head_builder(settings: Settings) -> HeadBuilder:
    """Return the constructor of the head that `settings` selects, with its hyper-parameters."""
    if settings.qualified_model in HEADS:
        return HEADS.bind_entry(settings.qualified_model, settings.hyperparameters)
    return CONTEXT_HEADS.bind_entry("plain", settings.hyperparameters)
