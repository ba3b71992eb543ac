"""The causal view: one pair's branch logits under the conditions of an effect."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from torch import Tensor

from workbench.common.ragged import Array
from workbench.decision.decision import Decision
from workbench.decision.effects import CONTRASTS, OBSERVED, Condition, compute_effect_logits
from workbench.decision.predictions import compute_nrf_mask
from workbench.evidence.evidence import Evidence
from workbench.metrics.annotated_frame import AnnotatedFrame
from workbench.views import colors, markup
from workbench.views.analysis.zero_effect import find_zero_effect_pairs
from workbench.views.base import StaticPart, View
from workbench.views.drawing.causal_graph import (
    EFFECT_DESCRIPTIONS,
    PANEL_HEIGHT,
    PANEL_WIDTH,
    build_causal_drawing,
    build_empty_causal_drawing,
    format_outcome,
)
from workbench.views.export.panels import Panel, TablePanel
from workbench.views.markup import Html
from workbench.views.sources.base import remove_filters
from workbench.views.tables.table import render_frame
from workbench.views.theme import PlotlySpec, build_figure, escape_plotly_text

BAR_COLORS = colors.BLUE, colors.GRAY, colors.ORANGE  # the two conditions and their difference
TOP_PREDICATE_COUNT = 6


@dataclass(frozen=True, eq=False, repr=False)
class CausalView(View):
    """The causal graph of one pair.

    Attributes:
        image_evidence: The evidence of the whole image, because a registered rule may read it all.
        pair_rows: (1,) the pair's row in the evidence, or (0,) if the model does not propose it.
        decision: The decision to explain.
        box_names: The names of the subject and the object.
        predicates: The predicate names.
    """

    image_evidence: Evidence
    pair_rows: Array
    decision: Decision
    box_names: tuple[str, str]
    predicates: tuple[str, ...]

    def __repr__(self) -> str:
        subject, object_ = self.box_names
        return f"Causal({subject} → {object_}: {self.formula})"

    @property
    def file_stem(self) -> str:
        """The name of a downloaded file, without its suffix."""
        return f"causal-{self.image_evidence.objects.ids[0]}"

    @cached_property
    def evidence(self) -> Evidence:
        """The evidence of the pair."""
        return self.image_evidence.select_pairs(self.pair_rows)

    @property
    def conditions(self) -> tuple[Condition, ...]:
        """The two conditions whose outcomes the effect subtracts, or only the observed one."""
        return CONTRASTS.get(self.decision.effect, (OBSERVED,))

    @property
    def formula(self) -> str:
        """The formula of the decision's logits."""
        decision = self.decision
        if decision.effect in CONTRASTS:
            minus = " − " if decision.strength == 1 else f" − {decision.strength:g} · "
            difference = minus.join(map(format_outcome, self.conditions))
            formula = f"{decision.effect.upper()} = {difference}"
        elif decision.effect not in EFFECT_DESCRIPTIONS:
            formula = f"The prediction is {decision.effect}(evidence)"
        elif decision.effect == "x2y":
            formula = "X2Y = the logits of X → Y"
        else:
            formula = "The prediction is Y(x, z)"
        if decision.tau:
            prior = "levelled prior" if decision.knee else "prior"
            prior = f"smoothed {prior}" if decision.smoothing else prior
            formula += f" − {decision.tau:g} · log {prior}"
        return formula

    @cached_property
    def effect(self) -> Tensor:
        """(1, R) logits of the effect."""
        decision = self.decision
        logits = compute_effect_logits(self.image_evidence, decision.effect, decision.strength)
        return logits[self.pair_rows]

    @cached_property
    def adjusted_logits(self) -> Tensor:
        """(1, R) logits of the effect after logit adjustment, which decide the predicate."""
        return self.decision.adjust_logits(self.effect, self.evidence.counts)

    @cached_property
    def logits(self) -> dict[str, list[Tensor]]:
        """The (1, R) logits under each condition, for each branch and for Y."""
        evidence = self.evidence
        effect = self.decision.effect
        is_registered_rule = effect not in EFFECT_DESCRIPTIONS
        rule_logits = {"Your rule": [self.effect]} if is_registered_rule else {}
        if evidence.fusion is None:
            return {"Y": [evidence.factual()]} | rule_logits
        logits: dict[str, list[Tensor]] = {}
        for condition in self.conditions:
            prefix = "" if condition.real_x else "wiped_"
            prior_branch = "soft_prior" if condition.real_z else "wiped_prior"
            if effect == "none" or is_registered_rule:
                prior_branch = "prior"
            branches = {
                "X → Y": f"{prefix}context",
                "gate": f"{prefix}gate",
                "I → Y": "visual",
                "Z → Y": prior_branch,
            }
            if evidence.fusion != "gate":
                del branches["gate"]
            for title, name in branches.items():
                logits.setdefault(title, []).append(evidence.branch(name))
        if effect in CONTRASTS:
            logits["Y"] = [evidence.outcome(*condition) for condition in self.conditions]
        else:
            logits["Y"] = [evidence.factual() if is_registered_rule else self.effect]
        return logits | rule_logits

    def _rank_predicates(self, logits: Tensor) -> list[int]:
        """Return the foreground predicates by decreasing score; empty for an unproposed pair."""
        if not len(logits):
            return []
        scores = self.evidence.scores(logits)[0].numpy()
        order = np.argsort(-scores[1:], kind="stable")
        return (order + 1).tolist()

    def table(self) -> pd.DataFrame:
        """Return the logits of the top predicates (rows), by branch and condition (columns).

        The column "difference" is the first condition minus `strength` times the second.
        """
        decision_order = self._rank_predicates(self.adjusted_logits)
        factual_order = self._rank_predicates(self.evidence.factual())
        interleaved = [
            predicate
            for pair in zip(decision_order, factual_order, strict=True)
            for predicate in pair
        ]
        top_predicates = list(dict.fromkeys(interleaved))[:TOP_PREDICATE_COUNT]
        columns = {}
        for branch, branch_logits in self.logits.items():
            values = [logits[:, top_predicates].flatten().numpy() for logits in branch_logits]
            for condition, value in zip(self.conditions, values, strict=True):
                arguments = format_outcome(condition).removeprefix("Y")
                name = "factual" if condition == OBSERVED else f"counterfactual {arguments}"
                columns[branch, name] = value
            if len(values) == 2:
                columns[branch, "difference"] = values[0] - self.decision.strength * values[1]
        if self.decision.tau:
            _, last_name = list(columns)[-1]
            adjusted = self.adjusted_logits[:, top_predicates]
            columns["Y, adjusted", last_name] = adjusted.flatten().numpy()
        names = [self.predicates[predicate] for predicate in top_predicates]
        index = pd.Index(names, name="predicate")
        return AnnotatedFrame(columns, index).rename_axis(columns=["branch", "world"])

    def branches(self) -> go.Figure:
        """Plot `table` as bars, with a panel per branch."""
        table = self.table()
        branches = table.columns.unique(0)
        panel_count = len(branches)
        color_by_condition = dict(zip(table.columns.unique(1), BAR_COLORS, strict=False))
        bars: list[PlotlySpec] = []
        layout: PlotlySpec = {"annotations": []}
        for index, branch in enumerate(branches):
            suffix = index + 1 if index else ""
            domain = [index / panel_count + 0.02, (index + 1) / panel_count - 0.02]
            layout[f"xaxis{suffix}"] = {
                "domain": domain,
                "nticks": 4,
                "tickfont": {"size": 9} if panel_count > 4 else {},
                "tickangle": 0,
                "zerolinecolor": colors.GRAY,
                "fixedrange": True,
            }
            title = {
                "xref": "paper",
                "yref": "paper",
                "y": 1,
                "yanchor": "bottom",
                "xanchor": "center",
                "text": f"<b>{branch}</b>",
                "x": sum(domain) / 2,
                "showarrow": False,
            }
            layout["annotations"].append(title)
            bars += [
                {
                    "type": "bar",
                    "orientation": "h",
                    "xaxis": f"x{suffix}",
                    "name": condition,
                    "x": logits.to_numpy(),
                    "y": [escape_plotly_text(name) for name in table.index],
                    "marker": {"color": color_by_condition[condition]},
                    "legendgroup": condition,
                    "showlegend": index == 0,
                    "hovertemplate": "%{y}: %{x:.2f}<extra></extra>",
                }
                for condition, logits in table[branch].items()
            ]
        return build_figure(
            bars,
            height=PANEL_HEIGHT,
            yaxis={"type": "category", "autorange": "reversed", "fixedrange": True},
            legend={"y": -0.1, "yanchor": "top", "title": {"text": "logits:"}, "tracegroupgap": 0},
            margin={"t": 26, "r": 4},
            showlegend=True,
            **layout,
        )

    def figure(self) -> go.Figure:
        """Draw the nodes I, X, Z and Y under each condition, with the formula below."""
        if self.evidence.fusion is None:
            return build_empty_causal_drawing().build_figure()
        top_predicates = {
            condition: self.predicates[self._rank_predicates(logits)[0]]
            for condition, logits in zip(self.conditions, self.logits["Y"], strict=True)
        }
        drawing = build_causal_drawing(top_predicates, self.decision.effect, self.formula)
        return drawing.build_figure()

    def render_summary(self, heading: str = "") -> Html:
        """Render the pair's prediction without and with the decision, and its background score."""
        decision = self.decision
        factual_logits = self.evidence.factual()
        subject, object_ = map(markup.render_badge, self.box_names, colors.HIGHLIGHT_COLORS)
        parts = [heading, subject, " → ", object_]
        if not len(factual_logits):
            return markup.render_paragraph(*parts, ": the model does not propose it.")
        parts += [": the factual model", self._render_prediction(Decision())]
        name = remove_filters(decision).format_name()
        if name != "baseline":
            if find_zero_effect_pairs(self.evidence, decision).any():
                parts.append(
                    f"{name} is zero here: its outcomes are equal, so all predicates tie. "
                )
            else:
                parts += [name, self._render_prediction(decision)]
        background_score = self.evidence.scores(factual_logits)[0, 0].numpy()
        parts.append(f"Background {background_score:.4f}")
        if decision.nrf is not None:
            is_kept = compute_nrf_mask(background_score, decision.nrf)
            parts.append(f": NRF {'keeps' if is_kept else 'drops'} it")
        return markup.render_paragraph(*parts, ".")

    def _render_prediction(self, decision: Decision) -> Html:
        predictions = decision.score_pairs(self.image_evidence).select_pairs(self.pair_rows)
        predicate = predictions.predicates[0]
        score = predictions.predicate_scores[0, predicate]
        name = markup.render_bold(self.predicates[predicate])
        return markup.join_html(" predicts ", name, f" (score {score:.2g}). ")

    def render_logit_table(self) -> Html:
        """Render the last column of each branch in `table`."""
        table = self.table()
        _, last_name = table.columns[-1]
        frame = pd.DataFrame(table.xs(last_name, axis=1, level=1)).astype(float)
        strength = self.decision.strength
        if strength != 1:
            caption = f"The first outcome's logits minus {strength:g} times the second's"
        elif last_name == "difference":
            caption = "Difference between the two outcomes' logits"
        else:
            caption = "Logits"
        return markup.join_html(markup.render_note(f"{caption}, by branch"), render_frame(frame))

    def build_panels(self) -> list[list[Panel]]:
        """Return the pair's names above the diagram and the bar chart."""
        return [[TablePanel(title=" → ".join(self.box_names))], [self.figure(), self.branches()]]

    def render_static(self) -> list[StaticPart]:
        """Return the summary, the diagram and the bar chart."""
        diagram = self.figure().update_layout(width=2.3 * PANEL_WIDTH)
        return [self.render_summary(), diagram, self.branches()]
