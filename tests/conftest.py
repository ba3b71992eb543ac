"""Fixtures for every test module."""

import os
import sys

import pytest
import torch

import workbench as wb
from tests.support.paths import SHARED_DATA_DIRECTORY
from tests.support.settings import TINY_SETTINGS
from workbench.app.cli import main
from workbench.data.synthetic.demo import generate_demo

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already use every core
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("CUDA is not available")


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    os.environ["WORKBENCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def small_demo():
    return generate_demo(train_count=60, test_count=20)


@pytest.fixture(scope="session")
def tiny_run(small_demo, tmp_path_factory):
    """Return a function from settings to a small run on `small_demo`, trained once per session."""
    root = tmp_path_factory.mktemp("runs")
    return lambda **settings: wb.train_once(small_demo, root, **TINY_SETTINGS | settings)


@pytest.fixture(scope="session")
def real_data():
    """Return a function from a dataset name to its path. It skips the test if that is absent."""

    def get_dataset_path(name):
        if not (SHARED_DATA_DIRECTORY / name).exists():
            pytest.skip(f"the dataset {name} is not in ../shared/data")
        return SHARED_DATA_DIRECTORY / name

    return get_dataset_path


@pytest.fixture
def cli(monkeypatch, capsys):
    """Return a function that runs a `workbench` command in this process.

    `cli(*arguments, option=value)` returns the standard output. With `fails=True`, it asserts a
    non-zero exit status and returns the error message.
    """

    def run_command(*arguments, fails=False, **options):
        argv = ["workbench", *map(str, arguments)]
        for name, value in options.items():
            argv += [f"--{name.replace('_', '-')}", str(value)]
        monkeypatch.setattr(sys, "argv", argv)
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        exit_code = exit_info.value.code
        assert bool(exit_code) == fails, exit_code
        return str(exit_code) if fails else capsys.readouterr().out

    return run_command
