"""The dashboard: the baseline and the debiased decision over a whole split."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd
import plotly.graph_objects as go

from workbench.metrics import score_tables
from workbench.metrics.annotated_frame import AnnotatedFrame
from workbench.metrics.base import TOP_K
from workbench.metrics.ranking import FILTERED, RANKED_TOO_LOW, UNMATCHED, WRONG_PREDICATE
from workbench.metrics.relation_changes import RelationChanges
from workbench.metrics.results import list_notes
from workbench.metrics.scores import Scores
from workbench.views import charts, colors, markup
from workbench.views.analysis.full_metrics import FullMetrics
from workbench.views.analysis.image_filter import FilteredImages, RelationFilter
from workbench.views.analysis.side import BASELINE, Side
from workbench.views.base import StaticPart, View
from workbench.views.export.panels import Panel, TablePanel
from workbench.views.markup import Html
from workbench.views.theme import build_axis, build_figure, build_notice, escape_plotly_text

MAX_LOSS_BARS = 14
RECALL_FAMILIES = ("head_mR", "body_mR", "tail_mR", "pair_R", "zR")
SINGLE_SIDE_CHARTS = ("threshold", "confusion", "histogram")
LOSS_COLORS = {
    WRONG_PREDICATE: colors.VERMILION,
    FILTERED: colors.SKY_BLUE,
    RANKED_TOO_LOW: colors.GRAY,
    UNMATCHED: colors.PURPLE,
}


@dataclass(frozen=True, eq=False, repr=False)
class Dashboard(View):
    """Charts and tables of the baseline's and the debiased scores.

    Recalls are at `top`. The other metrics use each image's top 100, as `workbench evaluate` does.

    Attributes:
        methods: The baseline and the debiased side, by name.
        changes: The scores of both sides, and the relations that differ.
        side: "baseline" or "debiased": the side of `curve` and of the other SINGLE_SIDE_CHARTS.
        curve: Precision, R@100 and F1 at each NRF threshold.
        threshold: The current threshold on the curve.
        warnings: Further sentences for `notes`.
        protocol: If given, a saved file ends with the tables of `evaluate` for this protocol.
    """

    methods: dict[str, Side]
    changes: RelationChanges
    side: str
    curve: dict[float, dict[str, float]]
    threshold: float
    warnings: list[str]
    protocol: str = ""

    def __repr__(self) -> str:
        return f"Dashboard({self.name}: {self.caption})"

    @property
    def file_stem(self) -> str:
        """The name of a downloaded file, without its suffix."""
        return "dashboard"

    @property
    def name(self) -> str:
        """The name of the debiased side."""
        return list(self.methods)[-1]

    @property
    def _charted_name(self) -> str:
        return next(iter(self.methods)) if self.side == BASELINE else self.name

    @property
    def charted_scores(self) -> Scores:
        """The scores of `side`."""
        return self.sides[self._charted_name]

    @property
    def baseline(self) -> Scores:
        """The scores of the baseline."""
        return self.changes.baseline

    @property
    def debiased(self) -> Scores:
        """The scores under the decision."""
        return self.changes.debiased

    @property
    def top(self) -> int:
        """The K of the recalls."""
        return self.changes.top

    @property
    def sides(self) -> dict[str, Scores]:
        """The scores of both sides, by name."""
        return dict(zip(self.methods, (self.baseline, self.debiased), strict=True))

    @cached_property
    def notes(self) -> list[str]:
        """The settings in which the two sides differ, and the warnings of their scores."""
        results = {name: [scores] for name, scores in self.sides.items()}
        return [*list_notes(results, metrics=()), *self.warnings]

    @property
    def caption(self) -> str:
        """The description of the data, followed by the notes."""
        return " ".join([f"{self.debiased.caption}.", *self.notes])

    @cached_property
    def losses(self) -> pd.DataFrame:
        """The relations that only the baseline recalls, by predicate, prediction and reason."""
        return self.changes.count_losses()

    def _annotate_table(self, table: pd.DataFrame) -> pd.DataFrame:
        annotated = AnnotatedFrame(table)
        annotated.attrs = {"caption": self.caption, "notes": self.notes}
        return annotated

    def table(self) -> pd.DataFrame:
        """Return the main metrics (rows) of each side (columns), in percent."""
        columns = {}
        for name, scores in self.sides.items():
            _, point = score_tables.compute_curve_point(None, scores)
            columns[name] = {  # indexing `scores` would compute every metric
                f"R@{self.top}": scores.compute_recall(self.top),
                f"mR@{self.top}": scores.compute_mean_recall(self.top),
                "R@100": point["R@100"],
                "mR@100": scores.compute_mean_recall(TOP_K),
                "precision": point["precision"],
                "F1": point["F1"],
                "eCE": scores.calibration_error,
            }
        return self._annotate_table(pd.DataFrame(columns).rename_axis("metric"))

    def recall_table(self) -> pd.DataFrame:
        """Return head, body and tail mean recall, pair recall and zero-shot recall at `top`."""
        columns = {}
        for name, scores in self.sides.items():
            ranks = scores.relation_ranks
            columns[name] = {
                f"{family}@{self.top}": ranks.compute_family(family, self.top)
                for family in RECALL_FAMILIES
                if family in ranks.list_families()
            }
        return self._annotate_table(pd.DataFrame(columns).rename_axis("metric"))

    def evaluate(self, protocol: str = "release") -> FullMetrics:
        """Score both sides on every metric of a protocol, in a further pass over the split."""
        results = {
            name: side.source.get_full_scores(side.decision, protocol)
            for name, side in self.methods.items()
        }
        return FullMetrics(results)

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the values of each of `figures`, under the same keys."""
        bins = {name: score_tables.build_bin_table(scores) for name, scores in self.sides.items()}
        tables = {
            "recall": score_tables.build_recall_table(self.sides, self.top),
            "threshold": score_tables.build_threshold_table(self.curve),
            "losses": self.losses,
            "confusion": score_tables.build_confusion_table(self.charted_scores),
            "histogram": bins[self._charted_name],
            "reliability": pd.concat(bins, names=["side"]),
        }
        return {name: self._annotate_table(table) for name, table in tables.items()}

    def figures(self) -> dict[str, go.Figure]:
        """Return the charts: recall, threshold, losses, confusion, histogram and reliability."""
        is_last_unfiltered = self.methods[self._charted_name].decision.nrf != 1
        curve = {
            None if nrf == 1 and is_last_unfiltered else nrf: point
            for nrf, point in self.curve.items()
        }
        figures: dict[str, go.Figure] = {
            "recall": charts.recall_by_predicate(self.sides, self.top),
            "threshold": charts.threshold_curve(curve, self.threshold),
            "losses": self._build_loss_figure(),
            "confusion": charts.confusion_matrix(self.charted_scores),
            "histogram": charts.score_histogram(self.charted_scores),
            "reliability": charts.reliability(self.sides),
        }
        for name in SINGLE_SIDE_CHARTS:
            figures[name].layout.title.text += f" ({self.side})"
        return figures

    def format_loss_name(self, row: int) -> str:
        """Format the label of a row of `losses`."""
        true_name, predicted_name, reason = (
            self.losses[column].iat[row] for column in ("true", "said", "reason")
        )
        if reason == WRONG_PREDICATE:
            return f"{true_name} → {predicted_name}"
        return f"{true_name}: {reason}"

    def _build_loss_figure(self) -> go.Figure:
        plotted = self.losses[:MAX_LOSS_BARS]
        lost_count = self.losses["relations"].sum()
        gained_count = (self.changes.signs > 0).sum()
        has_losses = bool(lost_count)
        bars = {
            "type": "bar",
            "orientation": "h",
            "x": plotted["relations"].to_numpy(),
            "y": [escape_plotly_text(self.format_loss_name(row)) for row in range(len(plotted))],
            "marker": {"color": [LOSS_COLORS[reason] for reason in plotted["reason"]]},
            "hovertemplate": "%{y}: %{x:,} relations<extra></extra>",
        }
        x_title = f"{lost_count:,} leave the top {self.top}; {gained_count:,} enter it"
        notices = [] if has_losses else [build_notice("None of the baseline's hits is lost.")]
        return build_figure(
            [bars],
            "Where the baseline's hits went",
            xaxis=build_axis(x_title, visible=has_losses),
            yaxis={"type": "category", "autorange": "reversed", "dtick": 1, "visible": has_losses},
            annotations=notices,
            margin={"t": 40},
            hovermode="y",
        )

    def images(
        self,
        predicate: str | None = None,
        said: str | None = None,
        lost: str | None = None,
        *,
        class_name: str | None = None,
        zero_shot: bool | None = None,
        outcome: str | None = None,
        baseline_said: str | None = None,
    ) -> pd.DataFrame:
        """List the images with a ground-truth relation that meets every given condition.

        Args:
            predicate: The true predicate, which selects a bar of the recall chart.
            said: The debiased side's predicate. With `predicate`, it selects a cell of that side's
                confusion matrix.
            lost: A reason in `losses`. With the other two, it selects a row of that table.
            class_name: The class of the subject or of the object.
            zero_shot: Whether the triplet is absent from the debiased side's training data.
            outcome: The debiased side's result: "found"; "missed"; one of the error types "wrong
                predicate", "filtered", "ranked too low" and "wrong label, or no such pair"; or,
                relative to the baseline, "gained" or "lost".
            baseline_said: As `said`, for the baseline.

        Returns:
            The counts "boxes", "relations", "gained" and "lost", indexed by image id, with the
            most changed image first.
        """
        conditions = RelationFilter(
            predicate, said, lost, class_name, zero_shot, outcome, baseline_said
        )
        return self.filter_images(conditions).table

    def filter_images(self, conditions: RelationFilter) -> FilteredImages:
        """Select the images and the relations that meet `conditions`."""
        classes = self.methods[self.name].source.vocabulary.classes
        return FilteredImages(self.changes, classes, conditions)

    def render_headline(self) -> Html:
        """Render `table` and `recall_table` as tiles, each with its change from the baseline."""
        return markup.join_html(
            markup.render_paragraph(
                markup.render_bold(self.name),
                " against ",
                markup.render_bold(next(iter(self.methods))),
                f" on {self.debiased.caption}.",
            ),
            _render_tiles(self.table()),
            _render_tiles(self.recall_table()),
            markup.render_note(
                "Percentages, with the change from the baseline. Precision, F1 and eCE are over "
                f"each image's top {TOP_K}."
            ),
            *map(markup.render_note, self.notes),
        )

    def build_panels(self) -> list[list[Panel]]:
        """Return the tables of the headline above the charts, two in each row."""
        table = pd.concat([self.table(), self.recall_table().dropna()]).T
        rows = [["%", *table.columns]]
        rows += [[str(name), *(f"{value:.1f}" for value in row)] for name, row in table.iterrows()]
        figures: list[Panel] = list(self.figures().values())
        chart_rows = [figures[start : start + 2] for start in range(0, len(figures), 2)]
        metric_rows = self.evaluate(self.protocol).build_panels() if self.protocol else []
        return [[TablePanel(rows, self.debiased.caption, self.notes)], *chart_rows, *metric_rows]

    def render_static(self) -> list[StaticPart]:
        """Return the headline and every chart."""
        return [self.render_headline(), *self.figures().values()]


def _render_tiles(table: pd.DataFrame) -> Html:
    """Render a tile for each metric (row) that both sides (columns) have."""
    table = table.dropna().round(1)
    return markup.render_metric_tiles(
        (str(metric), f"{after:.1f}", f"{after - before:+.1f} from {before:.1f}")
        for metric, (before, after) in zip(table.index, table.to_numpy(), strict=True)
    )
