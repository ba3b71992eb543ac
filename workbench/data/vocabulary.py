"""`Vocabulary`: the names of the object classes and predicates."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.ragged import Array

BACKGROUND = "background"
_SIDE_PATTERN = re.compile(r"(?<![a-z])(left|right)", re.IGNORECASE)
_OPPOSITE_SIDES = {"left": "right", "right": "left"}


def normalize_spelling(name: str) -> str:
    """Return `name` case-folded and in NFC, with single spaces for underscores and whitespace."""
    words = unicodedata.normalize("NFC", name).replace("_", " ").casefold().split()
    return " ".join(words)


def remove_background(names: Sequence[str]) -> Sequence[str]:
    """Return a file's list of names without a leading "__background__", which has index 0."""
    return names[1:] if names and names[0].strip().lower() == "__background__" else names


@dataclass(frozen=True)
class Vocabulary:
    """The names of the class and predicate indices. Build one with `from_names`.

    Attributes:
        classes: The C object class names. Index 0 is the background.
        predicates: The R predicate names. Index 0 is the background.
    """

    classes: tuple[str, ...]
    predicates: tuple[str, ...]

    @classmethod
    def from_names(cls, classes: Sequence[str], predicates: Sequence[str]) -> "Vocabulary":
        """Build a vocabulary in which the first name of each list has index 1.

        Raises:
            WorkbenchError: If a list is empty or repeats a name.
        """
        for kind, names in ("class", classes), ("predicate", predicates):
            if not names:
                raise WorkbenchError(f"The vocabulary has no {kind} names.")
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise WorkbenchError(
                    f"These {kind} names are listed twice: {format_list(repeated)}."
                )
        return cls((BACKGROUND, *classes), (BACKGROUND, *predicates))

    def compute_index_maps(self, other: "Vocabulary", owner_name: str) -> tuple[Array, Array]:
        """Map this vocabulary's indices to those of `other`, by name.

        Args:
            other: The target vocabulary.
            owner_name: What `other` belongs to, for the error message.

        Returns:
            The (C,) index in `other` of each class, and the (R,) index of each predicate.

        Raises:
            WorkbenchError: If `other` lacks a name.
        """
        class_map = find_indices(self.classes, other.classes)
        predicate_map = find_indices(self.predicates, other.predicates)
        missing = []
        for kind, names, index_map in (
            ("classes", self.classes, class_map),
            ("predicates", self.predicates, predicate_map),
        ):
            if missing_names := [names[index] for index in np.flatnonzero(index_map < 0)]:
                missing.append(f"the {kind} {format_list(missing_names)}")
        if missing:
            raise WorkbenchError(
                f"The vocabularies differ. {owner_name} lacks {'; '.join(missing)}."
            )
        return class_map, predicate_map

    def compute_flip_maps(self) -> tuple[Array, Array]:
        """Map each index to its index under a horizontal flip, which swaps "left" and "right".

        Returns:
            The (C,) class map and the (R,) predicate map; -1 where the swapped name is missing.
        """
        return _compute_flip_map(self.classes), _compute_flip_map(self.predicates)


def find_indices(names: Sequence[str], candidates: Sequence[str]) -> Array:
    """Return the index of each name in `candidates`, or -1. An exact match takes precedence."""
    exact = {name: index for index, name in enumerate(candidates) if index}
    normalized = {normalize_spelling(name): index for name, index in exact.items()}
    indices = [exact.get(name, normalized.get(normalize_spelling(name), -1)) for name in names[1:]]
    return np.array([0, *indices])


def _compute_flip_map(names: Sequence[str]) -> Array:
    flipped_names = [
        _SIDE_PATTERN.sub(lambda match: _OPPOSITE_SIDES[match[1].lower()], name) for name in names
    ]
    return find_indices(flipped_names, names)
