"""The head of `preset="balanced"`: regularized MLPs on the labels and boxes of a pair."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from workbench.common.settings import Settings
from workbench.data.graphs import SceneGraphs
from workbench.features.base import ObjectFeatures
from workbench.models.heads.base import EncodedObjects, HeadOutput, PairwiseHead

GEOMETRY_SCALE = 2  # gives the geometry features about the variance of the word vectors
NAME_SCALE = 0.15  # the norm of a predicate's word vector


class PairEncoder(nn.Module):
    """One hidden layer on the labels, the geometry and optionally the appearance of a pair.

    Args:
        settings: Gives the embedding width, the width of each input and the label dropout.
        class_count: C, including the background.
        appearance_width: The width of the appearance features, or 0 if there are none.
        output_width: The width of the hidden layer.
        dropout: Its dropout rate.
        geometry_dropout: The fraction of training pairs whose geometry features are all zeroed.
    """

    def __init__(
        self,
        settings: Settings,
        class_count: int,
        appearance_width: int,
        output_width: int,
        dropout: float = 0,
        geometry_dropout: float = 0,
    ) -> None:
        super().__init__()
        self.geometry_dropout = geometry_dropout
        width = settings.hidden_width
        self.class_offsets = nn.Parameter(torch.zeros(class_count, settings.embedding_width))
        self.label_dropout = nn.Dropout(settings.label_dropout)
        self.geometry = nn.Linear(PairwiseHead.pair_geometry_width, width)
        self.appearance = nn.Linear(appearance_width, width) if appearance_width else None
        input_width = 2 * settings.embedding_width + (2 if appearance_width else 1) * width
        self.hidden = nn.Sequential(
            nn.Linear(input_width, output_width), nn.GELU(), nn.Dropout(dropout)
        )

    def forward(
        self, class_vectors: Tensor, labels: Tensor, geometry: Tensor, appearance: Tensor | None
    ) -> Tensor:
        """Return the (P, output_width) float32 features of P pairs.

        Args:
            class_vectors: (C, embedding_width) word vectors.
            labels: (P, 2) int64 classes of the subject and the object.
            geometry: (P, 39) pair geometry.
            appearance: (P, appearance_width), or None.
        """
        embedded_labels = F.embedding(labels, class_vectors + self.class_offsets).flatten(1)
        geometry_features = GEOMETRY_SCALE * F.gelu(self.geometry(geometry))
        if self.training and self.geometry_dropout:
            is_kept = torch.rand_like(geometry[:, :1]) >= self.geometry_dropout
            geometry_features = geometry_features * is_kept
        inputs = [self.label_dropout(embedded_labels), geometry_features]
        if self.appearance is not None:
            inputs.append(F.gelu(self.appearance(appearance)))
        return self.hidden(torch.cat(inputs, 1)).float()


class MlpHead(PairwiseHead):
    """Two multilayer perceptrons: one for P(related | pair), and one for P(predicate | related).

    Logit adjustment multiplies the probability of a rare predicate by up to 100, and with it every
    error of that probability. This head therefore has no parameter per label pair and no context
    encoder, both of which memorize a few examples. Labels are word vectors plus an offset, and the
    output weights are a linear function of the predicate's word vector plus an offset. Weight
    decay shrinks the offsets, so a rare name falls back to the names that are similar to it.

    The hidden layers have the widths `settings.hidden_width` and `settings.pair_width`. Unless the
    features are "layout", both also receive those of the subject, the object and their union box.

    Args:
        settings: The run's settings.
        feature_width: The width of object features and of union features.
        class_count: C, including the background.
        predicate_count: R, including the background.
        dropout: The dropout rate of the predicate network's hidden layer.
        geometry_dropout: The fraction of training pairs whose predicate is predicted without their
            geometry, so that a predicate with a few examples also depends on the labels alone.
    """

    class_vectors: Tensor
    predicate_vectors: Tensor

    def __init__(
        self,
        settings: Settings,
        feature_width: int,
        class_count: int,
        predicate_count: int,
        *,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5,
        geometry_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.15,
    ) -> None:
        super().__init__(settings, feature_width, class_count, predicate_count)
        embedding_width = settings.embedding_width
        # Layout features would only repeat the geometry.
        self.requires_union_features = settings.features != "layout"
        appearance_width = 3 * feature_width if self.requires_union_features else 0
        self.register_buffer("class_vectors", torch.randn(class_count, embedding_width))
        self.register_buffer("predicate_vectors", torch.zeros(predicate_count, embedding_width))
        self.background_encoder = PairEncoder(
            settings, class_count, appearance_width, settings.hidden_width
        )
        self.predicate_encoder = PairEncoder(
            settings, class_count, appearance_width, settings.pair_width, dropout, geometry_dropout
        )
        self.background_classifier = nn.Linear(settings.hidden_width, 1)
        self.predicate_classifier = nn.Linear(settings.pair_width, predicate_count - 1)
        self.name_projection = nn.Parameter(torch.zeros(embedding_width, settings.pair_width))
        nn.init.zeros_(self.predicate_classifier.weight)

    def initialize_parameters(
        self, train: SceneGraphs, class_vectors: Tensor | None, predicate_vectors: Tensor | None
    ) -> None:
        """Copy the word vectors, and set the biases to the log frequencies of the predicates."""
        if class_vectors is not None:
            self.class_vectors.copy_(class_vectors)
        if predicate_vectors is not None:
            self.predicate_vectors.copy_(F.normalize(predicate_vectors))
        counts = torch.tensor(train.relations[:, 2]).bincount(minlength=self.predicate_count)
        foreground_counts = counts[1:].clamp(min=1)
        self.predicate_classifier.bias.copy_((foreground_counts / foreground_counts.sum()).log())

    def encode_objects(self, objects: ObjectFeatures) -> EncodedObjects:
        """Select the given or decoded labels. The object logits remain those of the extractor."""
        return EncodedObjects(None, {"labels": self.decode_labels(objects)})

    def score_pairs(
        self,
        objects: ObjectFeatures,
        encoded: EncodedObjects,
        pair_indices: Tensor,
        union_features: Tensor | None,
    ) -> HeadOutput:
        """Return (P, R) logits whose softmax is the product of the two networks' probabilities."""
        appearance = None
        if union_features is not None:
            box_features = F.embedding(pair_indices, objects.features).flatten(1)
            appearance = torch.cat([box_features, union_features], 1)
        labels = encoded.states["labels"][pair_indices]
        geometry = self.compute_pair_geometry(objects, pair_indices)
        inputs = self.class_vectors, labels, geometry, appearance
        background_features = self.background_encoder(*inputs)
        pair_features = self.predicate_encoder(*inputs)
        with torch.autocast(pair_features.device.type, enabled=False):
            background_logits = self.background_classifier(background_features)
            name_weights = NAME_SCALE * self.predicate_vectors[1:] @ self.name_projection
            classifier = self.predicate_classifier
            logits = F.linear(pair_features, classifier.weight + name_weights, classifier.bias)
        if not self.settings.uses_sigmoid:
            logits = logits.log_softmax(1)  # background pairs then give this network no gradient
        return HeadOutput(
            torch.cat([background_logits, logits], 1),
            intermediates={"pair_features": pair_features},
        )
