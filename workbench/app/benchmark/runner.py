"""`workbench bench`: seconds, yardsticks and peak memory, with each case in a fresh process."""

import gc
import os
import statistics
import sys
import tempfile
import timeit
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from workbench.app.benchmark.cases import CASES
from workbench.app.benchmark.workloads import BenchmarkPaths
from workbench.common.errors import WorkbenchError, resolve_choice
from workbench.common.processes import create_executor

GPU_REPEAT_FACTOR = 4  # more repetitions, since the first ones select kernels and allocate memory
PROFILE_ROW_COUNT = 40


class Timing(NamedTuple):
    """What a case's own process measures."""

    seconds: float  # the median, per image if the case has an image count
    gpu_peak_bytes: int | None
    profile: str | None


class Measurement(NamedTuple):
    """All measurements of one case."""

    timing: Timing
    peak_bytes: int  # the resident size of the process and its children
    reference_seconds: list[float]  # of each reference workload pass


def run_benchmarks(
    names: list[str], data: Path | None, profile: bool = False, device: str | None = None
) -> dict[str, Any]:
    """Time benchmark cases.

    Args:
        names: The cases. If empty, the default ones that need no real data.
        data: The directory of the real data sets.
        profile: Whether to add torch's profile of one more repetition to each case.
        device: "cpu", "cuda" or "cuda:N". None selects CUDA if it is available.

    Returns:
        The object that `workbench bench --json` prints.
    """
    names = [resolve_choice("case", name, CASES) for name in names]
    data_directory = data or Path("../shared/data")
    for dataset_name in filter(None, (CASES[name].dataset_name for name in names)):
        if not (data_directory / dataset_name).is_dir():
            raise WorkbenchError(
                f"{data_directory} has no directory {dataset_name}. Give its parent with --data."
            )
    with create_executor() as process:
        gpu_name, environment = process.submit(_inspect_device, device).result()
    names = names or [
        name
        for name, case in CASES.items()
        if case.is_default and not case.dataset_name and (gpu_name or not case.is_for_gpu)
    ]
    with tempfile.TemporaryDirectory() as temporary_directory:
        paths = BenchmarkPaths(Path(temporary_directory), data_directory.resolve())
        measurements = {name: _measure_case(name, paths, profile, environment) for name in names}
    reference_median = statistics.median(
        seconds for case in measurements.values() for seconds in case.reference_seconds
    )
    results = {}
    for name, (timing, peak_bytes, _) in measurements.items():
        fields = {
            "seconds": timing.seconds,
            "yardsticks": timing.seconds / reference_median,
            "peak_mb": peak_bytes / 1e6,
            "images_per_second": CASES[name].image_count and 1 / timing.seconds,
            "gpu_peak_mb": timing.gpu_peak_bytes and timing.gpu_peak_bytes / 1e6,
            "profile": timing.profile,
        }
        results[name] = {key: value for key, value in fields.items() if value is not None}
    return {"yardstick_seconds": reference_median, "gpu": gpu_name, "cases": results}


def _inspect_device(device: str | None) -> tuple[str | None, dict[str, str]]:
    """Return the GPU's name, and the environment in which `device` is the default device."""
    import torch

    from workbench.common.devices import select_device

    if (selected := select_device(device)).type == "cpu":
        return None, {"CUDA_VISIBLE_DEVICES": ""}
    uuid = torch.cuda.get_device_properties(selected).uuid
    environment = {"CUDA_VISIBLE_DEVICES": f"GPU-{uuid}"} if selected.index else {}
    return torch.cuda.get_device_name(selected), environment


def _measure_case(
    name: str, paths: BenchmarkPaths, profile: bool, environment: dict[str, str]
) -> Measurement:
    """Time a case in a new process, then the reference workload, whose memory is excluded."""
    if prepare := CASES[name].prepare:
        with create_executor(environment=environment) as process:
            process.submit(prepare, paths).result()
    with create_executor(environment=environment) as process:
        worker = psutil.Process(process.submit(os.getpid).result())
        peak_bytes = 0
        timing = process.submit(_time_case, name, paths, profile)
        while not wait([timing], timeout=0.1).done:
            with suppress(psutil.NoSuchProcess):
                processes = [worker, *worker.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(x.memory_info().rss for x in processes))
        return Measurement(
            timing.result(), peak_bytes, process.submit(_time_reference_workload).result()
        )


def _time_repetitions(workload: Callable[[], object], repeat_count: int) -> list[float]:
    """Return the seconds of each repetition. A repeated workload has one warm-up call first."""
    return timeit.repeat(workload, gc.enable, number=1, repeat=repeat_count + (repeat_count > 1))[
        -repeat_count:
    ]


def _time_case(name: str, paths: BenchmarkPaths, profile: bool) -> Timing:
    case = CASES[name]
    workloads = case.create_workloads(paths)
    torch = sys.modules.get("torch")  # importing it would add to the other cases' peak memory
    cuda = torch.cuda if torch and torch.cuda.is_initialized() else None

    def run_to_completion(workload: Callable[[], object]) -> None:
        workload()
        if cuda:
            cuda.synchronize()

    repeat_count = case.repeat_count * (GPU_REPEAT_FACTOR if cuda else 1)
    medians = [
        statistics.median(_time_repetitions(partial(run_to_completion, x), repeat_count))
        for x in workloads
    ]
    slowest = partial(run_to_completion, workloads[medians.index(max(medians))])
    return Timing(
        seconds=max(medians) / (case.image_count or 1),
        gpu_peak_bytes=cuda.max_memory_reserved() if cuda else None,
        profile=_profile_work(slowest, is_gpu=cuda is not None) if profile and torch else None,
    )


def _profile_work(workload: Callable[[], object], is_gpu: bool) -> str:
    import torch

    with torch.profiler.profile() as profiler:
        workload()
    column = "self_device_time_total" if is_gpu else "self_cpu_time_total"
    return profiler.key_averages().table(sort_by=column, row_limit=PROFILE_ROW_COUNT)


def _time_reference_workload() -> list[float]:
    """Time float32 CPU passes of ResNeXt-101 over a 608 x 800 image. One is a "yardstick"."""
    import torch
    from torchvision.models import resnext101_32x8d

    model, image = resnext101_32x8d().eval(), torch.rand(1, 3, 608, 800)
    with torch.no_grad():
        return _time_repetitions(lambda: model(image), 3)
