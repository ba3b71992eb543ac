"""`TensorBoardLogger`: writes the losses and validation metrics as TensorBoard events."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.common import distributed
from workbench.engine.trainer import Callback, Trainer

EVENT_FILE_PREFIX = "events.out.tfevents."  # followed by the start time in nanoseconds
MAX_LOGGED_STEPS = 1000  # TensorBoard plots a sample of this size


class TensorBoardLogger(Callback):
    """Appends scalars to a new event file in `directory` for each start or resumption.

    The tags are "loss/<term>", "loss/total", "learning_rate" and "validation/<metric>". Only rank
    0 writes. Unlike `SummaryWriter`, it has no thread and no buffer, so that a job which is killed
    or raises an error loses no event, and leaves no file open.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._path: Path | None = None  # None outside rank 0

    def on_train_start(self, trainer: Trainer) -> None:
        """Start a file, which tells TensorBoard to discard any steps after the checkpoint."""
        if not distributed.is_main_process():
            return
        self._path = self.directory / f"{EVENT_FILE_PREFIX}{time.time_ns()}"
        self._append_event(file_version="brain.Event:2")
        self._append_event(step=trainer.step + 1, session_log={"status": "START"})

    def on_step_end(self, trainer: Trainer, losses: Mapping[str, float]) -> None:
        """Log the loss terms and the learning rate, at evenly spaced steps."""
        interval = -(-trainer.step_count // MAX_LOGGED_STEPS)
        if losses and trainer.step % interval == 0:
            terms = {**losses, "total": sum(losses.values())}
            scalars = {f"loss/{name}": value for name, value in terms.items()}
            scalars["learning_rate"] = float(trainer.optimizer.param_groups[0]["lr"])
            self._append_scalars(trainer.step, scalars)

    def on_validation_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        """Log the validation metrics."""
        scalars = {f"validation/{name}": value for name, value in metrics.items()}
        self._append_scalars(trainer.step, scalars)

    def _append_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._append_event(step=step, summary={"value": values})

    def _append_event(self, **fields: Any) -> None:
        if self._path is None:
            return
        # Not at module level, since evaluation and prediction also import the training code.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(wall_time=time.time(), **fields)
        try:
            self.directory.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())
        except OSError as error:  # a log must not end the training
            logging.getLogger("workbench").warning(
                "Cannot write %s, so TensorBoard logging has stopped: %s", self._path, error
            )
            self._path = None
