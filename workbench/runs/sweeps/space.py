"""The search space of a sweep: the values or the range of each searched setting."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

import numpy as np

from workbench.common.component_names import COMPONENT_KINDS
from workbench.common.errors import WorkbenchError
from workbench.common.parameters import parse_value
from workbench.common.registry import get_user_components
from workbench.common.settings import Settings
from workbench.data.dataset import Dataset
from workbench.runs.storage.metadata import resolve_setting_paths
from workbench.runs.training.initialization import resolve_settings

MAX_GRID_SIZE = 10_000
MAX_CHECKED_COMBINATIONS = 200  # for each value, until one is valid
NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
RANGE_PATTERN = re.compile(rf"\s*({NUMBER})\s*\.\.\s*({NUMBER})\s*(?::\s*(\w*))?\s*")
logger = logging.getLogger("workbench")


@dataclass(frozen=True)
class Range:
    """An interval that includes its bounds. It has only integers if both bounds are `int`."""

    low: float
    high: float
    is_logarithmic: bool = False

    def __str__(self) -> str:
        return f"{self.low}..{self.high}{':log' * self.is_logarithmic}"

    def round_value(self, value: float) -> float:
        """Round to a few digits, so that the value in a table reproduces the run."""
        width = self.high - self.low
        scale = min(value, width) if self.is_logarithmic else width
        rounded = round(value, max(0, 2 - math.floor(math.log10(scale))))
        return min(max(rounded, self.low), self.high)


@dataclass(frozen=True)
class Configuration:
    """A point of a search space.

    Attributes:
        values: The searched settings, without the hyper-parameters of unselected components.
        overrides: `values` and the fixed settings, as arguments of `train`.
        settings: The complete settings, with seed 0.
    """

    values: dict[str, Any]
    overrides: dict[str, Any]
    settings: Settings


class SearchSpace:
    """The searched and the fixed settings of a sweep, validated for one dataset.

    Args:
        dataset: The training data, on which some defaults depend.
        space: For each searched setting, a list of values, a string of values with commas, or a
            range as "LOW..HIGH" or "LOW..HIGH:log".
        fixed_settings: The settings of every trial.
        config_settings: Further settings of every trial, which the other two arguments replace.

    Attributes:
        dimensions: The values or the `Range` of each searched setting.

    Raises:
        WorkbenchError: If an entry is malformed, or a value is valid in no combination.
    """

    def __init__(
        self,
        dataset: Dataset,
        space: Mapping[str, Any],
        fixed_settings: Mapping[str, Any],
        config_settings: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(space, Mapping) or not space:
            raise WorkbenchError(
                'space must map settings to their values, as in {"epochs": [5, 10]}; got '
                f"{space!r}."
            )
        self.dataset = dataset
        self.fixed_settings = _flatten_hyperparameters(fixed_settings)
        self.dimensions = {
            name: _parse_dimension(name, values)
            for name, values in _flatten_hyperparameters(space).items()
        }
        if "seed" in self.dimensions | self.fixed_settings:
            raise WorkbenchError(
                "A sweep cannot set or search 'seed'. With seeds=N (--seeds N), each trial is the "
                "mean over the seeds 0 to N - 1."
            )
        for name in self.dimensions.keys() & self.fixed_settings.keys():
            raise WorkbenchError(
                f"The setting {name!r} is both searched and fixed to {self.fixed_settings[name]!r}."
            )
        base_settings = {
            name: value
            for name, value in _flatten_hyperparameters(config_settings or {}).items()
            if name not in ("seed", *self.dimensions)
        }
        self.fixed_settings = resolve_setting_paths(
            Settings.merge_overrides(base_settings, self.fixed_settings)
        )
        for name, dimension in self.dimensions.items():
            values = [self._check_value(name, value) for value in _list_values(dimension)]
            if isinstance(dimension, Range):
                if not all(type(value) in (int, float) for value in values):
                    raise WorkbenchError(f"{name!r} is not a number; got the range {dimension}.")
                self.dimensions[name] = replace(dimension, low=values[0], high=values[1])
        for name, value in self.fixed_settings.items():
            if "." in name:
                self._check_value(name, value)

    def resolve_configuration(self, values: Mapping[str, Any]) -> Configuration:
        """Validate one value for each dimension, together with the fixed settings.

        Raises:
            WorkbenchError: If the combination is invalid.
        """
        requested = resolve_setting_paths(self.fixed_settings | dict(values))
        field_values, _ = Settings.split_overrides(requested)
        components = [*resolve_settings(self.dataset, field_values).list_components()]
        components += get_user_components("metric")  # every evaluation uses them
        prefixes = tuple(f"{name.lower()}." for name in components)
        names = [name for name in requested if "." not in name or name.lower().startswith(prefixes)]
        settings = resolve_settings(self.dataset, {name: requested[name] for name in names})
        overrides = {name: _get_setting_value(settings, name, requested[name]) for name in names}
        searched = {name: overrides[name] for name in values if name in overrides}
        return Configuration(searched, overrides, settings)

    def list_grid(self) -> list[Configuration]:
        """Return each distinct, valid combination of the values, and log the invalid ones.

        Raises:
            WorkbenchError: If a dimension is a range, or the grid exceeds `MAX_GRID_SIZE`.
        """
        for name, dimension in self.dimensions.items():
            if isinstance(dimension, Range):
                raise WorkbenchError(
                    f"A grid requires a list of values; got the range {name}={dimension}. To "
                    "sample it with Optuna, pass trials=N (--trials N)."
                )
        size = math.prod(len(_list_values(dimension)) for dimension in self.dimensions.values())
        if size > MAX_GRID_SIZE:
            raise WorkbenchError(
                f"The grid has {size:,} combinations, and the limit is {MAX_GRID_SIZE:,}. To "
                "sample it with Optuna, pass trials=N (--trials N)."
            )
        configurations: dict[Settings, Configuration] = {}
        for values in self._iterate_combinations([*self.dimensions]):
            try:
                configuration = self.resolve_configuration(values)
            except WorkbenchError as error:
                logger.warning("Skipping %s: %s", format_values(values), error)
            else:
                configurations.setdefault(configuration.settings, configuration)
        return [*configurations.values()]

    def _iterate_combinations(self, names: list[str]) -> Iterator[dict[str, Any]]:
        for values in product(*(_list_values(self.dimensions[name]) for name in names)):
            yield dict(zip(names, values, strict=True))

    def _check_value(self, name: str, value: Any) -> Any:
        """Return `value` as converted in the first combination that accepts and uses it."""
        # The settings that select components vary fastest, since they decide what is valid.
        other_names = sorted(
            (other for other in self.dimensions if other != name),
            key=lambda other: other in (*COMPONENT_KINDS, "fusion", "task"),
        )
        errors = []
        for others in islice(self._iterate_combinations(other_names), MAX_CHECKED_COMBINATIONS):
            try:
                configuration = self.resolve_configuration(others | {name: value})
                if name in configuration.values:
                    return configuration.values[name]
                # This raises the error for the hyper-parameter of an unselected component.
                Settings.create(**configuration.overrides | {name: value})
            except WorkbenchError as error:
                errors.append(error)
        # An error about another setting, or about an unselected component, says less.
        raise min(errors, key=lambda error: "no setting selects" in str(error))


def format_value(value: object) -> str:
    """Format a setting's value as `--set` reads it."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(format_value, value))}]"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def format_values(values: Mapping[str, Any]) -> str:
    """Format settings as "name=value", separated by spaces."""
    return " ".join(f"{name}={format_value(value)}" for name, value in values.items())


def _list_values(dimension: tuple[Any, ...] | Range) -> tuple[Any, ...]:
    return (dimension.low, dimension.high) if isinstance(dimension, Range) else dimension


def _flatten_hyperparameters(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Rewrite each `{"focal": {"gamma": value}}` as `{"focal.gamma": value}`."""
    flattened, values_by_component = Settings.split_overrides(
        {str(name): value for name, value in settings.items()}
    )
    for component_name, values in values_by_component.items():
        flattened |= {f"{component_name}.{name}": value for name, value in values.items()}
    return flattened


def _parse_dimension(name: str, values: Any) -> tuple[Any, ...] | Range:
    if isinstance(values, str):
        if match := RANGE_PATTERN.fullmatch(values):
            return _parse_range(name, *match.groups())
        choices = parse_value(name, f"[{values}]")
        if values.strip().startswith("[") and len(choices) == 1:  # the whole list is in brackets
            choices = choices[0]
        values = [None if choice == "none" else choice for choice in choices]
    if not isinstance(values, list | tuple | range | np.ndarray) or not len(values):
        raise WorkbenchError(
            f"The search space of {name!r} must be a non-empty list of values, or a range such "
            f"as '0.001..0.1:log'; got {values!r}."
        )
    return tuple(value.item() if isinstance(value, np.generic) else value for value in values)


def _parse_range(name: str, low_text: str, high_text: str, scale: str | None) -> Range:
    low, high = float(low_text), float(high_text)
    if scale not in (None, "log"):
        raise WorkbenchError(f"The range of {name!r} may end only in ':log'; got ':{scale}'.")
    if not (0 if scale else -math.inf) < low < high < math.inf:
        raise WorkbenchError(
            f"The range of {name!r} requires {'0 < ' if scale else ''}LOW < HIGH; got "
            f"{low_text}..{high_text}."
        )
    return Range(low, high, is_logarithmic=bool(scale))


def _get_setting_value(settings: Settings, name: str, requested_value: Any) -> Any:
    """Return the validated value of a field, or of a hyper-parameter such as "focal.gamma"."""
    prefix, separator, parameter_name = name.partition(".")
    if not separator:
        return getattr(settings, name)
    for component_name in settings.list_components():
        is_match = component_name.lower() == prefix.lower()
        if is_match and (schema := settings.build_schema(component_name)):
            values = schema.get_defaults() | settings.hyperparameters.get(component_name, {})
            return values[parameter_name]
    return requested_value  # `settings` omits a metric whose values are the defaults
