"""The cases of `workbench bench`, by name. docs/performance.md describes each."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from workbench.app.benchmark import command_cases, model_cases, reader_cases, scale_cases
from workbench.app.benchmark.command_cases import run_command
from workbench.app.benchmark.explorer_cases import create_explorer_opening, create_slider_changes
from workbench.app.benchmark.model_cases import STREAM_IMAGE_COUNT, predict_image, train_steps
from workbench.app.benchmark.scale_cases import TEST_IMAGE_COUNT
from workbench.app.benchmark.workloads import BenchmarkPaths, Workloads


class BenchmarkCase(NamedTuple):
    """One case of the benchmark.

    Attributes:
        create_workloads: Returns the functions to time.
        repeat_count: The number of timed calls of each function.
        prepare: Runs first, in another process. It counts in neither time nor memory.
        dataset_name: The real dataset that the case requires, if any.
        image_count: The number of images by which the time is divided.
        is_default: Whether the case runs when none is named.
        is_for_gpu: Whether, on a CPU, it runs only when it is named.
    """

    create_workloads: Callable[[BenchmarkPaths], Workloads]
    repeat_count: int = 3
    prepare: Callable[[BenchmarkPaths], object] | None = None
    dataset_name: str = ""
    image_count: int | None = None
    is_default: bool = True
    is_for_gpu: bool = False


_command_case = partial(BenchmarkCase, repeat_count=1)
_model_case = partial(BenchmarkCase, prepare=model_cases.prepare_model, image_count=1)
_stream_case = partial(_model_case, repeat_count=1, image_count=STREAM_IMAGE_COUNT, is_for_gpu=True)

CASES = {
    "demo": _command_case(partial(run_command, "reproduce", "demo")),
    "layout-vrd": _command_case(partial(run_command, "train", "vrd"), dataset_name="vrd"),
    "photos-cold": _command_case(
        partial(run_command, "reproduce", "vrd-photos"), dataset_name="vrd-photos"
    ),
    "photos-cached": _command_case(
        partial(run_command, "reproduce", "vrd-photos", clear_cache=False),
        prepare=partial(command_cases.fill_cache, "vrd-photos"),
        dataset_name="vrd-photos",
    ),
    "predcls": _model_case(partial(predict_image, "predcls", None)),
    "sgdet-tde": _model_case(partial(predict_image, "sgdet", "tde")),
    "sgdet-all": _model_case(partial(predict_image, "sgdet", None)),
    "sgdet-stream": _stream_case(model_cases.predict_stream),
    "train-step": _model_case(partial(train_steps, 4, 1), image_count=4),
    "train-stream": _stream_case(partial(train_steps, 12, STREAM_IMAGE_COUNT // 12)),
    "evaluate-26k": BenchmarkCase(scale_cases.score_predcls),
    "open-108k": BenchmarkCase(
        scale_cases.open_visual_genome, prepare=scale_cases.prepare_visual_genome
    ),
    "read-20k": BenchmarkCase(
        reader_cases.read_formats,
        repeat_count=1,
        prepare=reader_cases.prepare_formats,
        is_default=False,
    ),
    "prior-108k": BenchmarkCase(scale_cases.count_prior),
    "sgdet-26k": BenchmarkCase(scale_cases.score_stream, repeat_count=1),
    "sgdet-file-26k": BenchmarkCase(
        scale_cases.score_predictions_file,
        repeat_count=1,
        prepare=scale_cases.prepare_predictions_file,
        is_default=False,
    ),
    "slider-1k": BenchmarkCase(partial(create_slider_changes, 1000), repeat_count=9),
    "slider-26k": BenchmarkCase(partial(create_slider_changes, TEST_IMAGE_COUNT), repeat_count=9),
    "adjust-1k": BenchmarkCase(partial(create_slider_changes, 1000, adjust=True), repeat_count=5),
    "tau-26k": BenchmarkCase(
        partial(create_slider_changes, TEST_IMAGE_COUNT, adjust=True, fields=["tau"]),
        repeat_count=9,
    ),
    "explore-26k": BenchmarkCase(partial(create_explorer_opening, TEST_IMAGE_COUNT)),
}
