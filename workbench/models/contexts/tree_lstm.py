"""VCTree's spanning trees, and TreeLSTMs that process one level of all trees at a time."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from workbench.common import ragged
from workbench.common.ragged import Array
from workbench.common.transfers import copy_to_device
from workbench.models.contexts.base import compute_highway_output, initialize_orthogonal


class Forest(NamedTuple):
    """One binary tree per image, over the N boxes of a batch. The row N means "no node".

    Attributes:
        parent: (N,) row of each node's parent in the binary tree.
        left: (N,) row of its first child in the spanning tree.
        right: (N,) row of its next sibling in the spanning tree.
        levels: The rows at each depth, roots first.
        logits: (B, S, S) edge logits from which the trees were built, for S slots per image.
    """

    parent: Tensor
    left: Tensor
    right: Tensor
    levels: list[Tensor]
    logits: Tensor


def build_spanning_trees(scores: Array, box_counts: Array) -> tuple[Array, Array]:
    """Build each image's maximum spanning tree with Prim's algorithm.

    The root is the node with the largest total score. Ties go to the parent that was attached
    first, and then to the lowest child. SGB checkpoints depend on this order, which SciPy's
    `minimum_spanning_tree` does not give.

    Args:
        scores: (B, S, S) nonnegative edge scores, indexed by image, parent slot and child slot.
        box_counts: (B,) the number of slots of each image that hold a box.

    Returns:
        The (B, S) slots in their order of attachment, and the (B, S) slot of the parent of each.
    """
    image_count, slot_count = scores.shape[:2]
    images = np.arange(image_count)
    is_unattached = np.arange(slot_count) < box_counts[:, None]
    nodes = np.zeros((image_count, slot_count), np.int64)
    parents = np.zeros_like(nodes)
    masked_scores = scores * is_unattached[:, None]
    root_scores = np.where(is_unattached, masked_scores.sum(2), -1)
    nodes[:, 0] = root_scores.argmax(1)
    attached_scores = np.empty_like(scores)  # row t: the scores of the node attached at step t
    for step in range(1, slot_count):
        previous = nodes[:, step - 1]
        is_unattached[images, previous] = False
        attached_scores[:, step - 1] = scores[images, previous]
        candidates = np.where(is_unattached[:, None], attached_scores[:, :step], -1)
        best_edges = candidates.reshape(image_count, -1).argmax(1)
        parents[:, step] = nodes[images, best_edges // slot_count]
        nodes[:, step] = best_edges % slot_count
    return nodes, parents


def build_binary_forest(logits: Tensor, box_counts: Array) -> Forest:
    """Build the spanning trees of the sigmoids of `logits`, in left-child, right-sibling form.

    The trees are built on the host, so this function synchronizes once.

    Args:
        logits: (B, S, S) edge logits, indexed by image, parent slot and child slot.
        box_counts: (B,) the box count of each image.
    """
    scores = logits.detach().sigmoid().nan_to_num().cpu().numpy()
    node_slots, parent_slots = build_spanning_trees(scores, box_counts)
    offsets = ragged.compute_offsets(box_counts)[:, None]
    node_rows: Array = node_slots + offsets
    parent_rows: Array = parent_slots + offsets
    no_node = box_count = int(box_counts.sum())
    binary_parents, left, right, last_children = np.full((4, box_count), no_node)
    depths = np.zeros(box_count, np.int64)
    for step in range(1, node_rows.shape[1]):
        is_active = step < box_counts
        nodes = node_rows[is_active, step]
        parents = parent_rows[is_active, step]
        siblings = last_children[parents]
        is_first_child = siblings == no_node
        new_parents = np.where(is_first_child, parents, siblings)
        binary_parents[nodes] = new_parents
        left[parents[is_first_child]] = nodes[is_first_child]
        right[siblings[~is_first_child]] = nodes[~is_first_child]
        last_children[parents] = nodes
        depths[nodes] = depths[new_parents] + 1
    order = depths.argsort(kind="stable")
    links = copy_to_device(np.stack([binary_parents, left, right, order]), logits.device)
    level_sizes = np.bincount(depths).tolist()
    return Forest(links[0], links[1], links[2], list(links[3].split(level_sizes)), logits)


def split_by_level(values: Tensor, levels: list[Tensor]) -> tuple[Tensor, ...]:
    """Return the rows of (N, ...) `values` for each entry of `levels`, with one gather."""
    if not levels:
        return ()
    return values.index_select(0, torch.cat(levels)).split([len(rows) for rows in levels])


class TreeLSTMCell(nn.Module):
    """A highway LSTM cell whose previous states are those of a node's neighbors.

    A state has the shape (2, hidden_width): the output, and then the cell state.

    Args:
        input_width: The width of a node's input.
        hidden_width: The width of its output.
        neighbor_count: 1 for the parent, or 2 for the children.
    """

    def __init__(self, input_width: int, hidden_width: int, neighbor_count: int) -> None:
        super().__init__()
        self.hidden_width = hidden_width
        gate_width = (4 + neighbor_count) * hidden_width
        self.direct = nn.Linear(input_width, hidden_width)
        self.from_input = nn.Linear(input_width, gate_width)
        self.from_neighbours = nn.ModuleList(
            nn.Linear(hidden_width, gate_width) for _ in range(neighbor_count)
        )
        initialize_orthogonal(self.from_input, hidden_width, forget=slice(2, 2 + neighbor_count))
        for layer in self.direct, *self.from_neighbours:
            initialize_orthogonal(layer, hidden_width)

    def create_zero_states(self, inputs: Tensor) -> Tensor:
        """Return (N + 1, 2, hidden_width) float32 zeros. The last row is for "no node"."""
        return inputs.new_zeros(len(inputs) + 1, 2, self.hidden_width, dtype=torch.float32)

    def compute_states(
        self, gates: Tensor, direct: Tensor, neighbor_states: list[Tensor]
    ) -> Tensor:
        """Compute the (M, 2, hidden_width) states of M nodes.

        Args:
            gates: The output of `from_input` for the nodes.
            direct: The output of the layer `direct` for the nodes.
            neighbor_states: The (M, 2, hidden_width) states of each neighbor.
        """
        for layer, state in zip(self.from_neighbours, neighbor_states, strict=True):
            gates = gates + layer(state[:, 0])
        input_gate, output_gate, *forget_gates, candidate, highway_gate = gates.split(
            self.hidden_width, dim=1
        )
        retained = sum(
            forget_gate.sigmoid() * state[:, 1]
            for forget_gate, state in zip(forget_gates, neighbor_states, strict=True)
        )
        cell = input_gate.sigmoid() * candidate.tanh() + retained
        output = compute_highway_output(cell, direct, output_gate.sigmoid(), highway_gate.sigmoid())
        return torch.stack([output, cell], 1)

    def forward(self, inputs: Tensor, levels: list[Tensor], links: list[Tensor]) -> Tensor:
        """Compute the (N, hidden_width) outputs of all nodes.

        Args:
            inputs: (N, input_width).
            levels: The rows of each level, in processing order.
            links: For each neighbor, its (N,) row.
        """
        states = self.create_zero_states(inputs)
        level_gates = split_by_level(self.from_input(inputs), levels)
        level_directs = split_by_level(self.direct(inputs), levels)
        for rows, gates, direct in zip(levels, level_gates, level_directs, strict=True):
            neighbor_states = [states.index_select(0, link[rows]) for link in links]
            states = states.index_copy(0, rows, self.compute_states(gates, direct, neighbor_states))
        return states[:-1, 0]


class BiTreeLSTM(nn.Module):
    """A bottom-up and a top-down TreeLSTM, each with half of `hidden_width`."""

    def __init__(self, input_width: int, hidden_width: int) -> None:
        super().__init__()
        self.upward = TreeLSTMCell(input_width, hidden_width // 2, neighbor_count=2)
        self.downward = TreeLSTMCell(input_width, hidden_width // 2, neighbor_count=1)

    def forward(self, inputs: Tensor, forest: Forest) -> Tensor:
        """Map (N, input_width) inputs to the (N, hidden_width) outputs of both directions."""
        upward = self.upward(inputs, forest.levels[::-1], [forest.left, forest.right])
        downward = self.downward(inputs, forest.levels, [forest.parent])
        return torch.cat([upward, downward], 1)
