"""Benchmark cases that run a whole command."""

import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial

import workbench as wb
from workbench.app.benchmark.workloads import BenchmarkPaths, Workloads


def run_command(
    command: str, dataset_name: str, paths: BenchmarkPaths, clear_cache: bool = True
) -> Workloads:
    """Run a `workbench` command on a dataset, in a new process and a new output directory."""
    cache_directory = paths.temporary_directory / "cache"
    if clear_cache:
        shutil.rmtree(cache_directory, ignore_errors=True)
    data = dataset_name if dataset_name == "demo" else str(paths.data_directory / dataset_name)
    output_directory = tempfile.mkdtemp(dir=paths.temporary_directory)
    arguments = [sys.executable, "-m", "workbench", command, "--data", data]
    arguments += ["--out", output_directory]
    environment = os.environ | {"WORKBENCH_CACHE": str(cache_directory)}
    return [
        partial(subprocess.run, arguments, env=environment, check=True, stdout=subprocess.DEVNULL)
    ]


def fill_cache(dataset_name: str, paths: BenchmarkPaths) -> None:
    """Cache the features of a dataset for `run_command`."""
    os.environ["WORKBENCH_CACHE"] = str(paths.temporary_directory / "cache")
    run_directory = paths.temporary_directory / "warm-up"
    wb.train(paths.data_directory / dataset_name, run_directory, epochs=1).evaluate()
