"""MOTIFS (Zellers et al. 2018): bidirectional LSTMs over the boxes, from right to left."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from workbench.common import ragged
from workbench.common.devices import Float32Linear, autocast
from workbench.common.settings import Settings
from workbench.features.base import ObjectFeatures, PaddedGrid
from workbench.models.contexts.base import (
    DECODER_DROPOUT,
    RecurrentContextEncoder,
    compute_highway_output,
    initialize_orthogonal,
)
from workbench.models.label_decoding import decode_labels


class SequenceOrder(NamedTuple):
    """The order in which the LSTMs read the N boxes of a batch.

    Attributes:
        forward_grid: Each box's image, and its step in the forward direction.
        rows: (2, N) box rows of the forward and the backward `PackedSequence`.
        batch_sizes: (steps,) host tensor of the number of images in each step. None in an
            exported graph, which holds one image and no `PackedSequence`.
    """

    forward_grid: PaddedGrid
    rows: Tensor
    batch_sizes: Tensor | None


class BiLSTM(nn.Module):
    """A bidirectional LSTM over each image's boxes, with a linear layer on both directions."""

    def __init__(self, input_width: int, hidden_width: int) -> None:
        super().__init__()
        self.onward = nn.LSTM(input_width, hidden_width)
        self.back = nn.LSTM(input_width, hidden_width)
        self.merge = nn.Linear(2 * hidden_width, hidden_width)

    def forward(self, inputs: Tensor, order: SequenceOrder) -> Tensor:
        """Map (N, input_width) inputs to (N, hidden_width) states."""
        if not inputs.shape[0]:  # `len` would fix the box count of an exported graph
            return inputs.new_zeros(0, self.merge.out_features)
        states = []
        for lstm, rows in zip((self.onward, self.back), order.rows, strict=True):
            sequence = inputs.index_select(0, rows)
            # For one image, torch would select oneDNN, which repacks the weights in every call.
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
                if order.batch_sizes is None:
                    outputs = lstm(sequence[:, None])[0][:, 0]
                else:
                    outputs = lstm(PackedSequence(sequence, order.batch_sizes))[0].data
            states.append(outputs.index_select(0, rows.argsort()))
        return self.merge(torch.cat(states, 1))


class LSTMDecoder(nn.Module):
    """A highway LSTM that labels the boxes in order, conditioned on the previous label."""

    def __init__(
        self, input_width: int, embedding_width: int, hidden_width: int, class_count: int
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(class_count + 1, embedding_width)  # row 0: start symbol
        self.from_input = nn.Linear(input_width + embedding_width, 6 * hidden_width)
        self.from_state = nn.Linear(hidden_width, 5 * hidden_width)
        self.classifier = Float32Linear(hidden_width, class_count)
        initialize_orthogonal(self.from_input, hidden_width)
        initialize_orthogonal(self.from_state, hidden_width, forget=slice(1, 2))

    def forward(
        self, inputs: Tensor, logit_offsets: Tensor, order: SequenceOrder, objects: ObjectFeatures
    ) -> tuple[Tensor, Tensor]:
        """Decode the object labels.

        Args:
            inputs: (N, input_width) box inputs.
            logit_offsets: (N, C) terms that are added to the logits.
            order: The reading order.
            objects: The boxes. Training feeds their true labels back.

        Returns:
            (N, C) float32 logits, and the (N,) labels that the edge encoder reads.
        """
        grid = order.forward_grid
        # The input layer is applied to all boxes at once, and to all labels as a table.
        box_weight, label_weight = self.from_input.weight.split(inputs.shape[1], dim=1)
        box_terms = grid.pad(F.linear(inputs, box_weight, self.from_input.bias))
        label_terms = F.linear(self.embedding.weight, label_weight)
        offsets = grid.pad(logit_offsets + self.classifier.bias)
        tables = self._decode_steps(box_terms, label_terms, offsets, grid.pad(objects.labels))
        logits, labels = map(grid.unpad, tables)
        return logits, labels if self.training else decode_labels(objects, logits, overwrite=True)

    def _decode_steps(
        self, box_terms: Tensor, label_terms: Tensor, logit_offsets: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run the recurrence over S slots, with H hidden units.

        Args:
            box_terms: (B, S, 6H) each box's part of the five gates and of the direct path.
            label_terms: (C + 1, 6H) the previous label's part. Row 0 is the start symbol's.
            logit_offsets: (B, S, C) float32 terms that are added to the logits.
            targets: (B, S) true labels, or 0. Only training reads them.

        Returns:
            (B, S, C) float32 logits, and the (B, S) labels that were fed back.
        """
        hidden = self.from_state.in_features
        box_terms = box_terms + F.pad(self.from_state.bias, (0, hidden))
        output = cell = logit_offsets.new_zeros(len(box_terms), hidden)
        mask = F.dropout(torch.ones_like(output), DECODER_DROPOUT, self.training)
        label_term, logits, indices = label_terms[0], [], []
        columns = (x.unbind(1) for x in (box_terms, logit_offsets, targets - 1))
        for box_term, logit_offset, target in zip(*columns, strict=True):
            gates, direct = (box_term + label_term).split(5 * hidden, dim=1)
            gates = torch.addmm(gates, output, self.from_state.weight.T)
            i, f, _, o, r = gates.sigmoid().chunk(5, dim=1)
            cell = torch.addcmul(f * cell, i, gates[:, 2 * hidden : 3 * hidden].tanh())
            output = compute_highway_output(cell, direct, o, r)
            output = output * mask if self.training else output
            with autocast(torch.float32, output.device):
                logits.append(torch.addmm(logit_offset, output, self.classifier.weight.T))
            index = logits[-1][:, 1:].argmax(1)  # among the foreground classes
            indices.append(target.where(target >= 0, index) if self.training else index)
            label_term = label_terms[2:].index_select(0, indices[-1])
        return torch.stack(logits, 1), torch.stack(indices, 1) + 1


class MotifsContext(RecurrentContextEncoder):
    """The MOTIFS context encoder: two bidirectional LSTMs and an LSTM label decoder."""

    def __init__(self, settings: Settings, feature_width: int, class_count: int) -> None:
        super().__init__(settings, feature_width, class_count)
        hidden = settings.hidden_width
        self.object_encoder = BiLSTM(self.input_width, hidden)
        self.decoder = LSTMDecoder(
            self.decoder_width, settings.embedding_width, hidden, class_count
        )
        self.edge_encoder = BiLSTM(self.edge_width, hidden)

    def build_structure(self, objects: ObjectFeatures) -> SequenceOrder:
        """Order each image's boxes by descending x center. Ties keep their order."""
        grid, graphs = objects.grid, objects.graphs
        centers = grid.pad(objects.boxes[:, 0] + objects.boxes[:, 2], -torch.inf)
        steps = grid.unpad(centers.argsort(dim=1, descending=True, stable=True).argsort(dim=1))
        step_grid = grid._replace(slot_indices=steps)
        if torch.compiler.is_exporting():
            return SequenceOrder(step_grid, torch.stack([steps, -steps]).argsort(dim=1), None)
        backward_steps = objects.upload_array(graphs.box_counts)[grid.image_indices] - 1 - steps
        # Within a step, a packed sequence lists the images by descending box count.
        image_order = np.argsort(-graphs.box_counts, kind="stable")
        image_ranks = objects.upload_array(image_order.argsort())[grid.image_indices]
        rows = (torch.stack([steps, backward_steps]) * len(graphs) + image_ranks).argsort(dim=1)
        slot_indices = ragged.compute_indices_within_groups(graphs.box_image_indices)
        batch_sizes = torch.tensor(np.bincount(slot_indices))
        return SequenceOrder(step_grid, rows, batch_sizes)
