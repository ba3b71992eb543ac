"""Leakage, missing inputs and changes since training are errors, or caveats if allowed."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import workbench as wb
from tests.support.paths import STORED_DIRECTORY
from workbench.data import example
from workbench.data.synthetic.demo import generate_demo
from workbench.engine.trainer import Trainer
from workbench.runs.storage.metadata import read_metadata
from workbench.runs.training import initialization

LAYOUT_SETTINGS = {"features": "layout", "steps": 1, "word_vectors": None}
PIXELS_SETTINGS = {"backbone": "pixels", "steps": 1, "word_vectors": None}


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    """A table of 40 scenes with image files, a run on its layout, and a run on its pixels."""
    directory = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(example, "EXAMPLE_IMAGE_COUNT", 40)
        example.table_or_example("demo", directory).rename(directory / "table")
    wb.train(directory / "table", directory / "layout", **LAYOUT_SETTINGS)
    wb.train(directory / "table", directory / "pixels", **PIXELS_SETTINGS)
    return directory


@pytest.fixture
def project(trained_project, tmp_path):
    return shutil.copytree(trained_project, tmp_path / "project")


def add_copies(dataset, split, graphs):
    """Append `graphs` to a split, under other ids and with another image file."""
    image_files = np.full(len(graphs), wb.PhotoFile(str(wb.sample_photo())))
    copies = replace(graphs, ids="copy-" + graphs.ids, images=image_files)
    merged = wb.SceneGraphs.concat([dataset.stored[split], copies])
    return replace(dataset, stored=dataset.stored | {split: merged})


def get_image_paths(project, split):
    return [Path(image.path) for image in wb.load_dataset(project / "table").split(split).images]


def interrupt_after_validation(monkeypatch):
    record_validation = Trainer.record_validation

    def record_and_interrupt(self, *arguments):
        record_validation(self, *arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "record_validation", record_and_interrupt)


@pytest.mark.parametrize("prefix", ["", "copy-"])
def test_training_needs_images_outside_the_test_split(project, prefix):
    header, *rows = (project / "table" / "relations.csv").read_text().splitlines()
    (leak_directory := project / "leak").mkdir()
    (leak_directory / "train.csv").write_text("\n".join([header, *rows]))
    (leak_directory / "test.csv").write_text("\n".join([header, *(prefix + row for row in rows)]))
    with pytest.raises(wb.WorkbenchError, match=r"36 of the 36 .* train split .* test split: sce"):
        wb.train(leak_directory, project / "run", **LAYOUT_SETTINGS)


def test_training_excludes_and_records_duplicates(small_demo, tmp_path):
    train = small_demo.split("train")
    leaking = add_copies(small_demo, "test", train[:3])
    run = wb.train(leaking, tmp_path / "run", **LAYOUT_SETTINGS)
    excluded = json.loads((run.path / "run.json").read_text())["excluded_images"]
    assert (excluded["duplicate_count"], excluded["duplicate_ids"]) == (3, [*train.ids[:3]])
    assert run.model.predicate_counts.sum() == len(train[3:].relations)
    assert run.evaluate().warnings == []

    stored = leaking.stored | {"train": train[3:], "val": small_demo.split("val")}
    expected = wb.train(replace(leaking, stored=stored), tmp_path / "clean", **LAYOUT_SETTINGS)
    assert run.evaluate().metrics == expected.on(leaking).evaluate().metrics


def test_training_excludes_copies_of_validation_images(small_demo, tmp_path):
    held_out = replace(small_demo, validation_ids=small_demo.held_out_ids)
    leaking = add_copies(held_out, "train", small_demo.split("val")[:2])
    assert (
        wb.train(leaking, tmp_path, **LAYOUT_SETTINGS).metadata.excluded_images.duplicate_count == 2
    )


def test_validation_images_in_the_test_split_are_a_caveat(small_demo, tmp_path):
    leaking = add_copies(small_demo, "test", small_demo.split("val")[:1])
    [warning] = wb.train(leaking, tmp_path, **LAYOUT_SETTINGS).evaluate().warnings
    assert "1 of the 21 test images are also validation images" in warning


@pytest.mark.parametrize("format", ["recipe", "coco-sg", "vg150"])
def test_scoring_a_new_split_of_the_training_data_is_an_error(project, format, cli):
    dataset = wb.load_dataset(project / "table", test_share=0.5, max_classes=8)
    path = project / ("half.recipe.json" if format == "recipe" else "half")
    wb.save_dataset(dataset, path, format, photos=False)
    trained = wb.Run(project / "layout").split("train").ids
    count = np.isin(dataset.split("test").ids, trained).sum()
    options = {"checkpoint": project / "layout", "data": path}
    expected = f"trained on {count} of the {len(dataset.split('test'))} images of the test split"
    assert count > 5
    assert expected in cli("evaluate", **options, fails=True)
    result = json.loads(cli("evaluate", "--json", **options, allow="trained-images"))
    assert any(expected in warning for warning in result["warnings"])


def test_every_scoring_method_checks_for_trained_images(tiny_run, small_demo):
    leaking = add_copies(small_demo, "test", small_demo.split("train")[:2])
    run = tiny_run(features="layout").on(leaking)
    for method in run.evaluate, run.evidence, run.create_evaluator, lambda: wb.Analysis(run):
        with pytest.raises(wb.WorkbenchError, match=r"trained on 2 of .*copy-train"):
            method()
    assert "trained on 2 of" in run.check_predictions()[0]


def test_naming_the_train_split_allows_it_with_a_caveat(project):
    [warning] = wb.Run(project / "layout").evaluate(split="train").warnings
    assert "trained on 29 of the 29 images of the train split" in warning


def test_fine_tuned_run_keeps_the_training_images_of_its_base(tiny_run, tmp_path):
    base = tiny_run(features="layout")
    tuned = wb.train(generate_demo(20, 5, seed=1), tmp_path, init=base.path, steps=1)
    assert tuned.evaluate().warnings == []
    with pytest.raises(wb.WorkbenchError, match="was trained on 2 of"):
        tuned.on(add_copies(tuned.dataset, "test", base.split("train")[:2])).evaluate()


def test_a_released_run_is_checked_through_its_hashes():
    dataset = generate_demo(train_count=20, test_count=3)
    run = wb.Run(STORED_DIRECTORY / "format-2" / "run", dataset)
    assert run.evaluate().warnings == []
    leaking = add_copies(dataset, "test", run.split("train")[:2])
    with pytest.raises(wb.WorkbenchError, match="trained on 2 of the 5 images"):
        run.on(leaking).create_evaluator()


def test_a_released_run_scores_with_the_few_duplicates_of_its_own_splits():
    dataset = generate_demo(train_count=20, test_count=3)
    unseen_images = generate_demo(train_count=1, test_count=120, seed=1).split("test")
    test = wb.SceneGraphs.concat([unseen_images, dataset.split("train")[0]])
    leaking = replace(dataset, stored=dataset.stored | {"test": test})
    [warning] = wb.Run(STORED_DIRECTORY / "format-2" / "run", leaking).check_split()
    assert f"trained on 1 of the {len(test)} images" in warning


def test_a_detector_neither_trains_nor_is_scored_on_shared_images(tmp_path, cli):
    from torchvision.models.resnet import BasicBlock, ResNet

    torch.save(ResNet(BasicBlock, [1, 1, 1, 1]).state_dict(), tmp_path / "resnet.pth")
    dataset = generate_demo(train_count=8, test_count=1)
    train = dataset.split("train")
    settings = {"steps": 1, "batch_size": 1, "short_side": 32, "long_side": 48, "head_width": 8}
    leaking = add_copies(dataset, "test", train[0])
    detector = wb.train_detector(
        leaking, tmp_path / "run", backbone=tmp_path / "resnet.pth", **settings
    )
    assert read_metadata(detector.path).excluded_images.duplicate_ids == (train.ids[0],)
    assert detector.evaluate()["warnings"] == []
    path = wb.save_dataset(add_copies(dataset, "test", train[1]), tmp_path / "data")
    options = {"checkpoint": detector.path, "data": path}
    assert "trained on 1 of the 2 images" in cli("evaluate", **options, fails=True)
    assert "trained on 1 of the 2 images" in cli("evaluate", **options, allow="trained-images")


def test_a_predictions_file_keeps_the_caveat_of_trained_images(project, cli):
    data = wb.save_dataset(wb.load_dataset(project / "table", test_share=0.5), project / "half")
    cli("predict", data=data, checkpoint=project / "layout", out=project / "graphs.json")
    [warning] = wb.evaluate_predictions(project / "graphs.json", data).warnings
    assert "The model was trained on" in warning


def test_missing_training_images_are_an_error(project):
    for path in get_image_paths(project, "train")[:25]:
        path.unlink()
    with pytest.raises(wb.WorkbenchError, match=r"25 of the 29 .*--images.*--features layout"):
        wb.train(project / "table", project / "run", **PIXELS_SETTINGS)
    run = wb.train(project / "table", project / "run", **PIXELS_SETTINGS, skip_missing_photos=True)
    assert run.settings.features == "frozen"
    assert "left out 25 train and val images" in run.evaluate().warnings[0]


def test_only_data_without_image_files_defaults_to_layout(project):
    *paths, last_path = (project / "table" / "photos").iterdir()
    for path in paths:
        path.unlink()
    assert (
        initialization.resolve_settings(wb.load_dataset(project / "table"), {}).features == "frozen"
    )
    last_path.unlink()
    assert (
        initialization.resolve_settings(wb.load_dataset(project / "table"), {}).features == "layout"
    )


def test_missing_test_images_are_an_error(project, cli):
    for path in get_image_paths(project, "test")[:3]:
        path.unlink()
    expected = "No image file was found for 3 of the 8 images of the test split"
    assert expected in cli("evaluate", checkpoint=project / "pixels", fails=True)
    scores = wb.Run(project / "pixels", allow=["missing-photos"]).evaluate()
    assert scores.about["images"] == 5
    assert [expected in warning for warning in scores.warnings] == [True]
    assert wb.Run(project / "layout").evaluate().warnings == []


def test_edited_test_image_is_a_caveat(project):
    assert wb.Run(project / "pixels").evaluate().warnings == []
    path = get_image_paths(project, "test")[0]
    Image.open(path).transpose(Image.Transpose.FLIP_TOP_BOTTOM).save(path)
    [warning] = wb.Run(project / "pixels").evaluate().warnings
    assert "images of the test split of table have changed" in warning


def test_changed_annotations_are_an_error(project, cli):
    table, options = project / "table" / "relations.csv", {"checkpoint": project / "layout"}
    assert json.loads(cli("evaluate", "--json", **options))["warnings"] == []
    table.write_text(table.read_text().replace(",near,", ",on,"))
    assert "table has changed since" in cli("evaluate", **options, fails=True)
    for request in {"allow": "changed-data"}, {"data": table.parent}:
        [warning] = json.loads(cli("evaluate", "--json", **options, **request))["warnings"]
        assert "table has changed since" in warning


def test_an_unfinished_run_opens_and_is_scored_only_on_request(small_demo, tmp_path, monkeypatch):
    interrupt_after_validation(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        wb.train(small_demo, tmp_path, features="layout", epochs=2)
    run = wb.Run(tmp_path, small_demo)
    assert len(run.history) == 1
    with pytest.raises(wb.WorkbenchError, match=r"unfinished.*--resume.*--allow unfinished"):
        run.evaluate()
    [warning] = wb.Run(tmp_path, small_demo, allow="unfinished").evaluate().warnings
    assert "is unfinished. Interrupted." in warning


def test_unavailable_default_word_vectors_are_an_error(project, monkeypatch):
    def raise_load_error(name, *_):
        raise wb.WorkbenchError(f"Cannot load the pretrained model {name!r}.")

    monkeypatch.setattr(initialization, "load_word_vectors", raise_load_error)
    with pytest.raises(wb.WorkbenchError, match=r"all-MiniLM-L6-v2.*word_vectors=none"):
        wb.train_once(project / "table", project / "once", features="layout", steps=1)
    assert not [*(project / "once").rglob("run.json")]


def test_an_unknown_condition_is_rejected(project):
    with pytest.raises(wb.WorkbenchError, match=r"allow 'leak'.*trained-images"):
        wb.Run(project / "layout", allow="leak")
