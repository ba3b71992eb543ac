"""Causal effects (TDE, TE, NIE, TIE and NDE), and the registry of all decision rules.

The notation and equation numbers are those of Tang et al. 2020, "Unbiased Scene Graph Generation
from Biased Training". For an image u, Y(x, z) are the predicate logits given the object features
x and the object labels z. The intervention replaces x by x_bar, which gives the labels z_bar.
Branch names mark such counterfactual values with the prefix "wiped_".

    TDE = Y(x, z)     - Y(x_bar, z)        total direct effect       Eq. 5
    TE  = Y(x, z)     - Y(x_bar, z_bar)    total effect              Eq. 6
    NIE = Y(x_bar, z) - Y(x_bar, z_bar)    natural indirect effect   Eq. 10, equal to TE - TDE
    TIE = Y(x, z)     - Y(x, z_bar)        total indirect effect     Eq. 12
    NDE = Y(x, z_bar) - Y(x_bar, z_bar)    natural direct effect     Eq. 13, equal to TE - TIE

`CONTRASTS` lists the two terms of each effect, and `compute_contrast` subtracts them. Each term is
`Evidence.outcome`, which fuses branch logits. Under SUM fusion at strength 1, the shared branches
cancel and only the differing ones are subtracted. `models/causal.py` computes the branches, factual
and counterfactual, in one forward pass; no model runs here.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.common.errors import WorkbenchError
from workbench.common.registry import Registry, UserComponent, check_returned_tensor
from workbench.evidence.evidence import ALL_BRANCHES, FACTUAL_BRANCHES, Evidence


class Condition(NamedTuple):
    """One term Y(x, z) of an effect, as the arguments of `Evidence.outcome`.

    Attributes:
        real_x: True for the observed object features x, and False for the counterfactual x_bar.
        real_z: True for the observed labels z, and False for the counterfactual z_bar.
    """

    real_x: bool
    real_z: bool

    @property
    def branch_names(self) -> tuple[str, str]:
        """The branches through which X and Z reach Y under this condition."""
        return (
            "context" if self.real_x else "wiped_context",
            "soft_prior" if self.real_z else "wiped_prior",
        )


OBSERVED = Condition(real_x=True, real_z=True)  # Y(x, z)
INTERVENED_X = Condition(real_x=False, real_z=True)  # Y(x_bar, z)
INTERVENED_Z = Condition(real_x=True, real_z=False)  # Y(x, z_bar)
INTERVENED_XZ = Condition(real_x=False, real_z=False)  # Y(x_bar, z_bar)

# Each effect is the outcome under the first condition minus the outcome under the second.
CONTRASTS = {
    "tde": (OBSERVED, INTERVENED_X),  # Eq. 5
    "te": (OBSERVED, INTERVENED_XZ),  # Eq. 6
    "nie": (INTERVENED_X, INTERVENED_XZ),  # Eq. 10
    "tie": (OBSERVED, INTERVENED_Z),  # Eq. 12
    "nde": (INTERVENED_Z, INTERVENED_XZ),  # Eq. 13
}


def compute_contrast(
    treatment: Condition, reference: Condition, evidence: Evidence, strength: float = 1
) -> Tensor:
    """Compute Y(treatment) - strength x Y(reference), which is TDE, TE, NIE, TIE or NDE.

    Args:
        treatment: The condition of the first term.
        reference: The condition of the subtracted term.
        evidence: The branch logits of P pairs.
        strength: The weight of the subtracted term. The paper's equations have 1.

    Returns:
        (P, R) float32 logits, with the background in column 0.
    """
    if not _shared_branches_cancel(evidence.fusion, strength):
        return evidence.outcome(*treatment) - strength * evidence.outcome(*reference)
    # Under SUM fusion, Y = context + visual + prior. TDE is then context - wiped_context.
    differences = [
        evidence.branch(treatment_branch) - evidence.branch(reference_branch)
        for treatment_branch, reference_branch in _list_differing_branches(treatment, reference)
    ]
    return sum(differences[1:], differences[0])


def _get_contrast_branches(
    treatment: Condition, reference: Condition, fusion: str | None, strength: float
) -> frozenset[str]:
    """Return the branches that `compute_contrast` reads."""
    if _shared_branches_cancel(fusion, strength):
        return frozenset().union(*_list_differing_branches(treatment, reference))
    return frozenset({"visual", *treatment.branch_names, *reference.branch_names})


def _shared_branches_cancel(fusion: str | None, strength: float) -> bool:
    """Return whether the branches common to both terms, such as "visual", need not be computed."""
    return fusion == "sum" and strength == 1


def _list_differing_branches(treatment: Condition, reference: Condition) -> list[tuple[str, str]]:
    branch_pairs = zip(treatment.branch_names, reference.branch_names, strict=True)
    return [(first, second) for first, second in branch_pairs if first != second]


class Effect(NamedTuple):
    """A decision rule: an entry of `EFFECTS`. Only a contrast uses the strength.

    Attributes:
        compute_logits: Maps the evidence and the strength to (P, R) logits.
        get_required_branches: Maps the model's fusion and the strength to the branches to compute.
        is_causal: Whether the rule needs a model with a causal graph.
    """

    compute_logits: Callable[[Evidence, float], Tensor]
    get_required_branches: Callable[[str | None, float], frozenset[str]]
    is_causal: bool = True


def _build_builtin_effects() -> dict[str, Effect]:
    effects = {
        "none": Effect(
            lambda evidence, _: evidence.factual(), lambda *_: FACTUAL_BRANCHES, is_causal=False
        )
    }
    for name, conditions in CONTRASTS.items():
        effects[name] = Effect(
            partial(compute_contrast, *conditions), partial(_get_contrast_branches, *conditions)
        )
    # X2Y keeps only the link X -> Y of the causal graph.
    effects["x2y"] = Effect(
        lambda evidence, _: evidence.branch("context"), lambda *_: frozenset({"context"})
    )
    return effects


def _wrap_registered_rule(rule: UserComponent) -> Effect:
    """Call a user's rule on one image at a time, so that its logits never depend on the batch."""

    @torch.no_grad()
    def compute_image_logits(image: Evidence) -> Tensor:
        shape = {"pairs": len(image.pairs), "predicates": len(image.untrained)}
        logits = check_returned_tensor(rule, rule.implementation(image), shape)
        if not ((logits < torch.inf).all() and logits.isfinite().any(1).all()):
            raise WorkbenchError(
                f"{rule} returned NaN, infinity or a row of -inf for image {image.objects.ids[0]}."
            )
        return logits

    def compute_logits(evidence: Evidence, _strength: float) -> Tensor:
        subject_rows = evidence.pairs[:, 0]
        pair_image_indices = evidence.objects.box_image_indices[subject_rows]
        image_indices = np.unique(pair_image_indices).tolist()
        logits = [compute_image_logits(evidence[index]) for index in image_indices]
        return torch.cat([torch.zeros(0, len(evidence.untrained)), *logits])

    return Effect(
        compute_logits, lambda *_: ALL_BRANCHES if rule.causal else FACTUAL_BRANCHES, rule.causal
    )


EFFECTS = Registry[Effect]("rule", _build_builtin_effects(), _wrap_registered_rule)


def compute_effect_logits(evidence: Evidence, effect: str, strength: float = 1) -> Tensor:
    """Compute the (P, R) predicate logits of the built-in effect or registered rule `effect`."""
    return EFFECTS.get_entry(effect).compute_logits(evidence, strength)


def format_effect_name(effect: str) -> str:
    """Return the name in tables: upper case for a built-in effect, and otherwise as registered."""
    return effect.upper() if effect in EFFECTS.builtin_entries else effect
