"""The What if tab."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets as widgets

from workbench.views import markup
from workbench.views.analysis.scene import PairSelection
from workbench.views.analysis.what_if import WhatIf
from workbench.views.drawing.edges import Pair
from workbench.views.drawing.image_overlay import OVERLAY_WIDTH
from workbench.views.drawing.layout import GRAPH_WIDTH
from workbench.views.frontend.component import Message
from workbench.views.widgets.components import (
    Panel,
    Plot,
    build_columns,
    build_control,
    build_row,
    set_box_options,
)
from workbench.views.widgets.edit_history import EditArguments, EditHistory
from workbench.views.widgets.state import ExplorerState
from workbench.views.widgets.tab import Tab


class WhatIfTab(Tab):
    """Shows the what-if view. Each image has its own edits, which apply to either side."""

    title = "What if"

    def __init__(self, state: ExplorerState) -> None:
        super().__init__(state)
        self.box = build_control(widgets.Dropdown, "box", 190, description="Object")
        classes = state.analysis.source.vocabulary.classes[1:]
        self.label = build_control(
            widgets.Dropdown, "label", 180, description="Label", options=classes
        )
        self.corners = [
            build_control(widgets.FloatText, name, 92, description=name, step=10)
            for name in ("x1", "y1", "x2", "y2")
        ]
        build_checkbox = partial(build_control, widgets.Checkbox, indent=False)
        self.remove = build_checkbox("remove", 165, description="Remove the object")
        self.intervention_checkboxes = {
            "X": build_checkbox("wipe-x", 190, description="Wipe X (object features)"),
            "Z": build_checkbox("wipe-z", 140, description="Wipe Z (labels)"),
        }
        self.undo, self.redo, self.reset = (
            build_control(widgets.Button, name, 70, description=name.capitalize())
            for name in ("undo", "redo", "reset")
        )
        self.summary = Panel("edits")
        self.scores = Plot("scores")
        self.image_plot = Plot("editor", state.create_callback(self._handle_image_event))
        self.graphs = {
            name: Plot(name, self.create_edge_callback()) for name in ("after", "before")
        }
        instructions = Panel("instructions")
        instructions.html = markup.render_note(
            "Click a name to edit it; drag the dotted box or its border."
        )

        state.observe_control(self.box, self._select_box)
        state.observe_control(self.label, self._set_label)
        for index, corner in enumerate(self.corners):
            state.observe_control(corner, partial(self._set_corner, index))
        state.observe_control(self.remove, lambda _: self._toggle_item("remove", self.selected_box))
        for node, checkbox in self.intervention_checkboxes.items():
            state.observe_control(checkbox, partial(self._toggle_intervention, node))
        self.undo.on_click(state.create_callback(lambda _: self.history.undo_edit()))
        self.redo.on_click(state.create_callback(lambda _: self.history.redo_edit()))
        self.reset.on_click(
            state.create_callback(lambda _: self.history.push_state(EditArguments()))
        )
        self._histories: dict[object, EditHistory] = defaultdict(EditHistory)
        self.history = EditHistory()
        self._pair: Pair = (0, 1)
        history_buttons = self.undo, self.redo, self.reset
        self.body = widgets.VBox(
            [
                build_row(self.box, self.label, *self.corners),
                build_row(self.remove, *self.intervention_checkboxes.values(), *history_buttons),
                self.summary,
                build_columns(
                    (OVERLAY_WIDTH, [self.image_plot, instructions, self.scores]),
                    (GRAPH_WIDTH, list(self.graphs.values())),
                ),
            ]
        )
        self.widget = widgets.VBox([self.notice, self.body])

    def _build_view(self, edits: EditArguments) -> WhatIf:
        has_causal_graph = self.state.side.source.run.model.fusion is not None
        return self.state.analysis.what_if(
            self._pair,
            labels=edits.labels,
            boxes=edits.boxes,
            remove=edits.remove,
            wipe=sorted(edits.wipe) if has_causal_graph else (),
            side=self.state.side_name,
        )

    def _apply_edit(self, **changes: Any) -> None:
        edits = replace(self.history.current, **changes)
        self._build_view(edits)  # raises for an invalid edit, which then does not enter the history
        self.history.push_state(edits)

    def _set_label(self, name: str) -> None:
        self._apply_edit(labels={**self.history.current.labels, self.selected_box: name})

    def _toggle_item(self, field: str, item: object) -> None:
        self._apply_edit(**{field: getattr(self.history.current, field) ^ {item}})

    def _toggle_intervention(self, node: str, _is_checked: bool) -> None:
        self._toggle_item("wipe", node)

    def _set_corner(self, index: int, value: float) -> None:
        corners = self._selected_corners.copy()
        corners[index] = value
        self._move_box(corners)

    def _move_box(self, corners: list[float]) -> None:
        x1, x2 = sorted(corners[::2])
        y1, y2 = sorted(corners[1::2])
        self._apply_edit(boxes={**self.history.current.boxes, self.selected_box: [x1, y1, x2, y2]})

    def _select_box(self, box: int) -> None:
        """Select the box to edit, and a pair that contains it for the score chart."""
        self.selected_box = box
        if box not in self._pair:
            side_name = self.state.side_name
            pairs = self.build_scene().sides[side_name].predictions.pairs
            has_box = (pairs == box).any(1)
            subject, object_ = (pairs[has_box].tolist() or [[box, int(box == 0)]])[0]
            self._pair = subject, object_
            self.state.select_pair(PairSelection(side_name, subject, object_))

    def _handle_image_event(self, message: Message) -> None:
        if "corners" in message:
            self._move_box([round(value, 1) for value in message["corners"]])
        elif message.get("key"):
            self._select_box(int(message["key"]))

    def refresh(self) -> None:
        """Run the model with the current edits, and redraw."""
        scene = self.build_scene()
        if (pair := self.resolve_pair(scene)) is None:
            return
        graph = scene.graph(self.state.side_name)
        history = self._histories[scene.image, graph.objects.boxes.tobytes()]
        if history is not self.history or pair != self._pair:
            self.history, self._pair, self.selected_box = history, pair, pair[1]
        self.view = view = self._build_view(history.current)
        self._refresh_controls(view)
        self.summary.html = view.render_summary()
        self.image_plot.show_figure(
            view.build_image_figure(None if self.remove.value else self.selected_box)
        )
        self.scores.show_figure(view.scores())
        for name, plot in self.graphs.items():
            plot.show_figure(view.graphs[name].figure(view.pair))

    def _refresh_controls(self, view: WhatIf) -> None:
        edits, box = self.history.current, self.selected_box
        graph = view.graph("after")
        set_box_options(self.box, view.graph("before").box_names, box)
        self.label.value = graph.classes[graph.objects.labels[box]]
        self.remove.value = box in edits.remove
        # `str` gives the shortest decimal that identifies a float32, so a typed value is kept.
        self._selected_corners = [float(str(value)) for value in graph.objects.boxes[box]]
        for corner, value in zip(self.corners, self._selected_corners, strict=True):
            corner.value = value
        for node, checkbox in self.intervention_checkboxes.items():
            checkbox.disabled = self.state.side.source.run.model.fusion is None
            checkbox.value = node in edits.wipe and not checkbox.disabled
        self.undo.disabled = not self.history.undo_stack
        self.redo.disabled = not self.history.redo_stack
        self.reset.disabled = edits == EditArguments()
