"""`Component`: a widget whose content the page's script draws."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
from traitlets import Unicode

Message = dict[str, Any]


class Component(widgets.Box):
    """An empty box that `runtime.js` fills, if it is inside a `Page`.

    It is not an `AnyWidget`. If the script of one takes over two seconds to load, as it can while
    a page reloads, anywidget discards every later message from the kernel to that widget.

    Args:
        kind: The key of the function in `runtime.js` that draws it, and the CSS class wb-<kind>.
        name: The further CSS class wb-<name>.
        on_event: Receives the messages from the browser.
        **traits: Initial values.
    """

    kind = Unicode().tag(sync=True)

    def __init__(
        self,
        kind: str,
        name: str,
        on_event: Callable[[Message], None] | None = None,
        **traits: Any,
    ) -> None:
        super().__init__(kind=kind, **traits)
        for suffix in "component", kind, name, f"id-{self.model_id}":
            self.add_class(f"wb-{suffix}")
        self.on_event = on_event
        self.on_msg(lambda _, message, __: self.handle_message(message))

    def handle_message(self, message: Message) -> None:
        """Handle a message from the browser."""
        if self.on_event:
            self.on_event(message)

    def render_snapshot(self, svg_by_model_id: dict[str, str]) -> str:
        """Render the HTML that replaces this without a kernel, from the page's drawn plots."""
        return ""
