"""The state that the explorer's controls and tabs use, and the callbacks that change it."""

import traceback
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from workbench.common.errors import WorkbenchError
from workbench.views import markup
from workbench.views.analysis.analysis import Analysis
from workbench.views.analysis.image_filter import FilteredImages, RelationFilter
from workbench.views.analysis.scene import PairSelection
from workbench.views.analysis.side import DEBIASED, Side
from workbench.views.widgets.components import Panel


class ExplorerState:
    """What the explorer shows.

    Attributes:
        analysis: The runs, decisions, image and selected pair.
        side_name: The side that the controls change, and that a figure of one side shows.
        conditions: The image filter.
        has_model: Whether any source is a run.
        error: The panel that shows the last error.
    """

    def __init__(
        self,
        analysis: Analysis,
        redraw_controls: Callable[[], None],
        redraw_figures: Callable[[], None],
    ) -> None:
        self.analysis = analysis
        self.side_name = DEBIASED
        self.conditions = RelationFilter()
        self.has_model = any(source.has_model for source in analysis.sources)
        self.error = Panel("error")
        self._redraw_controls = redraw_controls
        self._redraw_figures = redraw_figures
        self._is_busy = False

    @property
    def side(self) -> Side:
        """The side that `side_name` names."""
        return self.analysis.sides[self.side_name]

    @property
    def is_filtered(self) -> bool:
        """Whether any filter is set."""
        return self.conditions != RelationFilter()

    @property
    def filtered_images(self) -> FilteredImages:
        """The images that pass the filter."""
        return self.analysis.dashboard().filter_images(self.conditions)

    def update_controls(self, **controls: Any) -> None:
        """Apply `Analysis.choose`."""
        self.analysis = self.analysis.choose(**controls)

    def select_pair(self, selection: PairSelection | None) -> None:
        """Select the pair that every tab highlights."""
        self.analysis = self.analysis.select_pair(selection)

    def open_image(self, image_id: str) -> None:
        """Show one of `filtered_images`, and select the relation for which it is listed."""
        selection = self.filtered_images.find_selection(image_id)
        self.analysis = self.analysis.choose(image=image_id).select_pair(selection)

    def create_callback(self, change: Callable[..., object]) -> Callable[..., None]:
        """Wrap `change` to redraw afterwards and to display errors, which Jupyter only logs."""

        def callback(*arguments: Any) -> None:
            if self._is_busy:  # a redraw is setting the controls
                return
            self._is_busy = True
            self.error.add_class("wb-busy")
            try:
                try:
                    change(*arguments)
                finally:  # a control whose value was refused returns to the value in use
                    self._redraw_controls()
                    self._redraw_figures()
                self.error.html = ""
            except Exception as error:
                self.error.html = render_alert(error)
                raise
            finally:
                self._is_busy = False
                self.error.remove_class("wb-busy")

        return callback

    def observe_control(self, control: widgets.Widget, change: Callable[[Any], object]) -> None:
        """Call `change` with each new value of `control`, and redraw."""
        control.observe(self.create_callback(lambda event: change(event["new"])), "value")


def render_alert(error: Exception) -> str:
    """Render the error being handled, with a traceback unless it is a WorkbenchError."""
    if isinstance(error, WorkbenchError):
        return f'<div role="alert">{markup.escape_text(error)}</div>'
    summary = markup.escape_text(f"{type(error).__name__}: {error}")
    trace = traceback.format_exc()
    details = f"<summary>{summary}</summary><pre>{markup.escape_text(trace)}</pre>"
    return f'<div role="alert"><details>{details}</details></div>'
