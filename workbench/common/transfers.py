"""Copies between the host and a device that do not block the host."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from workbench.common.ragged import Array


def copy_to_device(values: Array | Tensor, device: torch.device) -> Tensor:
    """Copy an array to `device`, without waiting for the kernels that are queued there."""
    tensor = values if isinstance(values, Tensor) else torch.tensor(np.asarray(values))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def start_copy_to_host(**tensors: Any) -> Callable[[], dict[str, Any]]:
    """Queue a copy to the host of tensors of one device, which may be nested in containers.

    Returns:
        A function that waits for the copy, but not for kernels that were queued after it, and
        returns the host tensors under the same names.
    """
    device = tree_leaves(tensors)[0].device
    copies = tree_map(lambda x: x.detach().to(torch.device("cpu"), non_blocking=True), tensors)
    if device.type != "cuda":
        return lambda: copies
    event = torch.cuda.current_stream(device).record_event()

    def wait_for_copy() -> dict[str, Any]:
        event.synchronize()
        # The copies are in pinned memory, which must not grow with the results that a user keeps.
        return tree_map(lambda x: torch.from_numpy(x.numpy().copy()), copies)

    return wait_for_copy
