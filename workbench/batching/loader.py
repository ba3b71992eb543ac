"""The torch Dataset and DataLoader that produce batches for training and for inference."""

import math
import os
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from workbench.batching.batch import Batch, Preprocessor, collate_batch
from workbench.batching.samplers import (
    BatchRequest,
    ImageSampler,
    UniformImageSampler,
    count_training_steps,
    sample_training_steps,
)
from workbench.common.errors import WorkbenchError
from workbench.common.optimization_settings import OptimizationSettings
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.data.transforms import LabelFlip

T = TypeVar("T")
DECODER_THREADS = 8
MAX_WORKERS = 4
MIN_BATCHES_FOR_WORKERS = 16  # a shorter job does not amortize the workers' start-up time
# Maps image indices and those images' annotations to the input boxes of a training step.
ProposeBoxes = Callable[[Array | slice, SceneGraphs], SceneGraphs]


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return one pool per process: a forked process inherits a pool, but not its threads."""
    return ThreadPoolExecutor(DECODER_THREADS, "decoder")


def map_images[T](read_image: Callable[[SceneGraphs, int], T], graphs: SceneGraphs) -> list[T]:
    """Return `read_image(graphs, index)` for each image. Threads decode them in parallel."""
    return [*_get_thread_pool(os.getpid()).map(partial(read_image, graphs), range(len(graphs)))]


@dataclass(frozen=True, eq=False)
class BatchDataset(Dataset[Batch | BatchRequest]):
    """A Dataset whose items are whole batches, because `SceneGraphs` is a ragged container.

    Attributes:
        graphs: All images, with their annotations or input boxes.
        preprocessor: The host-side preprocessing of the model.
        task: The `task` of each batch.
        horizontal_flip: Relabels flipped images. Without it, no image is flipped.
        propose_boxes: Gives the input boxes, if they are not those of `graphs`.
    """

    graphs: SceneGraphs
    preprocessor: Preprocessor
    task: str
    horizontal_flip: LabelFlip | None = None
    propose_boxes: ProposeBoxes | None = None

    def __getitem__(self, request: BatchRequest) -> Batch | BatchRequest:
        """Load a batch. A worker process that fails returns `request`, for the main process.

        The main process then raises the WorkbenchError itself, without the worker's traceback in
        its message, or recomputes a damaged cache entry on its device.
        """
        try:
            return self.load_batch(request)
        except WorkbenchError:
            if get_worker_info() is None:
                raise
            return request

    def load_batch(self, request: BatchRequest) -> Batch:
        """Select, flip and preprocess the requested images, on the host."""
        targets = self.graphs[request.indices]
        is_flipped = None
        if self.horizontal_flip and request.flip_flags is not None:
            targets, is_flipped = self.horizontal_flip(targets, request.flip_flags)
        graphs = self.propose_boxes(request.indices, targets) if self.propose_boxes else targets
        return collate_batch(
            graphs, self.preprocessor, self.task, is_flipped, targets, request.seed
        )


def select_worker_count(
    preprocessor: Preprocessor, device: torch.device, batch_count: int, loader_workers: int | None
) -> int:
    """Return the number of worker processes: `loader_workers` or, if it is None, a default.

    By default, workers run only for a long job on CUDA, and only for a preprocessor whose
    `reads_files` attribute is true. They also require Linux, where they start by forking.
    """
    if loader_workers is not None:
        return loader_workers
    if sys.platform != "linux" or device.type != "cuda" or batch_count < MIN_BATCHES_FOR_WORKERS:
        return 0
    core_count = len(os.sched_getaffinity(0))
    return min(MAX_WORKERS, core_count - 1) if getattr(preprocessor, "reads_files", False) else 0


def build_data_loader(
    dataset: BatchDataset, requests: Iterable[BatchRequest], device: torch.device, worker_count: int
) -> DataLoader[Any]:
    """Build a DataLoader that leaves torch's global random state unchanged.

    Args:
        dataset: Loads each batch.
        requests: The sampler.
        device: The device that the batches are for. On CUDA, they are in pinned memory.
        worker_count: The number of worker processes; 0 loads in this process.
    """
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=requests,
        num_workers=worker_count,
        pin_memory=device.type == "cuda",
        # Other start methods import the user's script again, and so require a __main__ guard.
        multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,
        generator=torch.Generator(),
    )


def load_batches(
    dataset: BatchDataset, requests: Iterable[BatchRequest], device: torch.device, worker_count: int
) -> Generator[Batch, None, None]:
    """Yield the host batches of `build_data_loader`. Closing the generator stops its workers."""
    for item in build_data_loader(dataset, requests, device, worker_count):
        yield dataset.load_batch(item) if isinstance(item, BatchRequest) else item


def load_windows(
    dataset: BatchDataset,
    windows: Sequence[slice],
    device: torch.device,
    loader_workers: int | None = None,
) -> Generator[Batch, None, None]:
    """Yield a host inference batch for each window of consecutive images."""
    worker_count = select_worker_count(dataset.preprocessor, device, len(windows), loader_workers)
    requests = map(BatchRequest, windows)
    return load_batches(dataset, requests, device, worker_count if len(windows) > 1 else 0)


class TrainingBatches:
    """This rank's batch of each training step.

    Args:
        graphs: The training images.
        horizontal_flip: Relabels flipped images.
        settings: Gives the batch size, the seed, the training length and whether to flip.
        preprocessor: The host-side preprocessing of the model.
        device: The device that the batches are for.
        task: The `task` of each batch.
        image_sampler: Selects each epoch's images. None selects every image once.
        propose_boxes: Gives the input boxes, if they are not the annotated ones.
        loader_workers: The number of worker processes. None selects it automatically.

    Attributes:
        steps_per_epoch: The step count of one epoch.
        step_count: The step count of the whole training.
    """

    def __init__(
        self,
        graphs: SceneGraphs,
        horizontal_flip: LabelFlip,
        settings: OptimizationSettings,
        preprocessor: Preprocessor,
        device: torch.device,
        *,
        task: str = "sgdet",
        image_sampler: ImageSampler | None = None,
        propose_boxes: ProposeBoxes | None = None,
        loader_workers: int | None = None,
    ) -> None:
        self.graphs = graphs
        self.settings = settings
        self.device = device
        self.dataset = BatchDataset(graphs, preprocessor, task, horizontal_flip, propose_boxes)
        self.image_sampler = image_sampler or UniformImageSampler()
        self.steps_per_epoch = math.ceil(len(graphs) / settings.batch_size)
        self.step_count = count_training_steps(settings, len(graphs))
        self.worker_count = select_worker_count(
            preprocessor, device, self.step_count, loader_workers
        )

    def __call__(
        self, first_step: int, stop_step: int | None = None
    ) -> Generator[Batch, None, None]:
        """Yield the host batches from `first_step` until `stop_step`, by default `step_count`."""
        steps = range(first_step, self.step_count if stop_step is None else stop_step)
        requests = sample_training_steps(self.graphs, self.settings, self.image_sampler, steps)
        return load_batches(self.dataset, requests, self.device, self.worker_count)
