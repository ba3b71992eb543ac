"""Worker processes on this machine: the process pool, and the ranks of a distributed job.

Workers are spawned, because a fork fails once the parent has initialized CUDA.
"""

import multiprocessing
import os
import pickle
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from multiprocessing.context import SpawnContext, SpawnProcess
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import psutil

from workbench.common import distributed
from workbench.common.errors import WorkbenchError, check_count
from workbench.common.progress import INTERACTIVE_VARIABLE, is_batch_job

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
SHUTDOWN_TIMEOUT = 10  # seconds for the other ranks to record their error once one has ended

_spawn_lock = threading.Lock()


class _WorkerProcess(SpawnProcess):
    """A spawned process that does not run the parent's script, which may have no main guard."""

    def start(self) -> None:
        with _spawn_lock:
            main_module = sys.modules["__main__"]
            sys.modules["__main__"] = ModuleType("__main__")
            try:
                super().start()
            finally:
                sys.modules["__main__"] = main_module


class _WorkerContext(SpawnContext):
    Process = _WorkerProcess


class _WorkerExecutor(futures.ProcessPoolExecutor):
    """Serializes with cloudpickle, which includes the code of scripts and notebook cells."""

    def submit[T](self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> futures.Future[T]:
        return super().submit(call_serialized, serialize_call(partial(fn, *args, **kwargs)))


def serialize_call(function: Callable[[], object]) -> bytes:
    """Pickle `function` with all user components, for `call_serialized` in another process."""
    # Not at module level: it imports NumPy, before a worker has set its thread limit.
    from workbench.common.registry import JobWithComponents

    try:
        return cloudpickle.dumps(JobWithComponents(function))
    except (pickle.PicklingError, TypeError) as error:
        raise WorkbenchError(f"The data cannot be sent to other processes: {error}.") from None


def call_serialized(payload: bytes) -> Any:
    """Register the user components of a `serialize_call` payload, and call its function."""
    return pickle.loads(payload)()


def create_executor(
    thread_count: int | None = None,
    environment: Mapping[str, str] | None = None,
    worker_count: int = 1,
) -> futures.Executor:
    """Create a pool of worker processes, which exit when this process does.

    Each call includes the user components. If one worker is killed, the whole pool fails with
    `BrokenProcessPool`.

    Args:
        thread_count: Each worker's limit on compute threads. None keeps the inherited limit.
        environment: Environment variables to set in each worker before its first call.
        worker_count: The maximum number of workers, which start on demand.
    """
    variables = dict(environment or {})
    if thread_count:
        variables |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(thread_count))
    return _WorkerExecutor(worker_count, _WorkerContext(), _initialize_worker, (variables,))


def _initialize_worker(environment: dict[str, str]) -> None:
    os.environ.update(environment)  # before torch or NumPy is imported and reads its thread limit
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """An orphaned worker would hold its run's lock, and prevent the run from being resumed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def get_threads_per_worker(worker_count: int) -> int:
    """Divide this process's compute threads among `worker_count` workers."""
    import torch

    # torch's thread count follows OMP_NUM_THREADS and the CPU affinity.
    return max(1, torch.get_num_threads() // worker_count)


def check_process_count(processes: object) -> None:
    """Raise unless `processes` is a positive integer, which under a launcher must be 1."""
    if check_count("processes", processes) > 1 and distributed.get_world_size() > 1:
        raise WorkbenchError("A launcher has started the processes. Use processes=1.")


def launch_distributed[T](function: Callable[[], T], process_count: int) -> T:
    """Call `function` in every rank of a new process group on the loopback interface.

    Args:
        function: What each rank runs.
        process_count: The world size. With 1, `function` runs in this process.

    Returns:
        The result of rank 0.

    Raises:
        WorkbenchError: If any rank raises or is killed.
    """
    if process_count == 1:
        return function()
    environment = {
        "WORLD_SIZE": str(process_count),
        "LOCAL_WORLD_SIZE": str(process_count),
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        INTERACTIVE_VARIABLE: "" if is_batch_job() else "1",
    }
    thread_count = get_threads_per_worker(process_count)
    executors = [
        create_executor(thread_count, environment | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in map(str, range(process_count))
    ]
    with tempfile.TemporaryDirectory() as directory:
        init_method = Path(directory, "rendezvous").as_uri()
        try:
            result = pickle.loads(_run_ranks(executors, partial(_run_rank, function, init_method)))
        except BrokenProcessPool:
            raise WorkbenchError(
                "A process died, perhaps because it ran out of memory. Finished work is kept."
            ) from None
        finally:
            with futures.ThreadPoolExecutor(process_count) as threads:
                threads.map(lambda executor: executor.shutdown(), executors)
    if isinstance(result, WorkbenchError):
        raise result
    return result


def _run_ranks[T](executors: Sequence[futures.Executor], function: Callable[[], T]) -> T:
    """Return the result of rank 0, and kill all ranks if one has died or exceeds the timeout."""
    process_ids = [executor.submit(os.getpid) for executor in executors]
    workers = [psutil.Process(process_id.result()) for process_id in process_ids]
    calls: list[futures.Future[T]] = []
    try:
        for executor in executors:
            calls.append(executor.submit(function))
        futures.wait(calls, return_when=futures.FIRST_COMPLETED)
        futures.wait(calls, SHUTDOWN_TIMEOUT)
    finally:
        if not all(call.done() and not call.exception() for call in calls):
            for worker in workers:  # with a dead peer, NCCL can block a rank's exit
                with suppress(psutil.NoSuchProcess):
                    worker.kill()
    return calls[0].result()


def _run_rank(function: Callable[[], object], init_method: str) -> bytes:
    """Return the pickled result or `WorkbenchError`. Bytes keep tensors out of shared memory."""
    try:
        distributed.init_process_group(init_method)
        with distributed.propagate_errors():
            result = function()
    except (WorkbenchError, OSError) as error:
        result = WorkbenchError(str(error))
    except Exception as error:
        traceback.print_exc()
        result = WorkbenchError(f"In process 0: {distributed.format_error(error)}")
    distributed.destroy_process_group()
    return pickle.dumps(result if distributed.is_main_process() else None)
