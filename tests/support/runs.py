"""Inspection and interruption of training runs."""

import json

import torch
from safetensors.torch import load_file

from workbench.engine.trainer import Trainer


def read_run_metadata(directory):
    return json.loads((directory / "run.json").read_text())


def assert_same_weights(first, second):
    weights = [load_file(directory / "weights.safetensors") for directory in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0, equal_nan=True)


def interrupt_at_step(monkeypatch, step):
    """Make the trainer raise KeyboardInterrupt at `step`, and then undo every patch."""
    original_train_step = Trainer.train_step

    def train_step(trainer, batch):
        if trainer.step == step:
            monkeypatch.undo()
            raise KeyboardInterrupt
        return original_train_step(trainer, batch)

    monkeypatch.setattr(Trainer, "train_step", train_step)
