"""The check that a training job fits in memory, before it allocates any."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from workbench.common.errors import WorkbenchError
from workbench.data.graphs import SceneGraphs
from workbench.models.base import RelationModel
from workbench.models.frequency_prior import LabelPairTable, select_label_pairs
from workbench.runs.storage.build import build_model
from workbench.runs.storage.metadata import RunMetadata

CGROUP_ROOT = Path("/sys/fs/cgroup")
PROCESS_CGROUPS = Path("/proc/self/cgroup")


def check_new_model_memory(metadata: RunMetadata, train: SceneGraphs, device: torch.device) -> None:
    """Apply `check_training_memory` to the model of `metadata`, built without storage."""
    if metadata.settings.has_registered_modules:
        return  # a registered module's constructor may need real tensors; it is checked once built
    with torch.device("meta"), torch.random.fork_rng([]):
        model = build_model(metadata, device)
    label_pairs = select_label_pairs(train, len(metadata.vocabulary.classes), len(model.trained))
    for module in model.modules():
        if isinstance(module, LabelPairTable):
            module.allocate_table(label_pairs)
    check_training_memory(model, train, device)


def check_training_memory(model: RelationModel, train: SceneGraphs, device: torch.device) -> None:
    """Raise a WorkbenchError if the training state and one batch's logits exceed the free memory.

    Args:
        model: The model to train. Tensors on the meta device count as not yet allocated.
        train: The training images.
        device: The device that the model trains on.
    """
    settings = model.settings
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    # The gradient and the optimizer's moments; the average, and the weights that it displaces.
    copy_count = 1 + (2 if settings.optimizer == "adamw" else 1) + (2 if settings.averaging else 0)
    sizes = {
        name: tensor.nbytes * (tensor.is_meta + copy_count * tensor.requires_grad)
        for name, tensor in tensors.items()
    }
    pair_counts = (train.box_counts * (train.box_counts - 1)).clip(max=settings.max_pairs)
    pair_count = int(pair_counts.mean() * min(settings.batch_size, len(train)))
    sizes["the predicate logits"] = 3 * pair_count * len(model.trained) * torch.float32.itemsize
    required_bytes, free_bytes = sum(sizes.values()), measure_free_memory(device)
    if required_bytes > free_bytes:
        largest = max(sizes, key=sizes.__getitem__)
        raise WorkbenchError(
            f"Training model={settings.model!r} requires about {required_bytes / 1e6:,.0f} MB of "
            f"{device.type} memory, and {free_bytes / 1e6:,.0f} MB are free. The largest "
            f"part is {sizes[largest] / 1e6:,.0f} MB for {largest}. Reduce the widths, batch_size, "
            "max_classes or max_predicates."
        )


def measure_free_memory(device: torch.device) -> int:
    """Return the bytes that this process can still allocate on `device`."""
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    free_bytes = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        usage = (process := psutil.Process()).memory_info()
        free_bytes += [limit - usage.rss for limit in _read_cgroup_limits()]
        for resource, used_bytes in (psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                free_bytes.append(limit - used_bytes)
    return max(0, min(free_bytes))


def _read_cgroup_limits() -> list[int]:
    """Return the cgroup v2 memory limits that a container or a Slurm job sets, in bytes."""
    limits = []
    with suppress(OSError):  # a kernel without cgroups
        group = Path(PROCESS_CGROUPS.read_text().rpartition("0::/")[2].strip())
        for directory in group, *group.parents:
            with suppress(OSError, ValueError):  # no memory controller, or "max"
                limits.append(int((CGROUP_ROOT / directory / "memory.max").read_text()))
    return limits
