"""What produced a set of scores, which decides whether two sets may be averaged or paired."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Provenance:
    """The model and the decision behind an evaluation. All values are JSON types.

    Attributes:
        model_id: Identifies the trained weights, or the predictions file. None if unknown.
        settings: Everything except the seed that determines the model and its inference, such as
            each field of `Settings` and a fingerprint of the training data. Empty if unknown.
        decision: The fields of the `Decision`.
        is_tuned: Whether `Run.tune` chose the decision, which may then differ between seeds.
    """

    model_id: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    decision: dict[str, Any] = field(default_factory=dict)
    is_tuned: bool = False
