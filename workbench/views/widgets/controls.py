"""The controls above the explorer's tabs: those of a side's decision, and the image selector."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets as widgets

from workbench.common.ragged import Array
from workbench.decision.decision import PARAMETER_MAXIMA
from workbench.decision.effects import CONTRASTS, format_effect_name
from workbench.metrics.base import TOP_K
from workbench.views import markup
from workbench.views.analysis.image_filter import OUTCOMES, RelationFilter
from workbench.views.drawing.causal_graph import EFFECT_DESCRIPTIONS, REGISTERED_RULE_DESCRIPTION
from workbench.views.widgets.components import (
    Panel,
    Slider,
    build_control,
    build_row,
    set_visible,
)
from workbench.views.widgets.state import ExplorerState

ANY_VALUE = ""  # of a filter. A dropdown shows no option for None
# The description and tooltip of each adjustment slider.
ADJUSTMENTS = {
    "tau": ("Prior τ", "Divide each predicate's odds by its prior to this power"),
    "knee": ("Knee", "τ levels off above this multiple of the mean predicate count"),
    "smoothing": ("Smoothing", "τ adds this pseudocount to each predicate's training count"),
    "strength": ("Strength", "How much of the counterfactual the effect subtracts"),
    "foreground": ("Foreground", "Rank pairs by their best predicate (0) or their foreground (1)"),
}


class DecisionControls:
    """The choice of a side, and the run and decision of that side."""

    def __init__(self, state: ExplorerState) -> None:
        self._state = state
        analysis = state.analysis
        self.side = build_control(
            widgets.ToggleButtons,
            "side",
            168,
            options=[(side.capitalize(), side) for side in analysis.sides],
            tooltips=[f"Change and explain the {side} side" for side in analysis.sides],
        )
        self.swap = build_control(
            widgets.Button, "swap", 34, icon="exchange", tooltip="Exchange the two sides"
        )
        runs = [(source.label, index) for index, source in enumerate(analysis.sources)]
        self.run = build_control(widgets.Dropdown, "run", 190, description="Run", options=runs)
        self.effect = build_control(widgets.Dropdown, "effect", 250, description="Effect")
        self.top = Slider("top", "Top K", "The relations in a graph, and the K of R@K", 1, TOP_K, 1)
        tooltip = "No-relation filtering: drop each pair whose background score is at least this"
        self.threshold = Slider("nrf", "NRF θ", tooltip, 0, 1, 0.01, is_optional=True)
        self.adjustments = {}
        for name, (description, tooltip) in ADJUSTMENTS.items():
            is_knee = name == "knee"
            limits = 0.05 if is_knee else 0, PARAMETER_MAXIMA[name], 0.05
            self.adjustments[name] = Slider(name, description, tooltip, *limits, is_knee)
            set_visible(self.adjustments[name], state.has_model)
        self._sliders = {"nrf": self.threshold} | self.adjustments

        state.observe_control(self.side, partial(setattr, state, "side_name"))
        state.observe_control(self.top, lambda top: state.update_controls(top=top))
        for name, control in ({"run": self.run, "effect": self.effect} | self._sliders).items():
            state.observe_control(control, partial(self._update_side, name))
        self.swap.on_click(state.create_callback(self._swap_sides))
        self.rows = [
            build_row(self.side, self.swap, self.run, self.effect, self.threshold),
            build_row(*self.adjustments.values(), self.top),
        ]

    def _update_side(self, name: str, value: object) -> None:
        controls: dict[str, Any] = {name: value}
        self._state.analysis = self._state.analysis.update_side(self._state.side_name, **controls)

    def _swap_sides(self, _button: widgets.Button) -> None:
        self._state.analysis = self._state.analysis.swap_sides()

    def refresh(self, needs_ranking: bool) -> None:
        """Show the state. With `needs_ranking`, an adjustment applies only when it is released."""
        analysis = self._state.analysis
        source, decision = self._state.side.source, self._state.side.decision
        self.side.value = self._state.side_name
        self.run.value = analysis.sources.index(source)
        self.effect.options = tuple((_format_effect_option(name), name) for name in source.effects)
        self.effect.value = decision.effect
        self.top.value = analysis.top
        enabled_controls = source.controls
        if decision.effect not in CONTRASTS:
            enabled_controls -= {"strength"}
        if not decision.tau:
            enabled_controls -= {"knee", "smoothing"}
        for name, slider in self._sliders.items():
            slider.disabled = name not in enabled_controls
            slider.value = getattr(decision, name)
        for slider in self.adjustments.values():
            slider.continuous_update = not needs_ranking


def _format_effect_option(effect: str) -> str:
    description = EFFECT_DESCRIPTIONS.get(effect, REGISTERED_RULE_DESCRIPTION)
    return description if effect == "none" else f"{format_effect_name(effect)}: {description}"


class ImageControls:
    """The image's id, and buttons that step through the images that pass the filters."""

    def __init__(self, state: ExplorerState) -> None:
        self._state = state
        self.image = build_control(
            widgets.Text, "image", 170, description="Image", continuous_update=False
        )
        self.step_buttons = {
            step: build_control(widgets.Button, name, 30, icon=icon, tooltip=f"The {name} image")
            for step, name, icon in ((-1, "previous", "chevron-left"), (1, "next", "chevron-right"))
        }
        vocabulary = state.analysis.source.vocabulary
        options_by_field: dict[str, list[tuple[str, object]]] = {
            "predicate": _list_options("any predicate", sorted(vocabulary.predicates[1:])),
            "class_name": _list_options("any class", sorted(vocabulary.classes[1:])),
            "zero_shot": [("seen or not", ANY_VALUE), ("zero-shot", True), ("seen", False)],
            "outcome": _list_options("any outcome", OUTCOMES),
        }
        self.filters = {}
        for field, options in options_by_field.items():
            dropdown = build_control(widgets.Dropdown, f"filter-{field}", 116, options=options)
            state.observe_control(dropdown, partial(self._set_condition, field))
            set_visible(dropdown, state.analysis.is_annotated)
            self.filters[field] = dropdown
        self.position = Panel("position", state.create_callback(self._clear_conditions))

        state.observe_control(self.image, lambda image: state.update_controls(image=image.strip()))
        for step, button in self.step_buttons.items():
            button.on_click(state.create_callback(lambda _, step=step: self._step_image(step)))
        self.row = build_row(
            self.image, *self.step_buttons.values(), *self.filters.values(), self.position
        )

    def _clear_conditions(self, _message: object) -> None:
        self._state.conditions = RelationFilter()

    def _set_condition(self, field: str, value: Any) -> None:
        state = self._state
        value = None if value == ANY_VALUE else value
        # The cleared fields come from a click on a chart, and have no dropdown that shows them.
        state.conditions = replace(
            state.conditions, said=None, baseline_said=None, lost=None, **{field: value}
        )
        image_ids, index = self._locate_image()
        if state.is_filtered and len(image_ids):
            state.open_image(image_ids[max(index, 0)])

    def _locate_image(self) -> tuple[Array, int]:
        """Return the ids that pass the filters, and the current image's index in them, or -1."""
        analysis = self._state.analysis
        if not self._state.is_filtered:
            return analysis.images.ids, analysis.images.index_by_id[analysis.image]
        image_ids = self._state.filtered_images.table.index
        return image_ids.to_numpy(), int(image_ids.get_indexer([analysis.image])[0])

    def _step_image(self, step: int) -> None:
        image_ids, index = self._locate_image()
        if not len(image_ids):
            return
        image_id = image_ids[0 if index < 0 else (index + step) % len(image_ids)]
        if self._state.is_filtered:
            self._state.open_image(image_id)
        else:
            self._state.update_controls(image=image_id)

    def refresh(self) -> None:
        """Show the state."""
        state = self._state
        self.image.value = state.analysis.image
        for field, dropdown in self.filters.items():
            value = getattr(state.conditions, field)
            dropdown.value = ANY_VALUE if value is None else value
        image_ids, index = self._locate_image()
        text = f"{index + 1:,} of {len(image_ids):,}"
        if index < 0:
            text = f"{len(image_ids):,} others match" if len(image_ids) else "No image matches"
        link = ' <u data-key="all" tabindex="0">clear</u>' if state.is_filtered else ""
        self.position.html = markup.render_note(text, markup.Html(link))


def _list_options(default_label: str, names: Iterable[str]) -> list[tuple[str, object]]:
    return [(default_label, ANY_VALUE), *((name, name) for name in names)]
