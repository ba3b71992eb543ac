"""Samplers, which select the images of each training step and of each inference batch."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from workbench.common import distributed
from workbench.common.errors import WorkbenchError
from workbench.common.optimization_settings import OptimizationSettings
from workbench.common.ragged import Array
from workbench.common.registry import Registry, UserComponent
from workbench.common.settings import Settings
from workbench.data.graphs import SceneGraphs

MAX_PADDED_PAIRS = 100_000  # of an inference batch: its image count x its largest box count squared


@dataclass(frozen=True, eq=False)
class BatchRequest:
    """The index type of `BatchDataset`: it selects a whole batch.

    Attributes:
        indices: The B images.
        flip_flags: (B,) bool, the images to flip if their labels allow it. None flips no image.
        seed: The seed of torch's generators for the training step.
    """

    indices: Array | slice
    flip_flags: Array | None = None
    seed: int = 0


class ImageSampler:
    """The base class of image samplers, which select the training images of each epoch.

    Args:
        settings: The run's settings. A registered sampler always receives them.
    """

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings

    def sample_images(self, graphs: SceneGraphs, rng: np.random.Generator) -> Array:
        """Return the (len(graphs),) image indices of one epoch, using only `rng` for randomness."""
        raise NotImplementedError


IMAGE_SAMPLERS = Registry[type[ImageSampler]](
    "image_sampler", adapt=UserComponent.bind_implementation
)


class RegisteredImageSampler(ImageSampler):
    """The sampler that the setting `image_sampler` names, with a validated result."""

    def __init__(self, settings: Settings, name: str) -> None:
        super().__init__(settings)
        self.name = name
        self._sample_images = IMAGE_SAMPLERS.build_entry(
            settings.qualify_name("image_sampler", name),
            settings.hyperparameters,
            settings,
            method_name="sample_images",
        )

    def sample_images(self, graphs: SceneGraphs, rng: np.random.Generator) -> Array:
        """Implement `ImageSampler`."""
        indices = np.asarray(self._sample_images(graphs, rng))
        image_count = len(graphs)
        if indices.shape != (image_count,) or indices.dtype.kind not in "iu":
            actual = f"{indices.dtype} of the shape {indices.shape}"
        elif indices.min() < 0 or indices.max() >= image_count:
            actual = f"values from {indices.min()} to {indices.max()}"
        else:
            return indices
        raise WorkbenchError(
            f"The image sampler {self.name!r} must return {image_count} integers from 0 to "
            f"{image_count - 1}, which may repeat; got {actual}."
        )


class UniformImageSampler(ImageSampler):
    """Selects every image once, in random order."""

    def sample_images(self, graphs: SceneGraphs, rng: np.random.Generator) -> Array:
        """Return a permutation of the image indices."""
        return rng.permutation(len(graphs))


class InverseFrequencyImageSampler(ImageSampler):
    """Resample (Tang et al., 5.4): images with rare predicates are drawn more often."""

    def compute_probabilities(self, graphs: SceneGraphs) -> Array:
        """Return each image's probability, by the mean inverse frequency of its predicates."""
        predicates = graphs.relations[:, 2]
        inverse_counts = 1 / np.bincount(predicates)[predicates]
        totals = np.bincount(graphs.relation_image_indices, inverse_counts, len(graphs))
        weights = totals / graphs.relation_counts.clip(min=1)
        return weights / weights.sum()

    def sample_images(self, graphs: SceneGraphs, rng: np.random.Generator) -> Array:
        """Return len(graphs) image indices, drawn with replacement."""
        return rng.choice(len(graphs), len(graphs), p=self.compute_probabilities(graphs))


def count_training_steps(settings: OptimizationSettings, image_count: int) -> int:
    """Return the step count at which `steps` or `epochs` ends training, whichever is first."""
    epoch_limit = settings.epochs and settings.epochs * math.ceil(image_count / settings.batch_size)
    return min(filter(None, (settings.steps, epoch_limit)))


def sample_training_steps(
    graphs: SceneGraphs, settings: OptimizationSettings, image_sampler: ImageSampler, steps: range
) -> Iterator[BatchRequest]:
    """Yield this rank's shard of each step, which may be empty.

    A request depends only on the seed, the step and the rank, so that resumption is exact.

    Args:
        graphs: The training images.
        settings: Gives `batch_size`, `seed` and `mirror`.
        image_sampler: Selects the images of each epoch.
        steps: Consecutive step indices.
    """
    steps_per_epoch = math.ceil(len(graphs) / settings.batch_size)
    for step in steps:
        epoch, offset = divmod(step, steps_per_epoch)
        if offset == 0 or step == steps.start:
            epoch_rng = np.random.default_rng([settings.seed, 0, epoch])
            epoch_indices = image_sampler.sample_images(graphs, epoch_rng)
        indices = epoch_indices[offset::steps_per_epoch]
        rng = np.random.default_rng([settings.seed, 1, step])
        seed = int(rng.integers(1 << 62)) + distributed.get_rank()
        flip_flags = (rng.random(len(indices)) < 0.5) & settings.mirror
        yield BatchRequest(distributed.get_shard(indices), distributed.get_shard(flip_flags), seed)


def split_into_windows(
    box_counts: Array, max_images: int, max_padded_pairs: int = MAX_PADDED_PAIRS
) -> list[slice]:
    """Partition images into consecutive inference batches whose pairs fit in memory.

    Args:
        box_counts: The box count of each image.
        max_images: The maximum image count of a batch.
        max_padded_pairs: The maximum of a batch's image count times its largest box count
            squared. A single image may exceed it.
    """
    windows, start = [], 0
    while start < len(box_counts):
        max_box_counts = np.maximum.accumulate(box_counts[start : start + max_images])
        fits = np.arange(1, len(max_box_counts) + 1) * max_box_counts**2 <= max_padded_pairs
        stop = start + max(1, int(fits.sum()))
        windows.append(slice(start, stop))
        start = stop
    return windows


def group_equal_shapes(shapes: Iterable[Hashable], batch_size: int) -> Iterator[list[int]]:
    """Yield the indices of equal shapes, in lists of at most `batch_size`."""
    indices_by_shape = defaultdict(list)
    for index, shape in enumerate(shapes):
        indices_by_shape[shape].append(index)
    for indices in indices_by_shape.values():
        for start in range(0, len(indices), batch_size):
            yield indices[start : start + batch_size]
