"""Each kind of registered component, from a notebook cell and from the command line."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support.builders import generate_dataset
from tests.support.paths import TESTS_DIRECTORY
from tests.support.runs import assert_same_weights, read_run_metadata
from tests.support.settings import TINY_SETTINGS
from workbench.common import registry
from workbench.runs.training.location import resolve_run_location

EXTENSION_FILE = TESTS_DIRECTORY / "support" / "extensions.py"
SETTINGS = TINY_SETTINGS | {"word_vectors": None}
COMPONENT_SETTINGS = SETTINGS | {
    "model": "mlp",
    "mlp.width": 5,
    "loss": "margin",
    "margin.growth": 0.1,
    "auxiliary_losses": "probe,constant",
    "probe.weight": 0.5,
    "constant.value": 3,
    "pair_sampler": "fewer",
    "fewer.fraction": 0.5,
    "image_sampler": "leading",
    "leading.image_count": 9,
    "transforms": "merge",
    "merge.source": 2,
    "features": "areas",
    "areas.scale": 0.1,
}


@pytest.fixture(autouse=True)
def _clear_registry(monkeypatch):
    monkeypatch.setattr(registry, "_user_components", {})
    monkeypatch.setattr(registry, "_imported_paths", set())


def run_cell(old="", new=""):
    source = EXTENSION_FILE.read_text()
    assert old in source
    exec(source.replace(old, new), {"__name__": "__main__"})


def locate_run(root, **settings):
    return resolve_run_location(generate_dataset(), root, COMPONENT_SETTINGS | settings).directory


class BatchRecorder(wb.Callback):
    def on_train_start(self, trainer):
        self.ids, self.targets = set(), []
        trainer.objective.model.register_forward_hook(self.record_batch)

    def record_batch(self, model, inputs, output):
        if model.training:
            self.ids.update(inputs[0].ids)
            self.targets += output.predicate_targets.tolist()


def test_every_component_takes_effect(tmp_path):
    run_cell()
    dataset, recorder = generate_dataset(), BatchRecorder()
    settings = COMPONENT_SETTINGS | {"fewer.fraction": 0, "early.k": 100}
    run = wb.train(dataset, tmp_path, callbacks=[recorder], **settings)
    assert (run.model.head.hidden.out_features, run.model.source.scale) == (5, 0.1)
    assert recorder.ids == set(dataset.split("train").ids[:9])
    assert set(recorder.targets) == {1, 3}  # no background, and 2 is merged into 1
    assert run.model.predicate_counts[2] == 0
    assert not run.zero_shot(dataset.split("train").triplets).any()
    assert dataset.compute_fingerprint() == generate_dataset().compute_fingerprint()
    assert run.history[0]["loss/constant"] == pytest.approx(3)
    assert {"loss/probe", "loss/sparsity"} <= run.history[0].keys()
    assert read_run_metadata(tmp_path)["settings"]["hyperparameters"]["mlp"] == {"width": 5}
    scores = run.evaluate()
    assert scores.about["method"] == "margin+merge+fewer+leading+probe+constant"
    assert scores["early@100"] == pytest.approx(100 * np.mean(scores.relations["R"] < 100))
    assert "early@2" in wb.Run(tmp_path, dataset, early={"k": 2}).evaluate().metrics


def test_components_resume_exactly_and_the_command_line_gives_the_same_run(
    cli, tmp_path, monkeypatch
):
    data = tmp_path / "data"
    data.mkdir()
    for split, graphs in generate_dataset().stored.items():
        records = [
            [image.ids[0], image.boxes.tolist(), image.labels.tolist(), image.relations.tolist()]
            for image in graphs
        ]
        (data / f"{split}.scenes").write_text("\n".join(map(json.dumps, records)))
    run_cell()
    dataset = wb.load_dataset(data, hyperparameters={"lines": {"scale": 2}})
    np.testing.assert_array_equal(
        dataset.split("test").boxes, 2 * generate_dataset().split("test").boxes
    )
    expected = wb.train(dataset, tmp_path / "python", **COMPONENT_SETTINGS)

    registry._user_components.clear()
    monkeypatch.setenv("WORKBENCH_IMPORT", str(EXTENSION_FILE))
    out = tmp_path / "command"
    options = [f"--set={name}={value}" for name, value in COMPONENT_SETTINGS.items()]
    options += ["--set=lines.scale=2", "--set=early.k=7"]
    interruption = ["--callback=interrupt", "--set=interrupt.step=6"]
    assert "at step 6" in cli("train", *options, *interruption, data=data, out=out, fails=True)
    conflict = cli(
        "train", "--resume", *options, "--set=mlp.width=6", data=data, out=out, fails=True
    )
    assert "'width': 5" in conflict
    cli("train", "--resume", *options, data=data, out=out)
    assert_same_weights(expected.path, out)
    assert "early@7" in json.loads(cli("evaluate", "--json", checkpoint=out))


def test_components_reach_the_ranks_of_a_distributed_run(tmp_path):
    run_cell()
    settings = COMPONENT_SETTINGS | {"epochs": 1, "early.k": 3}
    run = wb.train(generate_dataset(), tmp_path, processes=2, **settings)
    assert run.history[0]["loss/constant"] == pytest.approx(3)
    stored_metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert stored_metrics["early@3"] == pytest.approx(run.evaluate(split="val")["early@3"])


@pytest.mark.parametrize(
    ("old", "new", "setting", "is_new_run"),
    [
        ("0.01 * output", "0.02 * output", "mlp.width", True),
        ("call_count += 1", "call_count += 2", "margin.growth", True),
        ("*= 0.99", "*= 0.9", "probe.weight", True),
        ("samples[:, 2] > 0", "samples[:, 2] > 1", "fewer.fraction", True),
        ("min(image_count", "max(image_count", "leading.image_count", True),
        ("source, 2] = 1", "source, 2] = 3", "merge.source", True),
        ("areas.log()", "areas.sqrt()", "areas.scale", True),
        ("ranks < self.k", "ranks <= self.k", "early.k", False),
    ],
)
def test_code_and_values_that_affect_training_name_the_run(tmp_path, old, new, setting, is_new_run):
    run_cell()
    directory = locate_run(tmp_path)
    run_cell()
    assert locate_run(tmp_path) == directory
    value = 3 if setting in ("merge.source", "early.k") else 1
    assert (locate_run(tmp_path, **{setting: value}) != directory) == is_new_run
    run_cell(old, new)
    assert (locate_run(tmp_path) != directory) == is_new_run


def test_a_run_needs_only_its_inference_code_and_detects_edits_to_it(tmp_path):
    run_cell()
    dataset = generate_dataset()
    run = wb.train(dataset, tmp_path, early={"k": 2}, **COMPONENT_SETTINGS)
    expected = run.evaluate()["R@20"]
    for name in registry._user_components.keys() - {"mlp", "areas"}:
        del registry._user_components[name]
    assert wb.Run(tmp_path, dataset).evaluate()["R@20"] == expected
    run_cell(".relu()", ".tanh()")
    edited = wb.Run(tmp_path, dataset)
    assert edited.inference_key != run.inference_key
    with pytest.raises(wb.WorkbenchError, match="other code for the head 'mlp'"):
        edited.evaluate()


def test_a_detector_provides_the_boxes_of_sgdet(tmp_path, small_demo, tiny_run):
    run_cell()
    path = tmp_path / "boxes.json"
    images = wb.SceneGraphs.concat([*small_demo.stored.values()])
    records = {
        image.ids[0]: {"boxes": image.boxes.tolist(), "labels": image.labels.tolist()}
        for image in images
    }
    path.write_text(json.dumps(records))
    settings = {"task": "sgdet", "open_vocabulary": "stored", "stored.path": path}
    predcls = tiny_run()
    sgdet = wb.Run(predcls.path, small_demo, **settings)
    assert sgdet.evaluate()["R@20"] == pytest.approx(predcls.evaluate()["R@20"])
    limited = wb.Run(predcls.path, small_demo, max_boxes=2, **settings)
    assert next(limited.predict(limited.split())).objects.box_counts.max() == 2

    trained = wb.train_once(small_demo, tmp_path, **TINY_SETTINGS | settings | {"epochs": 1})
    assert trained.history[0]["loss/predicates"] > 0
    [predictions] = trained.predict(trained.split())
    np.testing.assert_array_equal(predictions.objects.boxes, trained.split().boxes)
    path.write_text(json.dumps(records, indent=1))
    location = resolve_run_location(small_demo, tmp_path, trained.settings.to_dict())
    assert location.directory != trained.path


def test_settings_written_as_yaml_find_the_same_run(cli, tmp_path):
    run_cell()
    data = wb.save_dataset(generate_dataset(), tmp_path / "data")
    run = wb.train_once(data, tmp_path, **COMPONENT_SETTINGS)
    config = tmp_path / "run.yaml"
    cli("settings", run.path, out=config)
    assert config.read_text() == run.settings.to_yaml()
    for source in config, run.path, run.settings:
        assert wb.train_once(data, tmp_path, config=source).path == run.path
    cli("train", data=data, config=config, out=tmp_path / "again")
    assert_same_weights(run.path, tmp_path / "again")
    cli("train", data=data, config=config, loss="ce", set="mlp.width=3", out=tmp_path / "other")
    expected = run.settings.hyperparameters | {"mlp": {"width": 3}}
    del expected["margin"]
    assert wb.Run(tmp_path / "other").settings.hyperparameters == expected


def test_a_transform_with_another_result_does_not_resume(tmp_path):
    run_cell()
    count_file = tmp_path / "image-count.txt"
    wb.register_transform("unstable")(
        lambda graphs, vocabulary: graphs[: int(count_file.read_text())]
    )
    count_file.write_text("20")
    with pytest.raises(wb.WorkbenchError, match="Interrupted"):
        wb.train(
            generate_dataset(),
            tmp_path / "run",
            transforms="unstable",
            callbacks=["interrupt"],
            **SETTINGS,
        )
    count_file.write_text("21")
    with pytest.raises(wb.WorkbenchError, match="other training data"):
        wb.train(generate_dataset(), tmp_path / "run", resume=True)


@pytest.mark.parametrize(
    ("kind", "function", "message"),
    [
        ("transform", lambda graphs, vocabulary: None, "must return SceneGraphs"),
        (
            "transform",
            lambda graphs, _: replace(graphs, labels=graphs.labels + 9),
            "invalid graphs",
        ),
        ("transform", lambda graphs, vocabulary: graphs[:0], "no relation"),
        ("image_sampler", lambda graphs, rng: [0], "must return 27 integers"),
        ("image_sampler", lambda graphs, rng: np.arange(27) + 1, "from 1 to 27"),
        ("pair_sampler", lambda *_: None, r"shape \(pairs, 3\)"),
        ("pair_sampler", lambda *_: [[0, 1, 4]], "predicates below 4"),
        ("pair_sampler", lambda *_: [[0, 10, 1]], "boxes of one image"),
        ("auxiliary_loss", lambda output, batch: torch.ones(2), "one number"),
        ("auxiliary_loss", lambda *_: {"predicates": torch.ones(())}, "already has"),
    ],
)
def test_an_invalid_result_names_its_component(tmp_path, kind, function, message):
    getattr(wb, f"register_{kind}")("broken")(function)
    setting = {"transform": "transforms", "auxiliary_loss": "auxiliary_losses"}.get(kind, kind)
    with pytest.raises(wb.WorkbenchError, match=f"'broken'.*{message}"):
        wb.train(generate_dataset(), tmp_path, **SETTINGS | {setting: "broken"})


@pytest.mark.parametrize(
    ("kind", "name", "implementation", "message"),
    [
        ("head", "new", torch.nn.Linear, "subclass of wb.RelationHead"),
        ("metric", "new", wb.Metric, "must implement compute, merge_state, update"),
        ("transform", "new", lambda graphs, vocabulary, *, k: graphs, "needs a default"),
        ("auxiliary_loss", "new", torch.nn.MSELoss(), "got an instance"),
        ("features", "layout", None, "built in"),
        ("transform", "MLP", None, "The head 'mlp' is registered"),
    ],
)
def test_an_invalid_registration_is_rejected(kind, name, implementation, message):
    run_cell()
    with pytest.raises(wb.WorkbenchError, match=message):
        getattr(wb, f"register_{kind}")(name)(implementation)
