"""The diagram of the causal graph, under each condition of an effect."""

import numpy as np

from workbench.decision.effects import INTERVENED_X, INTERVENED_Z, OBSERVED, Condition
from workbench.views import colors
from workbench.views.drawing.shapes import Disc, Drawing, Label, Stroke

EFFECT_DESCRIPTIONS = {
    "none": "no effect",
    "tde": "total direct effect",
    "te": "total effect",
    "nie": "natural indirect effect",
    "tie": "total indirect effect",
    "nde": "natural direct effect",
    "x2y": "the X → Y branch alone",
}
REGISTERED_RULE_DESCRIPTION = "your own rule"
# In screen pixels, within the panel of one condition.
NODE_POSITIONS = {"I": (32, 132), "X": (62, 62), "Z": (148, 62), "Y": (148, 178)}
NODE_RADIUS = 17
PANEL_WIDTH = 200
PANEL_HEIGHT = 340
EDGES = ("IX", "XZ", "XY", "ZY", "IY")


def format_outcome(condition: Condition) -> str:
    """Format the outcome under `condition`, with a bar over each intervened variable."""
    return f"Y({'x' if condition.real_x else 'x̄'}, {'z' if condition.real_z else 'z̄'})"


def build_empty_causal_drawing() -> Drawing:
    """Draw the message for a model without a causal graph."""
    message = "This model has no causal graph, so it has no effects."
    label = Label((PANEL_WIDTH, PANEL_HEIGHT / 2), message, size=12)
    return Drawing(2 * PANEL_WIDTH, PANEL_HEIGHT, labels=[label])


def build_causal_drawing(predicates: dict[Condition, str], effect: str, formula: str) -> Drawing:
    """Draw a panel per condition, with `formula` below.

    Args:
        predicates: The top predicate under each of one or two conditions.
        effect: The name of the effect.
        formula: The effect's formula.
    """
    drawing = Drawing(2 * PANEL_WIDTH, PANEL_HEIGHT)
    center = PANEL_WIDTH
    for index, (condition, predicate) in enumerate(predicates.items()):
        cut_edges = {"ZY", "IY"} if effect == "x2y" else _find_cut_edges(condition)
        left = center - PANEL_WIDTH * (len(predicates) / 2 - index)
        _draw_panel(drawing, condition, predicate, cut_edges, left)
    if len(predicates) == 2:
        drawing.labels.append(Label((center - 8, 132), "−", size=26))
    drawing.labels += [
        Label((center, 252), formula, size=17 if len(formula) < 36 else 14, is_bold=True),
        Label((center, 274), EFFECT_DESCRIPTIONS.get(effect, REGISTERED_RULE_DESCRIPTION), size=12),
        Label((center, 308), "I image · X object features · Z labels · Y predicate logits"),
        Label((center, 325), "✕ cut edge · x̄ wiped features · z̄ the labels that x̄ gives"),
    ]
    return drawing


def _find_cut_edges(condition: Condition) -> set[str]:
    """Return the edges into intervened nodes. Z is intervened on if it does not follow from X."""
    cut_edges = set()
    if not condition.real_x:
        cut_edges.add("IX")
    if condition in (INTERVENED_X, INTERVENED_Z):
        cut_edges.add("XZ")
    return cut_edges


def _draw_panel(
    drawing: Drawing, condition: Condition, predicate: str, cut_edges: set[str], left: float
) -> None:
    positions = {node: np.add(position, (left, 0)) for node, position in NODE_POSITIONS.items()}
    for edge in EDGES:
        start, end = positions[edge[0]], positions[edge[1]]
        inset = (end - start) * (NODE_RADIUS + 3) / np.linalg.norm(end - start)
        line = np.array([start + inset, end - inset])
        if edge in cut_edges:
            drawing.strokes.append(Stroke(line, colors.GRAY, 1, "dot", has_arrowhead=False))
            drawing.labels.append(
                Label(line.mean(0), "✕", text_color=colors.VERMILION, size=18, is_bold=True)
            )
        else:
            drawing.strokes.append(Stroke(line, colors.GRAY, 2))
    is_replaced_by_node = {"X": not condition.real_x, "Z": not condition.real_z}
    for node, position in positions.items():
        is_replaced = is_replaced_by_node.get(node, False)
        if is_replaced:
            text, text_color, fill = f"{node.lower()}\N{COMBINING MACRON}", colors.DARK, "#D3D7DC"
        else:
            text, text_color, fill = node, colors.WHITE, colors.BLUE
        drawing.discs.append(Disc(position, 2 * NODE_RADIUS, fill))
        drawing.labels.append(Label(position, text, text_color=text_color, size=16, is_bold=True))
        if is_replaced or (node == "Z" and "XZ" in cut_edges):
            note = "wiped" if is_replaced else "kept real"
            drawing.labels.append(Label(position - (0, 27), note, size=10))
    title = "Factual" if condition == OBSERVED else "Counterfactual"
    center = left + PANEL_WIDTH / 2
    drawing.labels += [
        Label((center, 12), f"{title}: {format_outcome(condition)}", size=12, is_bold=True),
        Label((center, 212), f"favours “{predicate}”", size=12),
    ]
