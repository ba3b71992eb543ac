"""The Jupyter kernel in which papermill runs notebooks."""

import asyncio
import os
import tempfile
from contextlib import suppress
from typing import Any, Self

from ipykernel.kernelspec import make_ipkernel_cmd
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.util import run_sync

MAX_SOCKET_DIRECTORY_BYTES = 75  # a socket's whole path has at most 103 bytes on macOS
INTERRUPT_TIMEOUT = 10  # seconds


class NotebookKernel(AsyncKernelManager):
    """A kernel of this environment's Python, regardless of the user's "python3" kernel spec.

    It is a context manager: the first notebook starts the kernel, and the block's end stops it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._clients: list[Any] = []  # papermill opens one for each notebook, and closes none
        if os.name == "posix":  # sockets in a private directory, which other users cannot read
            is_short = len(os.fsencode(tempfile.gettempdir())) <= MAX_SOCKET_DIRECTORY_BYTES
            self._socket_directory = tempfile.TemporaryDirectory(dir=None if is_short else "/tmp")
            self.transport = "ipc"
            self.ip = os.path.join(self._socket_directory.name, "kernel")

    @property
    def kernel_spec(self) -> KernelSpec:
        """The command that starts ipykernel with the running interpreter."""
        return KernelSpec(argv=make_ipkernel_cmd(), language="python")

    def client(self, **options: Any) -> Any:
        """Create a client, whose channels are closed when the kernel stops."""
        client = super().client(**options)
        self._clients.append(client)
        return client

    def reset_namespace(self) -> None:
        """Delete the last notebook's variables. Imported modules stay loaded."""
        run_sync(self._clients[-1].execute_interactive)("get_ipython().reset()", silent=True)

    def __enter__(self) -> Self:
        """Return the kernel manager, without starting the kernel."""
        return self

    def __exit__(self, *_: object) -> None:
        """Stop the kernel."""
        run_sync(self._stop_kernel)()

    async def _stop_kernel(self) -> None:
        """Shut down silently, also after Ctrl-C, when a cell still runs and papermill awaits it."""
        pending_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in pending_tasks:
            task.cancel()
        await asyncio.gather(*pending_tasks, return_exceptions=True)
        if pending_tasks and await self.is_alive():
            await self.interrupt_kernel()
            with suppress(TimeoutError):  # the reply comes once the cell has recorded its end
                await self._clients[-1].kernel_info(reply=True, timeout=INTERRUPT_TIMEOUT)
        for client in self._clients:
            client.stop_channels()
        if self.has_kernel:
            await self.shutdown_kernel()
