"""`JobRunner` in this process and in a process pool."""

import os
from functools import partial

import pytest

import workbench as wb
from workbench.common.jobs import PROCESS_DIED, JobRunner


def test_a_job_that_kills_its_worker_fails_alone(tmp_path):
    jobs = {"exit": partial(os._exit, 9), "raise": partial(int, "x"), "return": partial(int, "7")}
    with JobRunner(2, None, "cpu", tmp_path) as runner:
        outcomes = {key: (result, error) for key, result, error in runner.run_jobs(jobs.items())}
    assert outcomes["exit"] == (None, PROCESS_DIED)
    assert outcomes["raise"][1].startswith("ValueError")
    assert outcomes["return"] == (7, None)


def test_a_job_is_created_after_the_outcome_of_the_previous_one(tmp_path):
    results = [1]
    jobs = ((index, partial(pow, results[-1] + 1, 2)) for index in range(3))
    with JobRunner(1, None, "cpu", tmp_path) as runner:
        for _, result, _ in runner.run_jobs(jobs):
            results.append(result)
    assert results == [1, 4, 25, 676]


@pytest.mark.parametrize("workers", [0, "many", 1.5])
def test_an_invalid_worker_count_is_rejected(tmp_path, workers):
    with pytest.raises(wb.WorkbenchError, match="workers must be an integer"):
        JobRunner(workers, None, "cpu", tmp_path)
