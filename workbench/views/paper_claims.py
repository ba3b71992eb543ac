"""Tables beyond those of the papers: tuned decisions, and which of the papers' findings hold."""

from collections import Counter

import pandas as pd

from workbench.metrics.score_tables import average_frontier, average_metric
from workbench.metrics.significance import describe_gains, paired_gain
from workbench.runs.grid import grid
from workbench.runs.grid.claims import (
    CLAIMS,
    EQUIVALENCE_MARGIN,
    NOT_MEASURED,
    Claim,
    ClaimResult,
    verify_claim,
)
from workbench.runs.grid.grid import GridResults
from workbench.runs.grid.jobs import GridCell
from workbench.runs.tuning import KNEE, SMOOTHING
from workbench.views.export.figures import plot_frontier
from workbench.views.export.files import ExportedFigure
from workbench.views.tables.grid_formatter import (
    PUBLISHED_COLUMNS_NOTE,
    GridFormatter,
    build_method_frame,
    format_p_value,
)
from workbench.views.tables.published_results import (
    TASK_NAMES,
    format_model_name,
    get_published_value,
)
from workbench.views.tables.table import Table

UNTUNED_TDE = GridCell("predcls", "motifs", "TDE")
TUNED_METRICS = ("R@100", "mR@100", "F@20", "F@100")


def tuned_table(results: GridResults) -> Table:
    """Compare every method, under the same tuning, with tuned TDE.

    Returns:
        The table, with a figure of each method's frontier of R@100 and mR@100.
    """
    formatter = GridFormatter(results)
    cells = [
        UNTUNED_TDE._replace(method="baseline"),
        UNTUNED_TDE,
        *grid.TUNED_CELLS,
        *grid.list_tuned_cells(results.registered_rows),
    ]
    reference_seeds = results.scores.get(UNTUNED_TDE._replace(is_tuned=True))
    records = []
    gains = []
    for cell in cells:
        seeds = results.scores.get(cell, [])
        record = {metric: formatter.format_cell(cell, [metric]) for metric in TUNED_METRICS}
        gain_text = "" if seeds is reference_seeds else "-"
        if seeds and reference_seeds and seeds is not reference_seeds:
            gains.append(paired_gain(seeds, reference_seeds))
            gain_text = str(gains[-1])
        record["F@100 over tuned TDE"] = gain_text
        record["Commonest decision"] = ""
        if seeds and cell.is_tuned:
            decision_counts = Counter(scores.about["decision"] for scores in seeds)
            [(decision, count)] = decision_counts.most_common(1)
            record["Commonest decision"] = f"{decision}, {count} of {len(seeds)}"
        records.append(record)
    notes = formatter.build_notes(
        "PredCls. Each tuned decision has the best F@100 on its own run's validation split: LA is "
        "tau, knee where it levels off, smoothing its pseudocount, "
        "FG the foreground ranking, and a number after an effect "
        "its strength.",
        *describe_gains(gains),
        "A curve follows tau on the test split, from 0 to the best mean recall, with the tuned "
        f"effect, a knee of {KNEE}, a smoothing of {SMOOTHING} "
        "and pairs ranked by foreground. A ring is the method as the "
        "papers use it.",
    )
    frame = build_method_frame([(cell.model, cell.name) for cell in cells], records)
    figure = _plot_frontiers(results, cells, notes[0])
    title = "Tuned decisions, and each method's frontier"
    signs = dict.fromkeys(TUNED_METRICS, 1)
    return Table("tuned", title, frame, notes, figure, is_collapsed=False, ranked_columns=signs)


def _plot_frontiers(
    results: GridResults, cells: list[GridCell], title: str
) -> ExportedFigure | None:
    curves = {}
    untuned_points = {}
    for cell in cells:
        seeds = results.scores.get(cell)
        if not seeds or not cell.is_tuned:
            continue
        method = cell.name.replace(", tuned", "")
        name = {"freq": "FREQ", "motifs": method}.get(cell.model, f"{cell.model}, {method}")
        curves[name] = average_frontier(seeds)
        untuned_seeds = results.scores.get(cell._replace(is_tuned=False))
        if untuned_seeds and not cell.is_effect_tuned:
            untuned_points[name] = [
                average_metric(untuned_seeds, metric) for metric in ("R@100", "mR@100")
            ]
    return plot_frontier(title, curves, untuned_points) if curves else None


def evaluate_claim(claim: Claim, results: GridResults, formatter: GridFormatter) -> dict[str, str]:
    """Return the row of `claims_table` for `claim`, and register its cells with `formatter`."""
    cells = [GridCell(claim.task, claim.model, method) for method in (claim.method, claim.other)]
    published = [get_published_value(claim.paper, cell, claim.metric) for cell in cells]
    published_difference = "-"
    if all(published):
        published_difference = f"{float(published[0]) - float(published[1]):+.1f}"
    footnote_markers = dict.fromkeys(formatter.register_cell(cell) for cell in cells)
    seeds, other_seeds = (formatter.get_seeds(cell, claim.metric) for cell in cells)
    if seeds and other_seeds:
        result = verify_claim(claim, seeds, other_seeds)
        difference, verdict = _format_difference(result), result.verdict
    else:
        difference, verdict = " ".join(footnote_markers).strip(), NOT_MEASURED
    return {
        "Difference, ours": difference,
        "Difference, paper": published_difference,
        "Verdict": verdict,
    }


def _format_difference(result: ClaimResult) -> str:
    if result.verdict == NOT_MEASURED:
        return "-"
    if result.p_value is not None:
        return f"{result.difference:+.1f}, p {format_p_value(result.p_value)}"
    return f"{result.difference:+.1f}" if result.verdict == "untested" else str(result.gain)


def claims_table(results: GridResults) -> Table:
    """Test each finding of both papers on `results`, beside the difference in the paper."""
    formatter = GridFormatter(results)
    row_names = [
        (claim.paper, str(claim), f"{format_model_name(claim.model)}, {TASK_NAMES[claim.task]}")
        for claim in CLAIMS
    ]
    index = pd.MultiIndex.from_tuples(row_names, names=["Paper", "Finding", "For"])
    frame = pd.DataFrame([evaluate_claim(claim, results, formatter) for claim in CLAIMS], index)
    notes = formatter.build_notes(
        "Brackets hold 95% intervals, which cover the variance over seeds (t-test) and the "
        "sampling of the test images (paired bootstrap). p is Welch's two-sided test over seeds. "
        'With one seed on a side that variance is unmeasured, and the finding is "untested".',
        "A finding holds if the difference is significant at 5% and has its sign, and does not "
        'hold if it has the other. "About the same" needs an interval within '
        f"±{EQUIVALENCE_MARGIN}.",
        PUBLISHED_COLUMNS_NOTE.format("that paper"),
    )
    return Table("claims", "The papers' findings on this data", frame, notes)
