"""The base class of the explorer's tabs."""

from collections.abc import Callable

import ipywidgets as widgets

from workbench.views import markup
from workbench.views.analysis.scene import PairSelection, Scene
from workbench.views.base import View
from workbench.views.drawing.edges import Pair
from workbench.views.frontend.component import Message
from workbench.views.sources.base import RUN_REQUIRED_MESSAGE
from workbench.views.widgets.components import Panel, set_visible
from workbench.views.widgets.state import ExplorerState


class Tab:
    """Builds a view from the explorer's state, and shows its figures."""

    title: str
    widget: widgets.Widget
    body: widgets.Widget  # in a tab that shows one pair: hidden if there is none

    def __init__(self, state: ExplorerState) -> None:
        self.state = state
        self.view: View | None = None  # what is on screen
        self.notice = Panel("notice")

    def refresh(self) -> None:
        """Redraw the tab from the current state."""
        raise NotImplementedError

    def build_scene(self, show_ground_truth: bool = False) -> Scene:
        """Build the current scene, and keep its selection as the controls change."""
        scene = self.state.analysis.scene(show_ground_truth)
        self.state.select_pair(scene.selection)
        return scene

    def resolve_pair(self, scene: Scene) -> Pair | None:
        """Return the selected pair in the current side's boxes. Without one, show a notice."""
        pair = scene.find_pair(self.state.side_name)
        notice_text = f"Image {scene.image} has fewer than two boxes, so it has no pair."
        if not self.state.side.source.has_model:
            pair = None
            notice_text = RUN_REQUIRED_MESSAGE
        if pair is None:
            self.view = None
        set_visible(self.body, pair is not None)
        self.notice.html = "" if pair else markup.render_paragraph(notice_text)
        return pair

    def create_edge_callback(self, graph_name: str | None = None) -> Callable[[Message], None]:
        """Create a callback that selects the clicked edge of the named graph, or of the side's."""

        def select_edge(message: Message) -> None:
            if message.get("key"):
                boxes = map(int, message["key"].split())
                self.state.select_pair(PairSelection(graph_name or self.state.side_name, *boxes))

        return self.state.create_callback(select_edge)
