"""The figures of Tang et al. and Sarullo & Mu, each with the table of its values."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd

from workbench.data.dataset import Dataset
from workbench.metrics.base import TOP_K
from workbench.metrics.dataset_statistics import count_predicates
from workbench.metrics.lost_relations import count_lost_relations
from workbench.metrics.score_tables import (
    average_series,
    compute_confusion_percentages,
    compute_score_percentages,
    get_predicate_recalls,
)
from workbench.metrics.scores import Scores
from workbench.runs.grid.claims import SARULLO, TANG
from workbench.runs.grid.grid import SARULLO_MODELS, GridResults
from workbench.runs.grid.jobs import GridCell
from workbench.views.export.figures import plot_bars, plot_confusion_matrices, plot_lost_relations
from workbench.views.tables.grid_formatter import GridFormatter
from workbench.views.tables.published_results import format_model_name
from workbench.views.tables.table import Table

Panels = Mapping[str, Sequence[str]]  # for each model, the methods in its panel

MAX_PLOTTED_PREDICATES = 35  # as in Tang et al.
RECALL_PANELS: dict[int, Panels] = {  # by figure number
    11: {"motifs": ("baseline", "Focal", "Reweight", "Resample")},
    12: dict.fromkeys(["motifs", "motifs-gate"], ("baseline", "TDE")),
    13: dict.fromkeys(["vctree", "vctree-gate"], ("baseline", "TDE")),
    14: dict.fromkeys(["vtranse", "vtranse-gate"], ("baseline", "TDE")),
}
CONFUSION_PANELS: Panels = dict.fromkeys(SARULLO_MODELS, ("baseline", "CSL"))
HISTOGRAM_PANELS: Panels = dict.fromkeys(SARULLO_MODELS[1:], ("baseline", "BCE"))
LOSS_CELLS = GridCell("predcls", "motifs", "baseline"), GridCell("predcls", "motifs", "TDE")
MAX_LISTED_LOSSES = 40


def recall_figures(results: GridResults) -> list[Table]:
    """Reproduce Figures 11 to 14 of Tang et al.: the recall of each predicate."""
    x_label = f"predicates, commonest in the test split first (at most {MAX_PLOTTED_PREDICATES})"
    tables = []
    for number, panels in RECALL_PANELS.items():
        frames = _build_panel_frames(results, panels, get_predicate_recalls)
        notes = _build_notes(results, panels)
        plotted = {name: frame.head(MAX_PLOTTED_PREDICATES) for name, frame in frames.items()}
        figure = plot_bars(notes[0], plotted, x_label, f"R@{TOP_K} (%)") if frames else None
        title = f"{TANG}, Figure {number}: recall of each predicate"
        tables.append(Table(f"tang-figure-{number}", title, _format_frames(frames), notes, figure))
    return tables


def pair_loss_scores(results: GridResults) -> list[tuple[Scores, Scores]]:
    """Return the baseline's and TDE's scores of each MOTIFS seed that has both."""
    baseline_seeds, debiased_seeds = (results.scores.get(cell, []) for cell in LOSS_CELLS)
    return [
        (baseline, debiased)
        for baseline, debiased in product(baseline_seeds, debiased_seeds)
        if baseline.about["seed"] == debiased.about["seed"]
    ]


def build_loss_figure(results: GridResults) -> Table:
    """Reproduce Figure 6 of Tang et al.: the relations that the baseline recalls and TDE loses."""
    notes = _build_notes(results, {"motifs": ("baseline", "TDE")})
    title = f"{TANG}, Figure 6: the baseline's hits that TDE loses"
    frame, figure = pd.DataFrame(), None
    if score_pairs := pair_loss_scores(results):
        counts = count_lost_relations(score_pairs)
        notes.append(
            f"MOTIFS SUM loses {counts.sum():,} relations from its top {TOP_K}, pooled over the "
            'seeds. "(none)" is a pair that is no longer among those.'
        )
        if len(counts):
            percentages = 100 * counts / counts.sum()
            figure = plot_lost_relations(notes[0], percentages, "TDE")
            listed = percentages.iloc[:MAX_LISTED_LOSSES].map("{:.1f}".format)
            frame = listed.to_frame("% of the lost relations")
    return Table("tang-figure-6", title, frame, notes, figure)


def build_distribution_figure(dataset: Dataset) -> Table:
    """Reproduce Figure 1(b) of Tang et al. and Figure 4 of Sarullo & Mu: the long tail."""
    percentages = compute_predicate_percentages(dataset).to_frame("training relations")
    note = f"Percent of the training relations of {dataset.title}."
    plotted = {"": percentages.head(MAX_PLOTTED_PREDICATES)}
    x_label = f"predicates, commonest first (at most {MAX_PLOTTED_PREDICATES})"
    figure = plot_bars(note, plotted, x_label, "% of relations")
    title = f"{TANG}, Figure 1(b), and {SARULLO}, Figure 4: the predicate distribution"
    return Table("predicate-distribution", title, percentages.map("{:.1f}".format), [note], figure)


def compute_predicate_percentages(dataset: Dataset) -> pd.Series:
    """Return each predicate's percentage of the training relations, largest first."""
    counts = count_predicates(dataset).rename_axis("predicate")
    return 100 * counts / counts.sum()


def score_figure(results: GridResults) -> Table:
    """Reproduce Figure 2 of Sarullo & Mu: the score histograms of softmax and sigmoid outputs."""
    frames = _build_panel_frames(results, HISTOGRAM_PANELS, compute_score_percentages)
    notes = _build_notes(results, HISTOGRAM_PANELS)
    x_label = f"score of the top {TOP_K} predictions: softmax (baseline) and sigmoids (BCE)"
    figure = plot_bars(notes[0], frames, x_label, "% of predictions") if frames else None
    title = f"{SARULLO}, Figure 2: score histograms"
    return Table("sarullo-figure-2", title, _format_frames(frames), notes, figure)


def confusion_figures(results: GridResults) -> list[Table]:
    """Reproduce Figure 6 of Sarullo & Mu for each model: confusion without and with CSL."""
    tables = []
    for model, methods in CONFUSION_PANELS.items():
        notes = _build_notes(results, {model: methods})
        summaries = {}
        plotted = {}
        for method in methods:
            if seeds := results.scores.get(GridCell("predcls", model, method)):
                percentages = compute_confusion_percentages(seeds)
                summaries[method] = _format_confusion_summary(percentages)
                size = min(MAX_PLOTTED_PREDICATES, len(percentages))
                plotted[method] = percentages.iloc[:size, [*range(size), -1]]
        frame = pd.concat(summaries, axis=1) if summaries else pd.DataFrame()
        figure = plot_confusion_matrices(notes[0], plotted) if plotted else None
        title = f"{SARULLO}, Figure 6: confusion of {format_model_name(model)}"
        tables.append(Table(f"sarullo-figure-6-{model}", title, frame, notes, figure))
    return tables


def _build_panel_frames(
    results: GridResults, panels: Panels, get_values: Callable[[Scores], pd.Series]
) -> dict[str, pd.DataFrame]:
    """Return, for each model with results, a column of seed-averaged values per method."""
    frames = {}
    for model, methods in panels.items():
        columns = {}
        for method in methods:
            if seeds := results.scores.get(GridCell("predcls", model, method)):
                columns[method] = average_series([get_values(scores) for scores in seeds])
        if columns:
            frames[format_model_name(model)] = pd.DataFrame(columns)
    return frames


def _build_notes(results: GridResults, panels: Panels) -> list[str]:
    formatter = GridFormatter(results)
    incomplete_cells = []
    for model, methods in panels.items():
        for method in methods:
            if marker := formatter.register_cell(GridCell("predcls", model, method)):
                incomplete_cells.append(f"{format_model_name(model)} {method} {marker}")
    notes = ["PredCls. The paper draws this on VG150."]
    if incomplete_cells:
        notes.append(f"Lacking: {', '.join(incomplete_cells)}.")
    return formatter.build_notes(*notes)


def _format_frames(frames: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(frames, axis=1).map("{:.1f}".format) if frames else pd.DataFrame()


def _format_confusion_summary(percentages: pd.DataFrame) -> pd.DataFrame:
    """Format each row's diagonal entry, and the name and value of its largest other entry."""
    is_diagonal = np.eye(len(percentages), percentages.shape[1], dtype=bool)
    errors = percentages.mask(is_diagonal, 0)
    largest_errors = errors.max(axis=1)
    error_texts = errors.idxmax(axis=1) + largest_errors.map(" {:.0f}".format)
    columns = {
        "right": [f"{percentage:.0f}" for percentage in np.diag(percentages)],
        "else called": error_texts.where(largest_errors > 0, "-"),
    }
    return pd.DataFrame(columns, percentages.index)
