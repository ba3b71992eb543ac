"""Overwriting, resuming and sharing of run directories."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

import workbench as wb
from tests.support.runs import assert_same_weights
from tests.support.settings import TINY_SETTINGS
from workbench.common.fingerprints import compute_fingerprint
from workbench.data.synthetic.demo import generate_demo
from workbench.engine.trainer import Trainer
from workbench.runs.storage import directory as run_directory
from workbench.runs.training import train as training
from workbench.runs.training.initialization import resolve_settings
from workbench.runs.training.location import resolve_run_location

LAYOUT_SETTINGS = TINY_SETTINGS | {"features": "layout", "word_vectors": None}
PIXELS_SETTINGS = TINY_SETTINGS | {"backbone": "pixels", "word_vectors": None}
STEPS_PER_EPOCH = 3
USER_FILES = "notes.md", "scores/mine.csv", "evidence/notes.txt", "retrieval/q.txt"


@pytest.fixture(scope="module")
def dataset():
    return generate_demo(train_count=24, test_count=4)


@pytest.fixture(scope="module")
def finished_run(dataset, tmp_path_factory):
    return wb.train(dataset, tmp_path_factory.mktemp("finished"), **LAYOUT_SETTINGS)


@pytest.fixture
def directory(finished_run, tmp_path):
    return shutil.copytree(finished_run.path, tmp_path / "run")


@contextmanager
def interrupt_call(owner, name, should_interrupt=lambda *_: True):
    original = getattr(owner, name)

    def call_or_interrupt(*arguments):
        if should_interrupt(*arguments):
            raise KeyboardInterrupt
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(owner, name, call_or_interrupt)
        yield


def interrupt_after_validation():
    return interrupt_call(Trainer, "train_step", lambda trainer, _: trainer.step > STEPS_PER_EPOCH)


def add_user_files(directory, names=USER_FILES):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text('{"name": "other"}')


def read_tree(directory):
    files = [path for path in directory.rglob("*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize("option", ["resume", "overwrite"])
def test_another_programs_directory_is_not_a_run(dataset, tmp_path, option):
    add_user_files(tmp_path, ["run.json", "metrics.json", "log.jsonl", *USER_FILES])
    expected = read_tree(tmp_path)
    with pytest.raises(wb.WorkbenchError, match="is not a run"):
        wb.train(dataset, tmp_path, **{option: True}, **LAYOUT_SETTINGS)
    assert read_tree(tmp_path) == expected


def test_a_diverged_replacement_leaves_the_old_run(dataset, directory):
    expected = read_tree(directory)
    with pytest.raises(wb.WorkbenchError, match="not finite"):
        wb.train(
            dataset, directory, overwrite=True, learning_rate=1e30, clip=None, **LAYOUT_SETTINGS
        )
    assert read_tree(directory) == expected


def test_an_interrupted_replacement_resumes_and_keeps_user_files(dataset, directory, tmp_path):
    wb.Run(directory, dataset).evidence()
    add_user_files(directory)
    expected = read_tree(directory)
    with interrupt_after_validation():
        wb.train(dataset, directory, overwrite=True, seed=1, **LAYOUT_SETTINGS)
    assert expected.items() <= read_tree(directory).items()
    assert wb.train(dataset, directory, resume=True, seed=0).settings.seed == 0

    assert wb.train(dataset, directory, resume=True).settings.seed == 1
    assert_same_weights(
        directory, wb.train(dataset, tmp_path / "whole", seed=1, **LAYOUT_SETTINGS).path
    )
    names = {name for name in read_tree(directory) if not name.endswith(".lock")}
    event_files = {name for name in names if name.startswith("tensorboard/")}
    assert len(event_files) == 2  # of the start and of the resumption
    assert not event_files & expected.keys()
    run_files = {"run.json", "weights.safetensors", "log.jsonl", "metrics.json"}
    assert names - event_files == {*run_files, *USER_FILES}


@pytest.mark.parametrize("name", ["weights.safetensors", "log.jsonl", "run.json"])
def test_opening_a_run_completes_an_interrupted_swap(dataset, directory, name):
    with interrupt_call(Path, "replace", lambda _, target: target == directory / name):
        wb.train(
            dataset,
            directory,
            overwrite=True,
            **LAYOUT_SETTINGS | {"epochs": 1, "hidden_width": 16},
        )
    run = wb.Run(directory, dataset)
    assert (run.settings.hidden_width, len(run.history)) == (16, 1)
    assert not run_directory.has_replacement(directory)


@pytest.mark.parametrize("is_fine_tuned", [False, True])
def test_a_run_without_weights_resumes_as_requested(dataset, finished_run, tmp_path, is_fine_tuned):
    request = (
        {"init": finished_run.path} if is_fine_tuned else LAYOUT_SETTINGS | {"model": "vctree"}
    )
    request |= {"loss": "csl", "epochs": 1, "seed": 3}
    with interrupt_call(training, "write_weights"):
        wb.train(dataset, tmp_path / "resumed", **request)
    resumed = wb.train(dataset, tmp_path / "resumed", resume=True)
    expected = wb.train(dataset, tmp_path / "whole", **request)
    assert resumed.settings == expected.settings
    assert_same_weights(resumed.path, expected.path)


def zero_second_quarter(path):
    content, quarter = path.read_bytes(), path.stat().st_size // 4
    path.write_bytes(content[:quarter] + bytes(quarter) + content[2 * quarter :])


@pytest.mark.parametrize("corrupt_file", [Path.unlink, zero_second_quarter])
@pytest.mark.parametrize("name", ["checkpoint.pt", "weights.safetensors"])
def test_a_missing_or_damaged_file_stops_a_resume(dataset, tmp_path, name, corrupt_file):
    with interrupt_after_validation():
        wb.train(dataset, tmp_path, **LAYOUT_SETTINGS)
    corrupt_file(tmp_path / name)
    expected = read_tree(tmp_path)
    with pytest.raises(wb.WorkbenchError, match=name):
        wb.train(dataset, tmp_path, resume=True)
    assert read_tree(tmp_path) == expected


def test_resume_accepts_copied_images_and_rejects_edited_ones(dataset, tmp_path):
    original = wb.save_dataset(dataset, tmp_path / "data")
    with interrupt_after_validation():
        wb.train(original, tmp_path / "run", **PIXELS_SETTINGS)
    copy = shutil.copytree(original, tmp_path / "copy", copy_function=shutil.copyfile)
    image_path = next(original.glob("train/*.jpg"))
    with Image.open(image_path) as image:
        Image.new("RGB", image.size).save(image_path)
    with pytest.raises(wb.WorkbenchError, match="Image files of data have been edited"):
        wb.train(original, tmp_path / "run", resume=True)
    assert wb.train(copy, tmp_path / "run", resume=True).metadata.status == "finished"


def test_resume_rejects_another_initial_checkpoint(dataset, directory, finished_run):
    with pytest.raises(wb.WorkbenchError, match="began with init=None"):
        wb.train(dataset, directory, resume=True, init=finished_run.path)


def test_a_resume_compares_a_setting_that_run_json_omits(dataset, directory):
    assert wb.train(dataset, directory, resume=True, skip_missing_photos=False).history
    with pytest.raises(wb.WorkbenchError, match="began with skip_missing_photos=False"):
        wb.train(dataset, directory, resume=True, skip_missing_photos=True)


def test_two_jobs_share_one_run(dataset, tmp_path, monkeypatch):
    run_training, directories = training.TrainingJob.execute, []

    def run_and_count(self):
        directories.append(self.directory)
        run_training(self)

    monkeypatch.setattr(training.TrainingJob, "execute", run_and_count)
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(wb.train_once, dataset, tmp_path, **LAYOUT_SETTINGS) for _ in range(2)]
    assert [job.result().path for job in jobs] == 2 * directories


def test_a_run_is_reused_only_for_its_own_settings(dataset, finished_run, tmp_path):
    requested = LAYOUT_SETTINGS | {"word_vectors": "some/model"}
    occupied_directory = resolve_run_location(dataset, tmp_path, requested).directory
    shutil.copytree(finished_run.path, occupied_directory)  # trained with word_vectors=None
    assert not resolve_run_location(dataset, tmp_path, requested).directory.exists()


def test_a_study_finds_runs_named_from_file_metadata(dataset, tmp_path):
    data = wb.load_dataset(wb.save_dataset(dataset, tmp_path / "data"))
    key = compute_fingerprint(
        resolve_settings(data, PIXELS_SETTINGS),
        ["pixels"],
        data.compute_legacy_fingerprint(),
        data.held_out_ids,
    )
    directory = tmp_path / "runs" / f"predcls-motifs-sum-ce-seed0-{key[:8]}"
    wb.train(data, directory, **PIXELS_SETTINGS)
    assert wb.Study(data, out=tmp_path, settings=PIXELS_SETTINGS).run().path == directory
    os.utime(next(data.path.glob("train/*.jpg")), (0, 0))
    assert resolve_run_location(data, tmp_path / "runs", PIXELS_SETTINGS).directory != directory


def test_deterministic_is_applied_and_enters_no_fingerprint(cli, dataset, tmp_path, monkeypatch):
    modes, run_training = [], training.TrainingJob.execute

    def run_and_record(self):
        modes.append(torch.are_deterministic_algorithms_enabled())
        run_training(self)

    monkeypatch.setattr(training.TrainingJob, "execute", run_and_record)
    settings = LAYOUT_SETTINGS | {"model": "freq"}
    run = wb.train_once(dataset, tmp_path, deterministic=True, **settings)
    assert wb.train_once(dataset, tmp_path, deterministic=False, **settings).path == run.path
    data = wb.save_dataset(dataset, tmp_path / "data", photos=False)
    cli("train", "--no-deterministic", data=data, out=tmp_path / "run", model="freq")
    assert modes == [True, False]
    assert "deterministic" not in json.loads((run.path / "run.json").read_text())["settings"]


def test_stored_scores_keep_warnings_and_are_rebuilt_if_damaged(dataset, tmp_path):
    study = wb.Study(dataset, out=tmp_path, settings=LAYOUT_SETTINGS)
    grid = wb.Grid(study, "predcls", "imp", methods="baseline")
    [(cell, [expected])] = grid.run(workers=1).scores.items()
    [job] = grid.jobs
    job._write_scores(cell, replace(expected, warnings=["A caveat."]))
    assert grid.run(workers=1).scores[cell][0].warnings == ["A caveat."]
    zero_second_quarter(job.scores_cache.get_path(job.compute_scores_key(cell)))
    assert job.pending_cells == [cell]
    assert grid.run(workers=1).scores[cell][0].to_dict() == expected.to_dict()
