"""Results replace only unedited output of the workbench, and only once they are complete."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import workbench as wb
from workbench.common import outputs
from workbench.common.outputs import lock_directory, stage_output_files, write_output_text
from workbench.data.synthetic.demo import generate_demo
from workbench.views.predictions import PredictedImages

RESULTS_HEADER = "dataset,task,model,method,seed,split,protocol,images,metric,value\n"


def write_files(directory, contents, **options):
    with stage_output_files(directory, **options) as staging_directory:
        for name, text in contents.items():
            (staging_directory / name).write_text(text)


def read_files(directory):
    return {path.name: path.read_text() for path in directory.glob("[!.]*")}


def test_unedited_output_is_replaced_in_a_copied_directory(tmp_path):
    write_files(tmp_path / "out", {"a.md": "old", "a.png": "old", "a.pdf": "old"})
    copy = shutil.copytree(tmp_path / "out", tmp_path / "copy")
    (copy / "notes.txt").write_text("user content")
    (copy / "a.pdf").write_text("user content")
    write_files(copy, {"a.md": "new"}, obsolete_names=["a.png", "a.pdf"])
    assert read_files(copy) == {"a.md": "new", "a.pdf": "user content", "notes.txt": "user content"}


def test_edited_and_foreign_files_are_all_named_and_nothing_is_replaced(tmp_path):
    write_files(tmp_path, {"a.md": "old", "b.md": "old"})
    status = (tmp_path / "b.md").stat()
    (tmp_path / "b.md").write_text("odd")
    os.utime(tmp_path / "b.md", ns=(status.st_atime_ns, status.st_mtime_ns))
    (tmp_path / "c.md").write_text("user content")
    with pytest.raises(wb.WorkbenchError, match=r"replace b\.md, c\.md in"):
        write_files(tmp_path, dict.fromkeys(["a.md", "b.md", "c.md"], "new"))
    assert read_files(tmp_path) == {"a.md": "old", "b.md": "odd", "c.md": "user content"}


def test_an_interrupt_leaves_the_previous_result(tmp_path):
    write_files(tmp_path, {"a.md": "old"})

    def write_and_interrupt():
        with stage_output_files(tmp_path) as staging_directory:
            (staging_directory / "a.md").write_text("new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert sorted(os.listdir(tmp_path)) == [outputs.OUTPUT_MANIFEST_FILE, "a.md"]
    assert read_files(tmp_path) == {"a.md": "old"}


def test_a_damaged_manifest_line_affects_no_other_file(tmp_path):
    write_files(tmp_path, {"a.md": "old"})
    with (tmp_path / outputs.OUTPUT_MANIFEST_FILE).open("ab") as file:
        file.write(b'\n[[], 1]\n\xff\0\n["b.md", "12')
    for text in "new", "newer":
        write_files(tmp_path, {"a.md": text, "b.md": text})
    assert read_files(tmp_path) == {"a.md": "newer", "b.md": "newer"}


def test_a_single_file_adds_nothing_else_to_the_users_directory(tmp_path):
    for text in "old", "new":
        write_output_text(tmp_path / "a.txt", text)
    assert os.listdir(tmp_path) == ["a.txt"]
    (tmp_path / "a.txt").write_text("edited")
    with pytest.raises(wb.WorkbenchError, match=r"a\.txt.*you wrote or edited"):
        write_output_text(tmp_path / "a.txt", "newer")


def test_output_without_a_checksum_is_backed_up_and_replaced(tmp_path):
    (tmp_path / "results.csv").write_text(RESULTS_HEADER + "old")
    write_files(tmp_path, {"results.csv": "new"})
    assert read_files(tmp_path) == {"results.csv": "new"}
    assert read_files(tmp_path / ".replaced") == {"results.csv": RESULTS_HEADER + "old"}


@pytest.mark.parametrize("suffix", ["json", "html", "svg", "png", "graphml"])
def test_predict_replaces_only_its_unedited_outputs(tiny_run, tmp_path, monkeypatch, suffix):
    run, path = tiny_run(), tmp_path / f"graph.{suffix}"
    predicted = PredictedImages(run, run.split()[:1], "predcls", wb.Decision(top=2), run.predict)
    predicted.save(path)
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "other-cache"))
    predicted.save(path)  # without a manifest entry, its format identifies it
    path.write_bytes(edited := path.read_bytes() + b" ")
    with pytest.raises(wb.WorkbenchError, match="you wrote or edited"):
        predicted.save(path)
    assert path.read_bytes() == edited


@pytest.mark.parametrize("has_checksums", [True, False])
def test_an_edited_conversion_is_never_replaced(tmp_path, has_checksums):
    dataset = generate_demo(train_count=4, test_count=1)
    directory = wb.save_dataset(dataset, tmp_path / "out")
    annotations = directory / "train" / "_annotations.coco.json"

    def overwrite_conversion():
        if not has_checksums:  # as version 0.2.0 wrote it, with every file copied later
            (directory / outputs.OUTPUT_MANIFEST_FILE).unlink()
            os.utime(directory / ".converted.json", (0, 0))
        wb.save_dataset(dataset, directory, overwrite=True)

    overwrite_conversion()
    annotations.write_text(edited := annotations.read_text().replace("horse", "pony"))
    with pytest.raises(wb.WorkbenchError, match=r"edits to train/_annotations\.coco\.json\."):
        overwrite_conversion()
    assert annotations.read_text() == edited


def test_a_second_job_waits_for_the_lock(tmp_path):
    directory, has_entered = tmp_path / "new" / "out", threading.Event()

    def write_under_lock():
        with lock_directory(directory):
            has_entered.set()
            (directory / "a.txt").write_text("second")

    with ThreadPoolExecutor(1) as pool:
        with lock_directory(directory):  # writes nothing, and so removes the directory again
            second_job = pool.submit(write_under_lock)
            assert not has_entered.wait(0.3)
        second_job.result(60)
    assert read_files(directory) == {"a.txt": "second"}
