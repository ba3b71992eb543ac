"""Predicate losses: cross-entropy, focal, reweighted, binary cross-entropy and cost-sensitive."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, cast

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn import functional as F

from workbench.common.errors import WorkbenchError
from workbench.common.registry import (
    Hyperparameters,
    Registry,
    UserComponent,
    check_returned_tensor,
)
from workbench.models.attribute_state import (
    AttributeState,
    get_attribute_state,
    set_attribute_state,
)


def compute_misclassification_costs(counts: Tensor) -> Tensor:
    """Return the (R, R) costs w of Sarullo & Mu, section III-A, from (R,) example counts N.

    Predicting k for a target j costs w[j, k] = max(1, log2(N_k / N_j)). The diagonal is 0.
    """
    return (counts / counts[:, None]).log2().clamp(min=1).fill_diagonal_(0)


def compute_expected_costs(counts: Tensor) -> Tensor:
    """Return the (R,) costs u of Sarullo & Mu, from (R,) example counts.

    u[j] is the mean of w[j, k] over all k other than j, weighted by the count of k.
    """
    return compute_misclassification_costs(counts) @ counts / (counts.sum() - counts)


def compute_sigmoid_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted binary cross-entropy of Sarullo & Mu's Eq. 1, averaged over the pairs.

    Args:
        logits: (P, R).
        targets: (P,) int64 predicates.
        weights: (R, R). The row of a target c has u[c] in column c, and w[c, j] in each other j.
    """
    one_hot = F.one_hot(targets, logits.shape[1]).to(logits)
    weight = weights.to(logits)[targets]
    total = F.binary_cross_entropy_with_logits(logits, one_hot, weight, reduction="sum")
    return total / len(logits)


def compute_focal_loss(
    logits: Tensor, targets: Tensor, gamma: float = 2, alpha: float = 0.25
) -> Tensor:
    """Return the mean of -alpha_t * (1 - p_t)^gamma * ln(p_t) (Tang et al., section 5.4).

    Args:
        logits: (P, R). p_t is the softmax probability of the target.
        targets: (P,) int64 predicates.
        gamma: The focusing exponent.
        alpha: alpha_t of a foreground target. That of the background is 1 - alpha.
    """
    cross_entropy = F.cross_entropy(logits, targets, reduction="none")
    alpha_t = torch.where(targets > 0, alpha, 1 - alpha)
    return (alpha_t * (1 - (-cross_entropy).exp()) ** gamma * cross_entropy).mean()


def compute_inverse_frequencies(counts: Tensor) -> Tensor:
    """Return the (R,) weights of Reweight (Tang et al., section 5.4), from (R,) example counts.

    A predicate's weight is the inverse of its fraction of the relations. The background's is 2.
    """
    return torch.cat([counts.new_tensor([2]), counts[1:].sum() / counts[1:]])


class PredicateLoss(nn.Module):
    """The base class of predicate losses. Built-in losses add nothing to the state dict.

    A subclass implements `forward`, and is registered with `workbench.register_loss`. Its
    parameters are optimized with the model's. They and its state are stored in checkpoint.pt.

    Args:
        predicate_counts: (R,) positive training example counts, background first. They are float32
            for a registered class, and float64 for the built-in ones.
    """

    predicate_counts: Tensor

    def __init__(self, predicate_counts: Tensor) -> None:
        super().__init__()
        self.register_buffer("predicate_counts", predicate_counts, persistent=False)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Map (P, R) logits and (P,) int64 targets to a scalar."""
        raise NotImplementedError


class CrossEntropyLoss(PredicateLoss):
    """Softmax cross-entropy."""

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Map (P, R) logits and (P,) int64 targets to a scalar."""
        return F.cross_entropy(logits, targets)


class FocalLoss(PredicateLoss):
    """The focal loss. `compute_focal_loss` defines the hyper-parameters `gamma` and `alpha`."""

    def __init__(
        self,
        predicate_counts: Tensor,
        *,
        gamma: NonNegativeFloat = 2,
        alpha: Annotated[float, Field(gt=0, lt=1)] = 0.25,
    ) -> None:
        super().__init__(predicate_counts)
        self.gamma = gamma
        self.alpha = alpha

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Map (P, R) logits and (P,) int64 targets to a scalar."""
        return compute_focal_loss(logits, targets, self.gamma, self.alpha)


class ReweightedLoss(PredicateLoss):
    """Softmax cross-entropy, weighted by the inverse frequency of each predicate."""

    weights: Tensor

    def __init__(self, predicate_counts: Tensor) -> None:
        super().__init__(predicate_counts)
        self.register_buffer(
            "weights", compute_inverse_frequencies(predicate_counts).float(), persistent=False
        )

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Map (P, R) logits and (P,) int64 targets to a scalar."""
        return F.cross_entropy(logits, targets, weight=self.weights)


class ClassBalancedLoss(PredicateLoss):
    """Softmax cross-entropy, weighted by inverse effective example counts (Cui et al. 2019).

    As in PE-Net-Reweight, the median foreground weight is 1, and the background has the smallest.

    Args:
        predicate_counts: See `PredicateLoss`.
        beta: A count n has the weight (1 - beta) / (1 - beta^n). 0 gives equal weights.
    """

    weights: Tensor

    def __init__(
        self, predicate_counts: Tensor, *, beta: Annotated[float, Field(ge=0, lt=1)] = 0.99999
    ) -> None:
        super().__init__(predicate_counts)
        foreground = (1 - beta) / (1 - beta ** predicate_counts[1:])
        weights = torch.cat([foreground.min()[None], foreground]) / foreground.quantile(0.5)
        self.register_buffer("weights", weights.float(), persistent=False)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Map (P, R) logits and (P,) int64 targets to a scalar."""
        return F.cross_entropy(logits, targets, weight=self.weights)


class MedianReweightedLoss(PredicateLoss):
    """IETrans's Rwt: softmax cross-entropy, weighted by the median count over each count.

    The background has the weight 1. The sum is divided by the pair count, not by the weights.
    """

    weights: Tensor

    def __init__(self, predicate_counts: Tensor) -> None:
        super().__init__(predicate_counts)
        weights = predicate_counts[1:].quantile(0.5) / predicate_counts
        weights[0] = 1
        self.register_buffer("weights", weights.float(), persistent=False)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Map (P, R) logits and (P,) int64 targets to a scalar."""
        return F.cross_entropy(logits, targets, weight=self.weights, reduction="none").mean()


class BinaryCrossEntropyLoss(PredicateLoss):
    """Sigmoid cross-entropy, summed over the predicates."""

    weights: Tensor

    def __init__(self, predicate_counts: Tensor) -> None:
        super().__init__(predicate_counts)
        self.register_buffer("weights", self.compute_weights().float(), persistent=False)

    def compute_weights(self) -> Tensor:
        """Return the (R, R) weight of each logit, indexed by target and predicate."""
        return torch.ones_like(self.predicate_counts.diag())

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Map (P, R) logits and (P,) int64 targets to a scalar."""
        return compute_sigmoid_loss(logits, targets, self.weights)


class CostSensitiveLoss(BinaryCrossEntropyLoss):
    """CSL (Sarullo & Mu): sigmoid cross-entropy, weighted by misclassification costs."""

    def compute_weights(self) -> Tensor:
        """Return the (R, R) misclassification costs, with the expected costs on the diagonal."""
        counts = self.predicate_counts
        return compute_misclassification_costs(counts) + compute_expected_costs(counts).diag()


def _find_parameters(loss: Tensor, input_node: Node | None) -> set[nn.Parameter]:
    """Return the parameters in the autograd graph of `loss`, without traversing `input_node`."""
    parameters: set[nn.Parameter] = set()
    visited = {input_node}
    pending = [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        leaf = getattr(node, "variable", None)  # set on `AccumulateGrad` nodes
        if isinstance(leaf, nn.Parameter):
            parameters.add(leaf)
        pending.extend(next_node for next_node, _ in node.next_functions)
    return parameters


class RegisteredFunctionLoss(PredicateLoss):
    """A function from `register_loss`, whose result is validated."""

    def __init__(self, component: UserComponent, predicate_counts: Tensor) -> None:
        super().__init__(predicate_counts)
        self.component = component

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Map (P, R) logits and (P,) int64 targets to a scalar.

        Raises:
            WorkbenchError: If the function's result is not a scalar tensor with a gradient, or if
                it depends on a parameter that the optimizer does not update.
        """
        # It gets copies: other loss terms use the logits and targets, and other steps the counts.
        logits_copy = logits.clone()
        input_node = logits_copy.grad_fn  # an in-place operation would replace it
        result = self._call_loss(logits_copy, targets.clone())
        value = check_returned_tensor(self.component, result, {})
        if logits.requires_grad and not value.requires_grad:
            raise WorkbenchError(
                f"{self.component} has no gradient. Compute it from `logits` with torch operations."
            )
        if _find_parameters(value, input_node).difference(self.parameters()):
            raise WorkbenchError(
                f"{self.component} uses an nn.Parameter that would not be optimized. Register an "
                "nn.Module instance that has the parameter as an attribute, or set "
                "requires_grad=False to keep it constant."
            )
        return value

    def _call_loss(self, logits: Tensor, targets: Tensor) -> object:
        return self.component.bind_implementation()(logits, targets, self.predicate_counts.float())


class RegisteredModuleLoss(RegisteredFunctionLoss):
    """One run's copy of a registered module, which is optimized and checkpointed with the model.

    The registered instance never changes, so every run starts from the same state.
    """

    def __init__(self, component: UserComponent, counts: Tensor) -> None:
        super().__init__(component, counts)
        self.module = self._build_module(counts).to(counts.device)
        self.component = replace(component, implementation=self.module)
        self.register_load_state_dict_pre_hook(_add_missing_state)

    def _build_module(self, counts: Tensor) -> nn.Module:
        try:
            return deepcopy(cast(nn.Module, self.component.implementation))
        except (TypeError, RuntimeError) as error:
            raise WorkbenchError(
                f"{self.component} cannot be copied for this run: {error}"
            ) from None

    def get_extra_state(self) -> AttributeState:
        """Return each submodule's numbers and tensors that are plain attributes, not buffers."""
        return get_attribute_state(self.module)

    def set_extra_state(self, state: AttributeState) -> None:
        """Restore the attributes that `get_extra_state` returned."""
        set_attribute_state(self.module, state, self.predicate_counts.device)


class RegisteredClassLoss(RegisteredModuleLoss):
    """One run's instance of a registered subclass of `PredicateLoss`."""

    def _build_module(self, counts: Tensor) -> nn.Module:
        return self.component.bind_implementation()(counts.float())

    def _call_loss(self, logits: Tensor, targets: Tensor) -> object:
        return self.module(logits, targets)


def _add_missing_state(loss: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Keep the initial state if the checkpoint is of version 0.2.0, which stored no loss."""
    if not any(name.startswith(prefix) for name in state):
        state.update(loss.state_dict(prefix=prefix))


def _build_registered_loss(component: UserComponent, counts: Tensor) -> PredicateLoss:
    if isinstance(component.implementation, type):
        return RegisteredClassLoss(component, counts)
    if isinstance(component.implementation, nn.Module):
        return RegisteredModuleLoss(component, counts)
    return RegisteredFunctionLoss(component, counts)


# Each entry is called with the (R,) predicate counts.
LOSSES = Registry[Callable[[Tensor], PredicateLoss]](
    "loss",
    {
        "ce": CrossEntropyLoss,
        "bce": BinaryCrossEntropyLoss,
        "focal": FocalLoss,
        "reweight": ReweightedLoss,
        "csl": CostSensitiveLoss,
        "class_balanced": ClassBalancedLoss,
        "rwt": MedianReweightedLoss,
    },
    adapt=lambda component: partial(_build_registered_loss, component),
)


def build_predicate_loss(
    name: str, counts: Tensor, hyperparameters: Hyperparameters | None = None
) -> PredicateLoss:
    """Build a built-in or registered loss.

    Args:
        name: The value of the `loss` setting.
        counts: (R,) training example counts, background first. A count of 0 is treated as 1.
        hyperparameters: `Settings.hyperparameters`.
    """
    return LOSSES.bind_entry(name, hyperparameters or {})(counts.double().clamp(min=1))
