"""Sweeps and grids on a Dask cluster that the tests start on the loopback interface."""

import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import workbench as wb
from tests.support.builders import generate_dataset
from tests.support.settings import TINY_SETTINGS
from workbench.common import registry
from workbench.common.jobs import JobRunner
from workbench.runs.grid.jobs import GridCell

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")

SETTINGS = TINY_SETTINGS | {"word_vectors": None}
TIMEOUT = 300  # seconds
# The first worker that validates records its process id, and blocks until the test kills it.
NOTEBOOK_CELL = """
import os, pathlib, time, torch, workbench as wb

@wb.register_loss("scaled")
def compute_scaled_loss(logits, targets, counts, *, scale: float = 1.0):
    marker = pathlib.Path(DIRECTORY, "worker.pid")
    if os.getpid() != CLIENT_ID and not marker.exists() and any(marker.parent.rglob("log.jsonl")):
        marker.write_text(f"{os.getpid()}\\n")
        time.sleep(300)
    return torch.nn.functional.cross_entropy(scale * logits, targets)
"""


def start_cluster(directory, worker_count):
    with dask.config.set({"temporary-directory": str(directory)}):
        return distributed.LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            memory_limit=0,
        )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("dask"), 2) as running_cluster:
        yield running_cluster


def test_registered_code_runs_on_the_cluster_and_survives_a_killed_worker(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.setattr(registry, "_user_components", {})
    namespace = {"__name__": "__main__", "DIRECTORY": str(tmp_path), "CLIENT_ID": os.getpid()}
    exec(NOTEBOOK_CELL, namespace)
    dataset, marker = generate_dataset(), tmp_path / "worker.pid"
    options = SETTINGS | {"space": {"scaled.scale": [0.5, 2]}, "loss": "scaled", "metric": "eCE"}
    address = cluster.scheduler_address
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(wb.sweep, dataset, tmp_path / "remote", cluster=address, **options)
        deadline = time.monotonic() + TIMEOUT
        while not (marker.exists() and marker.read_text().endswith("\n")):
            assert not call.done(), call.result()
            assert time.monotonic() < deadline, "No worker began its second epoch."
            time.sleep(0.05)
        process_id = int(marker.read_text())
        assert process_id in [nanny.pid for nanny in cluster.workers.values()]
        os.kill(process_id, signal.SIGKILL)
        remote = call.result(TIMEOUT)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # as on the workers, since it changes the order of sums
    try:
        local = wb.sweep(dataset, tmp_path / "local", workers=1, **options)
    finally:
        torch.set_num_threads(thread_count)
    assert remote.frame.equals(local.frame)
    assert remote.trials[0].value != remote.trials[1].value

    study = wb.Study(dataset, out=tmp_path / "remote", settings=SETTINGS | {"scaled.scale": 2})
    results = wb.Grid(study, "predcls", "motifs", "sum", "scaled").run(cluster=address)
    cell = GridCell("predcls", "motifs", "scaled")
    expected = wb.Run(remote.trials[1].directories[0], dataset).evaluate()
    assert results.scores[cell][0]["eCE"] == pytest.approx(expected["eCE"])
    assert results.costs[cell].device_name == "1-thread CPU"
    assert len([*study.out.glob("runs/*")]) == 2


def test_a_worker_may_start_loader_processes_and_must_see_the_output(cluster, tmp_path):
    jobs = [("job", lambda: multiprocessing.current_process().daemon)]
    with JobRunner(None, cluster.scheduler_address, None, tmp_path / "out") as runner:
        assert [*runner.run_jobs(jobs)] == [("job", False, None)]
        (tmp_path / "out").rmdir()
        [(_, _, error)] = runner.run_jobs(jobs)
    assert f"does not see {tmp_path / 'out'}" in error


def test_a_lost_scheduler_is_reported(tmp_path):
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "1s"}),
        start_cluster(tmp_path, 0) as empty_cluster,
        JobRunner(None, empty_cluster.scheduler_address, None, tmp_path) as runner,
    ):

        def iterate_jobs():
            empty_cluster.close()
            yield "job", int

        with pytest.raises(wb.WorkbenchError, match="was lost"):
            [*runner.run_jobs(iterate_jobs())]
