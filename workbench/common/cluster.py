"""`ClusterExecutor`: calls functions on the workers of an existing Dask cluster."""

import multiprocessing
import site
import sys
import threading
from collections.abc import Callable
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import Any

import torch

from workbench.common.errors import WorkbenchError
from workbench.common.extras import import_extra
from workbench.common.processes import call_serialized, serialize_call

# Random generators and registries are process-wide, so a worker's threads run one job at a time.
_job_lock = threading.Lock()


class ClusterExecutor(futures.Executor):
    """An executor on a Dask cluster, which it neither starts nor stops.

    Each call includes the user components. Dask repeats the call of a worker that dies.

    Args:
        address: The scheduler's address, such as "tcp://10.0.0.1:8786".
        shared_directory: The directory that the calls write to. It is created here, and a call
            fails on a worker that does not see it.

    Raises:
        WorkbenchError: If Dask is not installed, or no scheduler answers at `address`.
    """

    def __init__(self, address: str, shared_directory: Path) -> None:
        dask_distributed = import_extra("distributed", "dask")
        if not isinstance(address, str):
            raise WorkbenchError(
                f"cluster must be an address, such as 'tcp://10.0.0.1:8786'; got {address!r}. For "
                "a Dask cluster object, pass its scheduler_address."
            )
        try:
            self._client = dask_distributed.Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise WorkbenchError(
                f"Cannot connect to a Dask scheduler at cluster={address!r}: {error}"
            ) from None
        self._address = address
        # With pure=True, Dask would return an earlier result for a call with equal arguments.
        self._executor = self._client.get_executor(pure=False)
        self._shared_directory = shared_directory
        shared_directory.mkdir(parents=True, exist_ok=True)

    def count_workers(self) -> int:
        """Return the number of worker processes that are connected now."""
        try:
            return len(self._client.nthreads())
        except (OSError, RuntimeError):
            raise self.create_connection_error() from None

    def create_connection_error(self) -> WorkbenchError:
        """Return the error for a scheduler that no longer answers."""
        return WorkbenchError(
            f"The connection to the Dask scheduler at {self._address} was lost. Finished work is "
            "kept: run the same command again to continue."
        )

    def submit[T](self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> futures.Future[T]:
        """Schedule `fn(*args, **kwargs)` on a worker."""
        payload = serialize_call(partial(fn, *args, **kwargs))
        if self._client.status != "running":
            raise self.create_connection_error()
        return self._executor.submit(
            _call_on_worker, payload, self._shared_directory, _list_user_import_paths()
        )

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Disconnect, which cancels the calls that have not started."""
        self._client.close()


def _list_user_import_paths() -> list[str]:
    """Return the entries of `sys.path` outside the installation, such as the script's directory."""
    prefixes = sys.prefix, sys.base_prefix, site.getusersitepackages()
    paths = [Path(entry).absolute() for entry in sys.path]
    return [str(path) for path in paths if not any(map(path.is_relative_to, prefixes))]


def _call_on_worker(payload: bytes, shared_directory: Path, import_paths: list[str]) -> Any:
    worker = import_extra("distributed", "dask").get_worker()
    if not shared_directory.is_dir():
        raise WorkbenchError(
            f"The worker {worker.address} does not see {shared_directory}. The output directory "
            "must have the same path on all machines, on a file system that they share."
        )
    with _job_lock:
        sys.path += [path for path in import_paths if path not in sys.path]
        # Dask marks its workers as daemonic, which would forbid data loader processes.
        multiprocessing.current_process().daemon = False
        torch.set_num_threads(worker.state.nthreads)
        return call_serialized(payload)
