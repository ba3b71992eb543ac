"""Fingerprints of a user's function or class, including every value that it references.

Stored runs hold these fingerprints, so the hashed parts and their order must not change.
"""

import copyreg
import dis
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, ItemsView, KeysView, ValuesView
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from workbench.common.fingerprints import compute_fingerprint
from workbench.common.function_source import SourceUnavailableError, read_function_syntax

# These depend on the line breaks, or on whether a module was imported in the same cell.
LAYOUT_INSTRUCTIONS = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN"}
INSTRUCTION_ALIASES = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_FAST_BORROW": "LOAD_FAST"}
# Two instructions that the compiler fuses only if they are on the same line.
FUSED_INSTRUCTIONS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
# The function that evaluates deferred annotations holds its class's line number and module.
ANNOTATION_FUNCTIONS = {"__annotate__", "__annotate_func__"}
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
CYCLE_MARKER = "itself"  # the fingerprint of a value while it is being computed


@dataclass(frozen=True)
class PortableFingerprint:
    """Fingerprints of registered code that can be compared under another Python version.

    Each covers the values that the code references. They differ in how they describe a function.

    Attributes:
        python_version: The minor version that compiled the code, such as "3.14".
        bytecode: From its bytecode, as `compute_code_fingerprint`.
        syntax: From its syntax tree. None if a function has no source, as after `exec`.
        outline: From the set of its attribute names, numbers and operators, without their order.
    """

    python_version: str
    bytecode: str
    syntax: str | None
    outline: str

    def matches(self, other: "PortableFingerprint") -> bool:
        """Compare by the most exact description that both fingerprints have."""
        if self.bytecode == other.bytecode:
            return True
        if self.syntax and other.syntax:
            return self.syntax == other.syntax
        return self.python_version != other.python_version and self.outline == other.outline


def compute_portable_fingerprint(value: object) -> PortableFingerprint:
    """Compute all fingerprints of a function or class, and of the values that it references."""
    syntax_hasher = _PortableHasher(
        lambda code: read_function_syntax(code, compute_code_fingerprint)
    )
    outline_hasher = _PortableHasher(lambda code: sorted(_collect_outline(code)))
    syntax = None
    with suppress(SourceUnavailableError):
        syntax = syntax_hasher.hash_value(value)
    outline = outline_hasher.hash_value(value)
    return PortableFingerprint(PYTHON_VERSION, compute_code_fingerprint(value), syntax, outline)


def compute_code_fingerprint(value: object) -> str:
    """Hash the bytecode of a function or class, and the values that it references.

    The result is equal in every process of one Python version, and independent of comments and of
    the file. It uses bytecode, because a class from a notebook cell has no source, and a file may
    be newer than the running code. Of an installed package's functions and classes, only the names
    are hashed.
    """
    return _BytecodeHasher().hash_value(value)


class _BytecodeHasher:
    """A memoized traversal of an object graph, which may have cycles."""

    def __init__(self) -> None:
        # By id. The object is kept alive, so that its id is not reused.
        self._memo: dict[int, tuple[object, str]] = {}

    def hash_value(self, value: Any) -> str:
        """Return the fingerprint of `value`, or its `repr` if it is a scalar."""
        if value is None or isinstance(value, int | float | complex | str | bytes):
            return repr(value)
        if id(value) not in self._memo:
            self._memo[id(value)] = value, CYCLE_MARKER
            self._memo[id(value)] = value, compute_fingerprint(*self._describe_value(value))
        return self._memo[id(value)][1]

    def _describe_value(self, value: Any) -> list[Any]:
        import torch

        hash_value = self.hash_value
        match value:
            case torch.Tensor():
                data = value.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8)
                return [value.dtype, value.shape, data.numpy()]
            case np.ndarray() if not value.dtype.hasobject:
                return [value.dtype, value.shape, value]
            case list() | tuple() | KeysView() | ValuesView() | ItemsView():
                return [isinstance(value, list), *map(hash_value, value)]
            case set() | frozenset():
                return sorted(map(hash_value, value))
            case dict() | MappingProxyType():
                factory = []
                if isinstance(value, defaultdict):
                    factory.append(hash_value(value.default_factory))
                items = [(hash_value(key), hash_value(item)) for key, item in value.items()]
                return [*factory, *items]
            case ModuleType():
                return [value.__name__]
            case CodeType():
                return [hash_value(_normalize_instructions(value))]
            case FunctionType():
                return self._describe_function(value)
            case type() if _is_installed(value.__module__):
                return [value.__module__, value.__qualname__]
            case type():
                bases = hash_value(value.__bases__)
                return [bases, hash_value(sorted(self._get_members(value).items()))]
            case property():
                return [hash_value(value.fget)]
        value_type = hash_value(type(value))
        state = getattr(value, "__wrapped__", None) or _get_pickled_state(value)
        return [value_type, hash_value(state)]

    def _get_members(self, cls: type) -> dict[str, Any]:
        return {
            name: member
            for name, member in vars(cls).items()
            if (callable(member) or not name.startswith("__")) and name not in ANNOTATION_FUNCTIONS
        }

    def _describe_function(self, function: FunctionType) -> list[Any]:
        code = function.__code__
        closure = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # a variable that is not yet bound
                closure.append(cell.cell_contents)
        if _is_installed(function.__globals__.get("__name__")):  # possibly a decorator's wrapper
            return [function.__module__, code.co_qualname, self.hash_value(closure)]
        loaded_names = _collect_names(code, "LOAD_GLOBAL", "LOAD_NAME")
        global_names = sorted(loaded_names & function.__globals__.keys())
        references = [function.__globals__[name] for name in global_names] + closure
        attribute_names = sorted(_collect_names(code, "LOAD_ATTR"))
        # The list grows during the loop by the members of a user's module, as in `helpers.scale`.
        for value in references:
            if isinstance(value, ModuleType) and not _is_installed(value.__name__):
                members = [vars(value)[name] for name in attribute_names if name in vars(value)]
                known_ids = set(map(id, references))
                references += [member for member in members if id(member) not in known_ids]
        return [self.hash_value([code, function.__defaults__, function.__kwdefaults__, references])]


class _PortableHasher(_BytecodeHasher):
    """A hasher that omits what Python and installed packages generate, which varies by version."""

    def __init__(self, describe_code: Callable[[CodeType], object]) -> None:
        super().__init__()
        self.describe_code = describe_code

    def _describe_value(self, value: Any) -> list[Any]:
        import torch

        match value:
            case CodeType():
                return [self.describe_code(value)]
            case cached_property():
                return [self.hash_value(value.func)]
            case PurePath():
                return [value.as_posix()]
            case type() if _is_installed(value.__module__):
                return [value.__module__.partition(".")[0], value.__qualname__]
            case torch.nn.Module():
                state = {name: item for name, item in vars(value).items() if "_hook" not in name}
                return [self.hash_value(type(value)), self.hash_value(sorted(state.items()))]
        return super()._describe_value(value)

    def _get_members(self, cls: type) -> dict[str, Any]:
        def is_generated(name: str, member: Any) -> bool:
            function = getattr(member, "__wrapped__", member)
            if name.startswith("_") and name.endswith("_"):  # as by dataclass and Enum
                code = getattr(function, "__code__", None)
                return not (code and code.co_qualname.endswith(f"{cls.__name__}.{name}"))
            # A namedtuple's `_make` and `_replace` are installed functions.
            return name.startswith("_") and _is_installed(
                getattr(function, "__globals__", {}).get("__name__")
            )

        members = super()._get_members(cls)
        return {name: member for name, member in members.items() if not is_generated(name, member)}


def _collect_outline(code: CodeType) -> set[str]:
    """Return the attribute names, numbers and operators, which all versions compile alike."""
    outline = set()
    for operation, argument in _normalize_instructions(code):
        if operation in ("LOAD_ATTR", "COMPARE_OP", "parameters"):
            outline.add(repr(argument))
        elif isinstance(argument, CodeType):
            # Deferred annotations are a nested function, which starts with `if format > 2`.
            is_generated = argument.co_name == "__annotate__"
            generated = {repr(("format",)), repr(">"), repr(2)} if is_generated else set()
            outline |= _collect_outline(argument) - generated
        elif operation in ("LOAD_CONST", "RETURN_CONST", "LOAD_SMALL_INT", "KW_NAMES"):
            outline |= _collect_numbers(argument)
    for instruction in dis.get_instructions(code):
        # Subscripts are a BINARY_OP only in some versions.
        if instruction.opname == "BINARY_OP" and instruction.argrepr != "[]":
            outline.add(instruction.argrepr)
    return outline


def _collect_numbers(constant: object) -> set[str]:
    if isinstance(constant, slice):
        constant = constant.start, constant.stop, constant.step
    if isinstance(constant, tuple | frozenset):
        return set().union(*map(_collect_numbers, constant))
    return {repr(constant)} if type(constant) in (int, float) else set()


def _get_pickled_state(value: Any) -> object:
    """Return what pickle would store of an object, or None if it cannot be pickled."""
    with suppress(Exception):
        reducer = copyreg.dispatch_table.get(type(value))  # as for NumPy's functions
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced
        constructor, arguments, state, list_items, dict_items = (*reduced, None, None, None)[:5]
        if isinstance(state, dict):  # evaluating a cached property must not change the fingerprint
            state = {
                name: item
                for name, item in state.items()
                if not isinstance(getattr(type(value), name, None), cached_property)
            }
        return [constructor, arguments, state, list(list_items or ()), list(dict_items or ())]
    return None


def _is_installed(module_name: str | None) -> bool:
    """Return whether a module is part of the workbench, the standard library or a site package."""
    package = (module_name or "__main__").partition(".")[0]
    if package == "__main__":
        return False
    if package == "workbench" or package in sys.stdlib_module_names:
        return True
    directories = Path(getattr(sys.modules.get(package), "__file__", None) or "").parts
    return not {"site-packages", "dist-packages"}.isdisjoint(directories)


@lru_cache(1024)
def _normalize_instructions(code: CodeType) -> tuple[tuple[str, Any], ...]:
    """Return the parameter names and each (operation, argument), independent of line breaks."""
    instructions = [
        instruction
        for instruction in dis.get_instructions(code)
        if instruction.opname not in LAYOUT_INSTRUCTIONS
    ]
    offsets = []
    for instruction in instructions:
        offsets += [instruction.offset] * (2 if instruction.opname in FUSED_INSTRUCTIONS else 1)

    def get_argument(instruction: dis.Instruction) -> Any:
        if instruction.opcode in dis.hasconst:
            return code.co_consts[instruction.arg or 0]
        if instruction.opcode in dis.hasjrel:  # the jump target, as an index
            return bisect_left(offsets, instruction.argval)
        return instruction.argval

    normalized: list[tuple[str, Any]] = []
    for instruction in instructions:
        operation = instruction.opname
        if operation in FUSED_INSTRUCTIONS:
            normalized += zip(FUSED_INSTRUCTIONS[operation], instruction.argval, strict=True)
        elif (operation, instruction.argval) == ("STORE_NAME", "__firstlineno__"):
            normalized.pop()  # the line number of a nested class
        else:
            operation = INSTRUCTION_ALIASES.get(operation, operation)
            normalized.append((operation, get_argument(instruction)))
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return ("parameters", parameters), *normalized


def _collect_names(code: CodeType, *operations: str) -> set[str]:
    """Return the names that these operations load, including those in nested functions."""
    names = set()
    for operation, argument in _normalize_instructions(code):
        if operation in operations:
            names.add(argument)
        elif isinstance(argument, CodeType):
            names |= _collect_names(argument, *operations)
    return names
