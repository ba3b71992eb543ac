"""The keywords of `Settings.create`, which mix field values with hyper-parameters."""

from collections.abc import Collection, Mapping
from typing import Any

from pydantic import BaseModel

from workbench.common.component_names import BUILTIN_NAMES, PLAIN_HEAD
from workbench.common.errors import WorkbenchError
from workbench.common.registry import Hyperparameters, find_user_component


class OverridesMixin(BaseModel):
    """Splits and merges the keywords of a settings class that has the field `hyperparameters`."""

    @classmethod
    def merge_overrides(
        cls, base: Mapping[str, Any], overrides: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Merge two sets of keywords for `create`, in which each hyper-parameter is one value."""
        merged: dict[str, Any] = {}
        sections: dict[str, dict[str, Any]] = {}
        for values in base, overrides:
            field_values, component_values = cls.split_overrides(values)
            for name, section in _get_sections(field_values).items():
                sections[name] = sections.get(name, {}) | section
                for parameter_name in section:
                    merged.pop(f"{name}.{parameter_name}", None)
            merged |= field_values
            for name, section in component_values.items():
                merged |= {f"{name}.{key}": value for key, value in section.items()}
        return merged | {"hyperparameters": sections} if "hyperparameters" in merged else merged

    @classmethod
    def extract_hyperparameters(
        cls, overrides: Mapping[str, Any], names: Collection[str]
    ) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
        """Remove the hyper-parameters of the components `names` from the keywords for `create`.

        Returns:
            Their values by component name, and the remaining keywords.
        """
        by_lowercase = {name.lower(): name for name in names}
        field_values, component_values = cls.split_overrides(overrides)
        sections = _get_sections(field_values)
        extracted: dict[str, dict[str, Any]] = {}
        for name, values in [*sections.items(), *component_values.items()]:
            if name.lower() in by_lowercase:
                extracted.setdefault(by_lowercase[name.lower()], {}).update(values)
        remaining = {
            key: value
            for key, value in overrides.items()
            if key in field_values or key.partition(".")[0].lower() not in by_lowercase
        }
        if sections:
            remaining["hyperparameters"] = {
                name: values
                for name, values in sections.items()
                if name.lower() not in by_lowercase
            }
        return extracted, remaining

    @classmethod
    def split_overrides(
        cls, overrides: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        """Separate the values of fields from the hyper-parameters, which are by component name."""
        field_values: dict[str, Any] = {}
        component_values: dict[str, dict[str, Any]] = {}
        for key, value in overrides.items():
            component_name, separator, parameter_name = key.partition(".")
            if separator:
                component_values.setdefault(component_name, {})[parameter_name] = value
            elif key not in cls.model_fields and isinstance(value, Mapping):
                component_values.setdefault(key, {}).update(value)
            else:
                field_values[key] = value
        return field_values, component_values


def merge_selected_sections(
    sections: Hyperparameters,
    component_values: Hyperparameters,
    selected_names: Collection[str],
    stored_names: Collection[str],
) -> dict[str, dict[str, Any]]:
    """Merge the hyper-parameters of the selected components, by their name in its letter case.

    Args:
        sections: The field `hyperparameters`. Those of known, unselected components are dropped.
        component_values: The hyper-parameters that were given as keywords, which take precedence.
        selected_names: The components that the settings select.
        stored_names: The user components of a stored run, which need not be registered.

    Raises:
        WorkbenchError: If any other hyper-parameter is for a component that is not selected.
    """
    selected = {name.lower(): name for name in selected_names}
    known_names = {name for names in BUILTIN_NAMES.values() for name in names}
    known_names |= {PLAIN_HEAD, *(name.lower() for name in stored_names)}
    used_sections = [
        (name, values)
        for name, values in sections.items()
        if name.lower() in selected
        or not (name.lower() in known_names or find_user_component(name))
    ]
    merged: dict[str, dict[str, Any]] = {}
    for name, values in [*used_sections, *component_values.items()]:
        if name.lower() not in selected:
            raise WorkbenchError(
                f"Setting '{name}.{next(iter(values), '')}' is for the component {name!r}, "
                f"which no setting selects. The selected ones are: {', '.join(selected.values())}."
            )
        merged.setdefault(selected[name.lower()], {}).update(values)
    return merged


def _get_sections(field_values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the validated structure of the keyword `hyperparameters`."""
    sections = field_values.get("hyperparameters") or {}
    if not isinstance(sections, Mapping) or not all(
        isinstance(name, str) and isinstance(values, Mapping) for name, values in sections.items()
    ):
        raise WorkbenchError(
            "Setting 'hyperparameters' must map component names to their values, as in "
            f"{{'focal': {{'gamma': 1}}}}; got {sections!r}."
        )
    return {name: dict(values) for name, values in sections.items()}
