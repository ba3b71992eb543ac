"""The training loop of relation models, detectors and retrievers."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import cached_property
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from workbench.common import distributed
from workbench.common.devices import autocast
from workbench.common.errors import WorkbenchError, format_list
from workbench.common.optimization_settings import OptimizationSettings
from workbench.common.progress import create_progress_bar
from workbench.common.transfers import start_copy_to_host
from workbench.engine.averaging import WeightAverage
from workbench.engine.checkpoint_upgrade import add_loss_parameters
from workbench.engine.optimization import PlateauState, build_optimizer, compute_lr_factor
from workbench.engine.parallel import TotalLoss, wrap_data_parallel
from workbench.engine.reproducibility import seed_generators


class DivergedError(WorkbenchError):
    """A loss term or a parameter is not finite."""


class TrainingBatch(Protocol):
    """What `Trainer` requires of a batch."""

    @property
    def ids(self) -> list[str]:
        """The image ids. A batch without images is not passed to the objective."""

    @property
    def seed(self) -> int | None:
        """The torch seed of the step. None continues the current random state."""

    def to(self, device: torch.device) -> Self:
        """Return the batch on `device`."""


class Callback:
    """The base class of training callbacks. Override the events that you need.

    With several processes, every rank calls its own copy of a callback.
    """

    def on_train_start(self, trainer: "Trainer") -> None:
        """Called before the first step. In a resumed run, `trainer.step` is not 0."""

    def on_step_end(self, trainer: "Trainer", losses: Mapping[str, float]) -> None:
        """Called after each step with its loss terms, averaged over the images of all ranks."""

    def on_validation_end(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        """Called after each validation, whose row is then the last of `trainer.history`."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """Called after the last step, unless training has raised an error."""


class Trainer:
    """Optimizes an objective, in one process or with `DistributedDataParallel`.

    Args:
        objective: A module on `device` that maps a batch to named scalar loss terms, or to an
            empty dict if the batch has nothing to learn from.
        load_batches: Yields this rank's batch for each step, from the given step on.
        settings: The optimizer, the schedule, gradient clipping and weight averaging.
        step_count: The total number of steps.
        steps_per_epoch: The number of steps in one pass over the training data.
        device: The device to which each batch is moved.
        dtype: The autocast type. float16 enables gradient scaling.
        callbacks: Notified of each event, in this order.
        milestones: See `compute_lr_factor`.

    Attributes:
        step: The number of completed steps.
        history: One row per validation: "step", "epoch", "rate", the mean of each loss term since
            the previous validation as "loss/<name>", and the metrics.
        loss_sums: The sum of each loss term since the last validation.
    """

    def __init__(
        self,
        objective: nn.Module,
        load_batches: Callable[[int], Iterable[TrainingBatch]],
        settings: OptimizationSettings,
        *,
        step_count: int,
        steps_per_epoch: int,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        callbacks: Sequence[Callback] = (),
        milestones: Sequence[float] | None = None,
    ) -> None:
        self.objective = objective
        self.load_batches = load_batches
        self.settings = settings
        self.step_count = step_count
        self.steps_per_epoch = steps_per_epoch
        self.device = device
        self.dtype = dtype
        self.callbacks = callbacks
        self.milestones = milestones
        self.scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)
        self.optimizer = build_optimizer(objective.train(), settings)
        self.parameters = [tensor for tensor in objective.parameters() if tensor.requires_grad]
        self.average = WeightAverage(self.parameters, settings.averaging)
        self.plateau = PlateauState()
        self.step = 0
        self.history: list[dict[str, float]] = []
        self.loss_sums: Counter[str] = Counter()
        self._stop_reason: str | None = None

    @property
    def last_validation_step(self) -> int:
        """The step of the latest validation, or 0."""
        return int(self.history[-1]["step"]) if self.history else 0

    @cached_property
    def _total_loss(self) -> nn.Module:
        return wrap_data_parallel(TotalLoss(self.objective))

    def fit(self) -> str:
        """Train from the current step until the last one, or until `request_stop` is called.

        Returns:
            The reason why training ended.

        Raises:
            DivergedError: If a loss term or a parameter is not finite.
        """
        if (idle_count := distributed.get_world_size() - self.settings.batch_size) > 0:
            logging.getLogger("workbench").warning(
                "batch_size is divided among the processes, so %d of them will be idle.", idle_count
            )
        self.broadcast_state()
        for callback in self.callbacks:
            callback.on_train_start(self)
        with closing(self._iterate_batches()) as batches:  # stops the data loader's workers
            reason = self._run_steps(batches) or f"All {self.step_count:,} steps are done."
        for callback in self.callbacks:
            callback.on_train_end(self)
        return reason

    def request_stop(self, reason: str = "A callback stopped training.") -> None:
        """End training in all ranks before the next step. `fit` then returns `reason`."""
        self._stop_reason = reason

    def _iterate_batches(self) -> Generator[TrainingBatch, None, None]:
        yield from self.load_batches(self.step)

    def _run_steps(self, batches: Iterator[TrainingBatch]) -> str | None:
        """Return the reason of the stop request, if one has ended training."""
        steps = range(self.step, self.step_count)
        with create_progress_bar(
            steps, "Training", initial=self.step, total=self.step_count
        ) as progress_bar:
            for _ in progress_bar:
                for reason in distributed.all_gather(self._stop_reason):
                    if reason is not None:
                        return reason
                losses = self.train_step(next(batches))
                for callback in self.callbacks:
                    callback.on_step_end(self, losses)
                if self.last_validation_step == self.step:
                    progress_bar.set_postfix(self._get_last_metrics())
        return None

    def _get_last_metrics(self) -> dict[str, float]:
        other_columns = ("step", "epoch", "rate", "loss/")
        row = self.history[-1]
        return {name: value for name, value in row.items() if not name.startswith(other_columns)}

    def train_step(self, batch: TrainingBatch) -> dict[str, float]:
        """Take one optimizer step, in which each rank is weighted by its number of images.

        Args:
            batch: This rank's shard of the step's images.

        Returns:
            The weighted mean of each loss term over the ranks. It is empty, and the parameters
            are unchanged, if no rank has a term.
        """
        lr_factor = compute_lr_factor(
            self.settings, self.step, self.step_count, self.plateau, self.milestones
        )
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * lr_factor
        if not self.objective.training:
            self.objective.train()
        if batch.seed is not None:
            seed_generators(batch.seed)
        with autocast(self.dtype, self.device):
            loss, terms, _ = self._total_loss(batch.to(self.device))
        self.step += 1
        ids_by_rank = distributed.all_gather(batch.ids if terms else [])
        image_count = sum(map(len, ids_by_rank))
        if not image_count:
            return {}
        # DistributedDataParallel divides the sum of the gradients by the world size.
        rank_weight = len(batch.ids) * len(ids_by_rank) / image_count
        local_terms = self._backpropagate_loss(loss * rank_weight, terms)
        losses: Counter[str] = Counter()
        for ids, values in zip(ids_by_rank, distributed.all_gather(local_terms), strict=True):
            if non_finite := [name for name, value in values.items() if not math.isfinite(value)]:
                raise DivergedError(
                    f"At step {self.step:,} the loss terms {format_list(non_finite)} were not "
                    f"finite, on the images {format_list(ids, len(ids))}. A lower learning_rate "
                    "may help."
                )
            image_fraction = len(ids) / image_count
            losses.update({name: value * image_fraction for name, value in values.items()})
        self._update_parameters()
        self.loss_sums.update(losses)
        return dict(losses)

    def _backpropagate_loss(self, loss: Tensor, terms: dict[str, Tensor]) -> dict[str, float]:
        """Backpropagate, and read the terms only once the backward pass is queued on the device."""
        wait_for_copy = start_copy_to_host(values=torch.stack([loss.detach(), *terms.values()]))
        self.scaler.scale(loss).backward()
        _, *values = wait_for_copy()["values"].tolist()
        return dict(zip(terms, values, strict=True))

    def _update_parameters(self) -> None:
        if self.settings.clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, self.settings.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.average.update(self.step)

    def broadcast_state(self) -> None:
        """Copy rank 0's parameters, buffers and averages to all ranks.

        Batch norm statistics follow each rank's own images, and machines may round differently.
        """
        tensors = [*self.parameters, *self.objective.buffers(), *self.average.weights]
        distributed.broadcast_tensors(tensors)

    def has_finite_parameters(self) -> bool:
        """Return whether all trainable parameters are finite."""
        return bool(nn.utils.get_total_norm(self.parameters).isfinite())

    def record_validation(self, metrics: Mapping[str, float]) -> None:
        """Append a row to `history`, and call every callback's `on_validation_end`."""
        step_count = self.step - self.last_validation_step
        row = {
            "step": self.step,
            "epoch": self.step / self.steps_per_epoch,
            "rate": self.optimizer.param_groups[0]["lr"],
        }
        row |= {f"loss/{name}": total / step_count for name, total in self.loss_sums.items()}
        self.history.append(row | dict(metrics))
        self.loss_sums = Counter()
        for callback in self.callbacks:
            callback.on_validation_end(self, metrics)

    def state_dict(self) -> dict[str, Any]:
        """Return the content of checkpoint.pt."""
        return {
            "model": self.objective.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "average": self.average.weights,
            "plateau": asdict(self.plateau),
            "history": self.history,
            "step": self.step,
            "sums": dict(self.loss_sums),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the content of a checkpoint.pt of any release."""
        self.objective.load_state_dict(state["model"])
        add_loss_parameters(state, self.optimizer, self.average.weights)
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.average.load_weights(state["average"])
        self.plateau = PlateauState(**state["plateau"])
        self.history = state["history"]
        # Version 0.1 saved only after a validation, and stored neither of these keys.
        self.step = state.get("step", self.last_validation_step)
        self.loss_sums = Counter(state.get("sums", {}))
