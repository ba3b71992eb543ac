"""The quality targets of Pixels2Graphs (`make quality`). The tests print the documented figures."""

import math
import time

import pytest

import workbench as wb
from workbench.data.synthetic.demo import generate_demo

pytestmark = pytest.mark.quality
TEN_MINUTES = 600


def train_and_evaluate(data, output_directory, **settings):
    """Return a default run's test scores without and with NRF, and its training CPU seconds."""
    start = time.process_time()
    run = wb.train(data, output_directory, model="px2graph", **settings)
    seconds = time.process_time() - start
    results = run.compare([wb.Decision(), wb.Decision(nrf=0.5)])
    table = wb.compare(results, ["R@100", "mR@100", "precision", "F1", "mAP"])
    print(f"\n{table.attrs['caption']} {seconds:.0f} CPU seconds\n{table.round(1).to_string()}")
    return *results, seconds


@pytest.mark.parametrize(
    ("task", "loss"), [("predcls", "ce"), ("predcls", "csl"), ("sgcls", "ce"), ("sgdet", "ce")]
)
def test_demo_recall_is_near_freq(tmp_path, task, loss):
    freq = wb.train("demo", tmp_path / "freq", model="freq", features="layout").evaluate()["R@100"]
    scores, filtered, seconds = train_and_evaluate("demo", tmp_path / "run", task=task, loss=loss)
    print(f"FREQ's R@100 in predcls: {freq:.1f}")
    assert scores["R@100"] >= 0.8 * freq
    assert filtered["precision"] > scores["precision"]
    assert seconds < TEN_MINUTES


def test_real_images_train_within_time_limit(real_data, tmp_path):
    scores, _, seconds = train_and_evaluate(real_data("vrd-photos"), tmp_path / "run")
    assert scores["R@100"] > 0
    assert seconds < TEN_MINUTES


def test_the_paper_preset_takes_a_step_at_full_size(tmp_path):
    data = generate_demo(train_count=4, test_count=1)
    run = wb.train(data, tmp_path / "run", model="px2graph", preset="paper", steps=1)
    print(f"\n{sum(x.numel() for x in run.model.parameters()):,} parameters")
    assert all(map(math.isfinite, run.history[-1].values()))
    assert run.history[-1]["loss/push"] == pytest.approx(64, rel=0.1)  # new tags nearly coincide
