"""Accuracy on real data, pretrained models and the paper's full size: `make quality`.

Each test prints the figures that docs/results.md quotes.
"""

import math
import os
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.app.benchmark import synthetic
from workbench.common.files import get_cache_root
from workbench.data.readers.vg150 import load_standard_vocabulary

pytestmark = pytest.mark.quality
PERSISTENT_CACHE = get_cache_root()
BASELINE, TDE, NRF = wb.Decision(), wb.Decision("tde"), wb.Decision(nrf=0.5)
CONTEXTS = ["motifs", "vctree", "vtranse"]


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    os.environ["WORKBENCH_CACHE"] = str(PERSISTENT_CACHE)  # image features take minutes to cache
    return tmp_path_factory.mktemp("quality")


@pytest.fixture
def image_study(real_data, output_directory):
    return wb.Study(real_data("vrd-photos"), out=output_directory)


def print_scores(*results):
    table = wb.compare(
        results, ["R@20", "R@100", "mR@100", "F@100", "mPCR", "precision", "F1", "mAP"]
    )
    print(f"\n{table.attrs['caption']}\n{table.round(1).to_string()}")


def assert_recall_matches_fp32(path, **settings):
    default_scores, fp32_scores = (
        wb.Run(path, precision=precision, **settings).compare([BASELINE, TDE])
        for precision in ("auto", "fp32")
    )
    recalls = [f"{name}@{k}" for name in ("R", "mR") for k in (20, 50, 100)]
    max_difference = max(
        abs(default[name] - fp32[name])
        for default, fp32 in zip(default_scores, fp32_scores, strict=True)
        for name in recalls
    )
    print(f"\n{default_scores[0].caption}: max recall difference to fp32 is {max_difference:.2f}")
    assert max_difference <= 0.2


def test_tde_csl_and_nrf_improve_their_metrics_on_vrd(real_data, output_directory):
    study = wb.Study(real_data("vrd"), out=output_directory)
    baseline, tde, nrf = study.scores([BASELINE, TDE, NRF])
    csl, csl_nrf = study.scores([BASELINE, NRF], loss="csl")
    print_scores(*study.scores([BASELINE], model="freq"), baseline, tde, nrf, csl, csl_nrf)
    assert baseline["R@100"] >= 55
    assert tde["mR@100"] >= 1.3 * baseline["mR@100"]
    assert csl["mPCR"] >= 1.25 * baseline["mPCR"]
    assert nrf["F1"] > baseline["F1"]
    assert csl_nrf["F1"] > csl["F1"]


def test_baseline_reaches_the_mean_recall_of_the_frequency_prior(real_data, output_directory):
    study = wb.Study(real_data("vrd"), out=output_directory)
    (prior,) = study.scores([BASELINE], model="freq")
    study.seeds = range(5)
    print_scores(prior, *(results := study.scores([BASELINE])))
    assert np.mean([scores["mR@100"] for scores in results]) >= prior["mR@100"]


def test_tuned_decision_reaches_its_target_on_vrd(real_data, output_directory):
    study = wb.Study(real_data("vrd"), out=output_directory)
    runs = [study.run(preset="balanced", seed=seed) for seed in range(5)]
    print_scores(*(results := [run.evaluate(run.tune()) for run in runs]))
    assert np.mean([scores["F@100"] for scores in results]) >= 38
    assert np.mean([scores["R@100"] for scores in results]) >= 45


@pytest.mark.parametrize(
    ("model", "fusion"), [("imp", "sum"), ("kern", "sum"), *((name, "gate") for name in CONTEXTS)]
)
def test_other_models_reach_90_percent_of_the_frequency_prior(image_study, model, fusion):
    (prior,) = image_study.scores([BASELINE], model="freq")
    (learned,) = image_study.scores([BASELINE], model=model, fusion=fusion)
    print_scores(prior, learned)
    assert learned["R@100"] >= 0.9 * prior["R@100"]


def test_frozen_features_outperform_layout_features(image_study):
    image_study.seeds = range(5)
    frozen, layout = (
        image_study.scores([BASELINE], features=name) for name in ("frozen", "layout")
    )
    for results in frozen, layout:
        print_scores(*results)
        print("R@100 by seed:", [round(scores["R@100"], 1) for scores in results])
    frozen_recall = np.mean([scores["R@100"] for scores in frozen])
    layout_recall = np.mean([scores["R@100"] for scores in layout])
    assert frozen_recall > layout_recall


@pytest.mark.parametrize("task", ["predcls", "sgcls"])
def test_every_context_outperforms_the_frequency_prior(image_study, task):
    prior, *learned = (
        image_study.scores([BASELINE], task=task, model=model)[0] for model in ["freq", *CONTEXTS]
    )
    print_scores(prior, *learned)
    assert min(scores["R@100"] for scores in learned) > prior["R@100"]


def test_default_precision_matches_fp32_on_real_images(image_study):
    assert_recall_matches_fp32(image_study.run(task="sgcls").path)


def test_sgdet_on_open_vocabulary_boxes(image_study):
    results = wb.Run(image_study.run().path, task="sgdet").compare([BASELINE, TDE])
    print_scores(*results)
    assert results[0]["R@100"] > 10


def test_the_detector_notebook_reaches_its_map_and_runs_sgdet(cli, output_directory, capsys):
    cli("reproduce", "detector", out=output_directory / "detector")
    results = pd.read_csv(output_directory / "detector" / "results.csv").pivot(
        index="method", columns="metric", values="value"
    )
    (detector,), (run,) = (
        output_directory.glob(f"detector/runs/{name}-*") for name in ("detector", "sgdet")
    )
    with capsys.disabled():
        print(detector_scores := wb.Detector(detector, "demo").evaluate())
        print(results[["mAP", "R@100", "mR@100"]].round(1))
        assert detector_scores["mAP"] >= 50
        assert results.loc["baseline", "R@100"] > 50
        for task in "sgcls", "sgdet":
            assert_recall_matches_fp32(run, task=task)


@pytest.mark.parametrize(
    ("task", "model"), [("predcls", "vtranse"), ("sgcls", "vctree"), ("sgdet", "motifs")]
)
def test_full_size_model_predicts_and_trains(tmp_path, task, model):
    synthetic.save_random_model(tmp_path / "random", model)
    images = synthetic.generate_images(tmp_path, 4)
    run = wb.Run(tmp_path / "random", task=task, score_threshold=0)
    parameter_count = sum(parameter.numel() for parameter in run.model.parameters())
    (predictions,) = run.predict(images[0], wb.Decision("te", nrf=1))
    pair_count = len(predictions.pairs)
    print(f"\n{model}: {parameter_count / 1e6:.0f} M parameters, {pair_count:,} pairs in {task}")
    assert 300e6 < parameter_count < 400e6
    assert len(predictions.objects.boxes) == (80 if task == "sgdet" else 12)
    assert np.isfinite(predictions.predicate_scores).all()
    if task == "sgdet":  # so that the random detector finds the annotated boxes
        predicted = [next(run.predict(image)).graphs for image in images]
        images = wb.SceneGraphs.concat(
            [replace(graph, relations=graph.relations[:5]) for graph in predicted]
        )
    del run
    data = wb.Dataset(
        "noise", load_standard_vocabulary(), {"train": images[:2], "val": images[2:3]}
    )
    settings = {"task": task, "steps": 2, "batch_size": 1, "score_threshold": 0, "mirror": False}
    (row,) = wb.train(data, tmp_path / "tuned", init=tmp_path / "random", **settings).history
    assert row["step"] == 2
    assert 0 < row["loss/predicates"] < math.inf
    shutil.rmtree(tmp_path)  # three gigabytes
