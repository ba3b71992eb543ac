"""Progress bars, which are shown in interactive sessions and hidden in batch jobs."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from tqdm import tqdm  # the text bar: a widget bar shows an error after the page is reloaded

from workbench.common import distributed

INTERACTIVE_VARIABLE = "WORKBENCH_WATCHED"  # set in the workers of an interactive notebook
# Callbacks that plot belong to a higher layer than training, so the package's root adds them here.
NOTEBOOK_CALLBACK_FACTORIES: list[Callable[[], Any]] = []


def _get_ipython_kernel() -> Any:
    ipython = sys.modules.get("IPython")
    return getattr(ipython.get_ipython(), "kernel", None) if ipython else None


def is_batch_job() -> bool:
    """Return whether output is not interactive: under papermill, redirected, or not in rank 0."""
    if not distributed.is_main_process():
        return True
    kernel = _get_ipython_kernel()
    if kernel is None:
        return not (sys.stderr.isatty() or os.environ.get(INTERACTIVE_VARIABLE))
    # In Jupyter's protocol, only an interactive front end allows standard input.
    return not kernel.get_parent().get("content", {}).get("allow_stdin", True)


def create_notebook_callbacks() -> list[Any]:
    """Create the callbacks that display training in an interactive notebook; none elsewhere."""
    is_interactive_notebook = _get_ipython_kernel() is not None and not is_batch_job()
    return [create() for create in NOTEBOOK_CALLBACK_FACTORIES if is_interactive_notebook]


def create_progress_bar(items: Iterable[Any] | None, label: str, **options: Any) -> "tqdm[Any]":
    """Create a progress bar that appears after one second, unless this is a batch job.

    Args:
        items: The iterable to wrap, or None for a bar that is advanced with `update`.
        label: The text before the bar.
        **options: Further arguments of `tqdm`, such as `total`.
    """
    is_notebook_worker = os.environ.get(INTERACTIVE_VARIABLE) and not sys.stderr.isatty()
    is_notebook = _get_ipython_kernel() or is_notebook_worker
    stream = sys.stdout if is_notebook else sys.stderr  # Jupyter shows standard error in red
    return tqdm(items, label, file=stream, disable=is_batch_job(), leave=False, delay=1, **options)
