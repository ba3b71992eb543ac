"""IMP+: Iterative Message Passing (Xu et al. 2017), as Zellers et al. 2018 reimplemented it."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from workbench.common import ragged
from workbench.common.devices import Float32Linear
from workbench.common.settings import Settings
from workbench.features.base import FeatureExtractor, ObjectFeatures
from workbench.models.base import BranchLogits, InferenceState
from workbench.models.interventions import Intervention
from workbench.models.message_passing import MessagePassingModel

ITERATION_COUNT = 3


class IterativeMessagePassing(MessagePassingModel):
    """GRUs that exchange gated messages between nodes (boxes) and edges (pairs)."""

    def __init__(
        self,
        settings: Settings,
        extractor: FeatureExtractor,
        class_count: int,
        predicate_count: int,
    ) -> None:
        super().__init__(settings, extractor, class_count, predicate_count)
        hidden_width = settings.hidden_width
        self.node_input = nn.Linear(self.input_width, hidden_width)
        self.edge_input = nn.Linear(extractor.feature_width, hidden_width)
        self.node_cell = nn.GRUCell(hidden_width, hidden_width)
        self.edge_cell = nn.GRUCell(hidden_width, hidden_width)
        # A gate is a node term plus an edge term. In order: subject, outgoing, object, incoming.
        self.node_gates = nn.Linear(hidden_width, 4, bias=False)
        self.edge_gates = nn.Linear(hidden_width, 4)
        self.classifier = Float32Linear(hidden_width, class_count)
        self.head = Float32Linear(hidden_width, predicate_count)

    def compute_messages(
        self, node_states: Tensor, edge_states: Tensor, pair_indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute the messages of one iteration, with H hidden units.

        Args:
            node_states: (N, H).
            edge_states: (P, H).
            pair_indices: (P, 2) subject and object rows.

        Returns:
            The (N, H) messages to the nodes, and the (P, H) messages to the edges.
        """
        subject_rows, object_rows = pair_indices.T
        node_terms = self.node_gates(node_states)
        subject_terms = node_terms[:, :2].index_select(0, subject_rows)
        object_terms = node_terms[:, 2:].index_select(0, object_rows)
        gates = torch.cat([subject_terms, object_terms], 1) + self.edge_gates(edge_states)
        subject_gate, outgoing_gate, object_gate, incoming_gate = gates.sigmoid().split(1, 1)

        outgoing = outgoing_gate * edge_states
        incoming = incoming_gate * edge_states
        node_messages = outgoing.new_zeros(node_states.shape).index_add(0, subject_rows, outgoing)
        node_messages = node_messages.index_add(0, object_rows, incoming)
        from_subjects = subject_gate * node_states.index_select(0, subject_rows)
        from_objects = object_gate * node_states.index_select(0, object_rows)
        return node_messages, from_subjects + from_objects

    def compute_logits(
        self, objects: ObjectFeatures, pair_indices: Tensor
    ) -> tuple[Tensor | None, Tensor]:
        """Pass messages among the boxes and the given pairs, and classify both."""
        chunks: Sequence[Tensor] = [pair_indices]
        if not self.training:
            chunks = pair_indices.split(self.source.pairs_per_pass)
        edge_inputs = torch.cat(
            [
                self.edge_input(self.source.compute_union_features(objects, chunk))
                for chunk in chunks
            ]
        )
        node_states = self.node_cell(self.node_input(self.build_object_inputs(objects)))
        edge_states = self.edge_cell(edge_inputs.relu())
        for _ in range(ITERATION_COUNT):
            node_messages, edge_messages = self.compute_messages(
                node_states, edge_states, pair_indices
            )
            node_states = self.node_cell(node_messages, node_states)
            edge_states = self.edge_cell(edge_messages, edge_states)
        object_logits = None
        if objects.logits is not None:
            object_logits = self.add_detector_logits(objects, self.classifier(node_states))
        return object_logits, self.head(edge_states)

    def prepare_inference(
        self, objects: ObjectFeatures, branch_names: Collection[str], intervention: Intervention
    ) -> InferenceState:
        """Score all pairs at once, because each depends on all others. The scorer looks them up."""
        all_pairs = objects.upload_array(ragged.enumerate_ordered_pairs(objects.graphs.box_counts))
        object_logits, predicate_logits = self.compute_logits(objects, all_pairs)

        def compute_keys(pair_indices: Tensor) -> Tensor:
            return pair_indices[:, 0] * len(objects.boxes) + pair_indices[:, 1]

        def score_pairs(pair_indices: Tensor) -> BranchLogits:
            rows = torch.searchsorted(compute_keys(all_pairs), compute_keys(pair_indices))
            return {"prior": predicate_logits[rows]}

        return InferenceState(object_logits, score_pairs)
