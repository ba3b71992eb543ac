"""The Transformer context of SGB: two stacks of self-attention layers over an image's boxes."""

from typing import Annotated, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from workbench.common.devices import Float32Linear
from workbench.common.settings import Settings
from workbench.features.base import ObjectFeatures, PaddedGrid
from workbench.features.geometry import BOX_GEOMETRY_WIDTH
from workbench.models.contexts.base import RecurrentContextEncoder
from workbench.models.label_decoding import decode_foreground_labels

DEFAULT_HEAD_COUNT = 8
PAPER_LAYER_COUNTS = 4, 2  # of the object encoder and the edge encoder
SMALL_LAYER_COUNTS = 1, 1


class AttentionLayout(NamedTuple):
    """The padding of a batch, for B images of S slots.

    Attributes:
        grid: The slot of each box.
        key_mask: (B, 1, 1, S) bool, the slots that can be attended to.
    """

    grid: PaddedGrid
    key_mask: Tensor


class LayerShape(NamedTuple):
    """The sizes and the dropout rate of an `EncoderLayer`. Key and value widths are per head."""

    width: int
    head_count: int
    key_width: int
    value_width: int
    inner_width: int
    dropout: float


class EncoderLayer(nn.Module):
    """Self-attention and a feed-forward network, each with a residual connection and then a norm.

    `nn.TransformerEncoderLayer` requires head_count * key_width == width, and SGB does not. Here,
    only the attention itself is computed on padded tensors.
    """

    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        self.shape = shape
        width, head_count = shape.width, shape.head_count
        self.query = nn.Linear(width, head_count * shape.key_width)
        self.key = nn.Linear(width, head_count * shape.key_width)
        self.value = nn.Linear(width, head_count * shape.value_width)
        self.attention_output = nn.Linear(head_count * shape.value_width, width)
        self.attention_norm = nn.LayerNorm(width)
        self.inner = nn.Linear(width, shape.inner_width)
        self.output = nn.Linear(shape.inner_width, width)
        self.output_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(shape.dropout)
        for layer in self.query, self.key, self.value:
            nn.init.normal_(
                layer.weight, std=(2 / (width + layer.out_features / head_count)) ** 0.5
            )
        nn.init.xavier_normal_(self.attention_output.weight)

    def forward(self, states: Tensor, layout: AttentionLayout) -> Tensor:
        """Update the (N, width) states."""
        query, key, value = (
            layout.grid.pad(layer(states)).unflatten(2, (self.shape.head_count, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(
            query, key, value, layout.key_mask, self.shape.dropout if self.training else 0
        )
        attended = layout.grid.unpad(attended.transpose(1, 2).flatten(2))
        states = self.attention_norm(states + self.dropout(self.attention_output(attended)))
        return self.output_norm(states + self.dropout(self.output(self.inner(states).relu())))


class TransformerEncoder(nn.Module):
    """A linear projection, followed by `layer_count` encoder layers."""

    def __init__(self, input_width: int, shape: LayerShape, layer_count: int) -> None:
        super().__init__()
        self.projection = nn.Linear(input_width, shape.width)
        self.layers = nn.ModuleList(EncoderLayer(shape) for _ in range(layer_count))

    def forward(self, inputs: Tensor, layout: AttentionLayout) -> Tensor:
        """Map (N, input_width) inputs to (N, width) states."""
        states = self.projection(inputs)
        for layer in self.layers:
            states = layer(states, layout)
        return states


class StateDecoder(nn.Module):
    """A label decoder that classifies each box from its object encoder state alone."""

    def __init__(self, hidden_width: int, class_count: int) -> None:
        super().__init__()
        self.classifier = Float32Linear(hidden_width, class_count)

    def forward(
        self,
        inputs: Tensor,
        logit_offsets: Tensor,
        layout: AttentionLayout,
        objects: ObjectFeatures,
    ) -> tuple[Tensor, Tensor]:
        """Return (N, C) logits and (N,) labels. The state is the last columns of `inputs`."""
        logits = self.classifier(inputs[:, -self.classifier.in_features :]) + logit_offsets
        return logits, decode_foreground_labels(objects, logits, self.training)


class TransformerContext(RecurrentContextEncoder):
    """Transformer encoders of the objects and the edges, with a linear label decoder.

    Args:
        settings: The run's settings.
        feature_width: The width of the extractor's object features.
        class_count: C, including the background.
        object_layers: The depth of the object encoder. None is 4, or 1 in the small preset.
        edge_layers: The depth of the edge encoder. None is 2, or 1 in the small preset.
        head_count: The number of attention heads.
        key_width: The width of a head's queries and keys. None is hidden_width / head_count.
        value_width: The width of a head's values. None is `key_width`.
        inner_width: The width of the feed-forward networks. None is 4 * hidden_width.
        dropout: The rate in the position embedding, the attention and the feed-forward networks.
    """

    def __init__(
        self,
        settings: Settings,
        feature_width: int,
        class_count: int,
        *,
        object_layers: PositiveInt | None = None,
        edge_layers: PositiveInt | None = None,
        head_count: PositiveInt = DEFAULT_HEAD_COUNT,
        key_width: PositiveInt | None = None,
        value_width: PositiveInt | None = None,
        inner_width: PositiveInt | None = None,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1,
    ) -> None:
        super().__init__(settings, feature_width, class_count)
        width = settings.hidden_width
        key_width = key_width or max(1, width // head_count)
        shape = LayerShape(
            width,
            head_count,
            key_width,
            value_width or key_width,
            inner_width or 4 * width,
            dropout,
        )
        depths = PAPER_LAYER_COUNTS if settings.preset == "paper" else SMALL_LAYER_COUNTS
        self.position = nn.Sequential(
            nn.Linear(BOX_GEOMETRY_WIDTH, 32),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(32, settings.position_width),
            nn.ReLU(),
            nn.Dropout(dropout),
        )
        self.object_encoder = TransformerEncoder(
            self.input_width, shape, object_layers or depths[0]
        )
        self.decoder = StateDecoder(width, class_count)
        self.edge_encoder = TransformerEncoder(self.edge_width, shape, edge_layers or depths[1])

    def build_structure(self, objects: ObjectFeatures) -> AttentionLayout:
        """Mask the padding. An image without boxes keeps its first slot, for a finite softmax."""
        grid = objects.grid
        key_mask = grid.pad(torch.ones_like(grid.image_indices, dtype=torch.bool), fill=False)
        key_mask[:, 0].fill_(True)
        return AttentionLayout(grid, key_mask[:, None, None])
