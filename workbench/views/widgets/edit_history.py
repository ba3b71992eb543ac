"""The edits of the What if tab, with undo and redo."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class EditArguments:
    """The edits of one image, as the parameters of `Analysis.what_if` that have these names."""

    labels: Mapping[int, str] = field(default_factory=dict)
    boxes: Mapping[int, Sequence[float]] = field(default_factory=dict)
    remove: frozenset[int] = frozenset()
    wipe: frozenset[str] = frozenset()


class EditHistory:
    """A sequence of states, of which one is `current`."""

    def __init__(self) -> None:
        self.current = EditArguments()
        self.undo_stack: list[EditArguments] = []
        self.redo_stack: list[EditArguments] = []

    def push_state(self, edits: EditArguments) -> None:
        """Make `edits` current, and discard the undone states."""
        if edits != self.current:
            self.undo_stack.append(self.current)
            self.redo_stack.clear()
            self.current = edits

    def undo_edit(self) -> None:
        """Go to the previous state, if there is one."""
        if self.undo_stack:
            self.redo_stack.append(self.current)
            self.current = self.undo_stack.pop()

    def redo_edit(self) -> None:
        """Go to the state that was last undone, if there is one."""
        if self.redo_stack:
            self.undo_stack.append(self.current)
            self.current = self.redo_stack.pop()
