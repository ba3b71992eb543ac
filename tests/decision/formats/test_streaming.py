"""Streamed predictions files: record order and memory use."""

import json
import tracemalloc

import numpy as np
import pytest

import workbench as wb
from workbench.app.benchmark import synthetic
from workbench.common import json_stream
from workbench.data.readers.vg150 import load_standard_vocabulary
from workbench.decision.formats import spool
from workbench.decision.formats.json_format import read_predictions, write_predictions
from workbench.metrics import file_evaluation

VOCABULARY = load_standard_vocabulary()


def write_random_predictions(path, images, top):
    targets = synthetic.generate_graphs(np.random.default_rng(0), images)
    write_predictions(
        path, synthetic.generate_sgdet_predictions(targets, 20, top), VOCABULARY, "sgdet", "none"
    )
    return wb.Dataset("random", VOCABULARY, {"test": targets})


def test_record_order_does_not_change_the_scores(tmp_path, monkeypatch):
    monkeypatch.setattr(file_evaluation, "PAIRS_PER_UPDATE", 100)
    data = write_random_predictions(path := tmp_path / "a.json", 20, 30)
    targets = data.split("test")
    predicted = wb.Predictions.concat([*synthetic.generate_sgdet_predictions(targets, 20, 30)])
    restored = wb.Predictions.concat([*read_predictions(path).images.values()])
    assert np.array_equal(restored.predicate_scores, predicted.predicate_scores)
    evaluator = wb.Evaluator(VOCABULARY, "sgdet", wb.ZeroShot(data.collect_seen_triplets()))
    evaluator.update(targets, predicted)
    content = json.loads(path.read_bytes())
    path.write_text(json.dumps({"images": content.pop("images")[::-1]} | content))
    assert wb.evaluate_predictions(path, data).metrics == pytest.approx(evaluator.compute().metrics)


def test_predicate_scores_are_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "CHUNK_SIZE", 1 << 16)
    monkeypatch.setattr(spool, "MAX_MEMORY_BYTES", 1)
    peaks = []
    for image_count in 1, 10, 50:  # the first also builds the validators
        write_random_predictions(tmp_path / "a.json", image_count, 150)
        tracemalloc.start()
        assert len(read_predictions(tmp_path / "a.json").images) == image_count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    score_bytes = 40 * 150 * 51 * 4  # bytes, for the 40 additional images
    assert peaks[2] - peaks[1] < score_bytes / 3
