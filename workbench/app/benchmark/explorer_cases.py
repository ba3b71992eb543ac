"""Benchmarks of the explorer: from a change of a control until its figures are updated."""

from collections.abc import Callable, Iterable, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.app.benchmark import synthetic
from workbench.app.benchmark.workloads import BenchmarkPaths, Workloads
from workbench.data.dataset import Dataset
from workbench.data.readers.vg150 import load_standard_vocabulary

if TYPE_CHECKING:
    from workbench.runs.run import Run

# The model is small, since no slider runs it.
MODEL_SETTINGS = {"epochs": 3, "feature_width": 16, "hidden_width": 16, "pair_width": 16}
# High, so that most pairs are kept, and more values than the views cache.
THRESHOLDS = (0.999, 0.998, 0.997, 0.996, 0.995, 0.994, 0.993)
ADJUSTMENTS = tuple(step / 20 for step in range(1, 20))


def _train_run(image_count: int, paths: BenchmarkPaths) -> "Run":
    """Train a small model, or open it again, and store its evidence of `image_count` images."""
    from workbench.runs.training.train import train_once

    rng = np.random.default_rng(0)
    vocabulary = load_standard_vocabulary()
    splits = {
        "train": synthetic.generate_graphs(rng, 500),
        "test": synthetic.generate_graphs(rng, image_count),
    }
    settings: dict[str, Any] = MODEL_SETTINGS | {"word_vectors": None}
    dataset = Dataset("sliders", vocabulary, splits, "generated")
    run = train_once(dataset, paths.temporary_directory / f"explorer-{image_count}", **settings)
    assert not run.evidence().is_sampled, "a sample would understate the time"
    return run


def create_explorer_opening(image_count: int, paths: BenchmarkPaths) -> Workloads:
    """Open the explorer on a run whose evidence is stored, until its first tab is drawn."""
    from workbench.runs.run import Run
    from workbench.views.explore import explore

    run = _train_run(image_count, paths)
    return [lambda: explore(Run(run.path, run.dataset), live=True)]


def create_slider_changes(
    image_count: int,
    paths: BenchmarkPaths,
    adjust: bool = False,
    fields: Sequence[str] = ("tau", "strength", "foreground"),
) -> Workloads:
    """Change the NRF threshold and the effect, on the dashboard and on the scene tab.

    With `adjust`, change each of the `fields` of `Decision` instead, to an uncached value.
    """
    from workbench.decision.decision import Decision
    from workbench.views.analysis.analysis import Analysis
    from workbench.views.widgets.explorer import Explorer

    run = _train_run(image_count, paths)
    analysis = Analysis(run, effect="tde" if adjust else run.effects[-1], nrf=THRESHOLDS[-1])
    for effect in () if adjust else run.effects:  # as a displayed explorer's thread does
        analysis.source.get_threshold_curve(Decision(effect))

    changes = []
    for tab in "Dashboard", "Scene":
        explorer = Explorer(analysis)
        explorer.tab_container.selected_index = explorer.tab_container.titles.index(tab)
        controls = explorer.controls
        if adjust:
            changes += [
                _cycle_control_values(controls.adjustments[name], ADJUSTMENTS) for name in fields
            ]
        else:
            changes += [
                _cycle_control_values(controls.threshold, THRESHOLDS),
                _cycle_control_values(controls.effect, run.effects),
            ]
    return changes


def _cycle_control_values(control: Any, values: Iterable[object]) -> Callable[[], object]:
    """Return a function that sets the control's next value, and so updates the figures."""
    next_values = cycle(values)
    return lambda: setattr(control, "value", next(next_values))
