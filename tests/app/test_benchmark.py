"""`workbench bench`."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from workbench.app.benchmark import cases, runner


def test_bench_times_each_case_and_the_reference_workload_in_one_process(cli, monkeypatch):
    with runner.create_executor() as executor:
        assert executor.submit(os.getpid).result() != os.getpid()
    monkeypatch.setattr(runner, "create_executor", lambda **_: ThreadPoolExecutor(1))
    threads = []

    def record_thread():
        threads.append(threading.current_thread())

    def time_reference_workload():
        record_thread()
        return [1.0, 2.0, 9.0]

    monkeypatch.setattr(runner, "_time_reference_workload", time_reference_workload)
    workloads = [record_thread, lambda: time.sleep(0.2)]
    monkeypatch.setitem(
        cases.CASES, "sleep", cases.BenchmarkCase(lambda *_: workloads, repeat_count=1)
    )
    result = json.loads(cli("bench", "sleep", "--json"))
    case = result["cases"]["sleep"]
    assert threads[0] is threads[1]
    assert (result["yardstick_seconds"], case["yardsticks"]) == (2, case["seconds"] / 2)
    assert case["peak_mb"] > 0
    assert "slider-1k" in cli("bench", "typo", fails=True)
