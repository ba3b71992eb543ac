"""The execution options of a training job, and its log and checkpoint in the run directory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.common.devices import Device, select_device
from workbench.common.errors import WorkbenchError
from workbench.common.processes import check_process_count
from workbench.common.progress import create_notebook_callbacks
from workbench.common.registry import Registry, UserComponent
from workbench.common.settings import Settings
from workbench.engine.callbacks import (
    Checkpointing,
    EarlyStopping,
    JsonlLogger,
    Validation,
    check_callbacks,
)
from workbench.engine.tensorboard import TensorBoardLogger
from workbench.engine.trainer import Callback, Trainer
from workbench.runs.storage.metadata import CHECKPOINT_FILENAME, LOG_FILENAME, TENSORBOARD_DIRECTORY

CALLBACKS = Registry[type[Callback]]("callback", adapt=UserComponent.bind_implementation)


def build_callbacks(
    callbacks: Sequence[Callback | str], setting_overrides: Mapping[str, Any]
) -> tuple[Sequence[Callback], dict[str, Any]]:
    """Construct the callbacks that are given by their registered name.

    Returns:
        All callbacks, and `setting_overrides` without their hyper-parameters.
    """
    if isinstance(callbacks, str) or not isinstance(callbacks, Sequence):
        raise WorkbenchError(
            f"callbacks must be a list of Callback instances or names; got {callbacks!r}."
        )
    names = [CALLBACKS.resolve_name(item) for item in callbacks if isinstance(item, str)]
    hyperparameters, remaining = Settings.extract_hyperparameters(setting_overrides, names)
    instances = [
        CALLBACKS.bind_entry(item, hyperparameters)() if isinstance(item, str) else item
        for item in callbacks
    ]
    return instances, remaining


@dataclass(frozen=True)
class ExecutionOptions:
    """The arguments of `train` that are neither stored nor part of a fingerprint."""

    processes: int = 1
    deterministic: bool | None = None
    device: Device = None  # resolved in each rank, so that "cuda" is the rank's own GPU
    loader_workers: int | None = None
    callbacks: Sequence[Callback] = ()

    def __post_init__(self) -> None:
        check_process_count(self.processes)
        check_callbacks(self.callbacks)
        device, worker_count = select_device(self.device), self.loader_workers
        if self.processes > 1 and device.type == "cuda" and device.index is not None:
            raise WorkbenchError(
                f"processes={self.processes} requires one GPU per process; got device='{device}'. "
                "Pass device='cuda', and choose the GPUs with CUDA_VISIBLE_DEVICES."
            )
        if worker_count is not None and (type(worker_count) is not int or worker_count < 0):
            raise WorkbenchError(
                f"loader_workers must be a non-negative integer or None; got {worker_count!r}."
            )


def fit_in_directory(
    trainer: Trainer, directory: Path, validation: Validation, callbacks: Sequence[Callback]
) -> str:
    """Train with the standard callbacks, from the directory's checkpoint if it has one.

    Args:
        trainer: A new trainer.
        directory: The run directory, which receives log.jsonl, checkpoint.pt and tensorboard/.
        validation: Computes the metrics and saves the best weights.
        callbacks: The user's callbacks. They come first, so that they receive the end of a step
            before the end of its validation.

    Returns:
        The reason why training ended.
    """
    logger, checkpointing = (
        JsonlLogger(directory / LOG_FILENAME),
        Checkpointing(directory / CHECKPOINT_FILENAME),
    )
    monitors = [TensorBoardLogger(directory / TENSORBOARD_DIRECTORY), *create_notebook_callbacks()]
    trainer.callbacks = [*callbacks, *monitors, validation, EarlyStopping(), logger, checkpointing]
    checkpointing.restore_trainer(trainer)
    return trainer.fit()
