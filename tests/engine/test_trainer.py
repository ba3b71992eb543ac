"""The trainer, its callbacks and the execution options."""

from dataclasses import dataclass
from itertools import repeat

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.settings import TINY_SETTINGS
from workbench.common.devices import CPU
from workbench.common.optimization_settings import OptimizationSettings
from workbench.engine.callbacks import Validation
from workbench.engine.trainer import Trainer


@dataclass
class StubBatch:
    ids = ("0",)
    seed = None

    def to(self, device):
        return self


class LinearObjective(nn.Linear):
    def forward(self, batch):
        return {"loss": 100 * self.weight.sum()}


class EventRecorder(wb.Callback):
    def __init__(self, stop_step=None):
        self.events, self.stop_step = [], stop_step

    def on_train_start(self, trainer):
        self.events.append(("start", trainer.step))

    def on_step_end(self, trainer, losses):
        assert "predicates" in losses
        self.events.append(("step", trainer.step))
        if trainer.step == self.stop_step:
            trainer.request_stop("The step limit is reached.")

    def on_validation_end(self, trainer, metrics):
        assert metrics.items() <= trainer.history[-1].items()
        self.events.append(("validation", trainer.step))

    def on_train_end(self, trainer):
        self.events.append(("end", trainer.step))


def test_validation_uses_the_mean_of_the_clipped_steps():
    constant = {"optimizer": "sgd", "schedule": "plateau", "warmup_steps": 0, "weight_decay": 0}
    settings = OptimizationSettings.create(learning_rate=1, averaging=1, **constant)
    objective = LinearObjective(1, 1, bias=False)
    nn.init.zeros_(objective.weight)
    trainer = Trainer(
        objective,
        lambda first_step: repeat(StubBatch()),
        settings,
        step_count=2,
        steps_per_epoch=2,
        device=CPU,
        callbacks=[Validation(lambda: {"weight": objective.weight.item()}, dict)],
    )
    trainer.fit()
    # Each gradient is clipped to 5, and the second step adds 0.9 of the first.
    assert trainer.history[0]["weight"] == pytest.approx(-(5 + 14.5) / 2)
    assert objective.weight.item() == pytest.approx(-14.5)


def test_callbacks_receive_the_events_and_options_do_not_rename_a_run(tmp_path, small_demo):
    settings, recorder = TINY_SETTINGS | {"steps": 3, "validate_every": 2}, EventRecorder()
    options = {"device": "cpu", "loader_workers": 0, "deterministic": True}
    run = wb.train_once(small_demo, tmp_path, callbacks=[recorder], **options, **settings)
    assert recorder.events == [
        *[("start", 0), ("step", 1), ("step", 2), ("validation", 2)],
        *[("step", 3), ("validation", 3), ("end", 3)],
    ]
    assert run.device == run.on(small_demo).device == CPU
    assert wb.train_once(small_demo, tmp_path, **settings).path == run.path
    assert '"cpu"' not in (run.path / "run.json").read_text()


def test_a_run_that_a_callback_stops_is_validated_and_finished(tmp_path, small_demo):
    run = wb.train(small_demo, tmp_path, callbacks=[EventRecorder(stop_step=2)], **TINY_SETTINGS)
    assert [row["step"] for row in run.history] == [2]
    assert (run.metadata.status, run.metadata.reason) == ("finished", "The step limit is reached.")


@pytest.mark.parametrize("train", [wb.train, wb.train_detector])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", "gpu"),
        ("callbacks", [print]),
        ("callbacks", wb.Callback()),
        ("loader_workers", -1),
    ],
)
def test_an_invalid_option_is_rejected_before_any_output(tmp_path, train, name, value):
    with pytest.raises(wb.WorkbenchError, match=name):
        train("demo", tmp_path / "run", **{name: value})
    assert not (tmp_path / "run").exists()


def test_an_absent_device_is_rejected_by_every_entry_point(tiny_run, small_demo, tmp_path):
    run, device = tiny_run(), f"cuda:{torch.cuda.device_count()}"
    study = wb.Study(small_demo, out=tmp_path, device=device)
    calls = [
        study.run,
        lambda: wb.Grid(study),
        lambda: wb.Run(run.path, device=device),
        lambda: wb.Detector(run.path, device=device),
        lambda: wb.train_retriever(run, device=device),
        lambda: wb.predict(wb.sample_photo(), checkpoint=run, device=device),
        lambda: wb.explore(run, device=device),
    ]
    for call in calls:
        with pytest.raises(wb.WorkbenchError, match=f"device='{device}' is not available"):
            call()
