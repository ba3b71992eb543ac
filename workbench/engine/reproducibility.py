"""Seeding and deterministic kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils import deterministic as determinism

from workbench.common.devices import select_device


def seed_generators(seed: int) -> None:
    """Seed torch's CPU and CUDA generators."""
    # Without CUDA, `torch.manual_seed` records a stack trace for each absent device type.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(seed)


@contextmanager
def use_seed(
    seed: int, deterministic: bool | None = None, device: torch.device | None = None
) -> Iterator[None]:
    """Seed torch within the block, and restore the caller's random state after it.

    Args:
        seed: The seed of every device's generator.
        deterministic: Whether to use deterministic kernels only. None means true on a CPU, where
            they cost nothing, and false on CUDA.
        device: The device that the block computes on. None is the default device.
    """
    device = select_device(device)
    if deterministic is None:
        deterministic = device.type == "cpu"
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    was_filling = determinism.fill_uninitialized_memory  # type: ignore[attr-defined]
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        torch.use_deterministic_algorithms(deterministic, warn_only=True)
        # Deterministic mode also fills every new tensor with NaN, which takes 10% of a step.
        determinism.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(was_deterministic, warn_only=was_warn_only)
            determinism.fill_uninitialized_memory = was_filling  # type: ignore[attr-defined]
