"""`Run`: its data, its caches, and the commands that use it."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import workbench as wb
from tests.support.builders import record_effect_logits
from tests.support.paths import PARITY_DIRECTORY
from tests.support.settings import TINY_SETTINGS
from workbench.common import cache
from workbench.features import pooling

FROZEN_SETTINGS = TINY_SETTINGS | {"backbone": "pixels", "word_vectors": None}


@pytest.fixture
def project(tmp_path):
    """A directory with a dataset, and a run that refers to it."""
    shutil.copytree(PARITY_DIRECTORY / "vg", tmp_path / "project" / "vg")
    wb.train(tmp_path / "project" / "vg", tmp_path / "project" / "run", **FROZEN_SETTINGS)
    return tmp_path / "project"


def test_moved_run_locates_its_data_or_requires_the_data_argument(project, tmp_path):
    before = wb.Run(project / "run").evaluate().to_dict()
    assert str(tmp_path) not in (project / "run" / "run.json").read_text()
    moved = project.rename(tmp_path / "moved")
    assert wb.Run(moved / "run").evaluate().to_dict() == before
    isolated_run = (moved / "run").rename(tmp_path / "alone")
    with pytest.raises(wb.WorkbenchError, match="data="):
        wb.Run(isolated_run).evaluate()
    assert wb.Run(isolated_run, moved / "vg").evaluate().to_dict() == before


def test_changed_images_boxes_or_settings_invalidate_caches(project):
    def read_branches(**settings):
        return wb.Run(project / "run", **settings).evidence()["1818"].branches

    first = read_branches()
    assert torch.equal(read_branches()["context"], first["context"])
    assert len([*(project / "run" / "evidence").glob("[!.]*")]) == 1
    assert not torch.equal(read_branches(fill="zero")["wiped_context"], first["wiped_context"])
    image_directory = project / "vg" / "VG_100K"
    ImageOps.invert(Image.open(image_directory / "1818.jpg")).save(image_directory / "1818.jpg")
    assert not torch.equal(read_branches()["visual"], first["visual"])
    features, image = (
        pooling.FeatureCache("pixels"),
        wb.load_dataset(project / "vg").split("test")[0],
    )
    features.fill_entries(image)
    assert (
        features.read_features(image)[0]
        != features.read_features(replace(image, boxes=image.boxes / 2))[0]
    ).any()


def test_evidence_over_the_budget_is_a_seeded_sample(tiny_run):
    run = tiny_run(seed=1)
    complete, sample = run.evidence(), run.evidence(budget=100_000)
    assert (complete.is_sampled, sample.is_sampled) == (False, True)
    assert 1 < len(sample.targets) < len(complete.targets)
    assert sum(path.stat().st_size for path in (run.path / "evidence").rglob("*.*")) <= 100_000
    assert run.evidence(budget=100_000).targets.ids.tolist() == sample.targets.ids.tolist()
    name = sample.targets.ids[1]
    # The complete store has been evicted, and is recomputed.
    torch.testing.assert_close(complete[name].factual(), sample[name].factual())
    torch.testing.assert_close(
        sample[name].factual(), next(run.record(sample.targets[name])).factual()
    )


def test_an_interrupted_cache_keeps_its_finished_shards(monkeypatch):
    monkeypatch.setattr(cache, "SHARD_SIZE", 2)
    computed = []

    def compute(index):
        computed.append(index)
        if computed == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return {"value": np.array([index])}

    with pytest.raises(KeyboardInterrupt):
        cache.ArrayCache("test").store_missing_entries("abcde", partial(map, compute))
    (second := cache.ArrayCache("test")).store_missing_entries("abcde", partial(map, compute))
    assert computed[4:] == [2, 3, 4]
    assert [second.get_entry(key)["value"].item() for key in "abcde"] == [0, 1, 2, 3, 4]


def test_each_pair_reads_its_own_union_feature(tiny_run):
    run = tiny_run()
    image = run.split()[0]
    reversed_boxes = replace(
        image, boxes=image.boxes[::-1].copy(), labels=image.labels[::-1].copy()
    )
    forward, backward = (
        next(run.record(graphs)).branches["visual"] for graphs in (image, reversed_boxes)
    )
    torch.testing.assert_close(forward, backward.flip(0), atol=1e-4, rtol=0)


def test_zero_shot_triplets_are_absent_from_the_training_data(tiny_run, small_demo):
    run = tiny_run()
    trained = {*map(tuple, run.split("train").triplets.tolist())}
    # Other training data changes nothing: the model was not trained on it.
    other = replace(small_demo, stored=small_demo.stored | {"train": small_demo.stored["test"]})
    expected = [tuple(triplet) not in trained for triplet in run.split().triplets.tolist()]
    assert wb.Run(run.path, other).evaluate().relations["zero_shot"].tolist() == expected
    assert 0 < sum(expected) < len(expected)


def test_names_are_matched_across_vocabularies_or_listed(tiny_run, small_demo):
    run, names = tiny_run(), small_demo.vocabulary
    shuffled = wb.Vocabulary.from_names(
        [name.upper() for name in names.classes[:0:-1]], names.predicates[:0:-1]
    )
    other = wb.Run(run.path, small_demo.remap_labels(shuffled))
    assert other.evaluate().to_dict() == run.evaluate().to_dict()
    np.testing.assert_array_equal(
        record_effect_logits(other, other.split(), "tde"),
        record_effect_logits(run, run.split(), "tde"),
    )
    incompatible = replace(
        small_demo, vocabulary=replace(names, classes=(*names.classes[:-1], "yak"))
    )
    with pytest.raises(wb.WorkbenchError, match="lacks the classes yak"):
        wb.Run(run.path, incompatible).evaluate()


def test_predcls_model_rejects_sgcls(tiny_run, small_demo):
    with pytest.raises(wb.WorkbenchError, match="trained for predcls"):
        wb.Run(tiny_run().path, small_demo, task="sgcls")


@pytest.mark.parametrize("decision", [{}, {"effect": "tde"}, {"effect": "te", "nrf": 0.9}])
def test_a_predictions_file_scores_as_its_model_does(cli, project, decision):
    data, output_path = project / "vg", project / "predictions.txt"
    cli("predict", data=data, checkpoint=project / "run", out=output_path, **decision)
    direct = json.loads(
        cli("evaluate", "--json", data=data, checkpoint=project / "run", **decision)
    )
    from_file = json.loads(cli("evaluate", "--json", data=data, predictions=output_path))
    metric_names = [name for name in direct if "@" in name and "zR" not in name] + [
        "mPCR",
        "F1",
        "eCE",
    ]
    assert [from_file[name] for name in metric_names] == pytest.approx(
        [direct[name] for name in metric_names]
    )
    if decision == {"effect": "tde"}:
        assert "factual" in cli("evaluate", data=data, predictions=output_path, nrf=0.5, fails=True)


def test_tuning_reads_the_validation_split_only(tiny_run, small_demo):
    run = tiny_run()
    run_without_test = wb.Run(
        run.path, replace(small_demo, stored={"train": small_demo.stored["train"]})
    )
    best = run.evaluate(run_without_test.tune(), "val")["F@100"]
    assert best >= max(
        scores["F@100"] for scores in run.compare([*map(wb.Decision, run.effects)], "val")
    )


def test_newer_run_format_is_rejected(project):
    metadata_path = project / "run" / "run.json"
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | {"format": 99}))
    with pytest.raises(wb.WorkbenchError, match="format 99"):
        wb.Run(project / "run")


def test_help_imports_no_torch_and_errors_show_no_traceback():
    command = [sys.executable, "-X", "importtime", "-m", "workbench"]
    help_result = subprocess.run([*command, "--help"], capture_output=True, text=True, check=True)
    assert "reproduce" in help_result.stdout
    assert "torch" not in help_result.stderr
    error_result = subprocess.run(
        [sys.executable, "-m", "workbench", "stats", "nowhere"], capture_output=True, text=True
    )
    assert (error_result.returncode, error_result.stderr.count("\n"), error_result.stdout) == (
        1,
        1,
        "",
    )


def test_weights_have_the_permissions_of_run_json(tiny_run):
    modes = {
        (tiny_run().path / name).stat().st_mode for name in ("run.json", "weights.safetensors")
    }
    assert len(modes) == 1
