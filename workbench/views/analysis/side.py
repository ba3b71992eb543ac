"""`Side`: one of the two methods that an analysis compares."""

from dataclasses import dataclass, replace
from typing import Any

from workbench.decision.decision import Decision
from workbench.decision.effects import CONTRASTS
from workbench.views.sources.base import PredictionSource

BASELINE = "baseline"
DEBIASED = "debiased"


@dataclass(frozen=True)
class Side:
    """A prediction source under a decision.

    Attributes:
        source: A run, or stored predictions.
        decision: A decision that `source` supports.
        strength: The strength to restore, while the decision's effect is one that has none.
    """

    source: PredictionSource
    decision: Decision
    strength: float = 1

    def __post_init__(self) -> None:
        self.source.check_decision(self.decision)

    @property
    def method_name(self) -> str:
        """The name of the training method and the decision, such as "TDE" or "CSL+NRF"."""
        name = self.decision.format_name(self.source.training_label)
        if name != "baseline":
            return name
        return "no debiasing" if self.source.has_model else "as written"

    def update_controls(self, source: PredictionSource, **controls: Any) -> "Side":
        """Return a side with `source`, and with the fields of `Decision` in `controls`.

        Every other field keeps its value if `source` supports it, and is reset otherwise.
        """
        fields = {name: getattr(self.decision, name) for name in source.controls - {"strength"}}
        if self.decision.effect in source.effects:
            fields["effect"] = self.decision.effect
        decision = Decision(**fields | controls)
        strength = controls.get("strength", self.strength)
        if decision.effect in CONTRASTS:
            decision = replace(decision, strength=strength)
        return Side(source, decision, strength)
