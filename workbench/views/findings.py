"""Sentences for notebooks, each computed from the scores or the run that it describes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from workbench.metrics.base import TOP_K
from workbench.metrics.leaders import compute_difference, list_method_values
from workbench.metrics.results import build_long_table
from workbench.metrics.score_tables import build_recall_table
from workbench.metrics.scores import Scores
from workbench.views.markup import Html, escape_text, join_html
from workbench.views.report_summary import GROUP_COLUMNS, format_difference
from workbench.views.tables.published_results import format_model_name

if TYPE_CHECKING:
    from workbench.runs.run import Run

HEAD_PREDICATE_COUNT = 3


def _render_sentences(*sentences: str) -> Html:
    text = " ".join(sentences)
    return Html(f'<p class="finding">{escape_text(text)}</p>' if text else "")


def describe_applicability(
    run: "Run", *, effects: bool = False, losses: bool = False, detector: bool = False
) -> Html:
    """State which of a notebook's topics do not apply to `run`, and what its baseline is.

    Args:
        run: The study's first run.
        effects: Whether the notebook covers the causal graph or its effects.
        losses: Whether it compares losses.
        detector: Whether it trains on a detector's boxes.
    """
    name = format_model_name(run.model_name)
    sentences = []
    if effects and not run.model.fusion:
        sentences.append(
            f"{name} has no causal graph, so the part on the three branches and their effects, "
            "such as TDE, does not apply. The tables and charts leave the effects out."
        )
    if losses and run.settings.model == "freq":
        sentences.append(
            f"{name} is counted and not trained, so the part on training and its losses does not "
            "apply. Where the text names a trained model, the output shows the counted one."
        )
    if detector and not run.settings.detector:
        sentences.append(f"{name} finds its own boxes, so the part on the detector does not apply.")
    if label := run.settings.training_label:
        sentences.append(
            f"These settings train with {label}, so the comparison with undebiased training does "
            f"not apply: {label} is the reference of every table and chart."
        )
    return Html(f"<aside>{_render_sentences(*sentences)}</aside>" if sentences else "")


def describe_differences(
    results: Sequence[Scores],
    compared: Mapping[str, Scores],
    metrics: Sequence[str] = ("mR@100", "R@100"),
) -> Html:
    """State how each later one of `compared` differs from the first, over the seeds in `results`.

    Args:
        results: The scores of every seed.
        compared: One seed of each method, by its name in the text, as `by_method` returns.
        metrics: The metrics to state.
    """
    # Scores on other images, or of another task, are not further seeds.
    reference = next(iter(compared.values())).about
    rows = build_long_table(
        x for x in results if all(x.about.get(key) == reference.get(key) for key in GROUP_COLUMNS)
    )
    keys = {name: (x.about["model"], x.about["method"]) for name, x in compared.items()}
    (reference_name, reference_key), *others = keys.items()
    paragraphs = []
    for name, key in others:
        parts = []
        for metric in metrics:
            values = {(x.model, x.method): x for x in list_method_values(rows, metric)}
            if key != reference_key and {key, reference_key} <= values.keys():
                difference = compute_difference(values[key], values[reference_key])
                parts.append(f"{metric} {format_difference(difference)}")
        if parts:
            paragraphs.append(
                _render_sentences(f"{name} against {reference_name}: {'; '.join(parts)}.")
            )
    return join_html(*paragraphs)


def describe_bias(scores: Scores) -> Html:
    """Compare the recall of the most frequent predicates with that of the others."""
    recalls = scores.per_predicate()["recall"]
    head, tail = recalls.iloc[:HEAD_PREDICATE_COUNT], recalls.iloc[HEAD_PREDICATE_COUNT:]
    sentences = [f"Recall is 0 for {(recalls == 0).sum()} of {len(recalls)} predicates."]
    if len(tail):
        sentences.insert(
            0,
            f"The {len(head)} most frequent predicates have a mean R@{TOP_K} of {head.mean():.1f}, "
            f"and the other {len(tail)} of {tail.mean():.1f}.",
        )
    return _render_sentences(*sentences)


def describe_recall_changes(compared: Mapping[str, Scores]) -> Html:
    """Count the predicates whose recall each later one of `compared` raises and lowers."""
    recalls = build_recall_table(compared)
    reference_name, *names = compared
    sentences = []
    for name in names:
        changes = recalls[name] - recalls[reference_name]
        head_names = changes.index[:HEAD_PREDICATE_COUNT]
        head_changes = ", ".join(f"“{key}” {changes[key]:+.1f}" for key in head_names)
        sentences.append(
            f"{name} raises R@{TOP_K} for {(changes > 0).sum()} of {len(changes)} predicates and "
            f"lowers it for {(changes < 0).sum()}. On the most frequent ones: {head_changes}."
        )
    return _render_sentences(*sentences)


def describe_thresholds(results: Mapping[float | None, Scores]) -> Html:
    """Compare the NRF threshold that has the best F1 with no filter, whose key is None."""

    def format_metrics(scores: Scores) -> str:
        return ", ".join(f"{name} {scores[name]:.1f}" for name in ("F1", "precision", "R@100"))

    unfiltered = results[None]
    threshold, best = max(results.items(), key=lambda item: item[1]["F1"])
    if best["F1"] <= unfiltered["F1"]:
        return _render_sentences(
            f"No threshold improves on no filter: {format_metrics(unfiltered)}."
        )
    return _render_sentences(
        f"Of these thresholds, θ = {threshold:g} has the best F1: {format_metrics(best)}.",
        f"Without the filter: {format_metrics(unfiltered)}.",
    )
