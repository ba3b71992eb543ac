"""The grid of both papers' tables, on a tiny dataset."""

import pandas as pd
import pytest

import workbench as wb
from tests.support import stub_detector
from tests.support.builders import generate_dataset
from tests.support.settings import TINY_SETTINGS
from workbench.common.settings import DEFAULT_OPEN_VOCABULARY_DETECTOR
from workbench.data.synthetic.demo import generate_demo
from workbench.detection.open_vocabulary import OpenVocabularyDetector
from workbench.metrics.base import METRICS
from workbench.runs.grid import costs, grid
from workbench.runs.grid import jobs as grid_jobs
from workbench.views import paper_tables

QUICK_SETTINGS = TINY_SETTINGS | {"epochs": 1, "word_vectors": None}
SELECTION = {"models": "freq,motifs", "fusions": "sum", "methods": "baseline,TDE,CSL"}


@pytest.fixture
def study(tmp_path):
    return wb.Study(generate_dataset(), out=tmp_path, seeds=2, settings=QUICK_SETTINGS)


def test_a_tiny_grid_fills_every_row_through_papermill(cli, tmp_path, monkeypatch):
    data = wb.save_dataset(generate_demo(train_count=20, test_count=4), tmp_path / "data")
    # The notebook finds the stub's boxes in the cache, and so downloads no detector.
    monkeypatch.setattr(OpenVocabularyDetector, "_detect_batch", stub_detector.detect_objects)
    dataset = wb.load_dataset(data)
    OpenVocabularyDetector(
        DEFAULT_OPEN_VOCABULARY_DETECTOR, dataset.vocabulary.classes
    ).detect_objects(dataset.split("test"), 4, 0)
    settings = QUICK_SETTINGS | {"backbone": "pixels"}
    setting_options = [f"--set={name}={value}" for name, value in settings.items()]
    cli("reproduce", "tables", *setting_options, "-p", "workers=1", data=data, out=tmp_path)

    rows = pd.read_csv(tmp_path / "results.csv").query("metric == 'mR@100'")
    rows = rows.set_index(["task", "model", "method"])
    assert sorted(rows.index) == sorted(
        (cell.task, cell.model, cell.name) for cell in grid.BUILT_IN_CELLS
    )
    # Rows that differ only in their decision, and PredCls and SGDet, share a model.
    assert len([*tmp_path.glob("runs/*")]) == 2 * 22 + 6
    (directory,) = tmp_path.glob("runs/sgcls-vctree-gate-*")
    expected = wb.Run(directory).evaluate(wb.Decision("tde"))["mR@100"]
    assert rows.loc[("sgcls", "vctree-gate", "TDE"), "value"] == pytest.approx(expected, abs=1e-4)
    assert rows.loc[("predcls", "motifs", "TDE"), "tang_vg150"] == 29.1

    tables = tmp_path / "tables"
    for name in "tang-table-1", "tang-figure-14", "sarullo-table-iv", "sarullo-figure-2", "tuned":
        for suffix in "html", "md", "tex":
            text = (tables / f"{name}.{suffix}").read_text()
            assert "data, test split, release protocol, 4 images. Means over the seeds 0" in text
    assert f"{expected:.1f} |" in (tables / "tang-table-1.md").read_text()
    assert "on VG150, and were not measured here" in (tables / "tang-table-1.md").read_text()
    assert "not measured |" not in (tables / "claims.md").read_text()
    assert "IETrans+Rwt" in (tables / "modern-baselines.md").read_text()
    assert len([*tables.glob("*.png")]) == 11


def test_blank_cells_have_a_reason(study):
    table = paper_tables.tang_tables(wb.Grid(study, **SELECTION).run(workers=1))[0]
    row = table.frame.loc["MOTIFS SUM", "TDE"]
    assert row["SGCls mR@20 / 50 / 100, ours"] == "(1)"
    assert row["PredCls mR@20 / 50 / 100, paper"] == "18.5 / 25.5 / 29.1"
    assert "(1) Needs images to train on, and this data has none." in table.notes
    assert "(2) Left out by the parameters." in table.notes


def test_failed_job_keeps_other_results_and_is_retried_alone(study, monkeypatch):
    train, trained_losses = grid_jobs.train, []

    def train_and_record(*arguments, **settings):
        trained_losses.append(settings.get("loss"))
        if settings.get("loss") == "csl" and len(trained_losses) <= 6:
            raise MemoryError("out of memory")
        return train(*arguments, **settings)

    monkeypatch.setattr(grid_jobs, "train", train_and_record)
    assert "6 of 6 runs are left" in wb.Grid(study, **SELECTION).plan()
    first = wb.Grid(study, **SELECTION).run(workers=1)
    csl, tde = (grid_jobs.GridCell("predcls", "motifs", method) for method in ("CSL", "TDE"))
    assert first.reasons[csl] == "Failed: MemoryError: out of memory"
    assert (study.out / "failures.txt").read_text().count("out of memory") == 2

    assert "2 of 6 runs are left" in wb.Grid(study, **SELECTION).plan()
    second = wb.Grid(study, **SELECTION).run(workers=1)
    assert trained_losses[6:] == ["csl", "csl"]
    assert [scores.about["seed"] for scores in second.scores[csl]] == [0, 1]
    assert second.scores[tde][1]["R@20"] == study.scores([wb.Decision("tde")])[1]["R@20"]
    assert not (study.out / "failures.txt").exists()


def test_costs_are_measured_once_and_added_to_stored_scores_without_scoring(study, monkeypatch):
    selection = "predcls", "motifs", "sum", "baseline,TDE", {"motifs": 1}
    results = wb.Grid(study, *selection).run(workers=1)
    assert results.costs.keys() == results.scores.keys()
    cost = results.costs[grid_jobs.GridCell("predcls", "motifs", "TDE")]
    run = study.run()
    assert cost.parameter_count == sum(tensor.numel() for tensor in run.model.parameters())
    assert cost.latency_ms > 0
    assert cost.image_count == min(len(run.split("test")), costs.MAX_IMAGES)
    assert wb.Grid(study, *selection).run(workers=1).costs == results.costs

    for path in run.path.glob("scores/*.json"):
        path.unlink()
    monkeypatch.delattr(grid_jobs.GridJob, "execute")
    assert wb.Grid(study, *selection).run(workers=1).costs.keys() == results.costs.keys()


def test_stored_scores_are_not_reused_for_another_set_of_metrics(study, monkeypatch):
    freq_grid = wb.Grid(study, "predcls", "freq", seeds_for={"freq": 1})
    freq_grid.run(workers=1)
    assert "0 of 2 evaluations" in freq_grid.plan()
    with monkeypatch.context() as patch:
        patch.setitem(METRICS.builtin_entries, "another", METRICS["detection"])
        assert "0 of 1 runs" in freq_grid.plan()
        assert "2 of 2 evaluations" in freq_grid.plan()
    assert "0 of 2 evaluations" in freq_grid.plan()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": "motif"}, "motifs"),
        ({"models": 3}, "motifs"),
        ({"tasks": "sgdet"}, "No cell is left"),
        ({"seeds_for": 2}, "seeds_for must be a mapping"),
        ({"seeds_for": {"freq": 0}}, "at least 1"),
    ],
)
def test_invalid_selection_is_rejected(study, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.Grid(study, **options)


def test_scores_on_two_splits_are_never_averaged(study):
    run = study.run(model="freq")
    val, test = (run.evaluate(split=split) for split in ("val", "test"))
    assert wb.compare([val, test])["R@20"].tolist() == [val["R@20"], test["R@20"]]
    with pytest.raises(wb.WorkbenchError, match="no scores"):
        wb.compare([])
