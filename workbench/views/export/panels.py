"""The kinds of content that an exported figure can hold."""

from collections.abc import Sequence
from dataclasses import dataclass

import plotly.graph_objects as go


@dataclass(frozen=True)
class TablePanel:
    """A table of plain text or `EmphasizedText`.

    Attributes:
        rows: The header, followed by the body. Empty for a panel with only a title or notes.
        title: The text above the table.
        notes: The paragraphs below the table.
    """

    rows: Sequence[Sequence[str]] = ()
    title: str = ""
    notes: Sequence[str] = ()


type Panel = go.Figure | TablePanel
