"""Conditions that make scores misleading. Each is an error unless the user allows it."""

from collections.abc import Collection, Iterable

from workbench.common.errors import WorkbenchError, resolve_choice

TRAINED_IMAGES = "trained-images"
MISSING_PHOTOS = "missing-photos"
CHANGED_DATA = "changed-data"
CHANGED_CODE = "changed-code"
UNFINISHED = "unfinished"
CONDITIONS = TRAINED_IMAGES, MISSING_PHOTOS, CHANGED_DATA, CHANGED_CODE, UNFINISHED
MIN_TUNING_IMAGES = 50  # on fewer validation images, a tuned decision may be noise
AllowedConditions = str | Iterable[str] | None


def parse_allowed_conditions(allow: AllowedConditions) -> frozenset[str]:
    """Validate the `allow` parameter: one name, names separated by commas, or a list of them."""
    values = [] if allow is None else allow
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    names = (name.strip().replace("_", "-") for value in values for name in str(value).split(","))
    return frozenset(resolve_choice("value of allow", name, CONDITIONS) for name in names)


def require_allowed(condition: str, caveat: str, allowed: Collection[str], hint: str = "") -> str:
    """Return `caveat`, for `Scores.warnings`, if `condition` is allowed.

    Raises:
        WorkbenchError: Otherwise. The message has the caveat, the `hint` and the option.
    """
    if condition in allowed:
        return caveat
    option = f"To proceed regardless, pass --allow {condition} (allow={condition!r} in Python)."
    raise WorkbenchError(" ".join(filter(None, [caveat, hint, option])))
