"""`JobRunner`: runs the independent jobs of a grid or a sweep on one executor."""

import gc
import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from pathlib import Path
from typing import Any, Self

import psutil
import torch

from workbench.common import distributed
from workbench.common.cluster import ClusterExecutor
from workbench.common.devices import Device, select_device
from workbench.common.parameters import parse_count
from workbench.common.processes import create_executor, get_threads_per_worker

WORKER_MEMORY_BYTES = 3 << 30
POLL_INTERVAL = 5  # seconds until a worker that has joined the cluster receives a job
PROCESS_DIED = "Its process died, perhaps because it ran out of memory."

type Job[K, T] = tuple[K, Callable[[], T]]  # the caller's key, and the function to call
type Outcome[K, T] = tuple[K, T | None, str | None]  # the key, the result and the error message
type _JobFuture[T] = futures.Future[tuple[T | None, str | None]]


class _InlineExecutor(futures.Executor):
    """Calls each function in this process, before `submit` returns."""

    def submit[T](self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> futures.Future[T]:
        future: futures.Future[T] = futures.Future()
        future.set_result(fn(*args, **kwargs))
        return future


class JobRunner:
    """A context manager that runs jobs in this process, in a process pool or on a Dask cluster.

    A job that fails does not affect the others. The job of a killed worker runs again, so jobs
    must be resumable.

    Args:
        workers: The number of jobs that run in parallel. With 1 and no cluster, they run in this
            process. None means every worker of the cluster, one job for CUDA, and otherwise one
            job per CPU core, as far as memory allows.
        cluster: The address of a Dask scheduler, or None for this machine.
        device: The device that the jobs use.
        output_directory: Where the jobs write, which the workers of a cluster must see.
    """

    def __init__(
        self, workers: int | str | None, cluster: str | None, device: Device, output_directory: Path
    ) -> None:
        distributed.require_single_process("A grid or a sweep")
        self._worker_count = None if workers is None else parse_count("workers", workers)
        self._executor: futures.Executor
        if cluster:
            self._executor = ClusterExecutor(cluster, output_directory)
            if not self._executor.count_workers():
                logging.getLogger("workbench").warning("Waiting for a worker to join %s.", cluster)
        else:
            self._worker_count = self._worker_count or _select_worker_count(select_device(device))
            self._executor = self._create_local_executor()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._executor.shutdown(cancel_futures=True)

    def run_jobs[K, T](
        self, jobs: Iterable[Job[K, T]], max_running: int | None = None
    ) -> Iterator[Outcome[K, T]]:
        """Run `jobs`, and yield the outcome of each in order of completion.

        Args:
            jobs: A job is taken only when a worker is free, so it may depend on earlier outcomes.
            max_running: Replaces the number of jobs that run in parallel.

        Raises:
            WorkbenchError: If a job cannot be pickled, or the cluster's scheduler is lost.
        """
        remaining_jobs = iter(jobs)
        running: dict[_JobFuture[T], Job[K, T]] = {}
        while True:
            free_count = max(0, (max_running or self._get_capacity()) - len(running))
            for job in islice(remaining_jobs, free_count):
                running[self._submit_job(job)] = job
            if not running:
                return
            finished, _ = futures.wait(running, POLL_INTERVAL, futures.FIRST_COMPLETED)
            if any(map(_has_broken_pool, finished)):
                yield from self._repeat_alone(running)
                running = {}
            else:
                for future in finished:
                    yield self._get_outcome(running.pop(future)[0], future)

    def _get_capacity(self) -> int:
        if self._worker_count is None and isinstance(self._executor, ClusterExecutor):
            return max(1, self._executor.count_workers())
        return self._worker_count or 1

    def _create_local_executor(self) -> futures.Executor:
        worker_count = self._worker_count or 1
        if worker_count == 1:
            return _InlineExecutor()
        thread_count = get_threads_per_worker(worker_count)
        return create_executor(thread_count, {"TQDM_DISABLE": "1"}, worker_count)

    def _submit_job[K, T](self, job: Job[K, T]) -> _JobFuture[T]:
        try:
            return self._executor.submit(_call_job, job[1])
        except BrokenProcessPool:  # a worker has died, and the pool accepts no further job
            self._executor.shutdown()
            self._executor = self._create_local_executor()
            return self._executor.submit(_call_job, job[1])

    def _repeat_alone[K, T](
        self, running: dict[_JobFuture[T], Job[K, T]]
    ) -> Iterator[Outcome[K, T]]:
        """Repeat the jobs of a broken pool one by one, so that only the cause fails."""
        for future, job in running.items():
            final_future = self._submit_job(job) if _has_broken_pool(future) else future
            yield self._get_outcome(job[0], final_future)

    def _get_outcome[K, T](self, key: K, future: _JobFuture[T]) -> Outcome[K, T]:
        if future.cancelled() and isinstance(self._executor, ClusterExecutor):
            raise self._executor.create_connection_error()
        try:
            return key, *future.result()
        except BrokenProcessPool:
            return key, None, PROCESS_DIED
        except Exception as error:  # from Dask, or from restoring the job in the worker
            return key, None, distributed.format_error(error)


def _select_worker_count(device: torch.device) -> int:
    memory_limit = psutil.virtual_memory().available // WORKER_MEMORY_BYTES
    return 1 if device.type == "cuda" else max(1, min(get_threads_per_worker(1), memory_limit))


def _has_broken_pool(future: futures.Future[Any]) -> bool:
    return not future.cancelled() and isinstance(future.exception(), BrokenProcessPool)


def _call_job[T](function: Callable[[], T]) -> tuple[T | None, str | None]:
    """Return the result, or the error as text, since an exception may not be picklable."""
    outcome: tuple[T | None, str | None]
    try:
        outcome = function(), None
    except Exception as error:
        outcome = None, distributed.format_error(error)
    if torch.cuda.is_initialized():  # other workers may share the GPU
        gc.collect()
        torch.cuda.empty_cache()
    return outcome
