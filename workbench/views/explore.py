"""`explore`, the entry point of the explorer."""

from typing import TYPE_CHECKING, Any

from workbench.common.devices import Device
from workbench.common.errors import WorkbenchError
from workbench.runs.run import Run
from workbench.views.analysis.analysis import Analysis
from workbench.views.analysis.overview import Overview
from workbench.views.base import is_live
from workbench.views.sources.loading import SourceLike

if TYPE_CHECKING:
    from workbench.views.widgets.explorer import Explorer


def explore(
    run: SourceLike | Analysis,
    *other_runs: SourceLike,
    split: str = "test",
    live: bool | None = None,
    device: Device = None,
    **controls: Any,
) -> "Explorer | Overview":
    """Open the explorer on runs or stored predictions.

    Args:
        run: A run or stored predictions, whose plain prediction is the baseline; or an `Analysis`.
        *other_runs: Further runs or predictions. The first is compared with the baseline.
        split: The split to show.
        live: True for the widget and False for static output. None gives the widget except in a
            batch job, such as under papermill.
        device: Where the models run. None leaves each on its device.
        **controls: Arguments of `Analysis`, such as effect, nrf, tau, baseline and image.

    Returns:
        The widget or the static overview. Both have `analysis`, `view` and `save`.
    """
    if not isinstance(run, Analysis):
        sources = [
            source.open_on_device(device) if isinstance(source, Run) else source
            for source in (run, *other_runs)
        ]
        analysis = Analysis(*sources, split=split, **controls)
    elif other_runs or device or split not in ("test", run.source.split):
        raise WorkbenchError(
            "An Analysis already has its runs, split and device. Pass it without other runs, "
            "split= or device=."
        )
    else:
        analysis = run.choose(**controls)
    if not is_live(live):
        return Overview(analysis)
    from workbench.views.widgets.explorer import Explorer

    return Explorer(analysis)
