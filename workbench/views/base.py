"""The base class of the views, and the choice between a widget and static output."""

from collections.abc import Sequence
from typing import ClassVar

import plotly.graph_objects as go

from workbench.common.progress import is_batch_job
from workbench.views.export.base import Exportable
from workbench.views.export.panels import Panel
from workbench.views.markup import Html

type StaticPart = Html | go.Figure


def is_live(live: bool | None) -> bool:
    """Return whether to show a widget: `live`, or for None, whether the session is interactive."""
    return not is_batch_job() if live is None else live


class View(Exportable):
    """An object that a notebook displays as static HTML and plotly figures, and that has `save`.

    An interactive notebook displays save buttons below it, if `has_save_buttons`.
    """

    has_save_buttons: ClassVar[bool] = True

    @property
    def file_stem(self) -> str:
        """The name of a downloaded file, without its suffix."""
        return "figure"

    def build_panels(self) -> Sequence[Sequence[Panel]]:
        """Return what `save` writes: by default the figures of `render_static`, one in each row."""
        return [[part] for part in self.render_static() if isinstance(part, go.Figure)]

    def render_static(self) -> list[StaticPart]:
        """Return the HTML fragments and figures, in reading order."""
        raise NotImplementedError

    def _ipython_display_(self) -> None:
        from IPython.display import display

        for part in self.render_static():
            if isinstance(part, Html):
                display({"text/html": str(part)}, raw=True)
            else:  # the default renderer would embed plotly.js (5 MB) in the notebook
                part.show(renderer="plotly_mimetype", config={"displaylogo": False})
        if self.has_save_buttons and is_live(None):
            from workbench.views.frontend.save_buttons import SaveBar

            display(SaveBar(self, self.file_stem))
