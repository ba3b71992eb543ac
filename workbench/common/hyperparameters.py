"""Typed hyper-parameters: the keyword-only parameters of a component's constructor or function.

In `def __init__(self, counts, *, gamma: Annotated[float, Field(ge=0)] = 2.0)`, `gamma` is one. Its
annotation, or else the type of its default, validates and converts the values of the setting
"COMPONENT.gamma".
"""

import difflib
import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from workbench.common.errors import WorkbenchError
from workbench.common.parameters import parse_value

VALIDATION_CONFIG = ConfigDict(allow_inf_nan=False)


def get_signature_source(implementation: Any) -> Callable[..., Any]:
    """Return the `forward` of a module instance, and any other callable itself."""
    return implementation.forward if hasattr(type(implementation), "forward") else implementation


class HyperparameterSchema:
    """The hyper-parameters of one component.

    Args:
        component_name: The prefix of their setting names.
        implementation: The component's class, function or module instance.
    """

    def __init__(self, component_name: str, implementation: Any) -> None:
        self.component_name = component_name
        try:
            signature = inspect.signature(get_signature_source(implementation), eval_str=True)
        except NameError as error:
            raise WorkbenchError(
                f"An annotation of {component_name!r} cannot be evaluated: {error}."
            ) from None
        self.parameters = {
            name: parameter
            for name, parameter in signature.parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY
        }

    def parse_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values` converted to their annotated types, as arguments for the component.

        Raises:
            WorkbenchError: If a name or value is invalid.
        """
        return {name: self._parse_value(name, value) for name, value in values.items()}

    def normalize_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the stored form of `values`: JSON values by sorted name, without the defaults."""
        defaults = self.get_defaults()
        serialized = {
            name: self._serialize_value(name, value)
            for name, value in sorted(self.parse_values(values).items())
        }
        return {
            name: value
            for name, value in serialized.items()
            if name not in defaults or value != defaults[name]
        }

    def get_defaults(self) -> dict[str, Any]:
        """Return the defaults as JSON values, except any that have no such form."""
        defaults = {}
        for name, parameter in self.parameters.items():
            with suppress(WorkbenchError):
                value = self._parse_value(name, parameter.default)
                defaults[name] = self._serialize_value(name, value)
        return defaults

    def _build_adapter(self, name: str) -> TypeAdapter[Any]:
        if name not in self.parameters:
            raise WorkbenchError(self._format_unknown_name(name))
        parameter = self.parameters[name]
        annotation = parameter.annotation
        if annotation is parameter.empty:
            annotation = Any if parameter.default is None else type(parameter.default)
        try:
            return TypeAdapter(annotation, config=VALIDATION_CONFIG)
        except PydanticUserError:
            raise WorkbenchError(
                f"Setting '{self.component_name}.{name}' has the unsupported type {annotation}. "
                "Use numbers, strings, booleans, paths, Literal, None, or collections of these."
            ) from None

    def _parse_value(self, name: str, value: Any) -> Any:
        adapter = self._build_adapter(name)
        setting_name = f"{self.component_name}.{name}"
        candidates = [value]
        if value is None and adapter.core_schema["type"] == "literal":
            candidates.append("none")  # `--set` has converted it
        elif isinstance(value, str) and value == "none":  # in a YAML file
            candidates.insert(0, None)
        elif isinstance(value, str):  # from `--set`: a YAML value, or a list with commas
            for text in value, f"[{value}]":
                with suppress(WorkbenchError):
                    candidates.append(parse_value(setting_name, text))
            if adapter.core_schema["type"] == "any":
                candidates = candidates[1:2] or candidates
        messages = []
        for candidate in candidates:
            try:
                parsed = adapter.validate_python(candidate)
            except ValidationError as error:
                messages.append(error.errors()[0]["msg"])
            else:
                return parsed.expanduser().resolve() if isinstance(parsed, Path) else parsed
        raise WorkbenchError(f"Setting {setting_name!r}: {messages[0]}; got {value!r}.")

    def _serialize_value(self, name: str, value: Any) -> Any:
        try:
            serialized = self._build_adapter(name).dump_python(value, mode="json")
            if isinstance(value, set | frozenset):
                serialized.sort(key=repr)
            return json.loads(json.dumps(serialized, sort_keys=True, allow_nan=False))
        except ValueError:
            raise WorkbenchError(
                f"Setting '{self.component_name}.{name}' cannot be stored as JSON; got {value!r}."
            ) from None

    def _format_unknown_name(self, name: str) -> str:
        message = f"Unknown setting '{self.component_name}.{name}'."
        if not self.parameters:
            return (
                f"{message} {self.component_name!r} has no hyper-parameters. They are declared as "
                f"keyword-only parameters with defaults, as in (..., *, {name}: float = 1.0)."
            )
        if matches := difflib.get_close_matches(str(name), self.parameters, n=1):
            message += f" Did you mean '{self.component_name}.{matches[0]}'?"
        names = ", ".join(self.parameters)
        return f"{message} The hyper-parameters of {self.component_name!r} are: {names}."
