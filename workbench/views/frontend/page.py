"""`Page`: the root widget of a cell's output, and its snapshot for a notebook without a kernel."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ipywidgets as widgets
from anywidget import AnyWidget
from IPython.display import DisplayHandle, display
from plotly.offline import get_plotlyjs
from traitlets import Unicode

from workbench.views.frontend.component import Component, Message

SCRIPT_NAMES = ("plot.js", "panel.js", "slider.js", "upload.js", "save.js", "runtime.js")
DISCONNECTED_MESSAGE = "The kernel has stopped or restarted. Run this cell again."
# JupyterLab puts "model not found" in place of a widget that has no kernel. The first rule hides
# that. The second delays the message, so that it does not flash while a live widget loads.
SNAPSHOT_CSS = (
    ".jp-OutputArea-child:has(+ * .wb-snapshot) > .jupyter-widgets:not(:has(*)) { display: none; }"
    ".wb-snapshot > p { animation: wb-hidden 3s step-end; }"
    "@keyframes wb-hidden { from { opacity: 0; } }"
)


def _read_asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


class Runtime(AnyWidget):
    """Loads the page's script and style sheet. The kernel sends it no message."""

    _esm = "\n".join(map(_read_asset, SCRIPT_NAMES))
    _css = _read_asset("style.css")
    page_id = Unicode().tag(sync=True)
    disconnected_message = Unicode(DISCONNECTED_MESSAGE).tag(sync=True)


class Page(widgets.VBox):
    """Shows `children`, which may contain components.

    A second output holds a static copy of the figures and tables that were last on screen. The
    notebook saves it, and shows it when the widget has no kernel.
    """

    def __init__(self, children: Sequence[widgets.Widget]) -> None:
        super().__init__()
        self.children = (Runtime(page_id=self.model_id), *children)
        self.add_class("wb-page")
        self.on_msg(lambda _, message, __: self.handle_message(message))
        self._snapshot_output = DisplayHandle()

    def _repr_keys(self) -> Any:
        return iter(())  # the default repr would list every figure

    def _ipython_display_(self) -> None:
        display(self._repr_mimebundle_(), raw=True)
        self._snapshot_output.display(self._build_snapshot(""), raw=True)

    def handle_message(self, message: Message) -> None:
        """Send plotly.js, which no notebook then has to store, or update the snapshot."""
        if "library" in message:
            self.send({}, [get_plotlyjs().encode()])
        else:
            content = _render_snapshot(self, message["plots"])
            self._snapshot_output.update(self._build_snapshot(content), raw=True)

    def _build_snapshot(self, content: str) -> dict[str, str]:
        classes = f"wb-snapshot wb-snapshot-{self.model_id} mathjax_ignore tex2jax_ignore"
        message = f"<p><i>{DISCONNECTED_MESSAGE}</i></p>"
        html = f'<div class="{classes}"><style>{SNAPSHOT_CSS}</style>{message}{content}</div>'
        return {"text/html": html}


def _render_snapshot(widget: widgets.Widget, svg_by_model_id: dict[str, str]) -> str:
    """Render the visible components below `widget`, in their rows and columns."""
    if not isinstance(widget, widgets.Box) or widget.layout.display == "none":
        return ""
    if isinstance(widget, Component):
        return widget.render_snapshot(svg_by_model_id)
    if isinstance(widget, widgets.Tab):
        return _render_snapshot(widget.children[widget.selected_index], svg_by_model_id)
    content = "".join(_render_snapshot(child, svg_by_model_id) for child in widget.children)
    style = "display:flex;gap:10px" if isinstance(widget, widgets.HBox) else "min-width:0"
    return f'<div style="{style};flex:{widget.layout.flex or "none"}">{content}</div>'
