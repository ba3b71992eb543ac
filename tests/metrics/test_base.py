"""The `Metric` interface: adding a metric, and merging the state of several evaluators."""

import json
import pickle

import numpy as np
import pytest

import workbench as wb
from tests.support.builders import ON, RIDING, VOCABULARY, build_predictions, build_scene
from workbench.app.console import format_scores
from workbench.common import registry
from workbench.metrics.base import METRICS, Metric
from workbench.metrics.evaluator import compute_metrics_fingerprint, list_metric_names
from workbench.metrics.options import EvaluationOptions


class ImageHitRate(Metric):
    """The percentage of images whose first prediction is correct."""

    def __init__(self, config):
        super().__init__(config)
        self.hit_count = 0
        self.image_count = 0

    def update(self, targets, predictions, matches):
        self.hit_count += int(matches.is_correct[matches.prediction_ranks == 0].sum())
        self.image_count += len(targets)

    def merge_state(self, other):
        self.hit_count += other.hit_count
        self.image_count += other.image_count

    def compute(self):
        return {"hit@1": 100 * self.hit_count / self.image_count}


@pytest.fixture
def evaluator(monkeypatch):
    monkeypatch.setitem(METRICS.builtin_entries, "hit_rate", ImageHitRate)
    return wb.Evaluator(VOCABULARY, "sgdet", wb.ZeroShot(np.zeros((0, 3))))


@pytest.fixture
def batches():
    batches = []
    for index, predicate in enumerate([ON, RIDING, ON, ON]):
        targets = build_scene([(0, 1, ON)], str(index))
        batches.append((targets, build_predictions(targets, [(0, 1, predicate, 0.9)])))
    return batches


def test_registered_metric_is_reported_and_serialized(evaluator, batches):
    for batch in batches:
        evaluator.update(*batch)
    scores = evaluator.compute()
    assert scores["hit@1"] == scores.to_dict()["hit@1"] == 75
    assert wb.Scores.from_arrays(scores.to_arrays()).metrics == scores.metrics


def test_scores_equal_the_values_of_every_metric(evaluator, batches):
    for batch in batches:
        evaluator.update(*batch)
    values = {}
    for metric in evaluator.state.metrics.values():
        values |= metric.compute()
    scores = evaluator.compute()
    assert values | {"F1": scores["F1"]} == scores.metrics


def test_merged_states_equal_one_evaluator(evaluator, batches):
    merged = evaluator.create_empty_copy()
    for batch in batches:
        evaluator.update(*batch)
        shard = evaluator.create_empty_copy()
        shard.update(*batch)
        merged.state.merge_state(pickle.loads(pickle.dumps(shard.state)))
    assert merged.compute().to_dict() == evaluator.compute().to_dict()


def test_constrained_update_omits_the_other_metrics(evaluator, batches):
    evaluator.update_constrained(*batches[0])
    metrics = evaluator.compute().metrics
    assert metrics["R@20"] == 100
    assert not {"hit@1", "mAP", "ngR@20"} & metrics.keys()


def test_scores_stored_without_the_newer_fields_open(evaluator, batches):
    evaluator.update(*batches[0])
    arrays = evaluator.compute().to_arrays()
    metadata = json.loads(arrays["metadata"].item())
    names = "predicates", "detection_map", "warnings", "provenance", "has_zero_shot_list"
    metadata = {name: metadata[name] for name in names} | {"about": {"protocol": "vrd"}}
    del arrays["pair_R"]
    scores = wb.Scores.from_arrays(arrays | {"metadata": np.array(json.dumps(metadata))})
    assert scores.options.rules.is_pooled
    assert scores.to_dict()["per_predicate"] == {"on": {"count": 1, "recall": 100}}
    assert "pair_R@20" not in scores


def test_fingerprint_depends_on_the_metrics_and_the_options(monkeypatch):
    changes = {}, {"protocol": "oi"}, {"k": 5}, {"predicates_per_pair": 2}, {"relation_nms": True}
    keys = [compute_metrics_fingerprint(EvaluationOptions.create(**change)) for change in changes]
    assert compute_metrics_fingerprint() == keys[0]
    monkeypatch.setitem(METRICS.builtin_entries, "hit_rate", ImageHitRate)
    keys.append(compute_metrics_fingerprint())
    keys.append(compute_metrics_fingerprint(hyperparameters={"hit_rate": {"k": 2}}))
    assert len(set(keys)) == len(keys)


def test_metric_names_are_listed_without_predictions(evaluator, batches):
    evaluator.update(*batches[0])
    assert set(list_metric_names(VOCABULARY, "sgdet")) >= evaluator.compute().metrics.keys()
    assert "ngR@20" not in list_metric_names(VOCABULARY, "sgdet", brief=True)


def register_constant_metric(values):
    @wb.register_metric("constant")
    class ConstantMetric(ImageHitRate):
        def compute(self):
            return values


def test_user_metric_reaches_brief_scores_the_terminal_and_the_fingerprint(monkeypatch, batches):
    monkeypatch.setattr(registry, "_user_components", {})
    keys = {compute_metrics_fingerprint()}
    for value in 1, 2:
        register_constant_metric({"hit@1": np.float32(value)})
        keys.add(compute_metrics_fingerprint())
    assert len(keys) == 3
    evaluator = wb.Evaluator(VOCABULARY, "predcls", wb.ZeroShot(np.zeros((0, 3))))
    evaluator.update_constrained(*batches[0])
    scores = wb.Scores.from_arrays(evaluator.compute().to_arrays())
    assert wb.compare([scores], ["hit@1"])["hit@1"].tolist() == [2]
    assert "hit@1 2.00" in format_scores(scores)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (0.5, "must return a dict of numbers by name; got 0.5"),
        ({"hits": [1, 2]}, "must return a dict of numbers"),
        ({"R@100": 1}, "returns 'R@100', which another metric has"),
        ({"predicate_rank": 1}, "returns 'predicate_rank'"),
    ],
)
def test_invalid_values_of_a_user_metric_are_rejected(monkeypatch, batches, values, message):
    monkeypatch.setattr(registry, "_user_components", {})
    register_constant_metric(values)
    evaluator = wb.Evaluator(VOCABULARY, "predcls", wb.ZeroShot(np.zeros((0, 3))))
    evaluator.update(*batches[0])
    with pytest.raises(wb.WorkbenchError, match=f"'constant' {message}"):
        evaluator.compute()
