"""Comparison of runs, from the command line and from Python."""

import json
import threading
from dataclasses import replace

import pytest
from filelock import FileLock

import workbench as wb
from tests.support.paths import PARITY_DIRECTORY
from workbench.app import reproduce
from workbench.engine.trainer import Trainer

TDE = wb.Decision("tde")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Train runs on a dataset that they can reload from its path."""
    directory, data = tmp_path_factory.mktemp("runs"), wb.load_dataset(PARITY_DIRECTORY / "vg")
    settings_overrides = {
        "features": "layout",
        "word_vectors": None,
        "hidden_width": 8,
        "pair_width": 8,
    }
    for name, settings in {"ce": {}, "csl": {"loss": "csl"}, "freq": {"model": "freq"}}.items():
        wb.train(data, directory / name, epochs=1, **settings_overrides, **settings)
    return directory


def test_runs_that_differ_in_an_unnamed_setting_are_never_averaged(tiny_run):
    short, long = tiny_run(epochs=1).evaluate(), tiny_run().evaluate()
    assert short["R@20"] != long["R@20"]
    rows = wb.compare([short, long, short])["R@20"].to_dict()
    assert rows == {"baseline (epochs=1)": short["R@20"], "baseline (epochs=2)": long["R@20"]}


def test_a_comparison_gives_means_over_seeds_and_gains_over_its_first_row(tiny_run, tmp_path):
    plain, tde = tiny_run().evaluate(), [tiny_run(seed=x).evaluate(TDE) for x in (0, 1)]
    comparison = wb.Comparison({"plain": plain, "100% mine_": tde})
    a, b = (scores["mR@100"] for scores in tde)
    row = comparison.table.frame.loc["100% mine_"]
    assert row["mR@100"] == f"{(a + b) / 2:.1f} ± {abs(a - b) / 2**0.5:.1f}"
    assert row["mR@100 gain"] == f"{(a + b) / 2 - plain['mR@100']:+.1f}"
    recall = plain.to_dict()["per_predicate"]["on"]["recall"]
    assert comparison.figure.frame.loc["on", "plain"] == f"{recall:.1f}"
    comparison.save(tmp_path)
    assert r"100\% mine\_ & " in (tmp_path / "comparison.tex").read_text()
    assert (tmp_path / "recall-by-predicate.pdf").read_bytes().startswith(b"%PDF")


def test_save_replaces_only_unmodified_outputs(tiny_run, tmp_path):
    scores, table = tiny_run().evaluate(), tmp_path / "comparison.tex"
    (user_pdf := tmp_path / "comparison.pdf").write_text("mine")
    wb.Comparison({"first": scores}).save(tmp_path)
    (second := wb.Comparison({"_second": scores}, "R@20")).save(tmp_path)
    assert r"method & R@20 \\" in table.read_text()
    [label] = second.figure.exported_figure.figure.axes[0].get_legend().texts
    assert label.get_text() == "_second"
    table.write_text("edited")
    with pytest.raises(wb.WorkbenchError, match=r"replace comparison\.tex in"):
        second.save(tmp_path)
    assert (table.read_text(), user_pdf.read_text()) == ("edited", "mine")


def test_models_that_number_or_spell_their_predicates_differently_compare_by_name(tiny_run):
    scores = tiny_run().evaluate()
    count, columns = len(scores.predicates), dict(scores.relations)
    for name in "predicate", "said":
        columns[name] = -columns[name] % count
    names = scores.predicates[:1] + tuple(map(str.upper, scores.predicates[:0:-1]))
    comparison = wb.Comparison(
        {"a": scores, "b": replace(scores, relations=columns, predicates=names)}
    )
    assert comparison.table.frame.loc["b", "mR@100 gain"].replace("-", "+") == "+0.0 [+0.0, +0.0]"
    assert comparison.figure.frame["a"].equals(comparison.figure.frame["b"])


def test_comparison_rejects_invalid_results(tiny_run):
    run = tiny_run()
    for results, message in [
        ([run.evaluate()], "Name each row"),
        ({"a": run}, "run.evaluate"),
        ({"a": []}, "no scores"),
        ({"a": run.evaluate(), "b": run.evaluate(split="val")}, "b on .* val split"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.Comparison(results)


def test_compare_command_matches_evaluate_for_runs_and_files(cli, runs, tmp_path):
    file, csl = tmp_path / "theirs.json", runs / "csl"
    cli("predict", data=PARITY_DIRECTORY / "vg", checkpoint=csl, out=file)
    sources = runs / "ce", csl, runs / "freq", file
    rows = json.loads(cli("compare", *sources, "--json", effect="tde", nrf=0.9, out=tmp_path))
    plain = [x for x in rows if "NRF" not in x]
    assert plain == ["ce", "ce, TDE", "csl", "csl, TDE", "freq", "theirs"]
    evaluated = json.loads(cli("evaluate", "--json", checkpoint=csl, effect="tde", nrf=0.9))
    row = rows["csl, TDE+NRF(0.9)"]
    assert row["per_predicate"] == evaluated["per_predicate"]
    assert row["gain"]["F@100"]["value"] == pytest.approx(
        evaluated["F@100"] - rows["ce"]["F@100"], abs=1e-3
    )
    assert rows["theirs"]["R@20"] == rows["csl"]["R@20"]
    assert (tmp_path / "comparison.tex").exists()
    assert "need --data" in cli("compare", file, fails=True)


def test_printed_tuning_options_reproduce_predictions(cli, runs, tmp_path, monkeypatch):
    best = wb.Decision("te", 0.99, tau=1.2, knee=2, strength=0.5, foreground=1)
    monkeypatch.setattr(wb.Run, "tune", lambda run: best)
    line = cli("evaluate", "--tuned", checkpoint=runs / "ce").splitlines()[-1]
    assert "too few to trust" in line
    assert line in cli("compare", runs / "ce", "--tuned")
    options = {"data": PARITY_DIRECTORY / "vg", "checkpoint": runs / "ce"}
    cli("predict", "--tuned", **options, out=tmp_path / "a.json")
    cli("predict", *line.partition(": ")[2].split(), **options, out=tmp_path / "b.json")
    assert (tmp_path / "a.json").read_text() == (tmp_path / "b.json").read_text()
    assert best.format_name() in (tmp_path / "a.json").read_text()
    image_path, out = wb.sample_photo(), tmp_path / "c.json"
    assert "at most an --effect" in cli(
        "predict", image_path, "--tuned", nrf=0.5, out=out, fails=True
    )
    monkeypatch.undo()
    assert "needs validation data" in cli("predict", image_path, "--tuned", out=out, fails=True)


def test_interrupted_training_prints_resume_hint(cli, tmp_path, monkeypatch, capsys):
    def interrupt_train_step(trainer, batch):
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "train_step", interrupt_train_step)
    text = "train", "--set=word_vectors=none", "--features=layout"
    assert cli(*text, data=PARITY_DIRECTORY / "vg", out=tmp_path, fails=True) == "130"
    assert "--resume continues" in capsys.readouterr().err


def test_second_report_waits_for_directory_lock(tmp_path, monkeypatch):
    events, waiting = [], threading.Event()
    monkeypatch.setattr("workbench.common.outputs.logger.warning", lambda *_: waiting.set())
    monkeypatch.setattr(reproduce, "_write_report", lambda *_: events.append("second"))
    job = ["data"], str(PARITY_DIRECTORY / "vg"), None, tmp_path, 1, {}, []
    with FileLock(tmp_path / ".lock"):
        (second := threading.Thread(target=reproduce.reproduce_notebooks, args=job)).start()
        assert waiting.wait(60)
        events.append("first")
    second.join()
    assert events == ["first", "second"]
