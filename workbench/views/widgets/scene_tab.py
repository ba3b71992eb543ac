"""The Scene tab."""

import ipywidgets as widgets

from workbench.views import markup
from workbench.views.colors import HIGHLIGHT_COLORS
from workbench.views.drawing.image_overlay import OVERLAY_WIDTH
from workbench.views.drawing.layout import GRAPH_WIDTH
from workbench.views.widgets.components import (
    Panel,
    Plot,
    build_columns,
    build_control,
    set_visible,
)
from workbench.views.widgets.state import ExplorerState
from workbench.views.widgets.tab import Tab


class SceneTab(Tab):
    """Shows the image, its scene graphs and the relation table."""

    title = "Scene"

    def __init__(self, state: ExplorerState) -> None:
        super().__init__(state)
        is_annotated = state.analysis.is_annotated
        self.image_plot = Plot("overlay")
        self.caption = Panel("caption")
        self.relation_table = Panel(
            "relations", self.create_edge_callback("truth" if is_annotated else "debiased")
        )
        names = "debiased", "baseline", "truth"  # the first is beside the controls
        self.graphs = {name: Plot(name, self.create_edge_callback(name)) for name in names}
        self.ground_truth_checkbox = build_control(
            widgets.Checkbox, "show-truth", 220, description="Show the ground truth", indent=False
        )
        state.observe_control(self.ground_truth_checkbox, lambda _: None)
        set_visible(self.ground_truth_checkbox, is_annotated)
        self.widget = build_columns(
            (
                OVERLAY_WIDTH,
                [self.image_plot, self.caption, self.relation_table, self.ground_truth_checkbox],
            ),
            (GRAPH_WIDTH, [self.notice, *self.graphs.values()]),
        )

    def refresh(self) -> None:
        """Redraw the image, the graphs and the table."""
        self.view = scene = self.build_scene(self.ground_truth_checkbox.value)
        selection = scene.selection
        self.notice.html = markup.join_html(*map(markup.render_paragraph, scene.notes))
        self.image_plot.show_figure(scene.build_image_figure(selection))
        subject, object_ = map(markup.render_badge, ("subject", "object"), HIGHLIGHT_COLORS)
        instructions = markup.render_note(
            "Click an edge or a row to highlight its ", subject, " and ", object_, "."
        )
        self.caption.html = markup.join_html(markup.render_note(scene.caption), instructions)
        self.relation_table.html = scene.render_relation_table(selection)
        set_visible(self.graphs["truth"], self.ground_truth_checkbox.value)
        for name, plot in self.graphs.items():
            if name != "truth" or self.ground_truth_checkbox.value:
                plot.show_figure(scene.build_graph_figure(name, selection))
