"""The Causal graph tab."""

from functools import partial

import ipywidgets as widgets

from workbench.decision.decision import Decision
from workbench.views import markup
from workbench.views.analysis.scene import PairSelection
from workbench.views.widgets.components import (
    Panel,
    Plot,
    build_columns,
    build_control,
    build_row,
    set_box_options,
)
from workbench.views.widgets.state import ExplorerState
from workbench.views.widgets.tab import Tab


class CausalTab(Tab):
    """Shows the causal view of the selected pair."""

    title = "Causal graph"

    def __init__(self, state: ExplorerState) -> None:
        super().__init__(state)
        self.pair_dropdowns = [
            build_control(widgets.Dropdown, role.lower(), 230, description=role)
            for role in ("Subject", "Object")
        ]
        for role_index, dropdown in enumerate(self.pair_dropdowns):
            state.observe_control(dropdown, partial(self._select_box, role_index))
        self.summary = Panel("summary")
        self.logit_table = Panel("logits")
        self.diagram = Plot("diagram")
        self.branches = Plot("branches")
        self.image_plot = Plot("pair")
        body = build_columns(
            (42, [self.diagram, self.image_plot]), (58, [self.branches, self.logit_table])
        )
        self.body = widgets.VBox([build_row(*self.pair_dropdowns), self.summary, body])
        self.widget = widgets.VBox([self.notice, self.body])

    def _select_box(self, role_index: int, box: int) -> None:
        pair = list(self._displayed_pair)
        if box == pair[1 - role_index]:  # selecting the other role's box reverses the pair
            pair.reverse()
        pair[role_index] = box
        self.state.select_pair(PairSelection(self.state.side_name, *pair))

    def refresh(self) -> None:
        """Redraw the selected pair."""
        scene = self.build_scene()
        if (pair := self.resolve_pair(scene)) is None:
            return
        analysis, side_name = self.state.analysis, self.state.side_name
        self.view = view = analysis.causal(pair, side_name)
        self._displayed_pair = pair
        for dropdown, box in zip(self.pair_dropdowns, pair, strict=True):
            set_box_options(dropdown, scene.graph(side_name).box_names, box)
        selection = PairSelection(side_name, *pair)
        parts = []
        if scene.selection and not scene.resolve_pair(scene.selection, side_name):
            message = "The model has no boxes for the selected relation, so this is another pair."
            parts.append(markup.render_note(message))
        for name, side in analysis.sides.items():
            side_pair = scene.resolve_pair(selection, name)
            # One run's factual prediction is already part of the other side's summary.
            is_redundant = side.source is self.state.side.source and side.decision == Decision()
            if name == side_name or (side_pair and side.source.has_model and not is_redundant):
                heading = f"{name.capitalize()} ({side.source.label}). "
                parts.append(analysis.causal(side_pair, name).render_summary(heading))
        self.summary.html = markup.join_html(*parts)
        self.logit_table.html = view.render_logit_table()
        self.diagram.show_figure(view.figure())
        self.branches.show_figure(view.branches())
        self.image_plot.show_figure(scene.build_image_figure(selection))
