"""The model without a causal graph that consists of a feature extractor and one relation head."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.common import ragged
from workbench.common.errors import WorkbenchError
from workbench.common.registry import check_returned_tensor
from workbench.common.settings import Settings
from workbench.data.graphs import SceneGraphs
from workbench.features.base import FeatureExtractor, ObjectFeatures
from workbench.models.base import BranchLogits, InferenceState, RelationModel, RelationOutput
from workbench.models.frequency_prior import FrequencyPrior
from workbench.models.heads.base import HeadOutput, PairwiseHead
from workbench.models.heads.context_head import ContextHead
from workbench.models.heads.registry import select_head_builder
from workbench.models.interventions import Intervention, InterventionPoint
from workbench.models.label_decoding import select_foreground_labels
from workbench.models.losses import PredicateLoss

MODEL_LOSS_NAMES = frozenset({"classifier", "predicates", "objects"})


class PlainModel(RelationModel):
    """A feature extractor and a `RelationHead`, whose logits are the single branch "prior".

    `settings.model` names the head, or the context encoder of a `ContextHead`. The arguments are
    those of `RelationModel`.

    Attributes:
        head: The relation head.
        label_node: Its mean has the class frequencies, which rescore open-vocabulary detections.
    """

    def __init__(
        self,
        settings: Settings,
        extractor: FeatureExtractor,
        class_count: int,
        predicate_count: int,
    ) -> None:
        super().__init__(settings, extractor, class_count, predicate_count)
        build_head = select_head_builder(settings)
        self.head = build_head(settings, extractor.feature_width, class_count, predicate_count)
        self.label_node = InterventionPoint("label", class_count)
        self._description = f"The head {settings.model!r}"

    @property
    def has_context(self) -> bool:
        """Whether the head is that of `fusion="none"`."""
        return isinstance(self.head, ContextHead)

    @torch.no_grad()
    def initialize_parameters(
        self,
        train: SceneGraphs,
        word_vectors: Tensor | None,
        predicate_vectors: Tensor | None = None,
    ) -> None:
        """Initialize the head's frequency priors, and then its other parameters."""
        for prior in self._list_priors():
            prior.initialize_from_counts(train)
        self.head.initialize_parameters(train, word_vectors, predicate_vectors)

    def update_label_statistics(self, train: SceneGraphs) -> None:
        """Set the class frequencies, and give each prior a row for each related label pair."""
        counts = torch.tensor(train.labels).bincount(minlength=len(self.label_node.mean))
        self.label_node.mean.copy_(counts / counts.sum())
        for prior in self._list_priors():
            prior.add_label_pairs(train)

    def score_samples(
        self, objects: ObjectFeatures, samples: Tensor, targets: SceneGraphs
    ) -> RelationOutput:
        """Run the head on the sampled pairs."""
        output = self._run_head(objects, samples[:, :2])
        return replace(output, predicate_targets=samples[:, 2])

    def compute_losses(self, output: RelationOutput, loss: PredicateLoss) -> dict[str, Tensor]:
        """Add the losses of the predicates and of the object labels, and those of the head."""
        objects = output.objects
        terms = super().compute_losses(output, loss)
        terms["predicates"] = loss(output.branch_logits["prior"], output.get_predicate_targets())
        if output.object_logits is not None and output.object_logits is not objects.logits:
            terms["objects"] = F.cross_entropy(output.object_logits, objects.labels)
        head_terms = self.head.compute_losses(output)
        if not isinstance(head_terms, dict) or MODEL_LOSS_NAMES.intersection(head_terms):
            raise WorkbenchError(
                f"{self._description}, in compute_losses, must return a dict of scalar tensors "
                f"whose keys are none of {', '.join(sorted(MODEL_LOSS_NAMES))}."
            )
        for name, value in head_terms.items():
            terms[name] = check_returned_tensor(f"{self._description}, for {name!r},", value, {})
        return terms

    def prepare_inference(
        self, objects: ObjectFeatures, branch_names: Collection[str], intervention: Intervention
    ) -> InferenceState:
        """Encode the objects with a `PairwiseHead`, and return its scorer of pair chunks."""
        head = self.head
        assert isinstance(head, PairwiseHead), "other heads score all pairs in one call"
        encoded = head.encode_objects(objects)

        def score_pairs(pair_indices: Tensor) -> BranchLogits:
            union_features = self._compute_union_features(objects, pair_indices)
            output = head.score_pairs(objects, encoded, pair_indices, union_features)
            return self._check_predicate_logits(output, pair_indices.shape[0])

        object_logits = self._select_object_logits(objects, encoded.object_logits)
        return InferenceState(object_logits, score_pairs)

    def _score_all_pairs(
        self, objects: ObjectFeatures, branch_names: Collection[str], intervention: Intervention
    ) -> RelationOutput:
        if objects.logits is not None:  # so that no head can read the annotated labels
            objects = replace(objects, labels=select_foreground_labels(objects.logits))
        if isinstance(self.head, PairwiseHead):
            # For "visual", the base class groups the pairs that share a union box.
            grouping_names = {"visual"} if self.head.requires_union_features else set()
            return super()._score_all_pairs(objects, grouping_names, intervention)
        all_pairs = ragged.enumerate_ordered_pairs(objects.graphs.box_counts)
        return self._run_head(objects, objects.upload_array(all_pairs))

    def _run_head(self, objects: ObjectFeatures, pair_indices: Tensor) -> RelationOutput:
        union_features = self._compute_union_features(objects, pair_indices)
        output = self.head(objects, pair_indices, union_features)
        branch_logits = self._check_predicate_logits(output, pair_indices.shape[0])
        object_logits = self._select_object_logits(objects, output.object_logits)
        return RelationOutput(
            objects, object_logits, pair_indices, branch_logits, None, output.intermediates
        )

    def _compute_union_features(
        self, objects: ObjectFeatures, pair_indices: Tensor
    ) -> Tensor | None:
        if not self.head.requires_union_features:
            return None
        if self.training or pair_indices.shape[0] <= self.source.pairs_per_pass:
            return self.source.compute_union_features(objects, pair_indices)
        chunks = pair_indices.split(self.source.pairs_per_pass)
        return torch.cat([self.source.compute_union_features(objects, chunk) for chunk in chunks])

    def _check_predicate_logits(self, output: object, pair_count: int) -> dict[str, Tensor]:
        """Return the float32 branch logits of a head's output, or raise a `WorkbenchError`."""
        if not isinstance(output, HeadOutput):
            raise WorkbenchError(
                f"{self._description} must return a HeadOutput; got {type(output).__name__}."
            )
        subject = f"{self._description}, as predicate_logits,"
        shape = {"pairs": pair_count, "predicates": len(self.trained)}
        return {"prior": check_returned_tensor(subject, output.predicate_logits, shape)}

    def _select_object_logits(
        self, objects: ObjectFeatures, head_logits: Tensor | None
    ) -> Tensor | None:
        """Return None for given labels, and else the logits of the head or the extractor."""
        if objects.logits is None or head_logits is None:
            return objects.logits
        shape = {"boxes": len(objects.boxes), "classes": objects.logits.shape[1]}
        return check_returned_tensor(f"{self._description}, as object_logits,", head_logits, shape)

    def _list_priors(self) -> list[FrequencyPrior]:
        return [module for module in self.head.modules() if isinstance(module, FrequencyPrior)]
