"""SGB's plain predictors: a context encoder without the causal graph, for `fusion="none"`."""

from typing import Literal

from torch import Tensor, nn

from workbench.common.devices import Float32Linear
from workbench.common.settings import Settings
from workbench.data.graphs import SceneGraphs
from workbench.features.base import ObjectFeatures
from workbench.models.base import RelationOutput
from workbench.models.contexts.registry import build_context_encoder
from workbench.models.frequency_prior import FrequencyPrior
from workbench.models.heads.base import EncodedObjects, HeadOutput, PairwiseHead
from workbench.models.interventions import keep_factual_value
from workbench.models.pair_features import (
    ConcatenationPairFeatures,
    TranslationPairFeatures,
    initialize_xavier,
    project_concatenation,
)


class ContextHead(PairwiseHead):
    """Logits = Linear(pair features * union features) + frequency prior.

    The pair features are linear in the subject's and the object's edge state. As in SGB, VCTree
    rectifies the two role vectors first, and the Transformer adds a linear classifier of them.

    Args:
        settings: The run's settings. `settings.model` names the context encoder.
        feature_width: The width of object features and of union features.
        class_count: C, including the background.
        predicate_count: R, including the background.
        frequency_bias: "trained" adds the prior and trains it. "inference" adds the counted prior
            in evaluation mode only, as IETrans does. "off" omits it. None is "trained" in the
            paper preset, and else "inference".
        use_vision: Whether to multiply by the union features.
    """

    def __init__(
        self,
        settings: Settings,
        feature_width: int,
        class_count: int,
        predicate_count: int,
        *,
        frequency_bias: Literal["trained", "inference", "off"] | None = None,
        use_vision: bool = True,
    ) -> None:
        super().__init__(settings, feature_width, class_count, predicate_count)
        hidden_width, pair_width = settings.hidden_width, settings.pair_width
        self.requires_union_features = use_vision
        # The prior memorizes a small training set, so that a network beside it learns little.
        default_bias = "trained" if settings.preset == "paper" else "inference"
        self.frequency_bias = frequency_bias or default_bias
        self.context = build_context_encoder(settings, feature_width, class_count)
        is_vtranse = settings.model == "vtranse"
        pair_class = TranslationPairFeatures if is_vtranse else ConcatenationPairFeatures
        self.pair = pair_class(hidden_width, pair_width, settings.preset)
        self.union_projection = None
        if use_vision and pair_width != feature_width:
            self.union_projection = initialize_xavier(nn.Linear(feature_width, pair_width))
        self.classifier = initialize_xavier(Float32Linear(pair_width, predicate_count))
        self.role_classifier = None
        if settings.qualified_model == "transformer":
            self.role_classifier = initialize_xavier(nn.Linear(2 * hidden_width, predicate_count))
        self.prior = None
        if self.frequency_bias != "off":
            self.prior = FrequencyPrior(class_count, predicate_count)
            self.prior.requires_grad_(self.frequency_bias == "trained")

    def initialize_parameters(
        self, train: SceneGraphs, class_vectors: Tensor | None, predicate_vectors: Tensor | None
    ) -> None:
        """Initialize the context encoder. VCTree requires the counted prior, even if it is off."""
        prior = self.prior
        if prior is None:
            prior = FrequencyPrior(self.class_count, self.predicate_count)
            prior.initialize_from_counts(train)
        self.context.initialize_parameters(prior, class_vectors)

    def encode_objects(self, objects: ObjectFeatures) -> EncodedObjects:
        """Run the context encoder, and compute each box's terms as a subject and as an object."""
        context, logits, labels = self.context.encode_factual_objects(
            objects, objects.logits is None
        )
        one_hot = self.context.encode_one_hot(labels)
        edge_states = self.context.encode_edges(objects, context, one_hot, keep_factual_value)
        states = {"labels": labels, **self.context.get_loss_inputs(context)}
        roles = self.pair.roles(edge_states)
        if self.settings.model == "vctree":
            roles = roles.relu()
        states["subject_terms"], states["object_terms"] = self.pair.compute_terms(roles)
        if self.role_classifier is not None:
            role_logits = project_concatenation(roles, self.role_classifier)
            states["subject_logits"], states["object_logits"] = role_logits
        return EncodedObjects(logits, states)

    def score_pairs(
        self,
        objects: ObjectFeatures,
        encoded: EncodedObjects,
        pair_indices: Tensor,
        union_features: Tensor | None,
    ) -> HeadOutput:
        """Compute the logits. The intermediates have the (P, pair_width) "pair_features"."""
        states = encoded.states
        subject_rows, object_rows = pair_indices.T

        def sum_roles(name: str) -> Tensor:
            subject_values = states[f"subject_{name}"].index_select(0, subject_rows)
            return subject_values + states[f"object_{name}"].index_select(0, object_rows)

        pair_features = sum_roles("terms")
        if union_features is not None:
            if self.union_projection is not None:
                union_features = self.union_projection(union_features)
            pair_features = pair_features * union_features
        logits = self.classifier(pair_features)
        if self.role_classifier is not None:
            logits = logits + sum_roles("logits")
        if self.prior is not None and (self.frequency_bias == "trained" or not self.training):
            logits = logits + self.prior(states["labels"], pair_indices)
        return HeadOutput(logits, intermediates={**states, "pair_features": pair_features})

    def compute_losses(self, output: RelationOutput) -> dict[str, Tensor]:
        """Return the context encoder's own losses."""
        return self.context.compute_losses(output)
