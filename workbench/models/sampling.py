"""Pair samplers, which select the related and background pairs of a training step."""

import numpy as np

from workbench.common import ragged
from workbench.common.errors import WorkbenchError
from workbench.common.ragged import Array
from workbench.common.registry import Registry, UserComponent
from workbench.common.settings import Settings
from workbench.data.graphs import SceneGraphs
from workbench.detection.assignment import find_overlaps

MAX_PAIRS = 1024  # per image
MAX_RELATED_PAIRS = 256  # per image
MAX_MATCHES_PER_RELATION = 4  # pairs of detections that are sampled for one annotated relation


def drop_self_relations(graphs: SceneGraphs) -> Array:
    """Return the (M, 3) relations between two different boxes. No model can learn the others."""
    relations = graphs.relations
    return relations[relations[:, 0] != relations[:, 1]]


def compute_background_limits(related_counts: Array, max_pairs: int) -> Array:
    """Return each image's maximum background pair count, given its (B,) related pair count.

    Background pairs fill a sample up to `max_pairs`, and may always be half of the sample.
    """
    return np.maximum(max_pairs - related_counts, related_counts)


class PairSampler:
    """The base class of pair samplers, which select the pairs that one training step scores.

    Args:
        settings: The run's settings.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def sample_pairs(
        self, proposals: SceneGraphs, targets: SceneGraphs, rng: np.random.Generator
    ) -> Array:
        """Sample the training pairs of a batch. The base class returns the default sample.

        Args:
            proposals: The model's input boxes: the annotated ones, or detections with the labels
                that were assigned to them.
            targets: The annotations of the same images.
            rng: The only source of randomness.

        Returns:
            (P, 3) int64 subject row and object row of `proposals`, and predicate (0: background).
        """
        settings = self.settings
        sampler = RandomPairSampler(
            settings.task == "sgdet", settings.max_pairs, settings.multi_label
        )
        return sampler.sample_pairs(proposals, targets, rng)


PAIR_SAMPLERS = Registry[type[PairSampler]]("pair_sampler", adapt=UserComponent.bind_implementation)


class RegisteredPairSampler(PairSampler):
    """The sampler that the setting `pair_sampler` names, with a validated result."""

    def __init__(self, settings: Settings, name: str, predicate_count: int) -> None:
        super().__init__(settings)
        self.subject = f"The pair sampler {name!r}"
        self.predicate_count = predicate_count
        self._sample_pairs = PAIR_SAMPLERS.build_entry(
            settings.qualify_name("pair_sampler", name),
            settings.hyperparameters,
            settings,
            method_name="sample_pairs",
        )

    def sample_pairs(
        self, proposals: SceneGraphs, targets: SceneGraphs, rng: np.random.Generator
    ) -> Array:
        """Implement `PairSampler`."""
        samples = np.asarray(self._sample_pairs(proposals, targets, rng))
        if not samples.size and samples.ndim:
            return np.zeros((0, 3), np.int64)
        if samples.shape[1:] != (3,) or samples.dtype.kind not in "iu":
            raise WorkbenchError(
                f"{self.subject} must return integers of the shape (pairs, 3); got "
                f"{samples.dtype} of the shape {samples.shape}."
            )
        box_count = len(proposals.boxes)
        if ((samples < 0) | (samples >= (box_count, box_count, self.predicate_count))).any():
            raise WorkbenchError(
                f"{self.subject} must return box rows below {box_count} and predicates below "
                f"{self.predicate_count}, none of them negative."
            )
        subject_images, object_images = proposals.box_image_indices[samples[:, :2].T]
        if ((subject_images != object_images) | (samples[:, 0] == samples[:, 1])).any():
            raise WorkbenchError(f"{self.subject} must pair two different boxes of one image.")
        return np.array(samples, np.int64, order="C")


class RandomPairSampler(PairSampler):
    """SGB's sampler: the related pairs, and random background pairs up to a limit per image.

    Args:
        match_detections: Whether the proposals are detections, to be matched to the annotations.
        max_pairs: The pair count of an image, to which background pairs fill its sample.
        multi_label: Whether a pair with several predicates is sampled once with each. Otherwise
            it gets one of them, drawn again at each step.
    """

    def __init__(
        self, match_detections: bool, max_pairs: int = MAX_PAIRS, multi_label: bool = False
    ) -> None:
        self.multi_label = multi_label
        self.match_detections = match_detections
        self.max_pairs = max_pairs

    def sample_pairs(
        self, proposals: SceneGraphs, targets: SceneGraphs, rng: np.random.Generator
    ) -> Array:
        """Implement `PairSampler`. The related pairs precede the background pairs."""
        if self.multi_label:
            related = ragged.find_unique_rows(drop_self_relations(targets))
        else:
            shuffled = rng.permutation(drop_self_relations(targets))
            _, first_rows = np.unique(ragged.compute_pair_keys(shuffled), return_index=True)
            related = shuffled[first_rows]
        sampled = related
        if self.match_detections:
            related, relation_indices, weights = _match_relations(proposals, targets, related)
            # The largest values of weight / Exp(1) are a weighted draw without replacement.
            sort_keys = weights / rng.exponential(size=len(related))
            rows = ragged.select_top_per_group(
                relation_indices, sort_keys, MAX_MATCHES_PER_RELATION
            )
            sampled = related[rows]
        sampled = _subsample_per_image(proposals, sampled, MAX_RELATED_PAIRS, rng)

        background = ragged.enumerate_ordered_pairs(proposals.box_counts)
        is_foreground_box = proposals.labels[background] > 0
        background = background[is_foreground_box.all(1)]
        related_keys = ragged.compute_pair_keys(related)
        is_related = np.isin(ragged.compute_pair_keys(background), related_keys)
        limits = compute_background_limits(proposals.count_pairs(sampled), self.max_pairs)
        background = _subsample_per_image(proposals, background[~is_related], limits, rng)
        background_samples = np.pad(background, ((0, 0), (0, 1)))
        return np.concatenate([sampled, background_samples])


def _subsample_per_image(
    proposals: SceneGraphs, pairs: Array, limits: Array | int, rng: np.random.Generator
) -> Array:
    """Return a uniform sample of the rows of `pairs`, with at most `limits` per image."""
    image_indices = proposals.box_image_indices[pairs[:, 0]]
    sort_keys = rng.random(len(image_indices))
    return pairs[ragged.select_top_per_group(image_indices, sort_keys, limits)]


def find_related_pairs(
    proposals: SceneGraphs, targets: SceneGraphs, match_detections: bool
) -> Array:
    """Return the (P, 2) rows of all related pairs of `proposals`, perhaps with repetitions.

    Args:
        proposals: See `PairSampler.sample_pairs`.
        targets: The annotations of the same images.
        match_detections: Whether the proposals are detections, to be matched to the annotations.
    """
    relations = drop_self_relations(targets)
    if match_detections:
        relations = _match_relations(proposals, targets, relations)[0]
    return relations[:, :2]


def _match_relations(
    proposals: SceneGraphs, targets: SceneGraphs, relations: Array
) -> tuple[Array, Array, Array]:
    """Find the pairs of detections that match both boxes of a relation in label and IoU.

    Returns:
        (M, 3) subject row, object row and predicate; (M,) the index into `relations` of each; and
        (M,) the product of its two IoUs.
    """
    rows, target_rows, ious = find_overlaps(proposals, targets)
    is_match = (proposals.labels[rows] == targets.labels[target_rows]) & (ious > 0.5)
    rows, target_rows, ious = rows[is_match], target_rows[is_match], ious[is_match]
    # `subjects` and `objects` index the box matches.
    relation_indices, subjects = ragged.match_equal_keys(relations[:, 0], target_rows)
    joined, objects = ragged.match_equal_keys(relations[relation_indices, 1], target_rows)
    relation_indices, subjects = relation_indices[joined], subjects[joined]
    is_distinct = rows[subjects] != rows[objects]
    relation_indices = relation_indices[is_distinct]
    subjects, objects = subjects[is_distinct], objects[is_distinct]
    matches = np.column_stack([rows[subjects], rows[objects], relations[relation_indices, 2]])
    return matches, relation_indices, ious[subjects] * ious[objects]


def count_training_examples(
    train: SceneGraphs, predicate_count: int, max_pairs: int = MAX_PAIRS
) -> Array:
    """Count the training examples of each predicate.

    Args:
        train: The training images.
        predicate_count: R, including the background.
        max_pairs: See `RandomPairSampler`.

    Returns:
        (R,) int64 relation counts. Entry 0 counts the background pairs that one epoch samples.
    """
    relations = drop_self_relations(train)
    counts = np.bincount(relations[:, 2], minlength=predicate_count)
    related_counts = train.count_pairs(ragged.find_unique_rows(relations[:, :2]))
    unrelated_counts = train.box_counts * (train.box_counts - 1) - related_counts
    limits = compute_background_limits(related_counts.clip(max=MAX_RELATED_PAIRS), max_pairs)
    counts[0] = np.minimum(unrelated_counts, limits).sum()
    return counts
