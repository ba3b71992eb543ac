"""KERN (Chen et al. 2019): gated graph networks whose edge weights are co-occurrence statistics."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from workbench.common.devices import Float32Linear
from workbench.common.ragged import Array
from workbench.common.settings import Settings
from workbench.data.graphs import SceneGraphs
from workbench.features.base import FeatureExtractor, ObjectFeatures
from workbench.models.base import BranchLogits, InferenceState
from workbench.models.frequency_prior import (
    compute_predicate_probabilities,
    create_placeholder_table,
    find_rows,
    select_label_pairs,
)
from workbench.models.interventions import Intervention
from workbench.models.label_decoding import decode_labels
from workbench.models.message_passing import MessagePassingModel

PROPAGATION_STEPS = 3
MAX_PAIR_NODE_VALUES = 1 << 24  # in one chunk of pairs: 64 MB
MAX_OBJECT_NODE_VALUES = 1 << 22  # in one chunk of images; backpropagation keeps about 60 copies


def compute_cooccurrence(train: SceneGraphs, class_count: int) -> Array:
    """Return the (C, C) class co-occurrence matrix M of the training images.

    M[c, d] is the fraction of the images with class c that also have class d. For d = c, it is the
    fraction that have a second box of that class.
    """
    counts = np.zeros((len(train), class_count), np.float32)
    np.add.at(counts, (train.box_image_indices, train.labels), 1)
    presence = counts.clip(max=1)
    joint_counts = presence.T @ presence
    np.fill_diagonal(joint_counts, (counts > 1).sum(0))
    image_counts = presence.sum(0).clip(min=1)
    return joint_counts / image_counts[:, None]


class GatedGraph(nn.Module):
    """The GRU update and the output layer that all nodes of a gated graph network share."""

    def __init__(self, message_width: int, hidden_width: int) -> None:
        super().__init__()
        self.from_message = nn.Linear(message_width, 3 * hidden_width)
        self.gates = nn.Linear(hidden_width, 2 * hidden_width)
        self.candidate = nn.Linear(hidden_width, hidden_width)
        self.output = nn.Linear(2 * hidden_width, hidden_width)

    def update_states(self, states: Tensor, messages: Tensor) -> Tensor:
        """Return the next (..., hidden_width) states, given (..., message_width) messages."""
        gate_terms, candidate_terms = self.from_message(messages).split(self.gates.out_features, -1)
        update_gate, reset_gate = (gate_terms + self.gates(states)).sigmoid().chunk(2, -1)
        candidates = (candidate_terms + self.candidate(reset_gate * states)).tanh()
        return states + update_gate * (candidates - states)

    def compute_outputs(self, final_states: Tensor, initial_states: Tensor) -> Tensor:
        """Return each node's (..., hidden_width) output."""
        return self.output(torch.cat([final_states, initial_states], -1)).relu()


class ObjectGraph(nn.Module):
    """The object classifier: one node per box and class, linked to the other boxes' nodes.

    Attributes:
        together: (C, C) buffer with the edge weights, from `compute_cooccurrence`.
    """

    together: Tensor

    def __init__(self, input_width: int, hidden_width: int, class_count: int) -> None:
        super().__init__()
        self.register_buffer("together", torch.zeros(class_count, class_count))
        self.input = nn.Linear(input_width, hidden_width)
        self.graph = GatedGraph(2 * hidden_width, hidden_width)
        self.classifier = Float32Linear(class_count * hidden_width, class_count)

    def forward(self, inputs: Tensor, image_indices: Tensor) -> Tensor:
        """Map (N, input_width) features and (N,) ascending image indices to (N, C) logits."""
        initial_states = self.input(inputs)[:, None].expand(-1, len(self.together), -1)
        states = initial_states
        # Each image is identified by its first row, which unlike its index is always below N.
        first_rows = torch.searchsorted(image_indices, image_indices)
        for _ in range(PROPAGATION_STEPS):
            totals = states.new_zeros(states.shape).index_add(0, first_rows, states)
            other_states = totals.index_select(0, first_rows) - states
            messages = torch.cat([self.together.T @ other_states, self.together @ other_states], 2)
            states = self.graph.update_states(states, messages)
        return self.classifier(self.graph.compute_outputs(states, initial_states).flatten(1))


class PairGraph(nn.Module):
    """The predicate classifier: a subject node, an object node and one node per predicate.

    The edge weights are the predicates' prior probabilities. Most of those are 0, and a predicate
    node without an edge receives no message. One "isolated" node per pair represents all such
    nodes, and only the L "linked" nodes with an edge have their own state.
    """

    def __init__(
        self, input_width: int, union_width: int, hidden_width: int, predicate_count: int
    ) -> None:
        super().__init__()
        self.box_input = nn.Linear(input_width, hidden_width)
        self.union_input = nn.Linear(union_width, hidden_width)
        self.graph = GatedGraph(hidden_width, hidden_width)
        self.head = Float32Linear((2 + predicate_count) * hidden_width, predicate_count)

    def forward(
        self, subject_inputs: Tensor, object_inputs: Tensor, union_features: Tensor, prior: Tensor
    ) -> Tensor:
        """Compute (P, R) predicate logits.

        Args:
            subject_inputs: (P, hidden_width) outputs of `box_input` for the subjects.
            object_inputs: (P, hidden_width) outputs of `box_input` for the objects.
            union_features: (P, union_width).
            prior: (P, R) probability of each predicate, given the pair's labels.
        """
        link_pairs, link_predicates = prior.nonzero().T
        link_weights = prior[link_pairs, link_predicates, None]
        union_inputs = self.union_input(union_features)
        linked_inputs = union_inputs.index_select(0, link_pairs)
        initial_states = torch.cat([subject_inputs, object_inputs, union_inputs, linked_inputs])
        node_counts = [len(prior)] * 3 + [len(link_pairs)]
        states = initial_states
        for _ in range(PROPAGATION_STEPS):
            subject_states, object_states, _, linked_states = states.split(node_counts)
            zeros = link_weights.new_zeros(subject_states.shape)
            to_boxes = zeros.index_add(0, link_pairs, link_weights * linked_states)
            to_linked = link_weights * (subject_states + object_states).index_select(0, link_pairs)
            messages = torch.cat([to_boxes, to_boxes, zeros, to_linked])
            states = self.graph.update_states(states, messages)
        outputs = self.graph.compute_outputs(states, initial_states).split(node_counts)
        return self._compute_logits(outputs, link_pairs, link_predicates)

    def _compute_logits(
        self, outputs: Sequence[Tensor], link_pairs: Tensor, link_predicates: Tensor
    ) -> Tensor:
        """Apply `head` as if all predicate nodes were isolated, and correct for the linked ones."""
        subjects, objects, isolated, linked = outputs
        weights = self.head.weight.unflatten(1, (-1, isolated.shape[1]))  # (R, 2 + R, hidden_width)
        shared_weight = torch.cat([weights[:, 0], weights[:, 1], weights[:, 2:].sum(1)], 1)
        shared_inputs = torch.cat([subjects, objects, isolated], 1)
        logits = F.linear(shared_inputs, shared_weight, self.head.bias).float()

        order = link_predicates.argsort(stable=True)
        differences = (linked - isolated.index_select(0, link_pairs)).index_select(0, order)
        groups = differences.split(link_predicates.bincount(minlength=len(weights)).tolist())
        corrections = [
            F.linear(group, weight)
            for group, weight in zip(groups, weights[:, 2:].unbind(1), strict=True)
        ]
        return logits.index_add(0, link_pairs[order], torch.cat(corrections).float())


class KernModel(MessagePassingModel):
    """An `ObjectGraph` that labels the boxes, and a `PairGraph` on those labels' prior.

    Attributes:
        shares: Buffer with P(predicate | labels), in a layout of `models.frequency_prior`.
        label_pairs: Buffer with the row keys of a sparse `shares`; None for a dense one.
    """

    shares: Tensor
    label_pairs: Tensor | None

    def __init__(
        self,
        settings: Settings,
        extractor: FeatureExtractor,
        class_count: int,
        predicate_count: int,
    ) -> None:
        super().__init__(settings, extractor, class_count, predicate_count)
        hidden_width = settings.hidden_width
        self.register_buffer("shares", create_placeholder_table(class_count, predicate_count))
        self.register_buffer("label_pairs", None)
        self.object_graph = ObjectGraph(self.input_width, hidden_width, class_count)
        self.pair_graph = PairGraph(
            self.input_width, extractor.feature_width, hidden_width, predicate_count
        )

    @property
    def head(self) -> nn.Linear:  # type: ignore[override]
        """The layer that gives the predicate logits."""
        return self.pair_graph.head

    def allocate_table(self, label_pairs: Tensor | None) -> None:
        """Replace `shares` with zeros, in the layout that `label_pairs` describes."""
        row_count = self.class_count**2 if label_pairs is None else len(label_pairs)
        self.shares = self.shares.new_zeros(row_count, len(self.trained))
        device = self.shares.device
        self.label_pairs = None if label_pairs is None else label_pairs.to(device, copy=True)

    def initialize_parameters(
        self,
        train: SceneGraphs,
        word_vectors: Tensor | None,
        predicate_vectors: Tensor | None = None,
    ) -> None:
        """Also count the edge weights of both graphs."""
        super().initialize_parameters(train, word_vectors)
        class_count, predicate_count = self.class_count, len(self.trained)
        label_pairs = select_label_pairs(train, class_count, predicate_count)
        self.allocate_table(label_pairs)
        self.shares.copy_(
            compute_predicate_probabilities(train, class_count, predicate_count, label_pairs)
        )
        self.object_graph.together.copy_(torch.tensor(compute_cooccurrence(train, class_count)))

    def compute_logits(
        self, objects: ObjectFeatures, pair_indices: Tensor
    ) -> tuple[Tensor | None, Tensor]:
        """Compute the training logits. The prior is that of the target labels."""
        state = self._encode_objects(objects, use_target_labels=True)
        return state.object_logits, state.score_pairs(pair_indices)["prior"]

    def prepare_inference(
        self, objects: ObjectFeatures, branch_names: Collection[str], intervention: Intervention
    ) -> InferenceState:
        """Label the boxes, and return a scorer that uses the prior of those labels."""
        return self._encode_objects(objects, use_target_labels=False)

    def _classify_objects(self, objects: ObjectFeatures, inputs: Tensor) -> Tensor:
        """Run the object graph on chunks of whole images, whose activations fit in memory."""
        image_indices = objects.grid.image_indices
        max_boxes = MAX_OBJECT_NODE_VALUES // self.object_graph.classifier.in_features
        if len(inputs) <= max_boxes:
            return self.object_graph(inputs, image_indices)
        chunk_indices = objects.graphs.box_offsets // max(1, max_boxes)
        box_counts = np.bincount(chunk_indices, objects.graphs.box_counts)
        sizes = [int(count) for count in box_counts if count]
        chunks = zip(inputs.split(sizes), image_indices.split(sizes), strict=True)
        return torch.cat(
            [checkpoint(self.object_graph, *chunk, use_reentrant=False) for chunk in chunks]
        )

    def _encode_objects(self, objects: ObjectFeatures, use_target_labels: bool) -> InferenceState:
        inputs = self.build_object_inputs(objects)
        logits, labels = None, objects.labels
        if objects.logits is not None:
            logits = self.add_detector_logits(objects, self._classify_objects(objects, inputs))
            if not use_target_labels:
                labels = decode_labels(objects, logits)
        box_inputs = self.pair_graph.box_input(inputs)

        def score_chunk(pair_indices: Tensor) -> Tensor:
            subject_rows, object_rows = pair_indices.T
            keys = labels[subject_rows] * self.class_count + labels[object_rows]
            return self.pair_graph(
                box_inputs.index_select(0, subject_rows),
                box_inputs.index_select(0, object_rows),
                self.source.compute_union_features(objects, pair_indices),
                self.shares[find_rows(self.label_pairs, keys)],
            )

        def score_pairs(pair_indices: Tensor) -> BranchLogits:
            chunk_size = MAX_PAIR_NODE_VALUES // self.head.in_features + 1
            chunks = [pair_indices] if self.training else pair_indices.split(chunk_size)
            return {"prior": torch.cat([score_chunk(chunk) for chunk in chunks])}

        return InferenceState(logits, score_pairs)
