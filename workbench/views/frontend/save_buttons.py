"""Buttons that download a view as SVG, PDF or PNG."""

import re
from collections.abc import Callable

from traitlets import Tuple

from workbench.views.export.base import FIGURE_FORMATS, Exportable
from workbench.views.frontend.component import Component, Message
from workbench.views.frontend.page import Page


class SaveButtons(Component):
    """A button for each format. `get_view` returns what to save, and its file name's stem."""

    file_formats = Tuple(FIGURE_FORMATS).tag(sync=True)

    def __init__(self, get_view: Callable[[], tuple[Exportable, str]]) -> None:
        super().__init__("save", "save")
        self._get_view = get_view

    def handle_message(self, message: Message) -> None:
        """Send the file in the requested format, or the reason why there is none."""
        try:
            view, file_stem = self._get_view()
            content = view.render_file(message["format"])
        except Exception as error:  # Jupyter would only log it
            self.send({"error": str(error)})
            raise
        file_stem = re.sub(r"[^\w.-]+", "-", file_stem)
        self.send({"name": f"{file_stem}.{message['format']}"}, [content])


class SaveBar(Page):
    """The save buttons of a static view, as an output of their own."""

    def __init__(self, view: Exportable, file_stem: str) -> None:
        super().__init__([SaveButtons(lambda: (view, file_stem))])
