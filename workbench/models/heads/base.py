"""The base classes of relation heads, and their output."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from workbench.common.settings import Settings
from workbench.data.graphs import SceneGraphs
from workbench.features import geometry
from workbench.features.base import ObjectFeatures
from workbench.models.base import RelationOutput
from workbench.models.label_decoding import compute_initial_probabilities, decode_foreground_labels


@dataclass(frozen=True, eq=False)
class HeadOutput:
    """The result of a `RelationHead`, for N boxes, P pairs, C classes and R predicates.

    Attributes:
        predicate_logits: (P, R), with the background in column 0.
        object_logits: (N, C) refined object logits, which are trained with cross-entropy. None
            keeps the extractor's logits. They are ignored where the labels are given.
        intermediates: The inputs of auxiliary losses, by name.
    """

    predicate_logits: Tensor
    object_logits: Tensor | None = None
    intermediates: dict[str, Tensor] = field(default_factory=dict)


class RelationHead(nn.Module):
    """The base class of heads that map object and union features to predicate logits.

    A subclass implements `forward`, and optionally `compute_losses` and `initialize_parameters`.
    Register it with `workbench.register_head`. A `FrequencyPrior` among its submodules is
    initialized from the training data.

    Args:
        settings: The run's settings.
        feature_width: The width of object features and of union features.
        class_count: C, including the background.
        predicate_count: R, including the background.

    Attributes:
        requires_union_features: If false, union features are not computed, which saves most of
            the time under `paper` features.
        box_geometry_width: The width of `compute_box_geometry`.
        pair_geometry_width: The width of `compute_pair_geometry`.
    """

    requires_union_features: bool = True
    box_geometry_width: ClassVar[int] = geometry.BOX_GEOMETRY_WIDTH
    pair_geometry_width: ClassVar[int] = geometry.RELATIVE_GEOMETRY_WIDTH

    def __init__(
        self, settings: Settings, feature_width: int, class_count: int, predicate_count: int
    ) -> None:
        super().__init__()
        self.settings = settings
        self.feature_width = feature_width
        self.class_count = class_count
        self.predicate_count = predicate_count

    def forward(
        self, objects: ObjectFeatures, pair_indices: Tensor, union_features: Tensor | None
    ) -> HeadOutput:
        """Score the sampled pairs of a training batch, or all pairs of an inference batch.

        Args:
            objects: The N boxes. Unless the task gives the labels, `objects.labels` are the
                targets in training, and the extractor's best classes in inference.
            pair_indices: (P, 2) subject and object rows. In inference, P can be 0.
            union_features: (P, feature_width); None if `requires_union_features` is false.
        """
        raise NotImplementedError

    def compute_losses(self, output: RelationOutput) -> dict[str, Tensor]:
        """Return the head's named scalar loss terms. The default has none.

        They are added to the predicate loss and to the cross-entropy of the object logits.

        Args:
            output: Has the head's `intermediates`, and the (P,) `predicate_targets`.
        """
        return {}

    def initialize_parameters(
        self, train: SceneGraphs, class_vectors: Tensor | None, predicate_vectors: Tensor | None
    ) -> None:
        """Initialize the data-dependent parameters of a new head, with gradients disabled.

        Args:
            train: The training images.
            class_vectors: (C, embedding_width) word vectors; None if the run uses none.
            predicate_vectors: (R, embedding_width) word vectors; None if the run uses none.
        """

    def compute_label_probabilities(self, objects: ObjectFeatures) -> Tensor:
        """Return the (N, C) one-hot given labels, or else the softmax of the extractor's logits."""
        return compute_initial_probabilities(objects, self.class_count)

    def decode_labels(self, objects: ObjectFeatures, object_logits: Tensor | None = None) -> Tensor:
        """Return the (N,) given labels, or else the best foreground class of each box.

        In evaluation mode, the boxes of a Faster R-CNN are labeled by the later NMS.

        Args:
            objects: The N boxes.
            object_logits: (N, C) refined logits. None selects those of the extractor.
        """
        if objects.logits is None:
            return objects.labels
        logits = objects.logits if object_logits is None else object_logits
        return decode_foreground_labels(objects, logits, self.training)

    def compute_box_geometry(self, objects: ObjectFeatures) -> Tensor:
        """Return the (N, 9) size, center, corners and area of each box, as image fractions."""
        return geometry.compute_box_geometry(objects.boxes, objects.image_sizes)

    def compute_pair_geometry(self, objects: ObjectFeatures, pair_indices: Tensor) -> Tensor:
        """Return the (P, 39) offsets, size ratios and overlaps of (P, 2) box rows."""
        subject_boxes, object_boxes = objects.boxes[pair_indices.T]
        image_sizes = objects.image_sizes[pair_indices[:, 0]]
        return geometry.compute_relative_geometry(subject_boxes, object_boxes, image_sizes)


class EncodedObjects(NamedTuple):
    """The result of `PairwiseHead.encode_objects`.

    Attributes:
        object_logits: As in `HeadOutput`.
        states: The tensors that `score_pairs` reads, by name.
    """

    object_logits: Tensor | None
    states: Mapping[str, Tensor]


class PairwiseHead(RelationHead):
    """A head in which the logits of a pair do not depend on the other pairs.

    A subclass implements `encode_objects` and `score_pairs` instead of `forward`. Inference then
    encodes the boxes once and scores the pairs in chunks, which bounds its memory.
    """

    def encode_objects(self, objects: ObjectFeatures) -> EncodedObjects:
        """Compute everything that the pairs of a batch share."""
        raise NotImplementedError

    def score_pairs(
        self,
        objects: ObjectFeatures,
        encoded: EncodedObjects,
        pair_indices: Tensor,
        union_features: Tensor | None,
    ) -> HeadOutput:
        """Score some pairs, given the result of `encode_objects`. See `RelationHead.forward`."""
        raise NotImplementedError

    def forward(
        self, objects: ObjectFeatures, pair_indices: Tensor, union_features: Tensor | None
    ) -> HeadOutput:
        """Run both stages."""
        encoded = self.encode_objects(objects)
        output = self.score_pairs(objects, encoded, pair_indices, union_features)
        return HeadOutput(output.predicate_logits, encoded.object_logits, output.intermediates)
