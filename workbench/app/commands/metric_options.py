"""The options of `evaluate` and `compare` that determine how predictions are scored."""

from typing import Annotated

from typer import Option

from workbench.common.errors import WorkbenchError

Protocol = Annotated[
    str,
    Option(help="release (SGB's), vrd, oi (Open Images), psg, or hoi (human-object interaction)."),
]
Cutoffs = Annotated[
    list[int] | None,
    Option("--k", help="Also report each recall at this K. May be repeated."),
]
PredicatesPerPair = Annotated[
    int | None,
    Option(help="Rank this many of each pair's best predicates. By default, as in the protocol."),
]
RelationNms = Annotated[
    bool, Option("--relation-nms", help="Choose predicates with PE-Net's relation NMS.")
]
Overlap = Annotated[
    str | None,
    Option(help="With --protocol psg: boxes or masks. By default masks, if the file has them."),
]


def check_model_overlap(overlap: str | None) -> None:
    """Raise a `WorkbenchError` unless `--overlap` suits a model, which predicts no masks."""
    if overlap and overlap.lower() != "boxes":
        raise WorkbenchError(f"A model predicts only boxes, so --overlap cannot be {overlap!r}.")
