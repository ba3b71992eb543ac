"""Training of relation models: reproducibility, resumption, statistics and errors."""

import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support.builders import VOCABULARY, extract_objects, generate_dataset, generate_scenes
from tests.support.runs import assert_same_weights, interrupt_at_step, read_run_metadata
from tests.support.settings import TINY_SETTINGS
from workbench.common import ragged
from workbench.features.geometry import compute_box_geometry
from workbench.features.word_vectors import load_word_vectors
from workbench.runs.training.objective import RelationObjective

OFFLINE_SETTINGS = TINY_SETTINGS | {"word_vectors": None}


@pytest.mark.parametrize("loss", ["ce", "bce", "csl"])
def test_four_classes_and_three_predicates_train(tmp_path, loss):
    vocabulary = wb.Vocabulary.from_names("abcd", "xyz")
    run = wb.train(
        generate_dataset(vocabulary=vocabulary),
        tmp_path,
        **OFFLINE_SETTINGS | {"loss": loss, "epochs": 6},
    )
    totals = [sum(row[name] for name in row if name.startswith("loss/")) for row in run.history]
    assert totals[-1] < totals[0]
    assert run.evaluate(wb.Decision("tde", nrf=0.99))["R@100"] > 0


def test_a_seed_reproduces_a_run_and_another_does_not(tmp_path, small_demo, tiny_run):
    state = torch.get_rng_state()
    repeated = wb.train(small_demo, tmp_path, **TINY_SETTINGS)
    assert torch.equal(state, torch.get_rng_state())
    assert_same_weights(tiny_run().path, repeated.path)
    assert tiny_run(seed=1).history != repeated.history


@pytest.mark.parametrize("step", [2, 9])
@pytest.mark.parametrize(
    "settings",
    [
        {"task": "sgcls", "model": "vctree"},
        {"task": "sgcls", "model": "penet"},
        {"features": "layout", "model": "transformer", "fusion": "none"},
        {"optimizer": "sgd", "schedule": "plateau", "validate_every": 2, "learning_rate": 1e-5},
    ],
)
def test_moved_and_resumed_run_equals_an_uninterrupted_run(
    tmp_path, small_demo, tiny_run, monkeypatch, settings, step
):
    interrupt_at_step(monkeypatch, step)
    with pytest.raises(KeyboardInterrupt):
        wb.train(small_demo, tmp_path / "first", **TINY_SETTINGS | settings)
    metadata = read_run_metadata(tmp_path / "first")
    assert (metadata["status"], metadata["reason"]) == ("stopped", "Interrupted.")
    if not (tmp_path / "first" / "log.jsonl").exists():
        with pytest.raises(wb.WorkbenchError, match="no trained weights yet"):
            wb.Run(tmp_path / "first")
    (tmp_path / "first").rename(tmp_path / "moved")
    resumed, uninterrupted = (
        wb.train(small_demo, tmp_path / "moved", resume=True),
        tiny_run(**settings),
    )
    assert resumed.history == uninterrupted.history
    assert_same_weights(resumed.path, uninterrupted.path)
    assert resumed.metadata.reason == uninterrupted.metadata.reason


def test_a_killed_process_resumes_to_the_same_result(tmp_path):
    def build_command(name):
        options = [
            f"--set={key}={value}"
            for key, value in (TINY_SETTINGS | {"epochs": 4, "batch_size": 32}).items()
        ]
        return [
            sys.executable,
            "-m",
            "workbench",
            "train",
            "--data=demo",
            "--features=layout",
            f"--out={tmp_path / name}",
            *options,
        ]

    with subprocess.Popen(build_command("killed")) as process:
        while process.poll() is None and not (tmp_path / "killed" / "log.jsonl").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "killed" in read_run_metadata(tmp_path / "killed")["reason"]
    subprocess.run([*build_command("killed"), "--resume"], check=True)
    subprocess.run(build_command("uninterrupted"), check=True)
    assert_same_weights(tmp_path / "killed", tmp_path / "uninterrupted")


def test_a_nan_loss_stops_training_and_the_best_checkpoint_stays(tmp_path, small_demo, monkeypatch):
    original_forward, batch_ids = RelationObjective.forward, []

    def forward(objective, batch):
        batch_ids.append(batch.ids)
        terms = original_forward(objective, batch)
        return terms | {"visual": terms["visual"] * torch.nan} if len(batch_ids) == 10 else terms

    monkeypatch.setattr(RelationObjective, "forward", forward)
    with pytest.raises(wb.WorkbenchError, match="step 10 the loss terms visual were") as error:
        wb.train(small_demo, tmp_path, **TINY_SETTINGS)
    assert ", ".join(batch_ids[9]) in str(error.value)
    assert read_run_metadata(tmp_path)["reason"] == str(error.value)
    assert wb.Run(tmp_path, small_demo).evaluate(wb.Decision("tde"))["R@100"] > 0


def test_the_best_checkpoint_is_kept_not_the_last(tmp_path, small_demo, monkeypatch):
    tables = []

    def compute_metrics(job):
        tables.append(job.model.prior.table.detach().clone())
        return {"R@100": [1, 9, 5][len(tables) - 1]}

    monkeypatch.setattr(
        "workbench.runs.training.train.TrainingJob._compute_selection_metrics", compute_metrics
    )
    run = wb.train(small_demo, tmp_path, **TINY_SETTINGS | {"epochs": 3})
    assert [torch.equal(run.model.prior.table, table) for table in tables] == [False, True, False]


def test_early_stop_records_its_reason(tiny_run):
    run = tiny_run(schedule="plateau", validate_every=1, learning_rate=1e-9)
    assert run.metadata.reason == "Validation stopped improving: the rate was cut 3 times."
    assert len(run.history) < 14


def test_short_run_has_exact_means_and_batch_norm_statistics(tiny_run):
    run = tiny_run(mirror=False)
    train, model = run.split("train"), run.model.eval()
    objects = extract_objects(model.source, train, "predcls")
    pairs = torch.tensor(ragged.enumerate_ordered_pairs(train.box_counts))
    edge = torch.cat([model.context.edge_embedding(objects.labels), objects.features], 1)
    torch.testing.assert_close(model.context.edge_node.mean, edge.mean(0))
    torch.testing.assert_close(
        model.geometry_node.mean, model.source.compute_pair_geometry(objects, pairs).mean(0)
    )
    torch.testing.assert_close(
        model.label_node.mean, model.context.encode_one_hot(objects.labels).mean(0)
    )
    inputs, norm = (
        model.context.position[0](compute_box_geometry(objects.boxes, objects.image_sizes)),
        model.context.position[1],
    )
    assert ((norm.running_mean - inputs.mean(0)).abs() / inputs.std(0)).max() < 0.1
    torch.testing.assert_close(norm.running_var, inputs.var(0), rtol=0.1, atol=0)


def test_training_with_flips_distinguishes_left_from_right(tmp_path):
    def label_left_right(graphs):
        centers = graphs.boxes[:, [0, 2]].sum(1)[graphs.relations[:, :2]]
        relations = np.column_stack([graphs.relations[:, :2], 1 + (centers[:, 0] > centers[:, 1])])
        return replace(graphs, relations=relations)

    rng, vocabulary = (
        np.random.default_rng(0),
        wb.Vocabulary.from_names("abc", ["left of", "right of"]),
    )
    data = wb.Dataset(
        "sides",
        vocabulary,
        {split: label_left_right(generate_scenes(rng, 150)) for split in ("train", "test")},
    )
    assert wb.train(data, tmp_path, **OFFLINE_SETTINGS | {"epochs": 6}).evaluate()["mR@100"] > 85


def test_layout_features_do_not_depend_on_the_image_size(tiny_run):
    run = tiny_run(features="layout")
    graphs = run.split()
    with_sizes, without_sizes = (
        next(run.record(images)).factual()
        for images in (graphs, replace(graphs, sizes=graphs.sizes * 0))
    )
    assert torch.equal(with_sizes, without_sizes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--loss", "cls"], "Choose from: ce, bce, focal, reweight, csl, class_balanced, rwt."),
        (
            ["--set", "lerning_rate=1"],
            "Did you mean 'learning_rate'? The settings are: preset, seed",
        ),
        (["--epochs", "0"], "'epochs': Input should be greater than 0"),
        (["--features", "layout", "--task", "sgcls"], "only predcls"),
        (["--features", "paper"], "need --detector"),
    ],
)
def test_invalid_setting_lists_valid_values_and_writes_nothing(cli, tmp_path, arguments, message):
    assert message in cli("train", *arguments, data="demo", out=tmp_path / "run", fails=True)
    assert not (tmp_path / "run").exists()


def test_non_causal_model_rejects_effects(tiny_run):
    run = tiny_run(model="freq")
    with pytest.raises(wb.WorkbenchError, match=r"only effect is none.*vtranse and transformer"):
        run.evaluate(wb.Decision("tde"))
    with pytest.raises(wb.WorkbenchError, match="none, tde, te, nie, tie, nde, x2y"):
        wb.Decision("tdee")
    unfiltered, filtered = run.compare([wb.Decision(), wb.Decision(nrf=0.9)])
    assert filtered["precision"] > unfiltered["precision"]


def test_run_is_replaced_only_with_overwrite(tmp_path, small_demo, tiny_run):
    directory = shutil.copytree(tiny_run().path, tmp_path / "run")
    for data, options, message in [
        (small_demo, {}, "already holds a run"),
        (small_demo, {"resume": True, "loss": "csl"}, "began with loss=ce"),
        (generate_dataset(), {"resume": True}, "other data"),
        (small_demo, {"overwrite": True, "loss": "nonsense"}, "Unknown loss"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.train(data, directory, **options)
    with pytest.raises(wb.WorkbenchError, match="is not a run"):
        wb.train(small_demo, tmp_path, overwrite=True)
    assert_same_weights(directory, tiny_run().path)
    assert wb.train(small_demo, directory, overwrite=True, model="freq").settings.model == "freq"


def test_label_embeddings_start_from_a_glove_file(tmp_path):
    (tmp_path / "glove.txt").write_text("man 1 2\nzebra 9 9\nhorse 3 4\ntraffic 5 6\n")
    vectors = load_word_vectors(str(tmp_path / "glove.txt"), ["Man", "traffic light", "qzx"], 2)
    assert vectors[:2].tolist() == [[1, 2], [5, 6]]
    settings = {
        "word_vectors": str(tmp_path / "glove.txt"),
        "embedding_width": 2,
        "learning_rate": 1e-9,
    }
    run = wb.train(
        generate_dataset(vocabulary=VOCABULARY), tmp_path / "run", **TINY_SETTINGS | settings
    )
    for embedding in run.model.context.edge_embedding, run.model.context.decoder.embedding:
        torch.testing.assert_close(embedding.weight[-3:-1], torch.tensor([[1.0, 2], [3, 4]]))
    assert str(tmp_path) not in (run.path / "run.json").read_text()


def test_fine_tuning_keeps_the_initial_training_statistics(tmp_path, small_demo, tiny_run):
    first, train = tiny_run(), small_demo.split("train")
    subset = replace(small_demo, stored={"train": train[:4], "test": small_demo.stored["test"]})
    tuned = wb.train(subset, tmp_path, init=first.path, epochs=1)
    assert torch.equal(tuned.model.trained, first.model.trained)
    np.testing.assert_array_equal(
        *(run.evaluate().relations["zero_shot"] for run in (tuned, first))
    )
    with pytest.raises(wb.WorkbenchError, match="which it starts from"):
        wb.train(subset, tmp_path, init=tmp_path, overwrite=True)


@pytest.mark.parametrize("mirror", [True, False])
def test_predicate_seen_only_in_flipped_images_counts_as_trained(tmp_path, mirror):
    vocabulary = wb.Vocabulary.from_names("abc", ["left of", "right of"])
    graphs = generate_scenes(np.random.default_rng(0), 12, predicates=1)
    run = wb.train(
        wb.Dataset("x", vocabulary, {"train": graphs}), tmp_path, mirror=mirror, **OFFLINE_SETTINGS
    )
    assert run.model.trained[2] == mirror
    assert run.zero_shot(run.split("train").triplets + np.array([0, 0, 1])).any() != mirror


def test_failed_initialization_overwrites_nothing(tmp_path, small_demo, tiny_run):
    directory = shutil.copytree(tiny_run().path, tmp_path / "run")
    with pytest.raises(wb.WorkbenchError, match="Cannot load the pretrained model"):
        wb.train(small_demo, directory, overwrite=True, task="sgdet", open_vocabulary=tmp_path)
    assert_same_weights(directory, tiny_run().path)
