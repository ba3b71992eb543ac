"""The tables and the chart of retrieval by captions and by triplets."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import pandas as pd

from workbench.metrics.directions import get_metric_sign
from workbench.retrieval.image_graphs import CONTROLS, GROUND_TRUTH, OBJECTS_ONLY
from workbench.retrieval.ranking import GALLERY_SIZES, RETRIEVAL_METRICS, Ranks
from workbench.retrieval.statistics import (
    RetrievalResult,
    compute_chance_metrics,
    compute_gain_interval,
    compute_recall_curve,
    group_seeds,
)
from workbench.retrieval.triplets import TRIPLET_METRIC, TripletScores
from workbench.runs.grid.claims import TANG
from workbench.views import colors
from workbench.views.tables.published_results import PUBLISHED_RETRIEVAL_RESULTS, format_model_name
from workbench.views.tables.table import Table, format_seed_mean
from workbench.views.theme import Figure, build_axis, build_figure, build_notice, escape_plotly_text

LOG_TICKS = [step * 10**power for power in range(4) for step in (1, 2, 5)]
GRAPH_DESCRIPTIONS = {
    "predcls": "PredCls graphs: true boxes and labels, predicted relations",
    "sgcls": "SGCls graphs: true boxes, predicted labels and relations",
    "sgdet": "SGDet graphs: detected boxes, predicted labels and relations",
}
EDGE_DESCRIPTIONS = {
    "top": "its best pairs, as many as it has boxes",
    "foreground": "the pairs where a predicate beats the background, as in the paper",
}
NO_CAPTIONS_MESSAGE = "Retrieval by captions does not apply: the dataset has no captions."
NO_QUERIES_MESSAGE = (
    "Retrieval by triplets does not apply: no pair of classes has several predicates."
)
CONTROLS_NOTE = (
    f"Controls: “{OBJECTS_ONLY}” is the baseline's graph without its relations, and "
    f"“{GROUND_TRUTH}” is the annotated graph."
)
COMPARED_METHODS = ("TDE", "baseline"), ("baseline", OBJECTS_ONLY), (GROUND_TRUTH, OBJECTS_ONLY)


@dataclass(frozen=True)
class _Row[Result: RetrievalResult]:
    """The results of one model and method that differ only in the seed and the gallery."""

    model: str
    method: str
    label: str  # the method, and what distinguishes this row from its other rows
    seeds_by_gallery_size: dict[int, list[Result]]


def table(results: Sequence[Ranks]) -> Table:
    """Reproduce Table 3 of Tang et al., with the published values beside the measured ones."""
    name, title = "tang-table-3", f"{TANG}, Table 3: sentence-to-graph retrieval"
    if not results:
        return Table(name, title, pd.DataFrame({"Note": [NO_CAPTIONS_MESSAGE]}))
    rows = _group_rows(results)
    records = []
    for row in rows:
        largest_gallery_seeds = row.seeds_by_gallery_size[max(row.seeds_by_gallery_size)]
        edge_count = fmean(ranks.about["edges"] for ranks in largest_gallery_seeds)
        record = {
            "Model": format_model_name(row.model),
            "Method": row.label,
            "Edges": f"{edge_count:.1f}",
        }
        for size, seeds in row.seeds_by_gallery_size.items():
            for metric in RETRIEVAL_METRICS:
                values = [ranks[metric] for ranks in seeds]
                record[f"{metric} of {size:,}"] = format_seed_mean(values)
        published = PUBLISHED_RETRIEVAL_RESULTS.get((row.model, row.method), ())
        for size, part in zip(GALLERY_SIZES, (published[:3], published[3:]), strict=True):
            record[f"Of {size:,} in VG150, paper"] = " / ".join(map(str, part)) or "-"
        records.append(record)
    return _build_table(name, title, records, _build_notes(results, rows))


def build_triplet_table(results: Sequence[TripletScores]) -> Table:
    """Tabulate the mean average precision of triplet retrieval, with the mean over the seeds."""
    name, title = "triplet-retrieval", "Retrieval by triplets"
    if not results:
        return Table(name, title, pd.DataFrame({"Note": [NO_QUERIES_MESSAGE]}))
    rows = _group_rows(results)
    records = [
        {
            "Model": format_model_name(row.model),
            "Method": row.label,
            "Queries": f"{len(seeds[0].queries):,}",
            "Images": f"{gallery_size:,}",
            TRIPLET_METRIC: format_seed_mean([scores[TRIPLET_METRIC] for scores in seeds]),
        }
        for row in rows
        for gallery_size, seeds in row.seeds_by_gallery_size.items()
    ]
    notes = [
        _describe_data(results, rows),
        "The queries are the annotated triplets whose two classes occur with several predicates. "
        "An image is relevant if it is annotated with the query. "
        f"{TRIPLET_METRIC} is the mean over the queries of the average precision, in percent, "
        "with ties in random order.",
        *_describe_gains(rows, TRIPLET_METRIC),
        *_list_caveats(results),
    ]
    return _build_table(name, title, records, notes)


def recall_curves(
    results: Sequence[Ranks], methods: Sequence[str] = ("baseline", "TDE", *CONTROLS)
) -> Figure:
    """Plot R@K against K for the first model, on the largest gallery, with the seeds pooled.

    Args:
        results: The results of a retrieval comparison.
        methods: The methods to plot, beside the chance level.
    """
    if not results:
        axis = {"visible": False}
        notice = build_notice(NO_CAPTIONS_MESSAGE)
        return build_figure([], height=80, xaxis=axis, yaxis=axis, annotations=[notice])
    about = results[0].about
    gallery_size = max(ranks.about["images"] for ranks in results)
    cutoffs = np.geomspace(1, gallery_size, 80).round()
    cutoffs = np.unique(cutoffs)
    curves = []
    for row in _group_rows(results):
        seeds = row.seeds_by_gallery_size.get(gallery_size)
        if seeds and row.model == about["model"] and row.method in methods:
            line = {"dash": "dash" if row.method in CONTROLS else "solid"}
            curves.append((row.label, compute_recall_curve(seeds, cutoffs), line))
    curves.append(("chance", cutoffs / gallery_size, {"dash": "dot", "color": colors.GRAY}))
    traces = [
        {
            "type": "scatter",
            "mode": "lines",
            "name": escape_plotly_text(name),
            "line": line,
            "x": cutoffs.tolist(),
            "y": (100 * fractions).tolist(),
        }
        for name, fractions, line in curves
    ]
    return build_figure(
        traces,
        f"Finding one of {gallery_size:,} test images of {escape_plotly_text(about['dataset'])}",
        height=400,
        xaxis=build_axis("K (log scale)", type="log", tickvals=LOG_TICKS),
        yaxis=build_axis("R@K (%)", range=[0, 101]),
    )


def _build_table(name: str, title: str, records: list[dict[str, str]], notes: list[str]) -> Table:
    """Index the rows by model and method, and mark each metric's best predicted graphs."""
    frame = pd.DataFrame(records).fillna("-").set_index(["Model", "Method"])
    signs = {
        column: get_metric_sign(metric)
        for column in frame.columns
        if (metric := column.partition(" ")[0]) in (*RETRIEVAL_METRICS, TRIPLET_METRIC)
    }
    upper_bounds = [label for label in frame.index if label[1].startswith(GROUND_TRUTH)]
    return Table(name, title, frame, notes, ranked_columns=signs, unranked_rows=upper_bounds)


def _group_rows[Result: RetrievalResult](results: Sequence[Result]) -> list[_Row[Result]]:
    results_by_method = defaultdict(list)
    for ranks in results:
        results_by_method[ranks.about["model"], ranks.about["method"]].append(ranks)
    rows = []
    for (model, method), method_results in results_by_method.items():
        for suffix, group in group_seeds(method_results).items():
            seeds_by_gallery_size: dict[int, list[Result]] = {}
            for ranks in group:
                seeds_by_gallery_size.setdefault(ranks.about["images"], []).append(ranks)
            rows.append(_Row(model, method, method + suffix, seeds_by_gallery_size))
    return rows


def _describe_data[Result: RetrievalResult](
    results: Sequence[Result], rows: Sequence[_Row[Result]]
) -> str:
    def join_labels(label: str, descriptions: dict[str, str]) -> str:
        values = dict.fromkeys(result.about[label] for result in results)
        return " and ".join(descriptions.get(value, value) for value in values)

    seed_count = max(len(seeds) for row in rows for seeds in row.seeds_by_gallery_size.values())
    seeds = f"Mean ± standard deviation of {seed_count} seeds." if seed_count > 1 else "One seed."
    return (
        f"Measured here on {join_labels('dataset', {})}, {join_labels('split', {})} split, by "
        f"{join_labels('protocol', GRAPH_DESCRIPTIONS)}. {seeds}"
    )


def _list_caveats(results: Sequence[RetrievalResult]) -> list[str]:
    has_controls = any(result.about["method"] in CONTROLS for result in results)
    warnings = dict.fromkeys(warning for result in results for warning in result.warnings)
    notes = [CONTROLS_NOTE] if has_controls else []
    return [*notes, *(f"Warning: {warning}" for warning in warnings)]


def _build_notes(results: Sequence[Ranks], rows: Sequence[_Row[Ranks]]) -> list[str]:
    chance_levels = "; ".join(
        "{:.1f}, {:.1f} and {:,g} of {:,}".format(*compute_chance_metrics(size), size)
        for size in dict.fromkeys(ranks.about["images"] for ranks in results)
    )
    model_descriptions = dict.fromkeys(
        f"Retrieval models of the {settings.preset} preset, with a weight of "
        f"{settings.matching_weight:g} on graph matching. Edges is the mean number of relations "
        f"in a graph, which keeps {EDGE_DESCRIPTIONS[settings.edges]}."
        for settings in (ranks.about["settings"] for ranks in results)
    )
    return [
        _describe_data(results, rows),
        "R@K is in percent, Med is the median rank, and ties count against the model. Chance gives "
        f"{chance_levels}.",
        *model_descriptions,
        f'Columns marked "paper" are the R@20 / R@100 / Med of {TANG}, with SGDet graphs of VG150 '
        "and five COCO captions to a query, and were not measured here.",
        *_describe_gains(rows),
        *_list_caveats(results),
    ]


def _describe_gains[Result: RetrievalResult](
    rows: Sequence[_Row[Result]], metric: str = "R@20"
) -> Iterator[str]:
    """Describe the gains of COMPARED_METHODS, for the first model and the largest gallery."""
    gallery_size = max(size for row in rows for size in row.seeds_by_gallery_size)
    first_rows: dict[str, _Row[Result]] = {}
    for row in rows:
        if row.model == rows[0].model and gallery_size in row.seeds_by_gallery_size:
            first_rows.setdefault(row.method, row)
    for method, baseline_method in COMPARED_METHODS:
        if method not in first_rows or baseline_method not in first_rows:
            continue
        row, baseline_row = first_rows[method], first_rows[baseline_method]
        seeds = row.seeds_by_gallery_size[gallery_size]
        baseline_seeds = baseline_row.seeds_by_gallery_size[gallery_size]
        query_count = len(seeds[0].query_scores)
        if query_count != len(baseline_seeds[0].query_scores):  # of different datasets
            continue
        gain, margin = compute_gain_interval(seeds, baseline_seeds)
        difference = f"{metric} of {row.label} minus {baseline_row.label}: {gain:+.1f}"
        if margin is None:
            yield f"{difference}, with no verdict: the variance over seeds is unmeasured."
            continue
        verdict = "a gain" if gain > 0 else "a loss"
        if abs(gain) <= margin:
            verdict = "no clear change"
        yield (
            f"{difference}, {verdict} (95% interval {gain - margin:+.1f} to "
            f"{gain + margin:+.1f}, over the seeds and paired over {query_count:,} queries)."
        )
