"""Ranks, collectives and error propagation. Without a launcher, the world size is 1.

All ranks run the same code. Every collective is `all_gather` or is preceded by one, so a rank that
fails answers the next `all_gather` of the other ranks with its error, and no rank blocks forever.
"""

import atexit
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from itertools import islice
from typing import Any

from workbench.common.errors import WorkbenchError

# One rank may work for hours while the others wait. A terminated rank is detected immediately.
COLLECTIVE_TIMEOUT = timedelta(days=7)
GATHER_CHUNK_SIZE = 8  # results per rank in each message of `gather_in_order`


@dataclass
class _State:
    object_group: Any = None  # always gloo, which does not wait for queued CUDA kernels
    is_disabled: bool = False
    is_disconnected: bool = False
    propagated_error: BaseException | None = None  # the error that every rank has received


_state = _State()


def _read_launcher_variable(name: str, default: int) -> int:
    is_launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    return int(os.environ.get(name, default)) if is_launched else default


def get_world_size() -> int:
    """Return the number of ranks, which is 1 within `disable_collectives`."""
    return 1 if _state.is_disabled else _read_launcher_variable("WORLD_SIZE", 1)


def get_rank() -> int:
    """Return the global rank of this process."""
    return _read_launcher_variable("RANK", 0)


def get_local_rank() -> int | None:
    """Return the rank within this machine, which is the GPU index, or None without a launcher."""
    is_distributed = _read_launcher_variable("WORLD_SIZE", 1) > 1
    return _read_launcher_variable("LOCAL_RANK", 0) if is_distributed else None


def is_main_process() -> bool:
    """Return whether this is rank 0, which writes files and prints."""
    return get_rank() == 0


def require_single_process(operation: str) -> None:
    """Raise a `WorkbenchError` that names `operation` if the world size exceeds 1."""
    if get_world_size() > 1:
        raise WorkbenchError(f"{operation} does not run under a launcher. Start it in one process.")


def init_process_group(init_method: str = "env://") -> None:
    """Connect the ranks, once. A default process group that the caller has created is reused.

    Args:
        init_method: The rendezvous URL, as for `torch.distributed.init_process_group`.
    """
    if _state.object_group:
        return
    import torch
    import torch.distributed as dist

    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    # Ranks beyond the GPU count can still run on the CPU; `select_device` refuses them a GPU.
    use_nccl = _read_launcher_variable("LOCAL_WORLD_SIZE", 1) <= gpu_count
    if use_nccl:
        torch.cuda.set_device(get_local_rank() or 0)
    with _convert_connection_errors():
        if not dist.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if use_nccl else "gloo"
            dist.init_process_group(
                backend, init_method, COLLECTIVE_TIMEOUT, get_world_size(), get_rank()
            )
        _state.object_group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    atexit.register(destroy_process_group)
    if not is_main_process():  # its warnings and errors would repeat those of rank 0
        logging.getLogger("workbench").setLevel(logging.ERROR)
        excepthook = sys.excepthook
        sys.excepthook = lambda *info: (
            None if is_reported_by_main_process(info[1]) else excepthook(*info)
        )


def destroy_process_group() -> None:
    """Wait for the other ranks, and disconnect.

    A launcher kills all ranks once one exits with an error, which would truncate their output.
    """
    import torch.distributed as dist

    has_crashed = getattr(sys, "last_value", None) not in (None, _state.propagated_error)
    if _state.is_disconnected or has_crashed or not dist.is_initialized():
        return
    with suppress(WorkbenchError):
        _exchange_results(
            None, WorkbenchError("It has ended. Every process must make the same calls.")
        )
    if not _state.is_disconnected:
        dist.destroy_process_group()


def is_reported_by_main_process(error: BaseException) -> bool:
    """Return whether rank 0 prints `error`, so that this rank must not."""
    is_propagated = error is _state.propagated_error
    return not is_main_process() and is_propagated and isinstance(error, WorkbenchError | OSError)


def all_gather[T](value: T) -> list[T]:
    """Return every rank's picklable `value`, in rank order. Call it within `propagate_errors`."""
    return [value] if get_world_size() == 1 else _exchange_results(value, None)


def barrier() -> None:
    """Wait for all ranks, and raise the error of any that has failed."""
    all_gather(None)


@contextmanager
def propagate_errors() -> Iterator[None]:
    """Raise in all ranks an error that the block raises in one. The block ends with a barrier."""
    if get_world_size() == 1:
        _warn_if_rank_is_missing()
        yield
        return
    init_process_group()
    try:
        yield
    except Exception as error:
        if error is not _state.propagated_error and not _state.is_disconnected:
            _exchange_results(None, error)
        raise
    except KeyboardInterrupt:
        _state.is_disconnected = True
        raise
    except SystemExit as system_exit:
        if not system_exit.code:
            barrier()
        raise
    barrier()


@contextmanager
def disable_collectives() -> Iterator[None]:
    """Run the block with a world size of 1, so that this rank does all of its work."""
    was_disabled = _state.is_disabled
    _state.is_disabled = True
    try:
        yield
    finally:
        _state.is_disabled = was_disabled


def run_on_main_process[T](function: Callable[[], T]) -> T:
    """Call `function` in rank 0 with collectives disabled, and return its result in all ranks."""
    if get_world_size() == 1:
        return function()
    with propagate_errors():
        with disable_collectives():
            result: Any = function() if is_main_process() else None
        return all_gather(result)[0]


def check_ranks_agree(description: str, compute_value: Callable[[], object]) -> None:
    """Raise a `WorkbenchError` unless a value is equal in all ranks.

    Args:
        description: What the value represents, for the error message.
        compute_value: Returns a hashable value. It is not called if the world size is 1.
    """
    if get_world_size() > 1 and len(set(all_gather(compute_value()))) > 1:
        raise WorkbenchError(
            f"The processes differ in {description}. Pass the same arguments to all."
        )


def get_shard(items: Any) -> Any:
    """Return this rank's round-robin shard of a sliceable sequence."""
    return items if get_world_size() == 1 else items[get_rank() :: get_world_size()]


def gather_in_order[T](local_results: Iterable[T], item_count: int) -> Iterator[T]:
    """Yield the results of all ranks in the order of the unsharded items.

    Args:
        local_results: One result for each item of this rank's `get_shard`.
        item_count: The number of items before sharding.
    """
    local_results = iter(local_results)
    for _ in range(0, item_count, GATHER_CHUNK_SIZE * get_world_size()):
        chunks = all_gather(list(islice(local_results, GATHER_CHUNK_SIZE)))
        for index in range(GATHER_CHUNK_SIZE):
            yield from (chunk[index] for chunk in chunks if index < len(chunk))


def broadcast_tensors(tensors: Iterable[Any]) -> None:
    """Overwrite `tensors` in place with the values that they have in rank 0."""
    if get_world_size() == 1:
        return
    import torch.distributed as dist

    barrier()
    with _convert_connection_errors():
        for tensor in tensors:
            contiguous = tensor.detach().contiguous()
            dist.broadcast(contiguous, 0)
            tensor.detach().copy_(contiguous)


@cache
def _warn_if_rank_is_missing() -> None:
    """Warn under `accelerate launch --cpu`, which sets a rendezvous address but no rank."""
    if {"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= set(os.environ) and "RANK" not in os.environ:
        logging.getLogger("workbench").warning(
            "This process works alone: `accelerate launch` gave it no rank. Use --multi_gpu, "
            "also on CPUs, and omit --cpu."
        )


def format_error(error: BaseException) -> str:
    """Return the message of `error`, with its type name unless it is an expected error."""
    is_expected = isinstance(error, WorkbenchError | OSError)
    return str(error) if is_expected else f"{type(error).__name__}: {error}"


def _exchange_results(value: Any, error: Exception | None) -> list[Any]:
    """All-gather a value and an error, and raise if any rank has sent an error."""
    import torch.distributed as dist

    replies: list[Any] = [None] * get_world_size()
    with _convert_connection_errors():
        dist.all_gather_object(replies, (value, error and format_error(error)), _state.object_group)
    values, messages = zip(*replies, strict=True)
    failed_rank = next((rank for rank, text in enumerate(messages) if text is not None), None)
    if failed_rank is None:
        return list(values)
    # Only the first failed rank re-raises an unexpected error, so its traceback is printed once.
    if error and (isinstance(error, WorkbenchError | OSError) or failed_rank == get_rank()):
        _state.propagated_error = error
    else:
        message = f"In process {failed_rank}: {messages[failed_rank]}"
        _state.propagated_error = WorkbenchError(message)
    raise _state.propagated_error


@contextmanager
def _convert_connection_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        _state.is_disconnected = True
        cause = str(error).strip().partition("\n")[0]
        raise WorkbenchError(
            f"Process {get_rank()} cannot reach the others, perhaps because one was killed. "
            f"Finished work is kept. ({cause})"
        ) from None
