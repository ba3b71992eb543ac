"""The basic widgets of the explorer, and layout helpers.

Plotly's FigureWidget stores plotly.js (5 MB) in the notebook with every figure. `Plot` stores only
the figure.
"""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go
from traitlets import Bool, Float, Unicode

from workbench.views.frontend.component import Component, Message
from workbench.views.markup import encode_data_uri


class Plot(Component):
    """Shows a plotly figure, and passes click and drag messages to `on_event`."""

    spec = Unicode().tag(sync=True)  # the figure, as JSON

    def __init__(self, name: str, on_event: Callable[[Message], None] | None = None) -> None:
        super().__init__("plot", name, on_event)

    def show_figure(self, figure: go.Figure) -> None:
        """Replace the displayed figure."""
        self.spec = figure.to_json()

    def render_snapshot(self, svg_by_model_id: dict[str, str]) -> str:
        """Render the figure as an image, if the browser has drawn it."""
        if self.model_id not in svg_by_model_id:
            return ""
        uri = encode_data_uri(svg_by_model_id[self.model_id].encode(), "svg+xml")
        return f'<img src="{uri}" alt="" style="display:block;max-width:100%;margin:0">'


class Panel(Component):
    """Shows HTML, and passes the key of a clicked element to `on_event`."""

    html = Unicode().tag(sync=True)

    def __init__(self, name: str, on_event: Callable[[Message], None] | None = None) -> None:
        super().__init__("panel", name, on_event)

    def scroll_into_view(self) -> None:
        """Scroll the notebook until this panel is visible."""
        self.send({})

    def render_snapshot(self, svg_by_model_id: dict[str, str]) -> str:
        """Render the HTML."""
        return f'<div style="max-height:600px;overflow:auto">{self.html}</div>'


class Slider(Component):
    """A slider with a text field. Unlike ipywidgets' sliders, it never rounds a typed value.

    If `is_optional`, the slider's right end and the text "off" give the value None.
    """

    value = Float(None, allow_none=True).tag(sync=True)
    description = Unicode().tag(sync=True)
    min = Float().tag(sync=True)
    max = Float().tag(sync=True)
    step = Float().tag(sync=True)
    is_optional = Bool().tag(sync=True)
    disabled = Bool().tag(sync=True)
    continuous_update = Bool(True).tag(sync=True)

    def __init__(
        self,
        name: str,
        description: str,
        tooltip: str,
        minimum: float,
        maximum: float,
        step: float,
        is_optional: bool = False,
    ) -> None:
        super().__init__(
            "slider",
            name,
            description=description,
            tooltip=tooltip,
            min=minimum,
            max=maximum,
            step=step,
            is_optional=is_optional,
        )


def build_row(*children: widgets.Widget) -> widgets.Box:
    """Arrange controls in a row that wraps."""
    return widgets.HBox(children).add_class("wb-row")


def build_columns(*columns: tuple[float, list[widgets.Widget]]) -> widgets.Box:
    """Arrange columns side by side, from the relative width and the widgets of each."""
    boxes = [
        widgets.VBox(children, layout={"flex": f"{width} 1 0", "min_width": "0"})
        for width, children in columns
    ]
    return widgets.HBox(boxes).add_class("wb-columns")


def build_control(widget_type: type[widgets.Widget], name: str, width: int, **options: Any) -> Any:
    """Create a control with the CSS class wb-<name> and a `width` in pixels."""
    return widget_type(layout={"width": f"{width}px"}, **options).add_class(f"wb-{name}")


def set_visible(widget: widgets.DOMWidget, is_visible: bool) -> None:
    """Show or hide `widget`."""
    widget.layout.display = None if is_visible else "none"


def set_box_options(dropdown: widgets.Dropdown, names: list[str], box: int) -> None:
    """List the box names in `dropdown`, and select the index `box`."""
    dropdown.options = tuple((name, index) for index, name in enumerate(names))
    dropdown.value = box
