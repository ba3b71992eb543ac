"""Pydantic field types for annotation records, id lookup, and error context."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import AliasChoices, AliasGenerator, BeforeValidator, ConfigDict, Field, Tag
from pydantic.alias_generators import to_camel, to_pascal

from workbench.common.errors import WorkbenchError
from workbench.common.validation import HIDDEN_TAG
from workbench.data.matching import normalize_id

MAX_COORDINATE = 10**9  # In pixels. The bound excludes values that overflow float32.
MAX_STRING_LENGTH = 10_000  # Checking the length also makes pydantic reject invalid Unicode.


def flatten_box(box: Any) -> Any:
    """Flatten `[[x1, y1], [x2, y2]]` or `[[x1, y1, x2, y2]]`. Other values are returned as is."""
    if not (isinstance(box, list) and box and isinstance(box[0], list)):
        return box
    values = []
    for part in box:
        values += part if isinstance(part, list) else [part]
    return values


def _build_case_aliases(key: str) -> AliasChoices:
    aliases = key, key.upper(), key.title(), key.capitalize(), to_camel(key), to_pascal(key)
    return AliasChoices(*dict.fromkeys(aliases))


# Accepts numbers as ids and names, and keys in any common letter case.
LENIENT_CONFIG = ConfigDict(
    coerce_numbers_to_str=True,
    str_max_length=MAX_STRING_LENGTH,
    alias_generator=AliasGenerator(validation_alias=_build_case_aliases),
)
Coordinate = Annotated[float, Field(ge=-MAX_COORDINATE, le=MAX_COORDINATE, allow_inf_nan=False)]
Length = Annotated[float, Field(ge=0, le=MAX_COORDINATE, allow_inf_nan=False)]
_FlatBox = tuple[Coordinate, Coordinate, Coordinate, Coordinate]
# Only a box that is not flat reaches the Python function, which doubles the time of validation.
Box = Annotated[
    Annotated[_FlatBox, Tag(HIDDEN_TAG)]
    | Annotated[_FlatBox, BeforeValidator(flatten_box), Tag(HIDDEN_TAG)],
    Field(union_mode="left_to_right"),
]
Index = Annotated[int, Field(ge=0, lt=1 << 31)]
Triplet = tuple[Index, Index, Index]  # Subject box, object box, predicate.


def get_annotated_size(record: Any) -> tuple[float, float]:
    """Return the `width` and `height` of an image record, with 0 for an absent or null value."""
    return record.get("width") or 0, record.get("height") or 0


class IdMapping[T](dict[str, T]):
    """A dictionary in which the ids "7", " 7" and "7.0" are the same key.

    Args:
        record_kind: What the ids identify, such as "image". A KeyError's message starts with it.
        entries: Pairs of an id and its value.
    """

    def __init__(self, record_kind: str, entries: Iterable[tuple[str, T]]) -> None:
        super().__init__(entries)
        self.record_kind = record_kind
        self._normalized_entries: dict[str, T] | None = None

    def __missing__(self, key: str) -> T:
        """Look up the normalized form of an id that has no exact match."""
        if self._normalized_entries is None:
            self._normalized_entries = {normalize_id(name): value for name, value in self.items()}
        normalized_key = normalize_id(key)
        if normalized_key not in self._normalized_entries:
            raise KeyError(f"{self.record_kind} {key}")
        return self._normalized_entries[normalized_key]


@contextmanager
def add_error_context(source: object, record: str | None = None) -> Iterator[None]:
    """Prefix the message of a WorkbenchError raised in the block with its location.

    Args:
        source: The file or argument that is being read.
        record: The part of `source` that is being read, such as "line 3".
    """
    try:
        yield
    except WorkbenchError as error:
        if record is None:
            raise WorkbenchError(f"{source}: {error}") from None
        raise WorkbenchError(f"{source}, {record}: {str(error).rstrip('.')}.") from None
