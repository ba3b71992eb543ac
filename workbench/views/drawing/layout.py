"""Node layout of a scene graph, in screen pixels from the top left.

Nodes are assigned to a fixed set of slots. This is a quadratic assignment problem, which is solved
approximately by pairwise swaps.
"""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from workbench.common.boxes import compute_box_centers
from workbench.common.ragged import Array

GRAPH_WIDTH = 580
HEADER_HEIGHT = 24  # for the title
FOOTER_HEIGHT = 26  # for the legend
SIDE_MARGIN = 52  # from the diagram's border to the center of a node on the ring
VERTICAL_MARGIN = 18  # the same, from the header and the footer
MAX_RING_NODES = 14  # up to this many nodes are on a ring, where no edge needs to cross a node
GRID_COLUMN_COUNT = 6
LABEL_ASPECT = 1.6, 1  # labels are wide, so neighbors need more horizontal than vertical distance

# (nodes, nodes) weights between nodes and (slots, slots) costs between their slots.
PairwiseTerm = tuple[Array, Array]


class Layout(NamedTuple):
    """The (nodes, 2) x and y of the nodes, and the size of the diagram."""

    positions: Array
    height: int
    width: int = GRAPH_WIDTH

    def resize(self, width: int, height: int) -> "Layout":
        """Return the same arrangement, stretched to fill a diagram of another size."""
        top_left = np.array([SIDE_MARGIN, HEADER_HEIGHT + VERTICAL_MARGIN])
        bottom_right = np.array([width - SIDE_MARGIN, height - FOOTER_HEIGHT - VERTICAL_MARGIN])
        lowest, highest = self.positions.min(0), self.positions.max(0)
        # Nodes that are nearly in one row or column stay so.
        extents = np.maximum(highest - lowest, SIDE_MARGIN)
        fractions = 0.5 + (self.positions - (lowest + highest) / 2) / extents
        return Layout(top_left + fractions * (bottom_right - top_left), height, width)


def compute_layout(boxes: Array, edge_weights: Array) -> Layout:
    """Position the nodes roughly as in the image, with space for the likely edges.

    Args:
        boxes: (N, 4) x1, y1, x2, y2 in image pixels.
        edge_weights: (N, N) from 0 to 1: how likely an edge is to be drawn under any decision.
    """
    node_count = len(boxes)
    slots, height = _create_slots(node_count)
    # Ranks, unlike coordinates, spread a cluster of boxes over the whole diagram.
    center_ranks = compute_box_centers(boxes).argsort(0).argsort(0)
    target_positions = (center_ranks + 0.5) / max(node_count, 1)
    adjacency = np.zeros((len(slots), len(slots)))  # dummy nodes without edges fill the other slots
    adjacency[:node_count, :node_count] = np.maximum(edge_weights, edge_weights.T)
    np.fill_diagonal(adjacency, 0)
    node_weights = adjacency.max(1)
    unary_costs = np.zeros_like(adjacency)
    unary_costs[:node_count] = cdist(target_positions, slots / (GRAPH_WIDTH, height), "sqeuclidean")
    unary_costs *= 0.05 + node_weights[:, None]
    distances = cdist(slots / LABEL_ASPECT, slots / LABEL_ASPECT)
    # An edge should be long enough for its label, and no longer.
    edge_length_costs = 6 * (1 - distances / 125).clip(0) ** 2 + (distances / 330) ** 2
    repulsion_costs = 3 * np.exp(-((distances / 60) ** 2))
    terms = [
        (adjacency, edge_length_costs),
        (np.outer(node_weights, node_weights), repulsion_costs),
    ]
    for weights, costs in terms:
        np.fill_diagonal(weights, 0)
        np.fill_diagonal(costs, 0)
    assignment = _assign_slots(unary_costs, terms)
    if node_count <= MAX_RING_NODES:
        assignment = _reduce_crossings(assignment, adjacency, unary_costs, terms)
    return Layout(slots[assignment[:node_count]], height)


def _create_slots(node_count: int) -> tuple[Array, int]:
    """Return at least `node_count` positions on a ring or a grid, and the diagram's height."""
    if node_count <= MAX_RING_NODES:
        height = 290 if node_count <= 9 else 330
        angles = np.linspace(0, 2 * np.pi, 400)
        circle = np.stack([np.cos(angles), np.sin(angles)], 1)
        inner_height = height - HEADER_HEIGHT - FOOTER_HEIGHT
        radii = GRAPH_WIDTH / 2 - SIDE_MARGIN, inner_height / 2 - VERTICAL_MARGIN
        superellipse = np.sign(circle) * np.abs(circle) ** 0.65 * radii
        segments = np.diff(superellipse / LABEL_ASPECT, axis=0)
        arc_lengths = np.linalg.norm(segments, axis=1).cumsum()
        slot_count = max(node_count, 6)
        slot_arc_lengths = arc_lengths[-1] * np.arange(slot_count) / slot_count
        point_indices = np.searchsorted(arc_lengths, slot_arc_lengths)
        center = np.array([GRAPH_WIDTH, height + HEADER_HEIGHT - FOOTER_HEIGHT]) / 2
        return superellipse[point_indices] + center, height
    row_count = max(8, math.ceil(node_count / GRID_COLUMN_COUNT))
    height = max(350, HEADER_HEIGHT + FOOTER_HEIGHT + 25 * row_count)
    x = np.linspace(50, GRAPH_WIDTH - 50, GRID_COLUMN_COUNT)
    y = np.linspace(HEADER_HEIGHT + 14, height - FOOTER_HEIGHT - 14, row_count)
    grid = np.meshgrid(x, y)
    return np.stack(grid, -1).reshape(-1, 2), height


def _assign_slots(unary_costs: Array, terms: list[PairwiseTerm]) -> Array:
    """Return each node's slot, by steepest descent over swaps from the best unary assignment."""
    assignment = linear_sum_assignment(unary_costs)[1]
    for _ in range(150):
        node_terms = [(weights, costs[assignment][:, assignment]) for weights, costs in terms]
        # [i, j] is the cost of node i in the slot of node j.
        move_costs = unary_costs[:, assignment] + sum(
            weights @ costs for weights, costs in node_terms
        )
        deltas = move_costs - move_costs.diagonal()[:, None]
        deltas = deltas + deltas.T + sum(2 * weights * costs for weights, costs in node_terms)
        first, second = np.unravel_index(deltas.argmin(), deltas.shape)
        if deltas[first, second] > -1e-6:
            break
        assignment[[first, second]] = assignment[[second, first]]
    return assignment


def _reduce_crossings(
    assignment: Array, adjacency: Array, unary_costs: Array, terms: list[PairwiseTerm]
) -> Array:
    """Continue the descent with a cost for crossings: ring edges cross if their ends alternate."""
    nodes = np.arange(len(assignment))
    endpoints = np.nonzero(np.triu(adjacency) > 0.2)
    edge_weights = adjacency[endpoints]
    # The first permutation is the identity, and each other one swaps two nodes.
    permutations = np.tile(nodes, (1 + math.comb(len(nodes), 2), 1))
    for permutation, pair in zip(permutations[1:], combinations(nodes, 2), strict=True):
        permutation[list(pair)] = pair[::-1]
    for _ in range(50):
        candidates = assignment[permutations]  # (permutations, nodes)
        endpoint_slots = [candidates[:, endpoint, None] for endpoint in endpoints]
        low, high = np.sort(endpoint_slots, axis=0)  # each (permutations, edges, 1)
        is_crossing = (low < low.mT) & (low.mT < high) & (high < high.mT)
        totals = unary_costs[nodes, candidates].sum(1) + is_crossing @ edge_weights @ edge_weights
        for weights, costs in terms:
            candidate_costs = costs[candidates[..., None], candidates[:, None]]
            totals += (weights * candidate_costs).sum((1, 2)) / 2
        if totals.min() > totals[0] - 1e-6:
            break
        assignment = candidates[totals.argmin()]
    return assignment
