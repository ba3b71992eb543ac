"""The bilinear attention graph encoder (Tang et al., supplement B.2) and its triplet loss.

The graphs of a batch are concatenated, so nothing is padded and the dense attention map is never
built. B is the graph count, N the entity count, E the relation count and D the width.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import Vocabulary
from workbench.retrieval.settings import RetrievalSettings

ROUND_COUNT = 2
INFERENCE_BATCH_SIZE = 256


class GraphEmbedding(nn.Module):
    """The entity and relation embeddings of one vocabulary (Eq. 16 and 17)."""

    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        super().__init__()
        self.entity = nn.Embedding(len(vocabulary.classes), width)
        self.subject = nn.Embedding(len(vocabulary.classes), width)
        self.object = nn.Embedding(len(vocabulary.classes), width)
        self.predicate = nn.Embedding(len(vocabulary.predicates), width)

    def forward(self, labels: Tensor, relations: Tensor) -> tuple[Tensor, Tensor]:
        """Embed the entities and the relations.

        Args:
            labels: (N,) int64 entity classes.
            relations: (E, 3) int64 subject row, object row and predicate.

        Returns:
            (N, D) entity features and (E, 3 x D) relation features.
        """
        subjects, objects = labels[relations[:, :2]].T
        parts = self.subject(subjects), self.predicate(relations[:, 2]), self.object(objects)
        return self.entity(labels), torch.cat(parts, 1)


def compute_attention(endpoints: Tensor, entity_count: int) -> Tensor:
    """Compute the nonzero entries of the normalized attention map (Eq. 18).

    Args:
        endpoints: (E, 2) subject and object row of each relation.
        entity_count: N.

    Returns:
        (E, 2) A_ij for both endpoints i of each relation j: 1 over the degree of entity i.
    """
    return 1 / torch.bincount(endpoints.flatten(), minlength=entity_count)[endpoints]


def sum_by_group(group_indices: Tensor, rows: Tensor, group_count: int) -> Tensor:
    """Sum the (n, D) `rows` by their (n,) `group_indices`, giving (group_count, D)."""
    return rows.new_zeros(group_count, rows.shape[1]).index_add(0, group_indices, rows)


def _build_projection(input_width: int, output_width: int, dropout: float) -> nn.Module:
    layer = weight_norm(nn.Linear(input_width, output_width), dim=-1)  # one gain for the matrix
    return nn.Sequential(nn.Dropout(dropout), layer)


class BilinearRound(nn.Module):
    """One round of bilinear attention: steps 4 to 10 of Table 5."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.entity = _build_projection(width, width, dropout)
        self.output = _build_projection(width, width, dropout)
        self.relation = _build_projection(3 * width, width, dropout)

    def forward(
        self,
        entities: Tensor,
        relations: Tensor,
        endpoints: Tensor,
        graph_indices: Tensor,
        graph_count: int,
    ) -> Tensor:
        """Add each graph's joint entity and relation feature to all of its entities.

        Args:
            entities: (N, D) features.
            relations: (E, 3 x D) features.
            endpoints: (E, 2) subject and object row of each relation.
            graph_indices: (N,) graph of each entity.
            graph_count: B.

        Returns:
            (N, D) updated entity features.
        """
        weights = compute_attention(endpoints, len(entities))[..., None]
        attended = (weights * functional.embedding(endpoints, self.entity(entities).relu())).sum(1)
        messages = attended * self.relation(relations).relu()
        joint = sum_by_group(graph_indices[endpoints[:, 0]], messages, graph_count)
        return entities + self.output(joint).index_select(0, graph_indices)


class GraphEncoder(nn.Module):
    """Encodes caption and image graphs, with separate embeddings and all other layers shared."""

    def __init__(
        self, text_vocabulary: Vocabulary, image_vocabulary: Vocabulary, settings: RetrievalSettings
    ) -> None:
        super().__init__()
        width = settings.width
        self.text = GraphEmbedding(text_vocabulary, width)
        self.image = GraphEmbedding(image_vocabulary, width)
        self.rounds = nn.ModuleList(
            BilinearRound(width, settings.dropout) for _ in range(ROUND_COUNT)
        )
        self.head = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2 * width), nn.ReLU()
        )

    @torch.no_grad()
    def initialize_as_overlap(
        self, class_words: Sequence[int], predicate_words: Sequence[int]
    ) -> None:
        """Initialize the weights so that similarity counts the objects that two graphs share.

        A thousand captions are too few to learn even that from random weights.

        Args:
            class_words: The text vocabulary's index for each image class, without the background.
            predicate_words: The same for each image predicate.
        """
        width = self.text.entity.embedding_dim
        for name, embedding in self.text.named_children():
            word_indices = torch.tensor(predicate_words if name == "predicate" else class_words)
            unique_indices = word_indices.unique()
            weight = embedding.get_parameter("weight")
            if name == "entity":  # one axis per class, reused if there are more classes than axes
                weight.mul_(0.01)[unique_indices, torch.arange(len(unique_indices)) % width] = 1
            else:
                weight.mul_(0.05)[unique_indices] *= 10
            self.image.get_parameter(f"{name}.weight")[1:] = weight[word_indices]
        for layer in self.rounds:
            # With a larger gain the relations dominate the objects; with a much smaller one they
            # are never learned.
            layer.get_parameter("output.1.parametrizations.weight.original0").mul_(0.3)
            layer.get_parameter("output.1.bias").zero_()
        for layer in self.head[::2]:
            layer.get_parameter("weight").mul_(0.1)[:width] = torch.eye(width)
            layer.get_parameter("bias").zero_()

    def forward(self, graphs: SceneGraphs, embedding: GraphEmbedding) -> Tensor:
        """Encode B graphs as (B, 2 x D). `embedding` is `self.text` or `self.image`."""
        device = embedding.entity.weight.device
        labels = torch.as_tensor(graphs.labels, device=device)
        triplets = torch.as_tensor(graphs.relations, device=device)
        graph_indices = torch.as_tensor(graphs.box_image_indices, device=device)
        entities, relations = embedding(labels, triplets)
        for layer in self.rounds:
            entities = layer(entities, relations, triplets[:, :2], graph_indices, len(graphs))
        return self.head(sum_by_group(graph_indices, entities, len(graphs)))

    @torch.no_grad()
    def encode_graphs(self, graphs: SceneGraphs, embedding: GraphEmbedding) -> Tensor:
        """Switch to evaluation mode, and run `forward` in batches over any number of graphs."""
        self.eval()
        batches = graphs.split_into_batches(INFERENCE_BATCH_SIZE)
        return torch.cat([self(batch, embedding) for batch in batches])

    def encode_unit_vectors(self, graphs: SceneGraphs, embedding: GraphEmbedding) -> Tensor:
        """Normalize the result of `encode_graphs`, so that dot products are cosine similarities.

        Images are ranked by cosine under either loss. The loss never compares two images for one
        caption, so under L1 the images with the smallest norms would rank first for every query.
        """
        return functional.normalize(self.encode_graphs(graphs, embedding))


def compute_distances(first: Tensor, second: Tensor, kind: str = "cosine") -> Tensor:
    """Compute the (n, m) distances between the rows of (n, D) `first` and (m, D) `second`.

    `kind` is "cosine" or "l1". L1 is a mean over the dimensions, as the paper's margin assumes.
    """
    if kind == "l1":
        return torch.cdist(first, second, p=1) / first.shape[1]
    return 1 - functional.normalize(first) @ functional.normalize(second).T


def compute_triplet_loss(distances: Tensor, margin: float, negatives: str) -> Tensor:
    """Compute the scalar triplet loss, with the images as anchors.

    Args:
        distances: (B, B) from images to captions, with the matching pairs on the diagonal.
        margin: The hinge's margin.
        negatives: "one" or "all" of the batch's other captions.
    """
    hinge = (margin + distances.diagonal()[:, None] - distances).relu()
    is_positive = torch.eye(len(distances), dtype=torch.bool, device=distances.device)
    # A batch is in random order, so the next caption is a uniform sample of the others.
    return hinge[is_positive.roll(1, 1) if negatives == "one" else ~is_positive].mean()
