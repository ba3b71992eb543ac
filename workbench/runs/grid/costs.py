"""The parameter count and the latency of a trained model."""

import timeit
from collections import deque
from dataclasses import dataclass

import torch

from workbench.decision.decision import Decision
from workbench.runs.run import Run

MAX_IMAGES = 32
REPEAT_COUNT = 3
COST_NOTE = (
    "Parameters are those stored with the run, without a frozen backbone or an open-vocabulary "
    f"detector. Latency is the time per image to predict up to {MAX_IMAGES} test images in "
    f"batches, in the fastest of {REPEAT_COUNT} passes; cached features and detections are read, "
    "and not computed."
)


@dataclass(frozen=True)
class ModelCost:
    """The size and speed of a model. `COST_NOTE` describes the measurement.

    Attributes:
        parameter_count: The number of scalar parameters.
        latency_ms: The wall time per image from input to ranked predictions, in milliseconds.
        device_name: The GPU's name, or "CPU" with the number of threads.
        image_count: The number of images in each timed pass.
    """

    parameter_count: int
    latency_ms: float
    device_name: str
    image_count: int


def measure_cost(run: Run, decision: Decision) -> ModelCost:
    """Count the parameters of `run`, and time its predictions on the first test images."""
    graphs = run.split("test")[:MAX_IMAGES]
    # Predictions are host arrays, so a pass ends only once the device has finished.
    durations = timeit.repeat(
        lambda: deque(run.predict(graphs, decision), maxlen=0), repeat=REPEAT_COUNT, number=1
    )
    device_name = (
        torch.cuda.get_device_name(run.device)
        if run.device.type == "cuda"
        else f"{torch.get_num_threads()}-thread CPU"
    )
    parameter_count = sum(tensor.numel() for tensor in run.model.parameters())
    return ModelCost(parameter_count, 1000 * min(durations) / len(graphs), device_name, len(graphs))
