"""VCTree (Tang et al. 2019), as SGB implements it: TreeLSTMs on a learned tree for each image."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from workbench.common.boxes import compute_intersection_areas, compute_iou
from workbench.common.devices import Float32Linear, autocast
from workbench.common.settings import Settings
from workbench.features.base import ObjectFeatures, PaddedGrid
from workbench.features.geometry import BOX_GEOMETRY_WIDTH, compute_box_geometry
from workbench.models.base import RelationOutput
from workbench.models.contexts.base import DECODER_DROPOUT, ObjectContext, RecurrentContextEncoder
from workbench.models.contexts.tree_lstm import (
    BiTreeLSTM,
    Forest,
    TreeLSTMCell,
    build_binary_forest,
    split_by_level,
)
from workbench.models.frequency_prior import FrequencyPrior
from workbench.models.label_decoding import select_foreground_labels
from workbench.models.sampling import find_related_pairs

NODE_PART_WIDTH = 128  # of each of the four parts of a node's features
OVERLAP_WIDTH = 6
AREA_UNIT = 1024**2  # in square pixels


def compute_overlap_features(objects: ObjectFeatures) -> Tensor:
    """Describe how each box overlaps the boxes of its image, itself included.

    Returns:
        (N, 6): the number of boxes that it intersects, the total intersection area, the total IoU,
        the means of those two, and its own area. Areas are in multiples of `AREA_UNIT`.
    """
    grid, boxes = objects.grid, objects.boxes
    image_boxes = grid.pad(boxes)[grid.image_indices]
    mask = grid.pad(torch.ones_like(boxes[:, 0]))[grid.image_indices]
    intersections = compute_intersection_areas(boxes[:, None], image_boxes) * mask / AREA_UNIT
    counts = (intersections > 0).sum(1).clamp(min=1)
    total_areas = intersections.sum(1)
    total_ious = (compute_iou(boxes[:, None], image_boxes) * mask).sum(1)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1) / AREA_UNIT  # SGB adds no pixel to these sides
    columns = [counts, total_areas, total_ious, total_areas / counts, total_ious / counts, areas]
    return torch.stack(columns, 1)


def _build_node_part(input_width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_width, NODE_PART_WIDTH), nn.BatchNorm1d(NODE_PART_WIDTH), nn.ReLU()
    )


class TreeEdgeScorer(nn.Module):
    """Scores each box as the child of each other box of its image.

    It runs in float32, because near-ties decide the tree.

    Attributes:
        prior: (1, C * C) the flattened bilinear form of the two boxes' label probabilities.
    """

    def __init__(
        self, feature_width: int, embedding_width: int, hidden_width: int, class_count: int
    ) -> None:
        super().__init__()
        self.appearance = nn.Linear(feature_width, NODE_PART_WIDTH)
        self.label = nn.Linear(embedding_width, NODE_PART_WIDTH)
        self.box = _build_node_part(BOX_GEOMETRY_WIDTH)
        self.overlap = _build_node_part(OVERLAP_WIDTH)
        self.node = nn.Linear(4 * NODE_PART_WIDTH, hidden_width)
        self.as_child = nn.Linear(hidden_width, hidden_width)
        self.as_parent = nn.Linear(hidden_width, hidden_width)
        self.gate = nn.Linear(3 * hidden_width + 1, 1)
        self.prior = nn.Parameter(torch.zeros(1, class_count**2))

    def forward(
        self, objects: ObjectFeatures, label_probabilities: Tensor, embedding: Tensor
    ) -> Tensor:
        """Compute the (B, S, S) edge logits, indexed by image, parent slot and child slot.

        Args:
            objects: The feature extractor's output.
            label_probabilities: (N, C).
            embedding: (C, embedding_width) label embedding, which receives no gradient.
        """
        with autocast(torch.float32, label_probabilities.device):
            return self._score_edges(objects, label_probabilities, embedding)

    def _score_edges(
        self, objects: ObjectFeatures, label_probabilities: Tensor, embedding: Tensor
    ) -> Tensor:
        parts = [
            self.appearance(objects.features.detach().float()),
            self.label(label_probabilities @ embedding.detach()),
            self.box(compute_box_geometry(objects.boxes, objects.image_sizes)),
            self.overlap(compute_overlap_features(objects)),
        ]
        nodes = objects.grid.pad(self.node(torch.cat(parts, 1)).relu())
        children = self.as_child(nodes).relu()
        parents = self.as_parent(nodes).relu()
        probabilities = objects.grid.pad(label_probabilities)
        prior = probabilities @ self.prior.view(probabilities.shape[2], -1) @ probabilities.mT
        # `gate` on [child * parent; child; parent; prior], without that tensor for each pair.
        weights = self.gate.weight[0].split(children.shape[2])
        product_weight, child_weight, parent_weight, prior_weight = weights
        gate = (parents * product_weight + child_weight) @ children.mT
        gate = gate + (parents @ parent_weight)[..., None]
        return (gate + prior_weight * prior + self.gate.bias).sigmoid() * prior


def compute_tree_loss(logits: Tensor, related_pairs: Tensor, grid: PaddedGrid) -> Tensor:
    """Return SGB's binary cross-entropy of the edge logits, as the mean of per-image means.

    Args:
        logits: (B, S, S) edge logits.
        related_pairs: (P, 2) rows of the related boxes. Both directions are positive targets.
        grid: The slot of each row.
    """
    targets = torch.zeros_like(logits)
    targets[grid.image_indices[related_pairs[:, 0]], *grid.slot_indices[related_pairs.T]] = 1
    mask = grid.pad(logits.new_ones(len(grid.image_indices)))
    box_weights = mask / mask.sum(1, keepdim=True).clamp(min=1)
    weights = box_weights[:, :, None] * box_weights[:, None] / len(logits)
    symmetric_targets = targets.maximum(targets.mT)
    return F.binary_cross_entropy_with_logits(logits, symmetric_targets, weights, reduction="sum")


class TreeDecoder(nn.Module):
    """A top-down TreeLSTM that labels each box, given the label of its parent."""

    def __init__(
        self, input_width: int, embedding_width: int, hidden_width: int, class_count: int
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(class_count + 1, embedding_width)  # row 0: the start symbol
        self.cell = TreeLSTMCell(input_width + embedding_width, hidden_width, neighbor_count=1)
        self.classifier = Float32Linear(hidden_width, class_count)

    def forward(
        self, inputs: Tensor, logit_offsets: Tensor, forest: Forest, objects: ObjectFeatures
    ) -> tuple[Tensor, Tensor]:
        """Decode the labels.

        Args:
            inputs: (N, input_width).
            logit_offsets: (N, C) terms that are added to the logits.
            forest: The trees.
            objects: The feature extractor's output.

        Returns:
            (N, C) logits and (N,) int64 foreground labels.
        """
        cell = self.cell
        states = cell.create_zero_states(inputs)
        ones = states.new_ones(len(objects.graphs), cell.hidden_width)
        dropout_masks = F.dropout(ones, DECODER_DROPOUT, self.training)  # one per image
        embedding_rows = objects.labels.new_zeros(len(states))
        level_inputs = split_by_level(inputs, forest.levels)
        for rows, node_inputs in zip(forest.levels, level_inputs, strict=True):
            parents = forest.parent[rows]
            cell_inputs = torch.cat([node_inputs, self.embedding(embedding_rows[parents])], 1)
            level_states = cell.compute_states(
                cell.from_input(cell_inputs),
                cell.direct(cell_inputs),
                [states.index_select(0, parents)],
            )
            outputs = level_states[:, 0] * dropout_masks[objects.grid.image_indices[rows]]
            states = states.index_copy(0, rows, torch.stack([outputs, level_states[:, 1]], 1))
            logits = self.classifier(outputs).detach() + logit_offsets[rows]
            if self.training:  # with Gumbel noise, the argmax is a sample from the softmax
                logits = logits - torch.empty_like(logits).exponential_().log()
            embedding_rows[rows] = select_foreground_labels(logits) + 1
        logits = self.classifier(states[:-1, 0]) + logit_offsets
        return logits, select_foreground_labels(logits)


class VCTreeContext(RecurrentContextEncoder):
    """Bidirectional TreeLSTM encoders and a `TreeDecoder`, on each image's best spanning tree."""

    def __init__(self, settings: Settings, feature_width: int, class_count: int) -> None:
        super().__init__(settings, feature_width, class_count)
        embedding_width, hidden_width = settings.embedding_width, settings.hidden_width
        self.scorer = TreeEdgeScorer(feature_width, embedding_width, hidden_width, class_count)
        self.object_encoder = BiTreeLSTM(self.input_width, hidden_width)
        self.decoder = TreeDecoder(self.decoder_width, embedding_width, hidden_width, class_count)
        self.edge_encoder = BiTreeLSTM(self.edge_width, hidden_width)
        self.match_detections = settings.task == "sgdet"

    @torch.no_grad()
    def initialize_parameters(self, prior: FrequencyPrior, word_vectors: Tensor | None) -> None:
        """Also initialize the scorer's prior, from the frequency prior's sums over predicates."""
        super().initialize_parameters(prior, word_vectors)
        totals = prior.sum_predicates()
        self.scorer.prior.copy_((totals + totals.T).flatten())

    def build_structure(self, objects: ObjectFeatures) -> Forest:
        """Score the edges, and build the tree of each image."""
        label_probabilities = self.compute_input_probabilities(objects)
        logits = self.scorer(objects, label_probabilities, self.input_embedding.weight)
        return build_binary_forest(logits, objects.graphs.box_counts)

    def get_loss_inputs(self, context: ObjectContext) -> dict[str, Tensor]:
        """Return the (B, S, S) edge logits."""
        return {"tree_logits": context.structure.logits}

    def compute_losses(self, output: RelationOutput) -> dict[str, Tensor]:
        """Return the loss "tree", which trains the edge scorer."""
        objects, logits = output.objects, output.intermediates["tree_logits"]
        assert output.targets is not None, "the forward pass sampled no training pairs"
        pairs = find_related_pairs(objects.graphs, output.targets, self.match_detections)
        return {"tree": compute_tree_loss(logits, objects.upload_array(pairs), objects.grid)}
