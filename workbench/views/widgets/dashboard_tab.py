"""The Dashboard tab: a click on a chart lists its images."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import ipywidgets as widgets

from workbench.metrics.options import PROTOCOLS
from workbench.metrics.score_tables import build_confusion_table, build_recall_table
from workbench.views import markup
from workbench.views.analysis.image_filter import RelationFilter
from workbench.views.analysis.side import BASELINE
from workbench.views.frontend.component import Message
from workbench.views.tables.renderers import render_html_table
from workbench.views.widgets.components import Panel, Plot, build_columns, build_control, build_row
from workbench.views.widgets.state import ExplorerState
from workbench.views.widgets.tab import Tab

PAGE_SIZE = 50


class DashboardTab(Tab):
    """Shows the dashboard. A click on a listed image calls `open_image` with its id."""

    title = "Dashboard"

    def __init__(self, state: ExplorerState, open_image: Callable[[str], None]) -> None:
        super().__init__(state)
        self.headline = Panel("headline")
        self.plots = {name: Plot(name) for name in ("threshold", "histogram", "reliability")}
        for name in "recall", "losses", "confusion":
            self.plots[name] = Plot(name, state.create_callback(partial(self._set_filter, name)))
        self.heading = Panel("selection", state.create_callback(self._follow_link))
        self.images = Panel(
            "images", state.create_callback(lambda message: open_image(message["key"]))
        )
        protocols = [(f"{name} protocol", name) for name in PROTOCOLS]
        self.protocol = build_control(
            widgets.Dropdown,
            "protocol",
            260,
            description="All metrics",
            options=[("hidden", ""), *protocols],
            tooltip="Each change then takes a further pass over the split",
        )
        state.observe_control(self.protocol, lambda _: None)
        self.metric_panels = Panel("metrics"), Panel("predicates")
        self._page_index = 0
        self._listed_conditions = state.conditions
        self.widget = widgets.VBox(
            [
                self.headline,
                build_row(self.protocol),
                build_columns((2, [self.metric_panels[0]]), (3, [self.metric_panels[1]])),
                self.plots["recall"],
                build_columns((1, [self.plots["threshold"]]), (1, [self.plots["losses"]])),
                self.heading,
                self.images,
                self.plots["confusion"],
                build_columns((1, [self.plots["histogram"]]), (1, [self.plots["reliability"]])),
            ]
        )

    def _follow_link(self, message: Message) -> None:
        """Clear the filter for the key "all", or go to the page whose index is the key."""
        if message["key"] == "all":
            self.state.conditions = RelationFilter()
        else:
            self._page_index = int(message["key"])

    def _set_filter(self, chart: str, message: Message) -> None:
        view = self._dashboard
        index = message["index"]
        self.images.scroll_into_view()
        if chart == "recall":
            conditions = RelationFilter(build_recall_table(view.sides, view.top).index[index])
        elif chart == "confusion":
            table = build_confusion_table(view.charted_scores)
            true_name, predicted_name = table.index[index[0]], table.columns[index[1]]
            if view.side == BASELINE:
                conditions = RelationFilter(true_name, baseline_said=predicted_name)
            else:
                conditions = RelationFilter(true_name, predicted_name)
        else:
            true_name, predicted_name, reason, _ = view.losses.to_numpy()[index]
            conditions = RelationFilter(true_name, predicted_name, reason)
        self.state.conditions = conditions

    def refresh(self) -> None:
        """Redraw the charts and the image list."""
        protocol = self.protocol.value
        view = replace(self.state.analysis.dashboard(self.state.side_name), protocol=protocol)
        self.view = self._dashboard = view
        self.headline.html = view.render_headline()
        for name, figure in view.figures().items():
            self.plots[name].show_figure(figure)
        self._refresh_image_list()
        tables = view.evaluate(protocol).render_tables() if protocol else ["", ""]
        for panel, html in zip(self.metric_panels, tables, strict=True):
            panel.html = html

    def _refresh_image_list(self) -> None:
        conditions = self.state.conditions
        images = self._dashboard.filter_images(conditions).table
        last_page_index = max(len(images) - 1, 0) // PAGE_SIZE
        if conditions != self._listed_conditions:
            self._listed_conditions, self._page_index = conditions, 0
        self._page_index = page_index = min(self._page_index, last_page_index)
        listed = images[page_index * PAGE_SIZE : (page_index + 1) * PAGE_SIZE].reset_index()

        parts = [markup.render_bold(f"{conditions.describe_conditions()}: {len(images):,}")]
        if self.state.is_filtered:
            parts.append(_render_link("all", "show all"))
        if last_page_index:
            parts.append(markup.Html(f" · Page {page_index + 1:,} of {last_page_index + 1:,}"))
        if page_index > 0:
            parts += [_render_link(0, "first"), _render_link(page_index - 1, "previous")]
        if page_index < last_page_index:
            parts += [_render_link(page_index + 1, "next"), _render_link(last_page_index, "last")]
        self.heading.html = markup.join_html(
            markup.render_paragraph(*parts),
            markup.render_note(
                "Most changed first. Click a row to open it. A click on a bar or a cell filters "
                "the list."
            ),
        )
        self.images.html = render_html_table(
            listed.columns, listed.to_numpy(), list(listed["image"])
        )


def _render_link(key: str | int, text: str) -> markup.Html:
    return markup.Html(f'&ensp;<u data-key="{key}" tabindex="0">{text}</u>')
