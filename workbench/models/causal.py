"""The causal model of Tang et al. 2020: its factual and counterfactual branches, and their fusion.

The predicate logits Y are a fusion of three branches, one for each link into Y of the causal graph:

    Link    Branch      Logits from
    X -> Y  "context"   the context encoder's edge states and the pair geometry (Eq. 1 and 3)
    I -> Y  "visual"    the features of the union box
    Z -> Y  "prior"     the frequency prior of the two labels, which X -> Z decodes (Eq. 2)

Each step from an image to the Total Direct Effect (TDE) has one function:

    Factual branches, for Y_x(u)             `CausalModel._build_factual_scorer`
    Counterfactual branches (Eq. 4)          `CausalModel._build_counterfactual_scorer`
    The intervention do(X = x_bar) (Eq. 4)   `models.interventions.Intervention`
    Fusion into Y (section 3)                `fuse_branches`, called by `Evidence.outcome`
    TDE = Y_x(u) - Y_x_bar,z(u) (Eq. 5, 7)   `decision.effects`, as are TE, NIE, TIE and NDE

The model never subtracts. It returns the branches, so that one forward pass serves every effect.
The names of counterfactual branches start with "wiped_".
"""

from collections.abc import Collection, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from workbench.common import ragged
from workbench.common.devices import Float32Linear
from workbench.common.settings import Settings
from workbench.data.graphs import SceneGraphs
from workbench.features.base import FeatureExtractor, ObjectFeatures
from workbench.models.base import (
    FACTUAL_BRANCHES,
    BranchLogits,
    InferenceState,
    PairScorer,
    RelationModel,
    RelationOutput,
)
from workbench.models.contexts.base import FactualObjects, ObjectContext
from workbench.models.contexts.registry import build_context_encoder
from workbench.models.frequency_prior import FrequencyPrior
from workbench.models.interventions import (
    Intervention,
    InterventionHook,
    InterventionPoint,
    keep_factual_value,
)
from workbench.models.losses import PredicateLoss
from workbench.models.pair_features import (
    ConcatenationPairFeatures,
    TranslationPairFeatures,
    initialize_xavier,
)


def fuse_branches(context: Tensor, visual: Tensor, prior: Tensor, gate: Tensor | None) -> Tensor:
    """Fuse (P, R) branch logits into the predicate logits Y (Tang et al., section 3).

    Args:
        context: The logits of X -> Y.
        visual: The logits of I -> Y.
        prior: The logits of Z -> Y.
        gate: The gate's logits for GATE fusion, or None for SUM fusion.
    """
    if gate is None:
        return context + visual + prior
    return context * (gate + visual + prior).sigmoid()


class CausalModel(RelationModel):
    """A context encoder, the three branches and their fusion. See the module docstring.

    `settings.model` names the context encoder. The arguments are those of `RelationModel`.

    Attributes:
        visual_offsets: (R,) logits that the visual branch's auxiliary loss adds, or None.
    """

    visual_offsets: Tensor | None

    def __init__(
        self,
        settings: Settings,
        extractor: FeatureExtractor,
        class_count: int,
        predicate_count: int,
    ) -> None:
        super().__init__(settings, extractor, class_count, predicate_count)
        hidden_width, pair_width = settings.hidden_width, settings.pair_width
        self.fusion = settings.fusion
        self.is_vtranse = settings.model == "vtranse"
        self.prior = FrequencyPrior(class_count, predicate_count)
        self.context = build_context_encoder(settings, extractor.feature_width, class_count)
        self.label_node = InterventionPoint("label", class_count)
        self.geometry_node = InterventionPoint("geometry", extractor.geometry_width)

        pair_class = TranslationPairFeatures if self.is_vtranse else ConcatenationPairFeatures
        self.pair = pair_class(hidden_width, pair_width, settings.preset)
        self.spatial_gate = nn.Sequential(
            initialize_xavier(nn.Linear(extractor.geometry_width, hidden_width)),
            nn.ReLU(inplace=True),
            initialize_xavier(nn.Linear(hidden_width, pair_width)),
            nn.ReLU(inplace=True),
        )
        context_head = Float32Linear(pair_width, predicate_count, bias=not self.is_vtranse)
        if not self.is_vtranse:
            initialize_xavier(context_head)
        self.heads = nn.ModuleDict({"context": context_head})
        if self.fusion == "gate":
            self.heads["gate"] = initialize_xavier(Float32Linear(pair_width, predicate_count))
        self.visual_head = initialize_xavier(
            Float32Linear(extractor.feature_width, predicate_count)
        )
        self.register_buffer("visual_offsets", None, persistent=False)
        # X2Y-Tr (`x_only`) cuts the visual and prior branches: both are always 0.
        self.prior.requires_grad_(not settings.x_only)

    def update_label_statistics(self, train: SceneGraphs) -> None:
        """Set the mean label, and give the prior a row for each related label pair."""
        counts = torch.tensor(train.labels).bincount(minlength=len(self.label_node.mean))
        self.label_node.mean.copy_(counts / counts.sum())
        self.prior.add_label_pairs(train)  # fine-tuning data can have new label pairs
        if self.settings.auxiliary_tau:
            self.visual_offsets = self._compute_visual_offsets(train)

    def _compute_visual_offsets(self, train: SceneGraphs) -> Tensor:
        """Return (R,) `auxiliary_tau` times the log prior, for a logit-adjusted loss.

        With plain auxiliary losses each branch learns the prior, so their sum has it three times
        and hardly predicts rare predicates. Offsets in its loss remove it from the visual branch.
        """
        logits = torch.zeros(len(self.trained))
        counts = self.count_loss_examples(train)[1:].clip(min=1)
        prior = torch.tensor(counts / counts.sum())
        logits[1:] = (prior / (prior @ prior)).log()  # a typical relation gets no offset
        return (self.settings.auxiliary_tau or 0) * logits.to(self.trained.device)

    def initialize_parameters(
        self,
        train: SceneGraphs,
        word_vectors: Tensor | None,
        predicate_vectors: Tensor | None = None,
    ) -> None:
        """Initialize the prior, the label embeddings and the biases of the heads."""
        self.prior.initialize_from_counts(train)
        self.context.initialize_parameters(self.prior, word_vectors)
        # Under GATE, a gate on negative logits would reverse the order that the prior gives.
        if self.fusion == "sum":
            context_head = cast(nn.Linear, self.heads["context"])
            self.initialize_biases(train, [context_head, self.visual_head])
            if self.settings.auxiliary_tau:
                self.visual_head.bias.detach().sub_(self._compute_visual_offsets(train))
        if self.settings.x_only:
            nn.init.zeros_(self.prior.table)

    def score_samples(
        self, objects: ObjectFeatures, samples: Tensor, targets: SceneGraphs
    ) -> RelationOutput:
        """Compute the factual branches of the sampled pairs. Training has no intervention."""
        pair_indices = samples[:, :2]
        factual = self._encode_factual_objects(objects)
        score_pairs = self._build_factual_scorer(objects, factual, FACTUAL_BRANCHES)
        branch_logits = dict(score_pairs(pair_indices))
        intermediates = self.context.get_loss_inputs(factual.context)
        return RelationOutput(
            objects, factual.logits, pair_indices, branch_logits, samples[:, 2], intermediates
        )

    def compute_losses(self, output: RelationOutput, loss: PredicateLoss) -> dict[str, Tensor]:
        """Add the losses of the fused logits, the single branches, the labels and the tree."""
        objects, branches = output.objects, output.branch_logits
        targets = output.get_predicate_targets()
        fused_logits = fuse_branches(
            branches["context"], branches["visual"], branches["prior"], branches.get("gate")
        )
        terms = super().compute_losses(output, loss)
        terms["predicates"] = loss(fused_logits, targets)
        for name in self._list_auxiliary_branches():
            logits = branches[name]
            if name == "visual" and self.visual_offsets is not None:
                logits = logits + self.visual_offsets
            terms[name] = self.settings.auxiliary_weight * loss(logits, targets)
        if output.object_logits is not None:
            terms["objects"] = F.cross_entropy(output.object_logits, objects.labels)
        return terms | self.context.compute_losses(output)

    def prepare_inference(
        self, objects: ObjectFeatures, branch_names: Collection[str], intervention: Intervention
    ) -> InferenceState:
        """Encode the objects, and return a scorer of the factual and counterfactual branches."""
        factual = self._encode_factual_objects(objects)
        scorers = [
            self._build_factual_scorer(objects, factual, branch_names),
            self._build_counterfactual_scorer(objects, factual, branch_names, intervention),
        ]
        return InferenceState(factual.logits, _merge_scorers(scorers))

    def visit_intervention_points(self, objects: ObjectFeatures, hook: InterventionHook) -> None:
        """Call `hook` at the context encoder's points and on the geometry of all pairs."""
        context = self.context.encode_objects(objects, hook)
        _, labels = self.context.classify_objects(objects, context, hook)
        if self._uses_given_labels(objects):
            labels = objects.labels
        self.context.encode_edges(objects, context, self.context.encode_one_hot(labels), hook)
        all_pairs = ragged.enumerate_ordered_pairs(objects.graphs.box_counts)
        geometry = self.source.compute_pair_geometry(objects, objects.upload_array(all_pairs))
        hook(self.geometry_node, geometry)

    def _list_auxiliary_branches(self) -> list[str]:
        """Return the branches that also have their own loss, so that no branch dominates."""
        if self.fusion == "gate":
            return ["context"]  # as in SGB
        return [] if self.settings.x_only else ["context", "visual", "prior"]

    def _uses_given_labels(self, objects: ObjectFeatures) -> bool:
        return objects.logits is None and not (self.is_vtranse and self.settings.relabel_predcls)

    def _encode_factual_objects(self, objects: ObjectFeatures) -> FactualObjects:
        """Compute I -> X (Eq. 1) and X -> Z (Eq. 2)."""
        return self.context.encode_factual_objects(objects, self._uses_given_labels(objects))

    def _build_factual_scorer(
        self, objects: ObjectFeatures, factual: FactualObjects, branch_names: Collection[str]
    ) -> PairScorer:
        """Build the FACTUAL branches: the terms of Y_x(u) in Eq. 5.

        They are "context" (with "gate"), "visual", "prior" and "soft_prior", where requested.
        """
        scorers: list[PairScorer] = []
        one_hot = self.context.encode_one_hot(factual.labels)

        def score_visual(pair_indices: Tensor) -> BranchLogits:
            if self.settings.x_only:
                return {"visual": one_hot.new_zeros(pair_indices.shape[0], len(self.trained))}
            union_features = self.source.compute_union_features(objects, pair_indices)
            return {"visual": self.visual_head(union_features)}

        if "context" in branch_names:
            scorers.append(
                self._build_context_scorer(objects, factual.context, one_hot, keep_factual_value)
            )
        if "visual" in branch_names:
            scorers.append(score_visual)
        # With given labels the soft lookup equals the hard one, which `Evidence` then substitutes.
        if "prior" in branch_names or ("soft_prior" in branch_names and factual.logits is None):
            scorers.append(lambda pair_indices: {"prior": self.prior(factual.labels, pair_indices)})
        if "soft_prior" in branch_names and factual.logits is not None:
            soft_lookup = self.prior.build_soft_lookup(factual.logits.softmax(1), objects.grid)
            scorers.append(lambda pair_indices: {"soft_prior": soft_lookup(pair_indices)})
        return _merge_scorers(scorers)

    def _build_counterfactual_scorer(
        self,
        objects: ObjectFeatures,
        factual: FactualObjects,
        branch_names: Collection[str],
        intervention: Intervention,
    ) -> PairScorer:
        """Build the COUNTERFACTUAL branches, under do(X = x_bar) of Eq. 4.

        "wiped_context" (with "wiped_gate") is X -> Y at x_bar, which TDE subtracts (Eq. 5).
        "wiped_prior" is Z -> Y at the labels z_bar that x_bar gives, which TE also subtracts
        (Eq. 6). The visual branch does not depend on X, and so has no counterfactual.
        """
        needs_context = "wiped_context" in branch_names
        needs_prior = "wiped_prior" in branch_names
        context = factual.context
        if needs_context and "encoder" in intervention.point_names:
            context = self.context.encode_objects(objects, intervention)

        label_probabilities = self.context.encode_one_hot(factual.labels)
        replaces_given_labels = objects.logits is None and "label" in intervention.point_names
        # Only VTransE's edges read z_bar. The other encoders' label input is itself replaced.
        if needs_prior or (needs_context and self.is_vtranse):
            if factual.logits is None or replaces_given_labels:
                label_probabilities = intervention(self.label_node, label_probabilities)
            else:
                logits, _ = self.context.classify_objects(objects, context, intervention)
                label_probabilities = logits.softmax(1)

        scorers: list[PairScorer] = []
        if needs_context:
            scorers.append(
                self._build_context_scorer(objects, context, label_probabilities, intervention)
            )
        if needs_prior and factual.logits is None and not replaces_given_labels:
            scorers.append(lambda pair_indices: {"prior": self.prior(factual.labels, pair_indices)})
        elif needs_prior:
            if replaces_given_labels:
                soft_lookup = self.prior.build_constant_soft_lookup(label_probabilities)
            else:
                soft_lookup = self.prior.build_soft_lookup(label_probabilities, objects.grid)
            scorers.append(lambda pair_indices: {"prior": soft_lookup(pair_indices)})
        return _merge_scorers(scorers, prefix="wiped_")

    def _build_context_scorer(
        self,
        objects: ObjectFeatures,
        context: ObjectContext,
        label_probabilities: Tensor,
        hook: InterventionHook,
    ) -> PairScorer:
        """Build X -> Y (Eq. 3): "context" and, under GATE, "gate".

        The factual and the counterfactual branch share this code, and differ in their arguments.
        """
        edge_states = self.context.encode_edges(objects, context, label_probabilities, hook)
        subject_terms, object_terms = self.pair.compute_terms(self.pair.roles(edge_states))

        def score_pairs(pair_indices: Tensor) -> BranchLogits:
            geometry = self.source.compute_pair_geometry(objects, pair_indices)
            geometry = hook(self.geometry_node, geometry)
            subject_rows = subject_terms.index_select(0, pair_indices[:, 0])
            object_rows = object_terms.index_select(0, pair_indices[:, 1])
            # After an intervention, all pairs have the same geometry.
            gate = self.spatial_gate(geometry if hook is keep_factual_value else geometry[:1])
            pair_features = self.pair(subject_rows, object_rows) * gate
            return {name: head(pair_features) for name, head in self.heads.items()}

        return score_pairs


def _merge_scorers(scorers: Sequence[PairScorer], prefix: str = "") -> PairScorer:
    """Return a scorer of the branches of all `scorers`, with `prefix` before each name."""

    def score_pairs(pair_indices: Tensor) -> BranchLogits:
        return {
            prefix + name: logits
            for scorer in scorers
            for name, logits in scorer(pair_indices).items()
        }

    return score_pairs
