"""The script that each of two ranks runs: `distributed_worker.py OUTPUT_DIRECTORY`.

Starting a process takes seconds, so one launch collects all results, and
tests/engine/test_distributed_training.py checks them.
"""

import os
import pickle
import signal
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

import workbench as wb
from workbench.common import cache, distributed
from workbench.common.devices import CPU
from workbench.common.optimization_settings import OptimizationSettings
from workbench.data.synthetic.demo import generate_demo
from workbench.engine import callbacks
from workbench.engine.trainer import Trainer
from workbench.features.base import FeatureExtractor
from workbench.runs.training.objective import RelationObjective

TINY_WIDTHS = {"feature_width": 32, "hidden_width": 32, "pair_width": 32}
MAIN_SETTINGS = TINY_WIDTHS | {"epochs": 3, "batch_size": 7, "task": "sgcls"}
SHORT_SETTINGS = TINY_WIDTHS | {"steps": 2, "batch_size": 3}
SETTINGS_BY_VARIANT = {
    "vctree": SHORT_SETTINGS | {"model": "vctree", "fusion": "gate", "loss": "csl"},
    "idle": SHORT_SETTINGS | {"model": "vtranse", "batch_size": 1},
    "penet": SHORT_SETTINGS | {"model": "penet", "task": "sgcls"},
    "plain": SHORT_SETTINGS | {"model": "transformer", "fusion": "none"},
    "imp": SHORT_SETTINGS | {"model": "imp"},
    "kern": SHORT_SETTINGS | {"model": "kern", "task": "sgcls"},
    "freq": {"model": "freq"},
    "px2graph": SHORT_SETTINGS | {"model": "px2graph", "input_side": 64, "feature_width": 12},
}
DETECTOR_SETTINGS = {
    "steps": 2,
    "batch_size": 3,
    "short_side": 64,
    "pyramid_width": 8,
    "head_width": 16,
}
DECISIONS = [wb.Decision(), wb.Decision("tde"), wb.Decision("te", nrf=0.9)]
INFERENCE_BATCH_SIZES = [1, 3, 128]  # 19 passes, 7 passes, and fewer passes than processes


def build_dataset():
    return generate_demo(train_count=60, test_count=19)


def build_detector_dataset():
    return generate_demo(train_count=10, test_count=3)


def evaluate_decisions(run, images_per_pass):
    with patch.object(FeatureExtractor, "images_per_pass", images_per_pass):
        return run.compare(DECISIONS)


@dataclass
class StubBatch:
    ids: list[str]
    seed = None

    def to(self, device):
        return self


class StubObjective(nn.Module):
    """A mean over images. `unused` has no gradient, and `rare` only for one image."""

    def __init__(self):
        super().__init__()
        self.unused, self.common, self.rare = (nn.Parameter(torch.ones(2, 3)) for _ in range(3))

    def forward(self, batch):
        targets = torch.tensor([*map(float, batch.ids)])[:, None, None]
        loss = (self.common - targets).square().mean()
        if "4" in batch.ids:
            loss = loss + self.rare.square().sum() / len(batch.ids)
        return {"loss": loss}


def train_stub_objective(batch_size):
    settings = OptimizationSettings.create(
        optimizer="sgd", batch_size=batch_size, learning_rate=0.1, clip=None
    )
    objective = StubObjective()
    ids = np.arange(12 * batch_size).reshape(12, -1) % 7
    batches = [StubBatch(distributed.get_shard([*map(str, row)])) for row in ids]
    trainer = Trainer(objective, list, settings, step_count=12, steps_per_epoch=12, device=CPU)
    losses = [trainer.train_step(batch)["loss"] for batch in batches]
    return objective.state_dict(), losses


class StopInSecondRank(wb.Callback):
    def on_step_end(self, trainer, losses):
        if distributed.get_rank() == 1:
            trainer.request_stop("Stopped by rank 1.")


def fail_in_backward(terms):
    terms["visual"].register_hook(raise_error)
    return terms


def train_model(out, **settings):
    """Train, and return the weights that this rank had when training ended."""
    original = RelationObjective.recompute_statistics
    final_weights = {}

    def recompute_and_record(objective, batches):
        original(objective, batches)
        final_weights.update(objective.model.state_dict())

    with (
        patch.object(RelationObjective, "recompute_statistics", recompute_and_record),
        patch.object(FeatureExtractor, "images_per_pass", 16),
    ):
        wb.train(build_dataset(), out, **settings)
    return final_weights


def inject_at_step(step, transform):
    """Return a patch that passes the loss terms of rank 1 through `transform` at `step`."""
    original = RelationObjective.forward
    calls = []

    def forward(objective, *batch):
        terms = original(objective, *batch)
        calls.append(terms)
        return transform(terms) if (distributed.get_rank(), len(calls)) == (1, step) else terms

    return patch.object(RelationObjective, "forward", forward)


def kill_at_step(step, out):
    with (
        inject_at_step(step, lambda _: os.kill(os.getpid(), signal.SIGKILL)),
        patch.object(callbacks, "CHECKPOINT_INTERVAL", 0),
    ):
        train_model(out, **MAIN_SETTINGS)


def capture_error(job):
    try:
        job()
    except wb.WorkbenchError as error:
        return str(error)
    return None


def raise_error(_):
    raise wb.WorkbenchError("An image is missing.")


def fill_shared_cache():
    computed = []

    def compute(index):
        computed.append(index)
        time.sleep(0.05)
        return {"value": np.array([index])}

    array_cache = cache.ArrayCache("shared")
    keys = [str(index) for index in range(21)]
    with distributed.propagate_errors():
        distributed.all_gather(None)
        array_cache.store_missing_entries(keys, partial(map, compute))
    return computed, [array_cache.get_entry(key)["value"].item() for key in keys]


def collect_results(directory):
    results = {
        "main": train_model(directory / "main", **MAIN_SETTINGS),
        "cached": fill_shared_cache(),
    }
    results["variants"] = {
        name: train_model(directory / name, **settings)
        for name, settings in SETTINGS_BY_VARIANT.items()
    }
    run = wb.Run(directory / "main", build_dataset())
    results["scores"] = {size: evaluate_decisions(run, size) for size in INFERENCE_BATCH_SIZES}
    results["tuned"] = run.tune("tde")
    results["stored"] = len(list(run.evidence()))
    with distributed.propagate_errors():
        results["stub_objective"] = {size: train_stub_objective(size) for size in (1, 3, 4)}
    backbone = directory / "resnext.pth"
    detector = wb.train_detector(
        build_detector_dataset(), directory / "detector", backbone=backbone, **DETECTOR_SETTINGS
    )
    results["detector"] = detector.evaluate()
    paper_settings = {
        "task": "sgcls",
        "detector": detector.path,
        "score_threshold": 0,
        "max_boxes": 8,
    }
    wb.train(build_detector_dataset(), directory / "paper", **SHORT_SETTINGS | paper_settings)
    results["sgdet"] = wb.Run(
        directory / "paper", build_detector_dataset(), task="sgdet"
    ).evaluate()

    for name, transform in {
        "nan": lambda terms: terms | {"visual": terms["visual"] * torch.nan},
        "forward": raise_error,
        "backward": fail_in_backward,
        "empty": lambda _: {},
    }.items():
        with inject_at_step(2, transform):
            results[name] = capture_error(partial(train_model, directory / name, **SHORT_SETTINGS))
    train_model(directory / "stopped", **SHORT_SETTINGS, callbacks=[StopInSecondRank()])
    results["directories"] = capture_error(
        partial(train_model, directory / f"rank-{distributed.get_rank()}", **SHORT_SETTINGS)
    )
    results["seeds"] = capture_error(
        partial(train_model, directory / "seeds", **SHORT_SETTINGS, seed=distributed.get_rank())
    )
    results["splits"] = capture_error(
        partial(run.evaluate, split=["val", "test"][distributed.get_rank()])
    )
    if distributed.is_main_process():
        results["unmatched_call"] = capture_error(run.evaluate)
    (directory / f"{distributed.get_rank()}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    collect_results(Path(sys.argv[1]))
