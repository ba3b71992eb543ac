"""A text box with the results of its query."""

from collections.abc import Callable
from pathlib import Path

import ipywidgets as widgets

from workbench.common.errors import WorkbenchError
from workbench.common.files import PathLike
from workbench.views.export.base import Exportable
from workbench.views.frontend.page import Page
from workbench.views.frontend.save_buttons import SaveButtons
from workbench.views.markup import Html, render_paragraph
from workbench.views.widgets.components import Panel, build_control, build_row


class SearchBox[Results: Exportable](Page):
    """Shows the results of the initial query and of each submitted one, with save buttons.

    Args:
        build_view: Returns the results of a query.
        render_view: Renders results for the screen.
        query: The initial query.

    Attributes:
        view: The results on screen.
    """

    def __init__(
        self,
        build_view: Callable[[str], Results],
        render_view: Callable[[Results], Html],
        query: str,
    ) -> None:
        self._build_view = build_view
        self._render_view = render_view
        self.panel = Panel("results")
        self.text = build_control(
            widgets.Text,
            "query",
            520,
            value=query,
            placeholder="Describe an image, and press Enter",
            continuous_update=False,
        )
        self.save_buttons = SaveButtons(lambda: (self.view, "search"))
        super().__init__([build_row(self.text, self.save_buttons), self.panel])
        self.text.observe(lambda _: self._show_results(), "value")
        self._show_results()

    def save(self, path: PathLike) -> Path:
        """Write the results on screen as an .svg, .pdf or .png file, and return its path."""
        return self.view.save(path)

    def _show_results(self) -> None:
        self.view = self._build_view(self.text.value)
        try:
            self.panel.html = self._render_view(self.view)
        except WorkbenchError as error:  # Jupyter would only log an error from a callback
            self.panel.html = render_paragraph(str(error))
