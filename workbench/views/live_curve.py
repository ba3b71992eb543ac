"""`LiveCurve`: a notebook figure of the loss and validation metrics, updated during training."""

import math
import time
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import plotly.graph_objects as go
from IPython.core.getipython import get_ipython
from IPython.display import display

from workbench.engine.trainer import Callback, Trainer
from workbench.views.theme import PlotlySpec, build_axis, build_figure, escape_plotly_text

UPDATE_INTERVAL = 2  # seconds
MAX_LOSS_POINTS = 200


class LiveCurve(Callback):
    """Plots the training loss and the validation metrics while a model trains.

    Training adds it in an interactive notebook, and not under papermill. The runs of one cell
    share one figure.
    """

    _displays_by_cell: ClassVar[dict[int, Any]] = {}  # only the latest execution count

    def on_train_start(self, trainer: Trainer) -> None:
        """Show the figure. A resumed run begins with the mean losses of its history."""
        self._points = [
            (row["step"], sum(value for name, value in row.items() if name.startswith("loss/")))
            for row in trainer.history
        ]
        self._recent_losses: list[float] = []
        self._metric_names: list[str] = []
        self._show_figure(trainer)

    def on_step_end(self, trainer: Trainer, losses: Mapping[str, float]) -> None:
        """Average the total loss over evenly spaced windows, and redraw at a limited rate."""
        if losses:
            self._recent_losses.append(sum(losses.values()))
        window_size = math.ceil(trainer.step_count / MAX_LOSS_POINTS)
        if self._recent_losses and trainer.step % window_size == 0:
            self._points.append((trainer.step, float(np.mean(self._recent_losses))))
            self._recent_losses = []
            self._update_figure(trainer)

    def on_validation_end(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        """Redraw, unless the figure has just been drawn."""
        self._metric_names = list(metrics)
        self._update_figure(trainer)

    def on_train_end(self, trainer: Trainer) -> None:
        """Draw the complete curves."""
        self._show_figure(trainer)

    def _update_figure(self, trainer: Trainer) -> None:
        if time.monotonic() >= self._next_update_time:
            self._show_figure(trainer)

    def _show_figure(self, trainer: Trainer) -> None:
        figure = self._build_figure(trainer).to_dict() | {"config": {"displayModeBar": False}}
        bundle = {"application/vnd.plotly.v1+json": figure, "text/plain": "Training curves"}
        execution_count = getattr(get_ipython(), "execution_count", 0)
        if handle := self._displays_by_cell.get(execution_count):
            handle.update(bundle, raw=True)
        else:
            self._displays_by_cell.clear()
            self._displays_by_cell[execution_count] = display(bundle, raw=True, display_id=True)
        self._next_update_time: float = time.monotonic() + UPDATE_INTERVAL

    def _build_figure(self, trainer: Trainer) -> go.Figure:
        traces: list[PlotlySpec] = [
            {
                "type": "scatter",
                "name": "loss",
                "x": [step for step, _ in self._points],
                "y": [loss for _, loss in self._points],
                "mode": "lines",
                "showlegend": False,
            }
        ]
        for name in self._metric_names:
            traces.append(
                {
                    "type": "scatter",
                    "name": escape_plotly_text(name),
                    "x": [row["step"] for row in trainer.history],
                    "y": [row.get(name) for row in trainer.history],
                    "mode": "lines+markers",
                    "xaxis": "x2",
                    "yaxis": "y2",
                }
            )
        if not self._metric_names:  # plotly omits the axes of a subplot without a trace
            traces.append({"type": "scatter", "x": [], "y": [], "xaxis": "x2", "yaxis": "y2"})
        step_range = [0, 1.02 * trainer.step_count]
        return build_figure(
            traces,
            f"Training: step {trainer.step:,} of {trainer.step_count:,}",
            height=280,
            xaxis=build_axis("step", domain=[0, 0.46], range=step_range),
            yaxis=build_axis("training loss", rangemode="tozero"),
            xaxis2=build_axis("step", domain=[0.55, 1], anchor="y2", range=step_range),
            yaxis2=build_axis("validation", anchor="x2", rangemode="tozero"),
            legend={"x": 0.55},
            showlegend=bool(self._metric_names),
        )
