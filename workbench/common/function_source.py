"""The syntax tree of a running function, in a form that is equal in every Python version."""

import ast
import linecache
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
IGNORED_FIELDS = {"annotation", "returns", "kind", "type_comment", "type_params"}


class SourceUnavailableError(Exception):
    """A function was compiled from a string, or from a file that has been edited since."""


def read_function_syntax(code: CodeType, hash_bytecode: Callable[[CodeType], str]) -> object:
    """Return a function's parameters and body as nested lists, from its file or notebook cell.

    The result omits comments, docstrings, annotations and positions.

    Args:
        code: The function's code object.
        hash_bytecode: Hashes a code object, to check that the source still compiles to `code`.

    Raises:
        SourceUnavailableError: No source compiles to `code`.
    """
    linecache.checkcache(code.co_filename)
    functions, compiled = _parse_source("".join(linecache.getlines(code.co_filename)))
    line = code.co_firstlineno
    expected_hash = hash_bytecode(code)
    # Several lambdas may share a line. The function then depends on all of them.
    nodes = [node for node in functions if _get_location(node) == (code.co_name, line)]
    candidates = [candidate for candidate in compiled if candidate.co_firstlineno == line]
    if not nodes or expected_hash not in map(hash_bytecode, candidates):
        raise SourceUnavailableError(code.co_qualname)
    return [_serialize_node([node.args, node.body]) for node in nodes]


@lru_cache(16)
def _parse_source(source: str) -> tuple[list[FunctionNode], list[CodeType]]:
    try:
        with warnings.catch_warnings(action="ignore"):  # already shown when the source was run
            tree = ast.parse(source)
            module = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError):
        return [], []
    functions = [node for node in ast.walk(tree) if isinstance(node, FunctionNode)]
    return functions, list(_iterate_code(module))


def _iterate_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code(constant)


def _get_location(node: FunctionNode) -> tuple[str, int]:
    """Return the `co_name` and `co_firstlineno` that the function compiles to."""
    if isinstance(node, ast.Lambda):
        return "<lambda>", node.lineno
    return node.name, node.decorator_list[0].lineno if node.decorator_list else node.lineno


def _serialize_node(node: object) -> object:
    """Omit empty fields, since a new Python version adds its fields with empty defaults."""
    match node:
        case ast.Expr(ast.Constant(str())):  # a docstring
            return None
        case ast.JoinedStr(parts):  # some versions pad an f-string with empty strings
            return [_serialize_node(part) for part in parts if getattr(part, "value", None) != ""]
        case ast.AST():
            fields = {
                name: value for name, value in ast.iter_fields(node) if name not in IGNORED_FIELDS
            }
            values = [(name, _serialize_node(value)) for name, value in sorted(fields.items())]
            return [type(node).__name__, *(pair for pair in values if pair[1] not in ("None", []))]
        case list():
            return [item for item in map(_serialize_node, node) if item is not None]
    return repr(node)
