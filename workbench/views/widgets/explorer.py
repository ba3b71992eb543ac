"""The explorer widget: one set of controls above the tabs."""

from dataclasses import replace
from pathlib import Path

import ipywidgets as widgets

from workbench.common.errors import WorkbenchError
from workbench.common.files import PathLike
from workbench.views.analysis.analysis import Analysis
from workbench.views.base import View
from workbench.views.frontend.page import Page
from workbench.views.frontend.save_buttons import SaveButtons
from workbench.views.widgets.causal_tab import CausalTab
from workbench.views.widgets.controls import DecisionControls, ImageControls
from workbench.views.widgets.dashboard_tab import DashboardTab
from workbench.views.widgets.prefetch import RankingPrefetcher
from workbench.views.widgets.scene_tab import SceneTab
from workbench.views.widgets.state import ExplorerState
from workbench.views.widgets.tab import Tab
from workbench.views.widgets.what_if_tab import WhatIfTab


class Explorer(Page):
    """The interactive explorer, opened on `analysis`."""

    def __init__(self, analysis: Analysis) -> None:
        self.state = state = ExplorerState(analysis, self._redraw_controls, self._redraw_open_tab)
        self.controls = DecisionControls(state)
        self.image_controls = ImageControls(state)
        self.tabs: list[Tab] = [SceneTab(state)]
        if state.has_model:
            self.tabs += [CausalTab(state), WhatIfTab(state)]
        if analysis.is_annotated:
            self.tabs.append(DashboardTab(state, self._open_image))
        self.tab_container = widgets.Tab(
            [tab.widget for tab in self.tabs], titles=[tab.title for tab in self.tabs]
        )
        self.save_buttons = SaveButtons(lambda: (self.view, self.view.file_stem))
        self._prefetcher: RankingPrefetcher | None = None  # only a displayed explorer has one
        self.refresh = state.create_callback(lambda *_: None)
        self.tab_container.observe(self.refresh, "selected_index")

        tabs = widgets.VBox([self.tab_container, self.save_buttons]).add_class("wb-tabs")
        rows = [*self.controls.rows, self.image_controls.row, state.error, tabs]
        self.body = widgets.VBox(rows).add_class("wb-explorer")
        super().__init__([self.body])
        self.refresh()

    def _ipython_display_(self) -> None:
        super()._ipython_display_()
        if self.analysis.is_annotated and not self._prefetcher:
            self._prefetcher = RankingPrefetcher()
            self._schedule_rankings()

    @property
    def analysis(self) -> Analysis:
        """The analysis under the current controls, with the selected pair."""
        return self.state.analysis

    @property
    def view(self) -> View:
        """The view of the open tab, as it is on screen, with the selected pair and any edits."""
        tab = self._open_tab
        if tab.view is None:
            raise WorkbenchError(f"The tab {tab.title!r} shows no figure. Open another tab.")
        return tab.view

    def save(self, path: PathLike) -> Path:
        """Write the open tab as an .svg, .pdf or .png file, and return its path."""
        return self.view.save(path)

    def show_analysis(self, analysis: Analysis) -> None:
        """Switch to an analysis of the same runs on other images, and keep the controls."""
        previous = self.analysis
        analysis = analysis.choose(top=previous.top)
        for name, side in previous.sides.items():
            source = analysis.sources[previous.sources.index(side.source)]
            analysis.sides[name] = replace(side, source=source)
        self.state.analysis = analysis
        self.refresh()

    @property
    def _open_tab(self) -> Tab:
        return self.tabs[self.tab_container.selected_index]

    @property
    def _needs_ranking(self) -> bool:
        """Whether each change of a decision ranks the whole split."""
        return isinstance(self._open_tab, DashboardTab) or self.state.is_filtered

    def _open_image(self, image_id: str) -> None:
        self.state.open_image(image_id)
        self.tab_container.selected_index = 0
        self.state.error.scroll_into_view()  # the error panel is just below the controls

    def _redraw_controls(self) -> None:
        self.controls.refresh(self._needs_ranking)
        self.image_controls.refresh()

    def _redraw_open_tab(self) -> None:
        """Update the open tab. Other tabs are redrawn when they open."""
        self._open_tab.refresh()
        self._schedule_rankings()

    def _schedule_rankings(self) -> None:
        if self._prefetcher:
            side = self.state.side
            # Elsewhere, dragging the strength would recompute the split's logits at every step.
            is_worth_preparing = self._needs_ranking or side.decision.strength == 1
            self._prefetcher.schedule_rankings(self.analysis, side if is_worth_preparing else None)
