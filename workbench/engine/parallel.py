"""`DistributedDataParallel` for objectives that some ranks skip, and for ranks that fail."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from workbench.common import distributed


class TotalLoss(nn.Module):
    """Sums the loss terms of an objective, and is differentiable even if there are none."""

    def __init__(self, objective: nn.Module) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, batch: Any) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """Compute the loss of a batch, which may have no images.

        Returns:
            The float32 total, the detached terms, and a function of a parameter that callers
            ignore. `DistributedDataParallel` backpropagates an undefined gradient through an
            ignored output. That starts the all-reduce in a rank without terms, and does not mark
            the parameter as used.
        """
        parameter = next(tensor for tensor in self.parameters() if tensor.requires_grad)
        terms = self.objective(batch) if batch.ids else {}
        terms = {name: term.float() for name, term in terms.items()}
        summands = list(terms.values())
        if not summands:
            summands = [torch.zeros((), device=parameter.device, requires_grad=True)]
        detached_terms = {name: term.detach() for name, term in terms.items()}
        return torch.stack(summands).sum(), detached_terms, parameter.flatten()[:1]


def wrap_data_parallel(module: nn.Module) -> nn.Module:
    """Return `module` in `DistributedDataParallel`, or unchanged if the world size is 1.

    The caller broadcasts parameters and buffers. A parameter that no rank uses keeps a gradient
    of None, so the optimizer does not decay it.
    """
    if distributed.get_world_size() == 1:
        return module
    distributed.barrier()
    wrapper = DistributedDataParallel(module, init_sync=False, find_unused_parameters=True)
    wrapper.broadcast_buffers = False  # the constructor's argument for this differs by version
    wrapper.register_comm_hook(None, _reduce_bucket)
    return wrapper


def _reduce_bucket(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Average a bucket of gradients, unless the backward pass has raised in some rank."""
    distributed.barrier()  # on the host; an all-reduce would wait for a failed rank forever
    return allreduce_hook(dist.group.WORLD, bucket)  # type: ignore[arg-type]
