"""`wb.sweep` and `workbench sweep`, in this process."""

import json
import sys

import pandas as pd
import pytest

import workbench as wb
from tests.support.builders import generate_dataset
from tests.support.settings import TINY_SETTINGS
from workbench.runs.sweeps import optuna_search, trials
from workbench.runs.sweeps.space import Range, SearchSpace
from workbench.runs.sweeps.trials import Trial

SETTINGS = TINY_SETTINGS | {"epochs": 1, "word_vectors": None}


@pytest.fixture(scope="module")
def dataset():
    return generate_dataset()


def run_sweep(dataset, directory, space, **options):
    return wb.sweep(dataset, directory, space, workers=1, **SETTINGS | options)


def test_a_grid_ranks_the_mean_validation_scores_and_trains_nothing_twice(
    dataset, tmp_path, monkeypatch
):
    create_scorer, splits = wb.Run.create_scorer, []

    def record_split(run, split="test", **options):
        splits.append(split)
        return create_scorer(run, split, **options)

    monkeypatch.setattr(wb.Run, "create_scorer", record_split)
    space = {"loss": ["ce", "focal"], "focal": {"gamma": [0.5, 2]}}
    options = {"seeds": 2, "metric": "ece", "decision": wb.Decision("tde")}
    result = run_sweep(dataset, tmp_path, space, **options)
    assert splits == ["val"] * 6
    assert [trial.configuration.values for trial in result.trials] == [
        {"loss": "ce"},
        {"loss": "focal", "focal.gamma": 0.5},
        {"loss": "focal", "focal.gamma": 2.0},
    ]
    means = []
    for trial in result.trials:
        runs = [wb.Run(directory, dataset) for directory in trial.directories]
        assert [run.settings.seed for run in runs] == [0, 1]
        means.append(sum(run.evaluate(wb.Decision("tde"), "val")["eCE"] for run in runs) / 2)
    assert len({*means}) == 3
    assert [trial.value for trial in result.trials] == pytest.approx(means)
    assert result.best.value == pytest.approx(min(means))
    assert result.table.frame.index[0] == result.best.number
    header, best_row, *_ = result.table.list_rows()
    assert best_row[header.index("eCE")].spans
    rows = pd.read_csv(tmp_path / "sweep.csv")
    assert rows.groupby("trial")["eCE"].mean().tolist() == pytest.approx(means)
    assert "focal.gamma" in (tmp_path / "sweep.svg").read_text()
    best_run = wb.train_once(dataset, tmp_path / "runs", config=tmp_path / "best.yaml")
    assert best_run.path == result.best.directories[0] == result.open_best_run().path

    config = result.trials[1].directories[1]  # with a seed, a loss and a gamma of its own
    repeated = wb.sweep(dataset, tmp_path, space, config=config, workers=1, **options)
    assert repeated.frame.equals(result.frame)

    monkeypatch.delattr(trials, "train")
    assert run_sweep(dataset, tmp_path, space, **options).to_dict() == result.to_dict()


def test_an_interrupted_optuna_search_resumes_with_the_same_trials(dataset, tmp_path, monkeypatch):
    pytest.importorskip("optuna")
    monkeypatch.setattr(optuna_search, "RANDOM_TRIAL_COUNT", 2)
    space = {"learning_rate": "1e-3..1e-1:log", "max_pairs": "4..16"}
    options = {"trials": 4, "metric": "eCE"}
    expected = run_sweep(dataset, tmp_path / "whole", space, **options)
    train, directories = trials.train, []

    class Interrupt(wb.Callback):
        def on_validation_end(self, trainer, metrics):
            if len(directories) == 3:
                raise KeyboardInterrupt

    def train_with_interruption(data, out, **settings):
        directories.append(out)
        return train(data, out, callbacks=[Interrupt()], **settings)

    monkeypatch.setattr(trials, "train", train_with_interruption)
    with pytest.raises(KeyboardInterrupt):
        run_sweep(dataset, tmp_path / "resumed", space, **options)
    resumed = run_sweep(dataset, tmp_path / "resumed", space, **options)
    pd.testing.assert_frame_equal(resumed.frame, expected.frame)
    assert directories[3:] == [directories[2], resumed.trials[3].directories[0]]
    assert resumed.frame["max_pairs"].dtype == int


def search_function(space, function, trial_count, path):
    """Maximize `function` of the searched values, where None is a failed trial."""
    pytest.importorskip("optuna")
    results = []
    search = optuna_search.OptunaSearch(space, False, path)
    for configuration in search.iterate_configurations(results, trial_count):
        value = function(**configuration.values)
        error = "Diverged." if value is None else None
        results.append(Trial(len(results) + 1, configuration, [], value=value, error=error))
    return [trial.configuration.values for trial in results]


def test_optuna_concentrates_on_the_optimum_and_avoids_failures(dataset, tmp_path):
    values = search_function(
        SearchSpace(dataset, {"clip": "1..101"}, {}),
        lambda clip: None if clip > 60 else -abs(clip - 20),
        30,
        tmp_path / "proposals.json",
    )
    distances = sorted(abs(row["clip"] - 20) for row in values[10:])
    assert distances[10] < 15  # the median of uniform sampling is 31


def test_optuna_repeats_no_configuration_of_a_small_space(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(optuna_search, "MAX_ATTEMPTS", 50)
    space = SearchSpace(dataset, {"model": "freq,imp", "loss": "ce,csl"}, {})
    values = search_function(space, lambda **_: 1.0, 9, tmp_path / "proposals.json")
    assert sorted((row["model"], row["loss"]) for row in values) == [
        ("freq", "ce"),
        ("imp", "ce"),
        ("imp", "csl"),
    ]


def test_a_failed_trial_is_listed_last_and_stops_no_other(dataset, tmp_path):
    options = {"decision": wb.Decision("tde"), "tuned": True}
    result = run_sweep(dataset, tmp_path, {"model": ["freq", "motifs"]}, **options)
    assert result.table.frame["F@100"].tolist()[1:] == ["failed"]
    assert any(note.startswith("Trial 1 failed") for note in result.table.notes)
    run = result.open_best_run()
    assert result.best.value == run.evaluate(run.tune("tde"), "val")["F@100"]
    with pytest.raises(wb.WorkbenchError, match="Every trial failed"):
        run_sweep(dataset, tmp_path, {"model": ["freq"]}, **options)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        ({"epochs": "1..3"}, Range(1, 3)),
        ({"averaging": "0..1"}, Range(0.0, 1.0)),
        ({"learning_rate": "1e-3..0.1:log"}, Range(0.001, 0.1, True)),
        ({"clip": "none, 1"}, (None, 1)),
        ({"epochs": "[1, 2]"}, (1, 2)),
        ({"epochs": range(1, 3)}, (1, 2)),
    ],
)
def test_a_dimension_has_the_type_of_its_setting(dataset, space, expected):
    [dimension] = SearchSpace(dataset, space, {}).dimensions.values()
    assert repr(dimension) == repr(expected)


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({}, {}, "space must map"),
        ({"dropout": []}, {}, "non-empty list"),
        ({"dropout": 0.1}, {}, "non-empty list"),
        ({"dropuot": [0.1]}, {}, "Did you mean 'dropout'"),
        ({"dropout": [0.1, 2]}, {}, "Setting 'dropout'"),
        ({"loss": ["ce", "focl"]}, {}, "Unknown loss 'focl'"),
        ({"focal.gamma": [1, 2]}, {}, "no setting selects"),
        ({"loss": ["ce", "focal"], "focal.gama": [1]}, {}, "Did you mean 'focal.gamma'"),
        ({"loss": ["ce", "csl"]}, {"focal.gamma": 1}, "no setting selects"),
        ({"dropout": "0..0.5"}, {}, "pass trials=N"),
        ({"dropout": "0..0.5:log"}, {"trials": 2}, "0 < LOW < HIGH"),
        ({"dropout": "0..0.5:ln"}, {"trials": 2}, "only in ':log'"),
        ({"seed": [0, 1]}, {}, "seeds=N"),
        ({"epochs": [1, 2]}, {}, "both searched and fixed"),
        ({"dropout": [0.1]}, {"metric": "F@1000"}, "Unknown metric"),
        ({"dropout": [0.1]}, {"seeds": 0}, "seeds must be"),
        ({"dropout": [0.1]}, {"trials": 0}, "trials must be"),
        ({"dropout": [0.1]}, {"decision": wb.Decision(tau=1), "tuned": True}, "only an effect"),
        (dict.fromkeys(["clip", "max_pairs", "warmup_steps"], range(1, 30)), {}, "limit is 10,000"),
    ],
)
def test_invalid_input_is_rejected_before_training(dataset, tmp_path, space, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        run_sweep(dataset, tmp_path / "out", space, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("module_name", "options"),
    [("optuna", {"trials": 2}), ("distributed", {"cluster": "unused"})],
)
def test_a_missing_extra_gives_the_install_command(
    dataset, tmp_path, monkeypatch, module_name, options
):
    monkeypatch.setitem(sys.modules, module_name, None)
    with pytest.raises(wb.WorkbenchError, match="pip install"):
        run_sweep(dataset, tmp_path, {"dropout": [0.1]}, **options)


def test_the_command_prints_json_and_keeps_an_edited_result(cli, dataset, tmp_path):
    data = wb.save_dataset(dataset, tmp_path / "data", photos=False)
    options = {"data": data, "out": tmp_path / "out", "epochs": 1, "workers": 1}
    arguments = "sweep", "fusion=sum,none", "--set=word_vectors=none"
    result = json.loads(cli(*arguments, "--json", **options))
    assert [trial["settings"]["fusion"] for trial in result["trials"]] == ["sum", "none"]
    assert result["best"]["value"] == max(trial["value"] for trial in result["trials"])

    (tmp_path / "out" / "best.yaml").write_text("epochs: 3")
    assert "best.yaml" in cli(*arguments, fails=True, **options)
    assert (tmp_path / "out" / "best.yaml").read_text() == "epochs: 3"
    assert "NAME=VALUE" in cli("sweep", "fusion", fails=True, **options)
    assert "not a setting" in cli(*arguments, "--set=seeds=2", fails=True, **options)
