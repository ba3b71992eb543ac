"""`Decision`: the inference-time settings that turn `Evidence` into `Predictions`."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, asdict, astuple, dataclass
from typing import Any

from torch import Tensor

from workbench.common.errors import WorkbenchError
from workbench.common.ragged import Array
from workbench.common.registry import resolve_component_name
from workbench.decision.adjustments import adjust_logits_by_prior, rescale_by_foreground
from workbench.decision.effects import CONTRASTS, EFFECTS, compute_effect_logits, format_effect_name
from workbench.decision.predictions import Predictions, check_nrf_threshold
from workbench.evidence.evidence import FACTUAL_BRANCHES, Evidence

# Each minimum is 0.
PARAMETER_MAXIMA = {"tau": 4, "knee": 10, "strength": 2, "foreground": 1, "smoothing": 100}


@dataclass(frozen=True, eq=False)
class Decision:
    """A pure function from a model's `Evidence` to ranked `Predictions`.

    Attributes:
        effect: "none", "tde", "te", "nie", "tie", "nde", "x2y", or a registered rule.
        nrf: Drop each pair whose factual background score is at least this threshold.
        top: Keep at most this many pairs of each image.
        tau: Divide each predicate's odds by its prior to this power (logit adjustment).
        knee: The adjustment levels off for predicates above this multiple of the mean frequency.
        strength: The weight of the counterfactual term that the effect subtracts.
        foreground: Interpolates the ranking of pairs from their best predicate's score (0) to
            their factual foreground score (1).
        smoothing: The pseudocount that the adjustment adds to each predicate's training count.
    """

    effect: str = "none"
    nrf: float | None = None
    top: int | None = None
    _: KW_ONLY
    tau: float = 0
    knee: float | None = None
    strength: float = 1
    foreground: float = 0
    smoothing: float = 0

    def __post_init__(self) -> None:
        effect = resolve_component_name("rule", "effect", self.effect, EFFECTS.builtin_entries)
        object.__setattr__(self, "effect", effect)
        # Not a field, but part of equality: editing a registered rule gives a different decision.
        object.__setattr__(self, "_rule_fingerprint", EFFECTS.compute_fingerprint(effect))
        check_nrf_threshold(self.nrf)
        if self.top is not None and self.top < 1:
            raise WorkbenchError(f"top must be at least 1; got {self.top}.")
        for name, maximum in PARAMETER_MAXIMA.items():
            value = getattr(self, name)
            if value is not None and not 0 <= value <= maximum:
                raise WorkbenchError(f"{name} must be from 0 to {maximum}; got {value}.")
        if self.knee == 0:
            raise WorkbenchError("knee=0 would disable the adjustment. Omit knee, or set tau=0.")
        if self.strength != 1 and effect not in CONTRASTS:
            raise WorkbenchError(
                f"strength={self.strength!r} requires effect to be one of {', '.join(CONTRASTS)}; "
                f"got effect={effect!r}, which has no strength."
            )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Decision) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(astuple(self))

    def __repr__(self) -> str:
        # This text is hashed into the names of stored scores, so it tracks a rule's current code.
        parts = [f"{name}={value!r}" for name, value in self.to_dict().items()]
        if rule_fingerprint := EFFECTS.compute_fingerprint(self.effect):
            parts.append(f"code={rule_fingerprint!r}")
        return f"Decision({', '.join(parts)})"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields, without smoothing=0, so that stored scores keep their keys."""
        fields = asdict(self)
        if not self.smoothing:
            del fields["smoothing"]
        return fields

    def __call__(self, evidence: Evidence) -> Predictions:
        """Score every pair, rank the pairs of each image, and apply `nrf` and `top`."""
        return self.score_pairs(evidence).sort_pairs().filter_pairs(self.nrf, self.top)

    def score_pairs(self, evidence: Evidence) -> Predictions:
        """Compute the predicate scores of every pair, unfiltered and in the order of `evidence`."""
        self.get_required_branches(evidence.fusion)  # raises if the model lacks the effect
        logits = compute_effect_logits(evidence, self.effect, self.strength)
        scores = evidence.scores(self.adjust_logits(logits, evidence.counts)).numpy()
        background = None
        if self.effect == "none" and not self.tau:
            background = scores[:, 0]
        elif (
            self._uses_background
            or self.effect == "none"
            or evidence.branches.keys() >= FACTUAL_BRANCHES
        ):
            background = evidence.background_scores  # column 0 of an effect is not a probability
        if self.foreground:
            scores = rescale_by_foreground(scores, evidence.background_scores, self.foreground)
        return Predictions(evidence.objects, evidence.pairs, scores, background)

    def adjust_logits(self, logits: Tensor, predicate_counts: Array | None) -> Tensor:
        """Apply `tau`, `knee` and `smoothing` to (P, R) logits, given (R,) training counts."""
        if not self.tau:
            return logits
        return adjust_logits_by_prior(logits, predicate_counts, self.tau, self.knee, self.smoothing)

    def get_required_branches(self, fusion: str | None) -> frozenset[str]:
        """Return the names of the branches that the model must compute for this decision.

        Args:
            fusion: The model's fusion: "sum", "gate", or None if it has no causal graph.

        Raises:
            WorkbenchError: The effect needs a causal graph, and the model has none.
        """
        effect = EFFECTS.get_entry(self.effect)
        if fusion is None and effect.is_causal:
            raise WorkbenchError(
                f"This model has no causal graph, so it has no {format_effect_name(self.effect)}: "
                "its only effect is none. The models with effects are motifs, vctree, vtranse and "
                "transformer, with the sum or gate fusion. "
                "Register a rule that needs no causal graph with causal=False."
            )
        branches = effect.get_required_branches(fusion, self.strength)
        return branches | FACTUAL_BRANCHES if self._uses_background else branches

    def format_name(self, training: str = "") -> str:
        """Return the method's name in tables, such as "baseline", "TDE" or "CSL+NRF".

        Args:
            training: The name of the training method, such as "CSL", which comes first.
        """
        parts = [training] if training else []
        if self.effect != "none":
            parts.append(_format_parameter(format_effect_name(self.effect), self.strength, 1))
        if self.tau:
            parts.append(_format_parameter("LA", self.tau))
            if self.knee is not None:
                parts.append(_format_parameter("knee", self.knee))
            if self.smoothing:
                parts.append(_format_parameter("smoothing", self.smoothing))
        if self.foreground:
            parts.append(_format_parameter("FG", self.foreground, 1))
        if self.nrf is not None:
            parts.append(_format_parameter("NRF", self.nrf, 0.5))
        return "+".join(parts) or "baseline"

    @property
    def _uses_background(self) -> bool:
        return self.nrf is not None or self.foreground > 0


def _format_parameter(label: str, value: float, implied_value: float | None = None) -> str:
    return label if value == implied_value else f"{label}({value:g})"


def check_decisions(decisions: Iterable[object]) -> None:
    """Raise `WorkbenchError` unless every item is a `Decision`."""
    for decision in decisions:
        if not isinstance(decision, Decision):
            raise WorkbenchError(
                f'Expected a decision, such as wb.Decision("tde"); got {type(decision).__name__}.'
            )
