"""The methods that the papers compare."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from workbench.common.component_names import (
    BUILTIN_NAMES,
    ComponentKind,
    format_user_method,
    qualify_user_name,
)
from workbench.common.registry import get_user_components
from workbench.decision.decision import Decision


class Method(NamedTuple):
    """A debiasing method: its training settings, and its decision at inference time."""

    settings: Mapping[str, Any] = {}
    decision: Decision = Decision()


# In the order of Tang et al.'s tables, then of Sarullo & Mu's, and then the later methods.
METHODS = {
    "baseline": Method(),
    "Focal": Method({"loss": "focal"}),
    "Reweight": Method({"loss": "reweight"}),
    "Resample": Method({"resample": True}),
    "X2Y": Method(decision=Decision("x2y")),
    "X2Y-Tr": Method({"x_only": True}),
    "TE": Method(decision=Decision("te")),
    "NIE": Method(decision=Decision("nie")),
    "TDE": Method(decision=Decision("tde")),
    "BCE": Method({"loss": "bce"}),
    "CSL": Method({"loss": "csl"}),
    "CSL+NRF": Method({"loss": "csl"}, Decision(nrf=0.5)),
    "Class-Balanced": Method({"loss": "class_balanced"}),  # the reweighting of PE-Net
    "IETrans": Method({"transforms": "ietrans"}),
    "IETrans+Rwt": Method({"transforms": "ietrans", "loss": "rwt"}),
    "Balanced": Method({"preset": "balanced"}),
}
# The kinds of registered component that change the training, and the setting that selects each.
SETTING_BY_KIND: dict[ComponentKind, str] = {
    "loss": "loss",
    "auxiliary_loss": "auxiliary_losses",
    "pair_sampler": "pair_sampler",
    "image_sampler": "image_sampler",
    "transform": "transforms",
}


def list_registered_methods() -> dict[str, Method]:
    """Return a method for each registered loss, sampler, transform and rule, by label."""
    methods = {
        format_user_method(name): Method(
            {setting_name: qualify_user_name(name, BUILTIN_NAMES[setting_name])}
        )
        for kind, setting_name in SETTING_BY_KIND.items()
        for name in get_user_components(kind)
    }
    return methods | {
        format_user_method(name): Method(decision=Decision(name))
        for name in get_user_components("rule")
    }


def get_method(name: str) -> Method:
    """Return the built-in or registered method with this name."""
    return METHODS.get(name) or list_registered_methods()[name]
