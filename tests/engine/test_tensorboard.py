"""The TensorBoard log of a run, as TensorBoard's own reader sees it."""

import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import workbench as wb
from tests.support.builders import generate_dataset
from tests.support.settings import TINY_SETTINGS

SETTINGS = TINY_SETTINGS | {"epochs": None, "steps": 6, "validate_every": 3, "word_vectors": None}


class InterruptAtStep(wb.Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, trainer, losses):
        if trainer.step == self.step:
            raise KeyboardInterrupt


def read_scalars(run_directory):
    """Return the (step, value) pairs of each tag, on which both of TensorBoard's readers agree."""
    directory = str(run_directory / "tensorboard")
    events = event_accumulator.EventAccumulator(directory).Reload()
    scalars = {
        tag: [(event.step, event.value) for event in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }
    plugin_events = plugin_event_accumulator.EventAccumulator(directory).Reload()
    for tag, points in scalars.items():
        assert [event.step for event in plugin_events.Tensors(tag)] == [step for step, _ in points]
    return scalars


def test_the_log_matches_the_history_after_resuming_and_overwriting(tmp_path):
    dataset = generate_dataset()
    run = wb.train(dataset, tmp_path / "whole", **SETTINGS)
    expected = read_scalars(run.path)
    assert expected["validation/R@100"] == [
        (row["step"], pytest.approx(row["R@100"])) for row in run.history
    ]
    steps, losses = zip(*expected["loss/total"], strict=True)
    assert steps == (1, 2, 3, 4, 5, 6)
    loss_terms = [value for name, value in run.history[0].items() if name.startswith("loss/")]
    assert sum(losses[:3]) / 3 == pytest.approx(sum(loss_terms))
    assert expected["learning_rate"][-1] == (6, pytest.approx(run.history[-1]["rate"]))

    directory = tmp_path / "resumed"
    with pytest.raises(KeyboardInterrupt):
        wb.train(dataset, directory, callbacks=[InterruptAtStep(6)], **SETTINGS)
    assert len(read_scalars(directory)["loss/total"]) == 5  # two steps after the checkpoint
    wb.train(dataset, directory, resume=True)
    assert read_scalars(directory) == expected

    (directory / "tensorboard" / "notes.txt").write_text("mine")
    wb.train(dataset, directory, overwrite=True, **SETTINGS | {"steps": 2})
    assert [step for step, _ in read_scalars(directory)["loss/total"]] == [1, 2]
    assert len([*directory.glob("tensorboard/events.*")]) == 1
    assert (directory / "tensorboard" / "notes.txt").read_text() == "mine"


def test_an_unwritable_log_does_not_end_training(tmp_path, caplog):
    class BlockLog(wb.Callback):
        def on_train_start(self, trainer):
            (tmp_path / "tensorboard").write_text("mine")

    run = wb.train(generate_dataset(), tmp_path, callbacks=[BlockLog()], **SETTINGS)
    assert len(run.history) == 2
    assert caplog.text.count("TensorBoard logging has stopped") == 1
