"""The names of the built-in components, and the qualified names that tell a user's from them.

A user's component may have the name of a built-in one, so that adding a built-in breaks no program
and no stored run. It then shadows the built-in one, and its qualified name has the prefix "user.".
Every other qualified name is the name itself. Registries, conditions on a built-in name and table
labels use qualified names. `Settings` stores plain names, and lists the user's in `own`.
"""

from collections.abc import Collection
from typing import Literal

ComponentKind = Literal[
    "context",
    "head",
    "loss",
    "rule",
    "auxiliary_loss",
    "pair_sampler",
    "image_sampler",
    "transform",
    "metric",
    "reader",
    "detector",
    "features",
    "callback",
]
# The settings that select components, and the kinds of user component that each accepts.
COMPONENT_KINDS: dict[str, tuple[ComponentKind, ...]] = {
    "model": ("context", "head"),
    "loss": ("loss",),
    "features": ("features",),
    "pair_sampler": ("pair_sampler",),
    "image_sampler": ("image_sampler",),
    "transforms": ("transform",),
    "auxiliary_losses": ("auxiliary_loss",),
}
BUILTIN_NAMES: dict[str, tuple[str, ...]] = {
    "model": (
        "motifs",
        "vctree",
        "vtranse",
        "transformer",
        "penet",
        "pair_mlp",
        "imp",
        "kern",
        "freq",
        "px2graph",
    ),
    "loss": ("ce", "bce", "focal", "reweight", "csl", "class_balanced", "rwt"),
    "features": ("layout", "frozen", "vision_language", "paper", "hourglass"),
    "pair_sampler": (),
    "image_sampler": (),
    "transforms": ("ietrans",),
    "auxiliary_losses": (),
}
PLAIN_HEAD = "plain"  # the component that `fusion="none"` selects, around a context encoder
# In tables, for the built-in methods whose names are not reserved.
DISPLAY_NAMES = {
    "class_balanced": "Class-Balanced",
    "rwt": "Rwt",
    "ietrans": "IETrans",
    "balanced": "Balanced",
}
# No user component has these names. Adding one would break the programs that have registered it.
RESERVED_NAMES = frozenset(
    {"motifs", "vctree", "vtranse", "imp", "kern", "freq", "px2graph"}
    | {"ce", "bce", "focal", "reweight", "csl"}
    | {"none", "tde", "te", "nie", "tie", "nde", "x2y"}
    | {"baseline", "resample", "nrf", "la", "knee", "fg"}  # parts of the methods' labels
)
USER_PREFIX = "user."
BUILTIN_PREFIX = "builtin."  # selects a shadowed built-in component


def qualify_user_name(name: str, builtin_names: Collection[str]) -> str:
    """Return the qualified name of a user's component, given the lower-case `builtin_names`."""
    return USER_PREFIX + name if name.lower() in builtin_names else name


def list_builtin_names(kind: str) -> list[str]:
    """List the built-in values of the setting that selects components of `kind`, if any does."""
    fields = [field for field, kinds in COMPONENT_KINDS.items() if kind in kinds]
    return [name for field in fields for name in BUILTIN_NAMES[field]]


def format_user_method(name: str) -> str:
    """Return the table label of a user's loss, sampler, transform or rule."""
    return qualify_user_name(name, DISPLAY_NAMES)
