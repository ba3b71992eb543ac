"""Named components: the generic `Registry`, and the components that a user registers.

Built-in components are added with `Registry.register_entry` when their module is imported. User
components come from the `wb.register_*` decorators. They are kept in one process-wide table, which
can be serialized for a worker process.
"""

import copyreg
import inspect
import os
import pickle
import pkgutil
import runpy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import cloudpickle

from workbench.common.code_fingerprints import (
    PortableFingerprint,
    compute_code_fingerprint,
    compute_portable_fingerprint,
)
from workbench.common.component_names import (
    BUILTIN_NAMES,
    BUILTIN_PREFIX,
    COMPONENT_KINDS,
    RESERVED_NAMES,
    USER_PREFIX,
    ComponentKind,
    list_builtin_names,
    qualify_user_name,
)
from workbench.common.errors import WorkbenchError, resolve_choice
from workbench.common.hyperparameters import HyperparameterSchema

Hyperparameters = Mapping[str, Mapping[str, Any]]  # by component name and parameter name
# The registries of the components that settings select. `load_registry` imports one on demand, so
# that settings without hyper-parameters are validated without torch.
REGISTRY_PATHS = {
    "model": "workbench.models.registry:MODELS",
    "context": "workbench.models.contexts.registry:CONTEXT_ENCODERS",
    "head": "workbench.models.heads.registry:HEADS",
    "fusion": "workbench.models.heads.registry:CONTEXT_HEADS",
    "loss": "workbench.models.losses:LOSSES",
    "auxiliary_loss": "workbench.models.auxiliary_losses:AUXILIARY_LOSSES",
    "pair_sampler": "workbench.models.sampling:PAIR_SAMPLERS",
    "image_sampler": "workbench.batching.samplers:IMAGE_SAMPLERS",
    "transform": "workbench.runs.transform_registry:TRANSFORMS",
    "features": "workbench.models.registry:FEATURE_EXTRACTORS",  # with "hourglass"
}
IMPORT_VARIABLE = "WORKBENCH_IMPORT"  # names a Python file that registers user components


@dataclass(frozen=True)
class UserComponent:
    """A component that a user has registered.

    Attributes:
        kind: The kind of component.
        name: The name that selects it in the settings or in a `Decision`.
        implementation: The decorated function, class or module instance.
        sigmoid: For a loss, whether it trains sigmoid scores instead of a softmax.
        causal: For a rule, whether it requires a model with a causal graph.
        reads_images: For a feature extractor, whether every image needs a file.
        arguments: The values of its hyper-parameters, which `Registry.bind_entry` sets.
    """

    kind: ComponentKind
    name: str
    implementation: Callable[..., Any]
    sigmoid: bool = False
    causal: bool = True
    reads_images: bool = True
    arguments: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        """Return the subject of an error message, such as "The loss 'mine'"."""
        return f"The {self.kind.replace('_', ' ')} {self.name!r}"

    def bind_implementation(self) -> Any:
        """Return the implementation with `arguments` bound. It suits as a registry's `adapt`."""
        if not self.arguments:
            return self.implementation
        return partial(self.implementation, **self.arguments)

    @property
    def fingerprint(self) -> str:
        """The bytecode fingerprint. Not cached, since a global that it reads may have changed."""
        return compute_code_fingerprint([self.implementation, self.sigmoid, self.causal])

    @property
    def portable_fingerprint(self) -> PortableFingerprint:
        """The fingerprint that other Python versions can compare.

        It is cached, since the source may be edited later, and a worker has no notebook cells.
        """
        fingerprint = self.fingerprint
        cached = _portable_fingerprints.get(fingerprint)
        if cached is None or not cached.syntax:
            parts = [self.implementation, self.sigmoid, self.causal]
            _portable_fingerprints[fingerprint] = compute_portable_fingerprint(parts)
        return _portable_fingerprints[fingerprint]


# By lower-case name. All kinds share one namespace, as the rows of the result tables do.
_user_components: dict[str, UserComponent] = {}
_imported_paths: set[str] = set()
_portable_fingerprints: dict[str, PortableFingerprint] = {}  # by `UserComponent.fingerprint`


class Registry[T](Mapping[str, T]):
    """The components of one kind by qualified name: the built-in ones, followed by the user's.

    Example:
        >>> READERS = Registry[type[DatasetReader]]("format")
        >>> @READERS.register_entry("vrd")
        ... class VrdReader: ...
        >>> reader = READERS.get_entry("vrd")()

    Args:
        kind: The kind of component, as error messages name it.
        builtin_entries: Initial built-in entries.
        adapt: Converts a `UserComponent` of this kind to an entry. It requires `kind` to be a
            `ComponentKind`. None means that the registry has no user components.
    """

    def __init__(
        self,
        kind: str,
        builtin_entries: Mapping[str, T] | None = None,
        adapt: Callable[[UserComponent], T] | None = None,
    ) -> None:
        self.kind = kind
        self.builtin_entries = dict(builtin_entries or {})
        self._adapt = adapt
        self._metadata: dict[str, dict[str, Any]] = {}

    def register_entry(self, name: str, **metadata: object) -> Callable[[T], T]:
        """Return a decorator that adds a built-in entry, and returns it unchanged.

        Args:
            name: The name of the entry, which must not be in use.
            **metadata: Values for `get_metadata`.
        """

        def register(entry: T) -> T:
            if name in self.builtin_entries:
                raise ValueError(f"The {self.kind} {name!r} is already registered.")
            self.builtin_entries[name] = entry
            self._metadata[name] = metadata
            return entry

        return register

    def get_entry(self, name: str) -> T:
        """Return the entry for `name`, which may be in any letter case.

        Raises:
            WorkbenchError: If there is no such entry. The message lists the valid names.
        """
        name = self.resolve_name(name)
        if self._adapt is None or name in self.builtin_entries:
            return self.builtin_entries[name]
        return self._adapt(self._get_user_components()[name])

    def bind_entry(self, name: str, hyperparameters: Hyperparameters) -> T:
        """Return `get_entry(name)`, with its hyper-parameters bound as keyword arguments.

        Args:
            name: The name of the entry.
            hyperparameters: Those of all components, usually `Settings.hyperparameters`.
        """
        name = self.resolve_name(name)
        values = hyperparameters.get(name.removeprefix(USER_PREFIX))
        if not values or self._find_section_owner(name) != name:
            return self.get_entry(name)
        arguments = self.build_schema(name).parse_values(values)
        if self._adapt is None or name in self.builtin_entries:
            entry: Any = self.builtin_entries[name]
            return cast(T, partial(entry, **arguments))
        return self._adapt(replace(self._get_user_components()[name], arguments=arguments))

    def build_entry(
        self, name: str, hyperparameters: Hyperparameters, *args: Any, method_name: str = ""
    ) -> Callable[..., Any]:
        """Return the callable of an entry that is either a function or a class.

        Args:
            name: The name of the entry.
            hyperparameters: See `bind_entry`.
            *args: The arguments of a class's constructor.
            method_name: The method of the instance to return. By default, the instance itself.
        """
        entry: Any = self.bind_entry(name, hyperparameters)
        if not inspect.isclass(self.get_entry(name)):
            return entry
        return getattr(entry(*args), method_name) if method_name else entry(*args)

    def build_schema(self, name: str) -> HyperparameterSchema:
        """Return the hyper-parameters that the entry `name` declares."""
        name = self._find_section_owner(name)
        if name in self.builtin_entries:
            return HyperparameterSchema(name, self.builtin_entries[name])
        component = self._get_user_components()[name]
        return HyperparameterSchema(component.name, component.implementation)

    def get_metadata(self, name: str) -> Mapping[str, Any]:
        """Return the keyword arguments that `register_entry` was given for `name`."""
        return self._metadata.get(self.resolve_name(name), {})

    def list_names(self) -> list[str]:
        """Return the built-in names in order of registration, followed by the user's."""
        return [*self.builtin_entries, *self._get_user_components()]

    def resolve_name(self, name: str) -> str:
        """Return `name` in its registered letter case, or raise as `get_entry` does."""
        if isinstance(name, str) and name in self.builtin_entries:
            return name  # without running the user's file, which may import the caller
        if self._adapt is None:
            return resolve_choice(self.kind, name, self.builtin_entries)
        names = self.list_names()
        try:
            return resolve_choice(self.kind, name, names)
        except WorkbenchError:
            message = _format_unregistered_message(self.kind, str(name).removeprefix(USER_PREFIX))
            raise WorkbenchError(f"{message} Choose from: {', '.join(names)}.") from None

    def compute_fingerprint(self, name: str) -> str:
        """Return the fingerprint of a user component's code, or "" for a built-in entry."""
        name = self.resolve_name(name)
        if name in self.builtin_entries:
            return ""
        return self._get_user_components()[name].fingerprint

    def __getitem__(self, name: str) -> T:
        """Return `get_entry(name)`."""
        return self.get_entry(name)

    def __contains__(self, name: object) -> bool:
        """Return whether an entry has exactly this name."""
        return name in self.builtin_entries or name in self._get_user_components()

    def __iter__(self) -> Iterator[str]:
        """Iterate over `list_names()`."""
        return iter(self.list_names())

    def __len__(self) -> int:
        """Return the number of entries."""
        return len(self.list_names())

    def _find_section_owner(self, name: str) -> str:
        """Return the entry that the hyper-parameters with the prefix `name` are for.

        No setting chooses between two metrics or readers of one name, so they are for the user's.
        """
        is_shadowed = self.kind in ("metric", "reader") and USER_PREFIX + name in self
        return USER_PREFIX + name if is_shadowed else name

    def _get_user_components(self) -> dict[str, UserComponent]:
        """Return the user components by qualified name."""
        components = get_user_components(cast(ComponentKind, self.kind)) if self._adapt else {}
        builtin_names = {*self.builtin_entries, *list_builtin_names(self.kind)}
        return {qualify_user_name(name, builtin_names): x for name, x in components.items()}


def add_user_component(component: UserComponent) -> None:
    """Add a user component, replacing any of the same name in any letter case."""
    _run_import_file()
    _user_components[component.name.lower()] = component
    if component.kind == "metric":  # ranks exchange instances, whose class has no importable name
        metric_class: Any = component.implementation
        copyreg.pickle(metric_class, partial(_reduce_metric, component.name))


def _reduce_metric(name: str, metric: object) -> tuple[Any, ...]:
    return _allocate_metric, (name,), metric.__getstate__()


def _allocate_metric(name: str) -> object:
    metric_class: Any = get_user_component("metric", name).implementation
    return metric_class.__new__(metric_class)


def get_user_components(kind: ComponentKind) -> dict[str, UserComponent]:
    """Return the user components of one kind, by name."""
    _run_import_file()
    return {
        component.name: component
        for component in _user_components.values()
        if component.kind == kind
    }


def get_user_component(kind: ComponentKind, name: str) -> UserComponent:
    """Return the user component for `name`, which may be in any letter case.

    Raises:
        WorkbenchError: If no component of this kind has that name.
    """
    _run_import_file()
    component = _user_components.get(name.lower())
    if component is None or component.kind != kind:
        raise WorkbenchError(_format_unregistered_message(kind, name))
    return component


def find_user_component(name: str) -> UserComponent | None:
    """Return the user component of any kind for `name`, which may be in any letter case."""
    _run_import_file()
    return _user_components.get(name.lower())


def load_registry(kind: str) -> Registry[Any]:
    """Import and return the registry of a key of `REGISTRY_PATHS`."""
    return pkgutil.resolve_name(REGISTRY_PATHS[kind])


def build_builtin_schema(kinds: Sequence[str], name: str) -> HyperparameterSchema:
    """Return the hyper-parameters of a built-in entry, whose kind is one of `kinds`."""
    registries = (
        entries for entries in map(load_registry, kinds) if name in entries.builtin_entries
    )
    return next(registries).build_schema(name)


def resolve_component_name(
    kind: ComponentKind | tuple[ComponentKind, ...],
    parameter_name: str,
    name: str,
    builtin_names: Collection[str],
    stored_names: Collection[str] = (),
) -> str:
    """Return the qualified name of the user's component `name`, or else of the built-in one.

    Args:
        kind: The kind or kinds of user component to consider.
        parameter_name: The parameter whose value `name` is, for the error message.
        name: In any letter case. The prefix "user." or "builtin." excludes the other component.
        builtin_names: The names of the built-in components.
        stored_names: The user components of a stored run, which are valid without registration.

    Raises:
        WorkbenchError: If `name` is unknown. The message lists the valid names.
    """
    if str(name) in RESERVED_NAMES and name in builtin_names:
        return name  # modules resolve these at import, before a user's file can run
    kinds = kind if isinstance(kind, tuple) else (kind,)
    user_names = [*(key for item in kinds for key in get_user_components(item)), *stored_names]
    qualified_names = {key.lower(): qualify_user_name(key, builtin_names) for key in user_names}
    lowercase_name = str(name).lower()
    if qualified_name := qualified_names.get(lowercase_name.removeprefix(USER_PREFIX)):
        return qualified_name
    if lowercase_name.startswith(BUILTIN_PREFIX):
        return resolve_choice(parameter_name, name[len(BUILTIN_PREFIX) :], builtin_names)
    try:
        return resolve_choice(parameter_name, name, [*builtin_names, *qualified_names.values()])
    except WorkbenchError as error:
        message = str(error).removesuffix(" Choose from: .")
        raise WorkbenchError(f"{message} If it is your own, {_format_hint(*kinds)}") from None


def bypass_user_component(setting_name: str, qualified_name: str) -> str:
    """Return the value of a setting that selects `qualified_name`, even if that is shadowed."""
    component = qualified_name in BUILTIN_NAMES[setting_name] and find_user_component(
        qualified_name
    )
    is_shadowed = component and component.kind in COMPONENT_KINDS[setting_name]
    return BUILTIN_PREFIX + qualified_name if is_shadowed else qualified_name


def bypass_user_components(values: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `bypass_user_component` to the settings in `values` that select one component."""
    return {
        name: bypass_user_component(name, value) if name in COMPONENT_KINDS else value
        for name, value in values.items()
    }


def _format_unregistered_message(kind: str, name: str) -> str:
    return f"The {kind} {name!r} is not registered. To register it, {_format_hint(kind)}"


def _format_hint(*kinds: str) -> str:
    decorators = " or ".join(f"@wb.register_{kind}" for kind in kinds)
    return f"run the cell with its {decorators}, or set {IMPORT_VARIABLE} to a file that has it."


def _run_import_file() -> None:
    """Run the file that WORKBENCH_IMPORT names, once per process."""
    path = os.environ.get(IMPORT_VARIABLE)
    if not path or path in _imported_paths:
        return
    if not os.path.isfile(path):
        raise WorkbenchError(f"{IMPORT_VARIABLE} names {path}, and there is no such file.")
    _imported_paths.add(path)  # before running it, because its decorators call this function
    try:
        runpy.run_path(path)
    except BaseException:
        _imported_paths.remove(path)
        raise


def check_parameters(subject: object, function: Any, parameter_names: Sequence[str]) -> None:
    """Raise a `WorkbenchError` about `subject` unless `function` accepts these positionally."""
    try:
        inspect.signature(function).bind(*parameter_names)
    except TypeError:
        raise WorkbenchError(
            f"{subject} must take ({', '.join(parameter_names)}). Any other parameter, such as a "
            "hyper-parameter, needs a default."
        ) from None


def check_returned_tensor(subject: object, value: Any, shape: Mapping[str, int]) -> Any:
    """Validate the return value of a user component.

    Args:
        subject: The subject of the error message, usually the `UserComponent`.
        value: What the user's code returned.
        shape: The expected size of each dimension by name; empty for a scalar.

    Returns:
        `value` as a float32 tensor.

    Raises:
        WorkbenchError: If `value` is not a floating-point tensor of that shape.
    """
    import torch

    if not isinstance(value, torch.Tensor):
        actual = type(value).__name__
    elif value.shape != tuple(shape.values()) or not value.is_floating_point():
        actual = f"{value.dtype} of the shape {tuple(value.shape)}"
    else:
        return value.float()
    sizes = ", ".join(f"{name}={size}" for name, size in shape.items())
    expected = f"a tensor of floats of the shape ({sizes})" if shape else "one number, as a tensor"
    raise WorkbenchError(f"{subject} must return {expected}, and returned {actual}.")


def serialize_user_components() -> bytes:
    """Pickle all user components for a worker process. The result is never stored with a run."""
    _run_import_file()
    try:
        return cloudpickle.dumps(
            [(component, component.portable_fingerprint) for component in _user_components.values()]
        )
    except (pickle.PicklingError, TypeError) as error:
        raise WorkbenchError(
            f"Your registered code cannot be sent to a worker: {error}. Use one worker."
        ) from None


def restore_user_components(serialized_components: bytes) -> None:
    """Replace this process's user components with those from `serialize_user_components`.

    Raises:
        WorkbenchError: If a component's code differs from that in the parent process. A module
            is pickled by name, so the worker reads its file again.
    """
    _run_import_file()
    components = pickle.loads(serialized_components)
    for name in _user_components.keys() - {component.name.lower() for component, _ in components}:
        del _user_components[name]  # a cluster's worker outlives the session that sent it
    for component, expected in components:
        if component.fingerprint != expected.bytecode:
            raise WorkbenchError(
                f"A worker found other code for the {component.kind} {component.name!r}. If you "
                "have edited a file since it was imported, restart Python; otherwise use one "
                "worker."
            )
        _portable_fingerprints[expected.bytecode] = expected
        add_user_component(component)


@dataclass
class JobWithComponents:
    """A callable whose pickle includes all user components.

    Attributes:
        job: The function to call in the worker process.
        serialized_components: The parent's user components. Pickling sets it.
    """

    job: Callable[..., Any]
    serialized_components: bytes | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the job together with the user components."""
        components = self.serialized_components or serialize_user_components()
        return JobWithComponents, (self.job, components)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Restore the user components, and call the job."""
        if self.serialized_components:
            restore_user_components(self.serialized_components)
        return self.job(*args, **kwargs)
