"""The base class of IMP+ and KERN, which pass messages between nodes and have one branch."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from workbench.common.settings import Settings
from workbench.data.graphs import SceneGraphs
from workbench.features.base import FeatureExtractor, ObjectFeatures
from workbench.models.base import RelationModel, RelationOutput
from workbench.models.label_decoding import compute_initial_probabilities
from workbench.models.losses import PredicateLoss


class MessagePassingModel(RelationModel):
    """A model without a causal graph, whose predicate logits are the single branch "prior".

    A subclass defines `head`, and implements `compute_logits` and `prepare_inference`.

    Attributes:
        head: The layer that gives the predicate logits.
        input_width: The width of `build_object_inputs`.
    """

    head: nn.Linear

    def __init__(
        self,
        settings: Settings,
        extractor: FeatureExtractor,
        class_count: int,
        predicate_count: int,
    ) -> None:
        super().__init__(settings, extractor, class_count, predicate_count)
        # A detector's features encode a box's class. Other features need a label embedding.
        embedding_width = 0 if settings.features == "paper" else settings.embedding_width
        self.embedding = nn.Embedding(class_count, embedding_width) if embedding_width else None
        self.dropout = nn.Dropout(settings.label_dropout)
        self.class_count = class_count
        self.input_width = extractor.feature_width + embedding_width

    @torch.no_grad()
    def initialize_parameters(
        self,
        train: SceneGraphs,
        word_vectors: Tensor | None,
        predicate_vectors: Tensor | None = None,
    ) -> None:
        """Initialize the bias of `head` and the label embedding."""
        self.initialize_biases(train, [self.head])
        if self.embedding is not None and word_vectors is not None:
            self.embedding.weight.copy_(word_vectors)

    def build_object_inputs(self, objects: ObjectFeatures) -> Tensor:
        """Return the (N, input_width) features, followed by the label embedding if there is one."""
        if self.embedding is None:
            return objects.features
        label_probabilities = compute_initial_probabilities(objects, self.class_count)
        embedded_labels = label_probabilities @ self.embedding.weight
        return torch.cat([objects.features, self.dropout(embedded_labels)], 1)

    def add_detector_logits(self, objects: ObjectFeatures, logits: Tensor) -> Tensor:
        """Add the extractor's logits to (N, C) `logits`, if the `refine_logits` setting is true."""
        assert objects.logits is not None, "given labels are not predicted"
        return logits + objects.logits.detach() if self.settings.refine_logits else logits

    def compute_logits(
        self, objects: ObjectFeatures, pair_indices: Tensor
    ) -> tuple[Tensor | None, Tensor]:
        """Compute the logits of the objects and of (P, 2) subject and object rows.

        Returns:
            (N, C) object logits, or None if the labels are given, and (P, R) predicate logits.
        """
        raise NotImplementedError

    def score_samples(
        self, objects: ObjectFeatures, samples: Tensor, targets: SceneGraphs
    ) -> RelationOutput:
        """Pass messages among the sampled pairs, and compute their one branch."""
        pair_indices = samples[:, :2]
        object_logits, predicate_logits = self.compute_logits(objects, pair_indices)
        return RelationOutput(
            objects, object_logits, pair_indices, {"prior": predicate_logits}, samples[:, 2]
        )

    def compute_losses(self, output: RelationOutput, loss: PredicateLoss) -> dict[str, Tensor]:
        """Add the losses of the predicates and of the object labels."""
        terms = super().compute_losses(output, loss)
        terms["predicates"] = loss(output.branch_logits["prior"], output.get_predicate_targets())
        if output.object_logits is not None:
            terms["objects"] = F.cross_entropy(output.object_logits, output.objects.labels)
        return terms
