"""The base classes of context encoders, and the layers that their LSTMs share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from workbench.common.settings import Settings
from workbench.features.base import ObjectFeatures
from workbench.features.geometry import BOX_GEOMETRY_WIDTH, compute_box_geometry
from workbench.models.base import RelationOutput
from workbench.models.frequency_prior import FrequencyPrior
from workbench.models.interventions import InterventionHook, InterventionPoint, keep_factual_value
from workbench.models.label_decoding import compute_initial_probabilities

DECODER_DROPOUT = 0.2


@dataclass(frozen=True)
class ObjectContext:
    """The output of `ContextEncoder.encode_objects` for N boxes.

    Attributes:
        inputs: (N, input_width) features, label embedding and position embedding.
        states: (N, D) contextualized object features: X in Tang et al.
        structure: The box order or the trees. No intervention changes it.
    """

    inputs: Tensor
    states: Tensor
    structure: Any = None


class FactualObjects(NamedTuple):
    """The context X and the labels Z of N boxes, without an intervention.

    Attributes:
        context: The output of the object encoder (Eq. 1).
        logits: (N, C) object logits (Eq. 2); None if the given labels are used.
        labels: (N,) int64 given or decoded labels.
    """

    context: ObjectContext
    logits: Tensor | None
    labels: Tensor


class ContextEncoder(nn.Module):
    """The base class of context encoders, which `CausalModel` runs with and without intervention.

    With `fusion="none"`, `heads.context_head.ContextHead` runs the encoder instead.

    To add one (`vtranse.VTransEContext` is a short example):

    1. Subclass `ContextEncoder` with this constructor's signature, and implement `encode_objects`,
       `classify_objects` and `encode_edges`. For an encoder, a decoder and a second encoder like
       those of MOTIFS, subclass `RecurrentContextEncoder`, which implements all three.
    2. Create an `InterventionPoint` for each input that an intervention replaces, and use
       `hook(point, value)` instead of that input's `value`. TDE and all other effects then work.
    3. Add the class to `CONTEXT_ENCODERS` in `contexts/registry.py`, and its name to
       `BUILTIN_NAMES` in `common/component_names.py`. The `model` setting then selects it.

    Code outside this package uses `workbench.register_context` instead.

    Args:
        settings: The run's settings.
        feature_width: The width of the extractor's object features.
        class_count: C, including the background.

    Attributes:
        input_width: The width of `build_object_inputs`.
    """

    def __init__(self, settings: Settings, feature_width: int, class_count: int) -> None:
        super().__init__()
        self.input_embedding = nn.Embedding(class_count, settings.embedding_width)
        self.edge_embedding = nn.Embedding(class_count, settings.embedding_width)
        self.position = nn.Sequential(
            nn.Linear(BOX_GEOMETRY_WIDTH, 32),
            nn.BatchNorm1d(32),
            nn.Linear(32, settings.position_width),
            nn.ReLU(),
        )
        self.class_count = class_count
        self.input_width = feature_width + settings.embedding_width + settings.position_width
        self.dropout = nn.Dropout(settings.label_dropout)
        self.logit_node = (
            InterventionPoint("classifier", class_count) if settings.refine_logits else None
        )

    def encode_objects(self, objects: ObjectFeatures, hook: InterventionHook) -> ObjectContext:
        """Encode each object in the context of its image: I -> X (Tang et al., Eq. 1).

        Args:
            objects: The feature extractor's output.
            hook: Gives the value at the point "encoder".
        """
        raise NotImplementedError

    def classify_objects(
        self, objects: ObjectFeatures, context: ObjectContext, hook: InterventionHook
    ) -> tuple[Tensor, Tensor]:
        """Decode the object labels: X -> Z (Eq. 2).

        Args:
            objects: The feature extractor's output.
            context: The result of `encode_objects`.
            hook: Gives the values at the points "classifier".

        Returns:
            (N, C) logits, and the (N,) int64 labels for the edge encoder and the frequency prior.
        """
        raise NotImplementedError

    def encode_edges(
        self,
        objects: ObjectFeatures,
        context: ObjectContext,
        label_probabilities: Tensor,
        hook: InterventionHook,
    ) -> Tensor:
        """Compute the per-object states from which pair features are built: X -> Y (Eq. 3).

        Args:
            objects: The feature extractor's output.
            context: The result of `encode_objects`.
            label_probabilities: (N, C); one-hot in the factual pass.
            hook: Gives the value at the point "edge".

        Returns:
            (N, hidden_width) edge states.
        """
        raise NotImplementedError

    def encode_factual_objects(
        self, objects: ObjectFeatures, use_given_labels: bool
    ) -> FactualObjects:
        """Run `encode_objects` and, unless `use_given_labels`, `classify_objects`."""
        context = self.encode_objects(objects, keep_factual_value)
        if use_given_labels:
            return FactualObjects(context, None, objects.labels)
        logits, labels = self.classify_objects(objects, context, keep_factual_value)
        return FactualObjects(context, logits, labels)

    def get_loss_inputs(self, context: ObjectContext) -> dict[str, Tensor]:
        """Return the `intermediates` that `compute_losses` reads."""
        return {}

    def compute_losses(self, output: RelationOutput) -> dict[str, Tensor]:
        """Return the encoder's own named scalar loss terms. The default has none."""
        return {}

    def encode_one_hot(self, labels: Tensor) -> Tensor:
        """Convert (N,) labels to (N, C) float32 probabilities."""
        return F.one_hot(labels, self.class_count).float()

    def compute_input_probabilities(self, objects: ObjectFeatures) -> Tensor:
        """Return the (N, C) one-hot given labels, or else the softmax of the extractor's logits."""
        return compute_initial_probabilities(objects, self.class_count)

    def embed_edge_labels(self, label_probabilities: Tensor) -> Tensor:
        """Map (N, C) probabilities to the edge encoder's (N, embedding_width) label input."""
        return self.dropout(label_probabilities @ self.edge_embedding.weight)

    def compute_logit_offsets(self, objects: ObjectFeatures, hook: InterventionHook) -> Tensor:
        """Return the (N, C) terms to add to the object logits.

        They are the extractor's logits if `settings.refine_logits` is true, and else 0 as in SGB.
        """
        if self.logit_node is None or objects.logits is None:
            return objects.boxes.new_zeros(len(objects.boxes), self.class_count)
        return hook(self.logit_node, objects.logits.detach())

    def build_object_inputs(self, objects: ObjectFeatures) -> Tensor:
        """Return the (N, input_width) features, label embedding and position embedding."""
        label_probabilities = self.compute_input_probabilities(objects)
        embedded_labels = self.dropout(label_probabilities @ self.input_embedding.weight)
        positions = self.position(compute_box_geometry(objects.boxes, objects.image_sizes))
        return torch.cat([objects.features, embedded_labels, positions], 1)

    def list_label_embeddings(self) -> list[nn.Embedding]:
        """Return the embeddings whose last C rows represent the object classes."""
        return [layer for layer in self.modules() if isinstance(layer, nn.Embedding)]

    @torch.no_grad()
    def initialize_parameters(self, prior: FrequencyPrior, word_vectors: Tensor | None) -> None:
        """Initialize the data-dependent parameters of a new encoder.

        Args:
            prior: The counted frequency prior.
            word_vectors: (C, embedding_width) values of each label embedding, after any start
                symbol; None keeps the random ones.
        """
        if word_vectors is not None:
            for layer in self.list_label_embeddings():
                layer.weight[-len(word_vectors) :] = word_vectors


class RecurrentContextEncoder(ContextEncoder):
    """An object encoder, a label decoder and an edge encoder over a sequence, a tree or a set.

    A subclass implements `build_structure`, and creates the three modules.

    Attributes:
        object_encoder: Maps (N, input_width) inputs and the structure to (N, hidden_width).
        decoder: Maps (N, decoder_width) inputs, (N, C) logit offsets, the structure and the
            `ObjectFeatures` to (N, C) logits and (N,) labels.
        edge_encoder: Maps (N, edge_width) inputs and the structure to (N, hidden_width).
    """

    object_encoder: nn.Module
    decoder: nn.Module
    edge_encoder: nn.Module

    def __init__(self, settings: Settings, feature_width: int, class_count: int) -> None:
        super().__init__(settings, feature_width, class_count)
        box_input_width = settings.embedding_width + feature_width
        self.decoder_width = self.input_width + settings.hidden_width
        self.edge_width = box_input_width + settings.hidden_width
        self.encoder_node = InterventionPoint("encoder", self.input_width)
        self.classifier_node = InterventionPoint("classifier", self.decoder_width)
        self.edge_node = InterventionPoint("edge", box_input_width)
        # A skip connection: from few images, the edge encoder does not learn to keep a box's label.
        self.shortcut = (
            nn.Linear(box_input_width, settings.hidden_width) if settings.shortcut else None
        )
        self.context_dropout = nn.Dropout(settings.context_dropout)

    def build_structure(self, objects: ObjectFeatures) -> Any:
        """Return the order, trees or padding that the three modules receive."""
        raise NotImplementedError

    def encode_objects(self, objects: ObjectFeatures, hook: InterventionHook) -> ObjectContext:
        """Build the structure, and run `object_encoder`."""
        inputs = hook(self.encoder_node, self.build_object_inputs(objects))
        structure = self.build_structure(objects)
        return ObjectContext(inputs, self.object_encoder(inputs, structure), structure)

    def classify_objects(
        self, objects: ObjectFeatures, context: ObjectContext, hook: InterventionHook
    ) -> tuple[Tensor, Tensor]:
        """Run `decoder` on the object encoder's inputs and states."""
        inputs = hook(self.classifier_node, torch.cat([context.inputs, context.states], 1))
        logit_offsets = self.compute_logit_offsets(objects, hook)
        return self.decoder(inputs, logit_offsets, context.structure, objects)

    def encode_edges(
        self,
        objects: ObjectFeatures,
        context: ObjectContext,
        label_probabilities: Tensor,
        hook: InterventionHook,
    ) -> Tensor:
        """Run `edge_encoder` on each box's label, features and object encoder state."""
        embedded_labels = self.embed_edge_labels(label_probabilities)
        box_inputs = hook(self.edge_node, torch.cat([embedded_labels, objects.features], 1))
        states = self.edge_encoder(torch.cat([box_inputs, context.states], 1), context.structure)
        states = self.context_dropout(states)
        return states if self.shortcut is None else states + self.shortcut(box_inputs)


def compute_highway_output(
    cell: Tensor, direct: Tensor, output_gate: Tensor, highway_gate: Tensor
) -> Tensor:
    """Return the float32 output of SGB's highway LSTM: r * o * tanh(cell) + (1 - r) * direct.

    Args:
        cell: The cell state. All arguments have one shape.
        direct: The projected input, which bypasses the cell.
        output_gate: o, in [0, 1].
        highway_gate: r, in [0, 1].
    """
    return torch.lerp(direct.float(), output_gate * cell.tanh(), highway_gate.float())


@torch.no_grad()
def initialize_orthogonal(layer: nn.Linear, block_size: int, forget: slice | None = None) -> None:
    """Initialize the weight of each LSTM gate as an orthogonal block.

    Args:
        layer: The layer whose outputs are the concatenated gates.
        block_size: The width of one gate.
        forget: The indices of the forget gates, whose bias is 1. All other biases are 0.
    """
    for block in layer.weight.split(block_size):
        nn.init.orthogonal_(block)
    layer.bias.zero_()
    if forget:
        layer.bias.view(-1, block_size)[forget] = 1
