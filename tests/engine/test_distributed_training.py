"""Two ranks on the loopback interface, compared with a single process."""

import json
import math
import os
import pickle
import shutil
import socket
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import workbench as wb
from tests.support import distributed_worker
from tests.support.backbones import build_small_resnet
from tests.support.builders import extract_objects
from tests.support.paths import PARITY_DIRECTORY
from tests.support.runs import assert_same_weights, read_run_metadata
from tests.support.settings import OFFLINE_OPTIONS
from workbench.common.processes import LOOPBACK_INTERFACE, launch_distributed
from workbench.common.weights import read_tensors
from workbench.features.geometry import compute_box_geometry


@pytest.fixture(scope="module", autouse=True)
def _use_one_cpu_thread():
    """The number of threads changes the last bits of a sum."""
    if torch.cuda.is_available():
        pytest.skip("two processes would need two GPUs")
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def run_launcher(launcher, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = {
        "torch.distributed.run": f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
        "accelerate.commands.launch": f"--multi_gpu --num_processes 2 --main_process_port {port}",
    }
    return subprocess.run(
        [sys.executable, "-m", launcher, *options[launcher].split(), *map(str, arguments)],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE},
        capture_output=True,
        text=True,
        timeout=900,
    )


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("distributed")
    torch.save(
        build_small_resnet(groups=2, width_per_group=4).state_dict(),
        output_directory / "resnext.pth",
    )
    completed = run_launcher("torch.distributed.run", distributed_worker.__file__, output_directory)
    assert completed.returncode == 0, completed.stderr
    return output_directory


@pytest.fixture(scope="module")
def rank_results(output_directory):
    return [pickle.loads((output_directory / f"{rank}.pickle").read_bytes()) for rank in range(2)]


@pytest.fixture(scope="module")
def run(output_directory):
    return wb.Run(output_directory / "main", distributed_worker.build_dataset())


def assert_same_scores(actual, expected):
    assert actual.to_dict() == expected.to_dict()
    np.testing.assert_array_equal(actual.bins, expected.bins)
    np.testing.assert_equal(actual.relations, expected.relations)


@pytest.mark.parametrize("images_per_pass", distributed_worker.INFERENCE_BATCH_SIZES)
def test_an_uneven_split_gives_exactly_the_scores_of_one_process(
    rank_results, run, images_per_pass
):
    assert len(run.split()) % 2
    expected_scores = distributed_worker.evaluate_decisions(run, images_per_pass)
    for results in rank_results:
        for actual, expected in zip(
            results["scores"][images_per_pass], expected_scores, strict=True
        ):
            assert_same_scores(actual, expected)


def test_tuning_detection_and_evidence_match_a_single_process(rank_results, run, output_directory):
    dataset = distributed_worker.build_detector_dataset()
    sgdet = wb.Run(output_directory / "paper", dataset, task="sgdet").evaluate()
    detector, tuned = (
        wb.Detector(output_directory / "detector", dataset).evaluate(),
        run.tune("tde"),
    )
    for results in rank_results:
        assert (results["tuned"], results["detector"], results["stored"]) == (tuned, detector, 1)
        assert_same_scores(results["sgdet"], sgdet)
    assert len([*(run.path / "evidence").glob("[!.]*")]) == 1


def test_the_means_cover_the_images_of_all_processes(run):
    reopened = wb.Run(run.path, distributed_worker.build_dataset())
    means = {
        name: mean for name, mean in reopened.model.named_buffers() if name.endswith("node.mean")
    }
    distributed_means = {name: mean.clone() for name, mean in means.items()}
    reopened.predictor.measure_means(reopened.split("train"))
    torch.testing.assert_close(means, distributed_means)
    reopened.predictor.measure_means(reopened.split("train")[:16])
    assert not torch.allclose(means["geometry_node.mean"], distributed_means["geometry_node.mean"])


def test_batch_norm_statistics_cover_the_images_of_all_processes(run):
    train, model = run.split("train"), run.model.eval()
    objects = extract_objects(model.source, train, "sgcls")
    layer, norm = model.context.position[:2]
    inputs = layer(compute_box_geometry(objects.boxes, objects.image_sizes))
    assert norm.num_batches_tracked == 2 * math.ceil(len(train) / run.settings.batch_size)
    torch.testing.assert_close(norm.running_var, inputs.var(0), rtol=0.3, atol=0)


@pytest.mark.parametrize("batch_size", [1, 3, 4])
def test_a_sharded_step_equals_the_step_of_the_whole_batch(rank_results, batch_size):
    weights, losses = distributed_worker.train_stub_objective(batch_size)
    assert weights["unused"].eq(1).all()
    assert weights["rare"].lt(1).all()
    for results in rank_results:
        torch.testing.assert_close(results["stub_objective"][batch_size][0], weights)
        assert results["stub_objective"][batch_size][1] == pytest.approx(losses, rel=1e-5)


def test_training_improves_and_both_ranks_have_the_saved_weights(
    rank_results, run, output_directory
):
    assert run.history[-1]["loss/predicates"] < run.history[0]["loss/predicates"]
    assert run.history[-1]["loss/objects"] < run.history[0]["loss/objects"]
    for results in rank_results:
        for name, final_weights in (results["variants"] | {"main": results["main"]}).items():
            assert read_run_metadata(output_directory / name)["status"] == "finished"
            saved = load_file(output_directory / name / "weights.safetensors")
            expected = {key: saved[key] for key in final_weights}
            torch.testing.assert_close(final_weights, expected, rtol=0, atol=0, equal_nan=True)


def test_each_cache_entry_is_computed_once_and_read_by_both(rank_results):
    (first_computed, first_values), (second_computed, second_values) = (
        results["cached"] for results in rank_results
    )
    assert first_computed
    assert second_computed
    assert (
        sorted(first_computed + second_computed) == first_values == second_values == list(range(21))
    )


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("nan", "At step 2 the loss terms visual were not finite"),
        ("forward", "An image is missing."),
        ("backward", "An image is missing."),
        ("directories", "Process 1 does not see what process 0 writes"),
        ("seeds", "differ in their data or settings"),
        ("splits", "differ in the model, images or decisions"),
    ],
)
def test_an_error_in_one_process_stops_both(rank_results, output_directory, case, message):
    assert all(message in results[case] for results in rank_results)
    if case in ("nan", "forward", "backward"):
        assert message in read_run_metadata(output_directory / case)["reason"]


def test_a_rank_without_loss_terms_or_without_peers_does_not_hang(rank_results):
    assert [results["empty"] for results in rank_results] == [None, None]
    assert "In process 1: It has ended" in rank_results[0]["unmatched_call"]


def test_a_stop_request_of_one_rank_ends_training_in_both(output_directory):
    assert read_run_metadata(output_directory / "stopped")["reason"] == "Stopped by rank 1."
    assert [row["step"] for row in wb.Run(output_directory / "stopped").history] == [1]


def test_a_killed_worker_loses_no_finished_step(run, tmp_path):
    out = tmp_path / "run"
    with pytest.raises(wb.WorkbenchError, match="killed"):
        launch_distributed(partial(distributed_worker.kill_at_step, 12, out), 2)
    assert read_tensors(out / "checkpoint.pt")["step"] == 11
    copied_run = shutil.copytree(out, tmp_path / "copy")
    launch_distributed(partial(distributed_worker.train_model, out, resume=True), 2)
    assert_same_weights(out, run.path)
    assert wb.Run(out, distributed_worker.build_dataset()).history == run.history
    history = wb.train(distributed_worker.build_dataset(), copied_run, resume=True).history
    assert (history[0], len(history)) == (run.history[0], len(run.history))


def test_the_command_line_prints_one_result_under_accelerate(cli, run):
    arguments = "evaluate", "--json", "--data=demo", "--split=val", f"--checkpoint={run.path}"
    completed = run_launcher("accelerate.commands.launch", "-m", "workbench", *arguments)
    assert completed.returncode == 0, completed.stderr
    assert json.loads(completed.stdout) == json.loads(cli(*arguments))


def test_a_notebook_starts_the_processes(cli, tmp_path):
    cli(
        "reproduce",
        "effects",
        "-p",
        "processes=2",
        *OFFLINE_OPTIONS,
        data=PARITY_DIRECTORY / "vg",
        out=tmp_path,
    )
    [distributed_run] = map(wb.Run, tmp_path.glob("runs/*"))
    row = pd.read_csv(tmp_path / "results.csv").query("method == 'TDE' and metric == 'mR@100'")
    assert row["value"].item() == pytest.approx(
        distributed_run.evaluate(wb.Decision("tde"))["mR@100"]
    )
    # Each process draws its own dropout, so one process would have had other losses.
    single_process_run = wb.train(
        PARITY_DIRECTORY / "vg", tmp_path / "single", **distributed_run.settings.model_dump()
    )
    assert single_process_run.history != distributed_run.history


@pytest.mark.parametrize("processes", [0, "2", 1.5])
def test_an_invalid_process_count_is_rejected(tmp_path, processes):
    with pytest.raises(wb.WorkbenchError, match="must be an integer"):
        wb.train("demo", tmp_path, processes=processes)
