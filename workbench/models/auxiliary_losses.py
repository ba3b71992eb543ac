"""Auxiliary losses: further loss terms on the output of any relation model."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor, nn

from workbench.batching.batch import Batch
from workbench.common.errors import WorkbenchError
from workbench.common.registry import Registry, UserComponent, check_returned_tensor
from workbench.common.settings import Settings
from workbench.models.attribute_state import (
    AttributeState,
    get_attribute_state,
    set_attribute_state,
)
from workbench.models.base import RelationOutput
from workbench.models.causal import fuse_branches


class AuxiliaryLoss(nn.Module):
    """The base class of loss terms that the setting `auxiliary_losses` adds to any model.

    Its parameters are optimized with the model's. They and its state are stored in checkpoint.pt,
    and not with the model's weights.

    Args:
        settings: The run's settings.
        feature_width: The width of `output.objects.features`.
        class_count: C, including the background.
        predicate_counts: (R,) float32 positive training example counts, background first.
    """

    predicate_counts: Tensor

    def __init__(
        self, settings: Settings, feature_width: int, class_count: int, predicate_counts: Tensor
    ) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("predicate_counts", predicate_counts, persistent=False)

    def forward(self, output: RelationOutput, batch: Batch) -> Tensor | dict[str, Tensor]:
        """Return one scalar loss term, or several by name.

        Args:
            output: The model's output for the sampled pairs, with `predicate_targets`.
                `intermediates["predicate_logits"]` has the (P, R) fused logits.
            batch: The model's input.
        """
        raise NotImplementedError


AUXILIARY_LOSSES = Registry[type[AuxiliaryLoss]](
    "auxiliary_loss", adapt=UserComponent.bind_implementation
)


class AuxiliaryTerm(nn.Module):
    """One entry of `auxiliary_losses`, with a validated result and checkpointed attributes.

    Args:
        name: The name of the entry. The other arguments are those of `AuxiliaryLoss`.
    """

    def __init__(
        self,
        name: str,
        settings: Settings,
        feature_width: int,
        class_count: int,
        predicate_counts: Tensor,
    ) -> None:
        super().__init__()
        self.name = name
        self.device = predicate_counts.device
        arguments = settings, feature_width, class_count, predicate_counts
        qualified_name = settings.qualify_name("auxiliary_losses", name)
        self.loss = AUXILIARY_LOSSES.build_entry(
            qualified_name, settings.hyperparameters, *arguments
        )
        self.to(self.device)

    def forward(
        self, output: RelationOutput, batch: Batch, terms: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Return the scalar loss `terms` of the model, with those of this loss added."""
        subject = f"The auxiliary loss {self.name!r}"
        result = self.loss(output, batch)
        new_terms = result if isinstance(result, Mapping) else {self.name: result}
        if repeated_names := sorted(terms.keys() & new_terms.keys()):
            raise WorkbenchError(
                f"{subject} returns the term {repeated_names[0]!r}, which the run already has."
            )
        return terms | {
            name: check_returned_tensor(f"{subject}, for {name!r},", value, {})
            for name, value in new_terms.items()
        }

    def get_extra_state(self) -> AttributeState:
        """Return the plain attributes of the loss, for the state dict."""
        return get_attribute_state(self)

    def set_extra_state(self, state: AttributeState) -> None:
        """Restore the result of `get_extra_state`."""
        set_attribute_state(self, state, self.device)


def add_predicate_logits(output: RelationOutput) -> RelationOutput:
    """Return a training output with its (P, R) fused logits among the `intermediates`."""
    branches = output.branch_logits
    logits = branches.get("prior")
    if logits is not None and "context" in branches:
        logits = fuse_branches(
            branches["context"], branches["visual"], logits, branches.get("gate")
        )
    if logits is None:
        return output
    return replace(output, intermediates={"predicate_logits": logits} | output.intermediates)
