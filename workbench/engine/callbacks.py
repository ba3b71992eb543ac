"""Callbacks for validation, early stopping, JSONL logging and checkpointing."""

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from workbench.common import distributed
from workbench.common.errors import WorkbenchError
from workbench.common.files import write_text
from workbench.common.weights import read_tensors, write_state
from workbench.engine.trainer import Callback, DivergedError, Trainer

CHECKPOINT_INTERVAL = 600  # seconds, in addition to the checkpoint after each validation
MAX_LR_REDUCTIONS = 3
MAX_STEPS_WITHOUT_LOSS = 100


def check_callbacks(callbacks: Sequence[Callback]) -> None:
    """Raise a `WorkbenchError` unless `callbacks` is a sequence of `Callback` instances."""
    is_valid = isinstance(callbacks, Sequence) and all(
        isinstance(callback, Callback) for callback in callbacks
    )
    if not is_valid:
        raise WorkbenchError(f"callbacks must be a list of Callback instances; got {callbacks!r}.")


class Validation(Callback):
    """Validates the averaged weights every `validate_every` steps or epoch, and at the end.

    Args:
        compute_metrics: Called in every rank, in evaluation mode. Its first metric selects the
            best weights and drives `schedule="plateau"`.
        save_best: Called in rank 0, with the averaged weights in place, if that metric is at
            least as good as in every earlier validation.
        mode: Whether that metric is maximized or minimized.
    """

    def __init__(
        self,
        compute_metrics: Callable[[], Mapping[str, float]],
        save_best: Callable[[], object],
        mode: Literal["max", "min"] = "max",
    ) -> None:
        self.compute_metrics = compute_metrics
        self.save_best = save_best
        self.sign = 1 if mode == "max" else -1

    def on_step_end(self, trainer: Trainer, losses: Mapping[str, float]) -> None:
        """Validate if the interval has elapsed, or if this is the last step."""
        interval = trainer.settings.validate_every or trainer.steps_per_epoch
        if trainer.step % interval == 0 or trainer.step == trainer.step_count:
            self._run_validation(trainer)

    def on_train_end(self, trainer: Trainer) -> None:
        """Validate the final weights of a run that was stopped between validations."""
        if not trainer.history or trainer.step > trainer.last_validation_step:
            self._run_validation(trainer)

    def _run_validation(self, trainer: Trainer) -> None:
        step_count = trainer.step - trainer.last_validation_step
        limit = min(trainer.steps_per_epoch, trainer.step_count, MAX_STEPS_WITHOUT_LOSS)
        if not trainer.loss_sums and step_count >= limit:
            raise WorkbenchError(
                f"In {step_count:,} steps no two detected boxes matched ground-truth boxes, so "
                "nothing was learned. Use a better detector, or a lower score_threshold."
            )
        trainer.broadcast_state()
        if not trainer.has_finite_parameters():
            raise DivergedError(f"After step {trainer.step:,} the weights were not finite.")
        trainer.objective.eval()
        with trainer.average.swap_parameters():
            metrics = self.compute_metrics()
            name = next(iter(metrics))
            score = self.sign * metrics[name]
            earlier_scores = [self.sign * row[name] for row in trainer.history]
            if score >= max(earlier_scores, default=-math.inf):
                distributed.run_on_main_process(self.save_best)
        trainer.plateau.update(score)
        trainer.record_validation(metrics)


class EarlyStopping(Callback):
    """Stops training once `schedule="plateau"` has reduced the rate `MAX_LR_REDUCTIONS` times."""

    def on_train_start(self, trainer: Trainer) -> None:
        """Stop a run that was interrupted after its last reduction."""
        self._check_plateau(trainer)

    def on_validation_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        """Stop if this validation has caused the last reduction."""
        self._check_plateau(trainer)

    def _check_plateau(self, trainer: Trainer) -> None:
        if trainer.settings.schedule == "plateau" and trainer.plateau.cuts >= MAX_LR_REDUCTIONS:
            trainer.request_stop(
                f"Validation stopped improving: the rate was cut {MAX_LR_REDUCTIONS} times."
            )


class JsonlLogger(Callback):
    """Writes `Trainer.history` to `path`, with one JSON object per line."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_validation_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        """Replace the file, so that a validation which is repeated after a resume appears once."""
        text = "".join(json.dumps(row) + "\n" for row in trainer.history)
        distributed.run_on_main_process(lambda: write_text(self.path, text))


class Checkpointing(Callback):
    """Resumes from `path`, and saves to it after each validation and `CHECKPOINT_INTERVAL`.

    It must follow `Validation`, or a resumed run could skip the validation of its saved step.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last_save_time = time.monotonic()

    def restore_trainer(self, trainer: Trainer) -> None:
        """Load the checkpoint, or save the initial state if there is none. Call it before `fit`."""
        if distributed.run_on_main_process(self.path.exists):
            trainer.load_state_dict(read_tensors(self.path))
        else:  # the best weights will replace the initial ones in the run's weights file
            distributed.run_on_main_process(lambda: self._save_checkpoint(trainer))

    def on_step_end(self, trainer: Trainer, losses: Mapping[str, float]) -> None:
        """Save if the interval has elapsed and the parameters are finite."""
        is_due = time.monotonic() > self._last_save_time + CHECKPOINT_INTERVAL
        if is_due and distributed.is_main_process() and trainer.has_finite_parameters():
            self._save_checkpoint(trainer)

    def on_validation_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        """Save the state, including the new row of the history."""
        distributed.run_on_main_process(lambda: self._save_checkpoint(trainer))

    def _save_checkpoint(self, trainer: Trainer) -> None:
        write_state(self.path, trainer.state_dict())
        self._last_save_time = time.monotonic()
