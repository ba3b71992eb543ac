"""PE-Net (Zheng et al. 2023), which classifies a pair by its similarity to predicate prototypes.

This module imports only public `workbench` names, so a copy of it works with `register_head`.
"""

import math
from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from workbench.common.settings import Settings
from workbench.data.graphs import SceneGraphs
from workbench.features.base import ObjectFeatures
from workbench.models.base import RelationOutput
from workbench.models.heads.base import EncodedObjects, HeadOutput, PairwiseHead

INITIAL_TEMPERATURE = 0.07
ROLES = "subject", "object"


def build_mlp(input_width: int, hidden_width: int, output_width: int) -> nn.Sequential:
    """Build two linear layers with a ReLU between them."""
    return nn.Sequential(
        nn.Linear(input_width, hidden_width), nn.ReLU(), nn.Linear(hidden_width, output_width)
    )


def compute_squared_distances(rows: Tensor, columns: Tensor) -> Tensor:
    """Return the (M, K) squared Euclidean distances between (M, D) and (K, D) vectors."""
    return rows.square().sum(1, keepdim=True) + columns.square().sum(1) - 2 * rows @ columns.T


def compute_margin_loss(
    relations: Tensor, prototypes: Tensor, targets: Tensor, margin: float, negative_count: int
) -> Tensor:
    """Return the hinge loss of being no nearer to the target prototype than to the nearest others.

    Args:
        relations: (P, D) pair embeddings.
        prototypes: (R, D) predicate embeddings.
        targets: (P,) int64 predicates.
        margin: The required difference of the squared distances.
        negative_count: The number of other prototypes whose squared distances are averaged.
    """
    distances = compute_squared_distances(relations, prototypes)
    positives = distances.gather(1, targets[:, None])[:, 0]
    other_distances = distances.scatter(1, targets[:, None], torch.inf)
    negatives = other_distances.topk(min(negative_count, len(prototypes) - 1), largest=False).values
    return F.relu(positives - negatives.mean(1) + margin).mean()


def compute_similarity_loss(prototypes: Tensor) -> Tensor:
    """Return the L2,1 norm of the cosine similarities of (R, D) prototypes, divided by R * R."""
    directions = F.normalize(prototypes)
    return (directions @ directions.detach().T).norm(dim=1).sum() / len(prototypes) ** 2


def compute_separation_loss(prototypes: Tensor, margin: float) -> Tensor:
    """Return the hinge loss of each prototype's squared distance to the nearest other one."""
    distances = compute_squared_distances(prototypes, prototypes.detach())
    is_diagonal = torch.eye(len(prototypes), dtype=torch.bool, device=prototypes.device)
    return F.relu(margin - distances.masked_fill(is_diagonal, torch.inf).amin(1)).mean()


class GatedResidual(nn.Module):
    """Adds or subtracts gated visual features, then applies a residual layer and a norm."""

    def __init__(self, width: int, dropout: float, sign: int = 1) -> None:
        super().__init__()
        self.sign = sign
        self.gate = nn.Linear(2 * width, width)
        self.residual = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, semantic: Tensor, visual: Tensor) -> Tensor:
        """Combine two tensors of the shape (rows, width)."""
        gate = self.gate(torch.cat([semantic, visual], 1)).sigmoid()
        combined = torch.addcmul(semantic, gate, visual, value=self.sign)
        return self.norm(combined + self.dropout(self.residual(combined).relu()))


class PrototypeHead(PairwiseHead):
    """The prototype-based embedding network. Its prototypes have the width `settings.pair_width`.

    Args:
        settings: The run's settings.
        feature_width: The width of object features and of union features.
        class_count: C, including the background.
        predicate_count: R, including the background.
        dropout: The rate of every dropout layer.
        margin: The margin of `compute_margin_loss`.
        negative_count: The number of nearest other prototypes in `compute_margin_loss`.
        separation: The margin of `compute_separation_loss`.
        margin_weight: The weight of the loss "prototype_margin".
        similarity_weight: The weight of the loss "prototype_similarity".
        separation_weight: The weight of the loss "prototype_separation".
    """

    def __init__(
        self,
        settings: Settings,
        feature_width: int,
        class_count: int,
        predicate_count: int,
        *,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.2,
        margin: NonNegativeFloat = 1.0,
        negative_count: PositiveInt = 10,
        separation: NonNegativeFloat = 7.0,
        margin_weight: NonNegativeFloat = 1.0,
        similarity_weight: NonNegativeFloat = 1.0,
        separation_weight: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__(settings, feature_width, class_count, predicate_count)
        self.margin, self.negative_count, self.separation = margin, negative_count, separation
        self.loss_weights = {
            "prototype_margin": margin_weight,
            "prototype_similarity": similarity_weight,
            "prototype_separation": separation_weight,
        }
        embedding_width, width = settings.embedding_width, math.ceil(settings.pair_width / 2)
        self.input_embedding = nn.Embedding(class_count, embedding_width)
        self.position = nn.Sequential(
            nn.Linear(self.box_geometry_width, 32),
            nn.BatchNorm1d(32),
            nn.Linear(32, settings.position_width),
            nn.ReLU(),
        )
        input_width = feature_width + embedding_width + settings.position_width
        hidden_layer = nn.Linear(input_width, settings.hidden_width)
        output_layer = nn.Linear(settings.hidden_width, class_count)
        self.object_classifier = nn.Sequential(hidden_layer, output_layer)  # with no activation
        for layer in hidden_layer, output_layer:
            nn.init.kaiming_uniform_(layer.weight, a=1)
            nn.init.zeros_(layer.bias)

        self.class_embedding = nn.Embedding(class_count, embedding_width)
        self.predicate_embedding = nn.Embedding(predicate_count, embedding_width)
        self.subject_mlp, self.object_mlp, self.predicate_mlp = (
            build_mlp(embedding_width, math.ceil(width / 2), width) for _ in range(3)
        )
        self.roles = nn.Linear(feature_width, 2 * width)
        self.union_mlp = build_mlp(feature_width, width, width)
        self.visual_to_semantic = nn.Sequential(
            nn.Linear(width, 2 * width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(2 * width, width)
        )
        self.subject_fusion = GatedResidual(width, dropout)
        self.object_fusion = GatedResidual(width, dropout)
        self.union_fusion = GatedResidual(width, dropout, sign=-1)
        self.projection = build_mlp(width, width, settings.pair_width)
        self.dropout = nn.Dropout(dropout)
        self.logit_scale = nn.Parameter(torch.tensor(-math.log(INITIAL_TEMPERATURE)))

    def initialize_parameters(
        self, train: SceneGraphs, class_vectors: Tensor | None, predicate_vectors: Tensor | None
    ) -> None:
        """Copy the word vectors. The background predicate keeps its random embedding."""
        if class_vectors is not None:
            self.input_embedding.weight.copy_(class_vectors)
            self.class_embedding.weight.copy_(class_vectors)
        if predicate_vectors is not None:
            self.predicate_embedding.weight[1:] = predicate_vectors[1:]

    def encode_objects(self, objects: ObjectFeatures) -> EncodedObjects:
        """Classify the boxes, and compute the prototypes and, in inference, both roles of a box."""
        object_logits = self._classify_objects(objects)
        embedded_labels = self.class_embedding(self.decode_labels(objects, object_logits))
        object_visual, subject_visual = self.roles(objects.features).chunk(2, 1)
        states = {
            "subject_semantic": self.subject_mlp(embedded_labels),
            "subject_visual": subject_visual,
            "object_semantic": self.object_mlp(embedded_labels),
            "object_visual": object_visual,
            "prototypes": self._project(self.predicate_mlp(self.predicate_embedding.weight)),
        }
        if not self.training:
            states |= {role: self._fuse_role(states, role) for role in ROLES}
        return EncodedObjects(object_logits, states)

    def score_pairs(
        self,
        objects: ObjectFeatures,
        encoded: EncodedObjects,
        pair_indices: Tensor,
        union_features: Tensor | None,
    ) -> HeadOutput:
        """Return the scaled cosine similarities of each pair's embedding to the prototypes."""
        states = encoded.states
        as_subject, as_object = (
            # In training, each pair has its own dropout masks.
            self._fuse_role(states, role, rows)
            if self.training
            else states[role].index_select(0, rows)
            for role, rows in zip(ROLES, pair_indices.T, strict=True)
        )
        fused = (as_subject + as_object).relu() - (as_subject - as_object).square()
        visual = self.visual_to_semantic(self.union_mlp(union_features))
        relations, prototypes = (
            self._project(self.union_fusion(fused, visual)),
            states["prototypes"],
        )
        with torch.autocast(relations.device.type, enabled=False):
            logits = F.normalize(relations) @ (F.normalize(prototypes) * self.logit_scale.exp()).T
        intermediates = {"pair_features": relations, "prototypes": prototypes}
        return HeadOutput(logits, intermediates=intermediates)

    def compute_losses(self, output: RelationOutput) -> dict[str, Tensor]:
        """Return the three weighted prototype losses."""
        relations = output.intermediates["pair_features"]
        prototypes = output.intermediates["prototypes"]
        targets = output.get_predicate_targets()
        # A difference of squared norms has no significant digits in 16 bits.
        with torch.autocast(relations.device.type, enabled=False):
            terms = {
                "prototype_margin": compute_margin_loss(
                    relations, prototypes, targets, self.margin, self.negative_count
                ),
                "prototype_similarity": compute_similarity_loss(prototypes),
                "prototype_separation": compute_separation_loss(prototypes, self.separation),
            }
        return {name: self.loss_weights[name] * term for name, term in terms.items()}

    def _classify_objects(self, objects: ObjectFeatures) -> Tensor | None:
        if objects.logits is None:
            return None
        embedded_labels = self.compute_label_probabilities(objects) @ self.input_embedding.weight
        positions = self.position(self.compute_box_geometry(objects))
        inputs = torch.cat([objects.features, embedded_labels, positions], 1)
        logits = self.object_classifier(inputs).float()
        return logits + objects.logits.detach() if self.settings.refine_logits else logits

    def _fuse_role(
        self, states: Mapping[str, Tensor], role: str, rows: Tensor | None = None
    ) -> Tensor:
        """Return the embeddings of all boxes, or of some `rows`, as a "subject" or an "object"."""
        semantic, visual = states[f"{role}_semantic"], states[f"{role}_visual"]
        if rows is not None:
            semantic, visual = semantic.index_select(0, rows), visual.index_select(0, rows)
        fusion = self.subject_fusion if role == "subject" else self.object_fusion
        return fusion(semantic, self.visual_to_semantic(visual))

    def _project(self, embeddings: Tensor) -> Tensor:
        return self.projection(self.dropout(embeddings.relu())).float()
