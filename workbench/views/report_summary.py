"""The summary that opens a report, computed from the rows of its results.csv."""

import pandas as pd

from workbench.metrics.directions import get_metric_sign
from workbench.metrics.leaders import (
    Difference,
    MethodValues,
    Standings,
    compute_difference,
    compute_standings,
)
from workbench.metrics.results import PROTOCOL_METRICS
from workbench.retrieval.image_graphs import GROUND_TRUTH
from workbench.views import markup
from workbench.views.markup import Html
from workbench.views.tables.published_results import TASK_NAMES, format_model_name
from workbench.views.tables.renderers import render_html_table
from workbench.views.tables.table import format_seed_mean

GROUP_COLUMNS = ["dataset", "task", "split", "protocol", "images"]  # equal in comparable rows
SUMMARY_METRICS = ("F@100", "mR@100", "R@100", "zR@100", "mPCR", "precision", "F1", "eCE")
RETRIEVAL_TASK = "s2gr"
RETRIEVAL_METRICS = ("retrieval_mAP", "R@20", "R@100", "Med")
SENTENCE_COUNT = 3  # the first metrics of the first group also get a sentence
MAX_NAMED_WINNERS = 3
VERDICTS = {
    True: "beyond the variation between seeds",
    False: "not clearly beyond the variation between seeds",
    None: "untested, with one seed",
}
SHORT_VERDICTS = {True: "yes", False: "not clearly", None: "untested"}
METHOD_NOTE = (
    "Values are means over seeds, ± their standard deviation, and differences are absolute. A "
    "difference is beyond the variation between seeds if Welch's 95% interval over the seeds, in "
    "brackets, excludes 0. It needs two seeds on each side, and is wide with few. That test "
    "covers neither the sampling of the test images nor the selection of the best of several "
    "methods. results.csv has each seed's values."
)


def _format_interval(difference: Difference) -> str:
    value, margin = difference
    interval = "" if margin is None else f" [{value - margin:+.1f}, {value + margin:+.1f}]"
    return f"{value:+.1f}{interval}"


def format_difference(difference: Difference) -> str:
    """Format a difference with its verdict, and with its interval if it has one."""
    return f"{_format_interval(difference)}, {VERDICTS[difference.is_beyond_seeds]}"


def render_summary(rows: pd.DataFrame) -> Html:
    """Render the best method of each metric, its lead, and whether the seeds can explain that.

    Args:
        rows: The rows of results.csv. Only rows of the same images and protocol are compared.

    Returns:
        The summary without a heading, or "" if no two methods have a metric in common.
    """
    values = pd.to_numeric(rows["value"], errors="coerce")
    rows = rows.assign(value=values)[values.notna() & (rows["method"] != GROUND_TRUTH)]
    parts: list[Html] = []
    for labels, group in rows.groupby(GROUP_COLUMNS, sort=False):
        dataset, task, split, protocol, image_count = map(str, labels)
        metrics = PROTOCOL_METRICS.get(protocol.partition(" ")[0], SUMMARY_METRICS)
        standings_by_metric = {
            metric: standings
            for metric in (RETRIEVAL_METRICS if task == RETRIEVAL_TASK else metrics)
            if (standings := compute_standings(group, metric))
        }
        if not standings_by_metric:
            continue
        main_model = str(group.groupby("model", sort=False)["method"].nunique().idxmax())
        if task == RETRIEVAL_TASK:
            setting = f"Retrieval with {TASK_NAMES.get(protocol, protocol)} graphs"
        else:
            setting = f"{TASK_NAMES.get(task, task)} under the {protocol} protocol"
        heading = f"{setting}, on {image_count} {split} images of {dataset}"
        is_first_group = not parts
        parts.append(Html(f"<h3>{markup.escape_text(heading)}</h3>"))
        model_name = markup.escape_text(format_model_name(main_model))
        parts.append(Html(f"<p>A method is used with {model_name} unless a model is named.</p>"))
        if is_first_group:
            items = [
                f"<li>{_render_sentence(metric, standings, main_model)}</li>"
                for metric, standings in list(standings_by_metric.items())[:SENTENCE_COUNT]
            ]
            parts.append(Html(f"<ul>{''.join(items)}</ul>"))
        parts.append(_render_table(standings_by_metric, main_model))
    return markup.join_html(*parts, markup.render_note(METHOD_NOTE)) if parts else Html()


def _format_names(methods: list[MethodValues], main_model: str) -> str:
    names = [
        x.method if x.model == main_model else f"{format_model_name(x.model)} {x.method}"
        for x in methods
    ]
    omitted_count = len(names) - MAX_NAMED_WINNERS
    text = " = ".join(names[:MAX_NAMED_WINNERS])
    return f"{text} = {omitted_count} more" if omitted_count > 0 else text


def _render_sentence(metric: str, standings: Standings, main_model: str) -> Html:
    winner = standings.winners[0]
    value = format_seed_mean(winner.values.tolist())
    if not standings.runner_up:
        return markup.join_html(markup.render_bold(f"{metric}: "), f"every method has {value}.")
    name = _format_names(standings.winners, main_model)
    runner_up = _format_names([standings.runner_up], main_model)
    lead = format_difference(compute_difference(winner, standings.runner_up))
    text = f" is best, at {value}. Against the next best ({runner_up}): {lead}."
    if standings.baseline and standings.baseline is not standings.runner_up:
        gain = format_difference(compute_difference(winner, standings.baseline))
        text += f" Against its baseline: {gain}."
    return markup.join_html(markup.render_bold(f"{metric}: {name}"), text)


def _render_table(standings_by_metric: dict[str, Standings], main_model: str) -> Html:
    rows = []
    for metric, (winners, runner_up, baseline) in standings_by_metric.items():
        row = [
            metric + (" (lower is better)" if get_metric_sign(metric) < 0 else ""),
            _format_names(winners, main_model) if runner_up else "all are equal",
            markup.render_nowrap(format_seed_mean(winners[0].values.tolist())),
            _format_names([runner_up], main_model) if runner_up else "-",
        ]
        for other in runner_up, baseline:
            if other:
                difference = compute_difference(winners[0], other)
                interval = markup.render_nowrap(_format_interval(difference))
                row += [interval, SHORT_VERDICTS[difference.is_beyond_seeds]]
            else:
                row += ["-", "-"]
        rows.append(row)
    verdict_title = "Beyond the seeds' variation"
    header = ["Metric", "Best", "Value", "Next best", "Difference", verdict_title]
    header += ["Difference from its baseline", verdict_title]
    return Html(f'<div class="output">{render_html_table(header, rows)}</div>')
