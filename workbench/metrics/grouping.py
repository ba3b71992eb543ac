"""Like-for-like comparison: which scores are seeds of one method, and their zero-shot set."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.common.errors import format_list
from workbench.common.fingerprints import compute_fingerprint
from workbench.metrics.scores import Scores

# The task, model and method of a row already state these settings.
LABELLED_SETTINGS = (
    "task",
    "model",
    "fusion",
    "loss",
    "resample",
    "x_only",
    "own",
    "transforms",
    "auxiliary_losses",
    "pair_sampler",
    "image_sampler",
)
MAX_LABEL_SETTINGS = 4


def align_zero_shot(results: Iterable[Scores]) -> list[Scores]:
    """Restrict zero-shot recall to the triplets that are zero-shot for every model.

    Args:
        results: Evaluations. Those with the same ground truth get one zero-shot set.

    Returns:
        The evaluations in the same order. The arguments are not modified.
    """
    results = list(results)
    masks: dict[str, Any] = {}
    for scores in results:
        key = scores.target_fingerprint
        masks[key] = masks.get(key, True) & scores.relations["zero_shot"]
    aligned = []
    for scores in results:
        mask = masks[scores.target_fingerprint]
        if np.array_equal(mask, scores.relations["zero_shot"]):
            aligned.append(scores)
        else:
            aligned.append(replace(scores, relations=scores.relations | {"zero_shot": mask}))
    return aligned


def align_zero_shot_rows[Key](rows: Mapping[Key, Sequence[Scores]]) -> dict[Key, list[Scores]]:
    """Apply `align_zero_shot` to the seeds of all rows together."""
    aligned = iter(align_zero_shot(scores for seeds in rows.values() for scores in seeds))
    return {key: [next(aligned) for _ in seeds] for key, seeds in rows.items()}


def describe_zero_shot(results: Collection[Scores]) -> str:
    """State the zero-shot set of the output of `align_zero_shot`, as a sentence for a caption."""
    counts = {scores.target_fingerprint: f"{scores.zero_shot_count:,}" for scores in results}
    definitions = {
        "are in the given zero-shot list"
        if scores.has_zero_shot_list
        else "no compared model was trained on"
        for scores in results
    }
    return (
        f"Zero-shot recall is over the {' or '.join(dict.fromkeys(counts.values()))} true "
        f"relations whose triplets {' and '.join(sorted(definitions))}."
    )


def get_model_key(scores: Scores) -> tuple[Any, ...]:
    """Identify the trained model behind `scores`, whatever the decision."""
    return scores.provenance.model_id, scores.about.get("model"), scores.about.get("seed")


def _drop_repeated_runs(results: Iterable[Scores]) -> list[Scores]:
    """Keep the first of evaluations with the same seed and ranks, such as a run and its copy."""
    unique: dict[tuple[Any, str], Scores] = {}
    for scores in results:
        key = scores.about.get("seed"), compute_fingerprint(scores.relations["R"])
        first = unique.setdefault(key, scores)
        if warnings := [warning for warning in scores.warnings if warning not in first.warnings]:
            unique[key] = replace(first, warnings=[*first.warnings, *warnings])
    return list(unique.values())


def group_seeds(results: Sequence[Scores], are_declared_seeds: bool) -> dict[str, list[Scores]]:
    """Partition the candidates for one table row into groups that differ only in their seed.

    Args:
        results: Evaluations that would otherwise be averaged.
        are_declared_seeds: Whether the caller listed them as the seeds of one method. Only then
            are evaluations without a recorded seed, such as predictions files, averaged.

    Returns:
        The groups, by the suffix that distinguishes each one's row: "" for a single group, the
        settings that differ, as in " (epochs=6)", or " (2)" for another result of the same seed.
    """
    is_tuned = all(scores.provenance.is_tuned for scores in results)
    configurations = [_get_configuration(scores, is_tuned) for scores in results]
    groups: dict[str, list[Scores]] = {}
    for label, members in group_by_configuration(results, configurations):
        for seeds in _split_equal_seeds(_drop_repeated_runs(members), are_declared_seeds):
            suffix = label
            number = 1
            while suffix in groups:
                number += 1
                suffix = f"{label} ({number})"
            groups[suffix] = seeds
    return groups


def group_by_configuration[Result](
    results: Sequence[Result], configurations: Sequence[Mapping[str, Any]]
) -> list[tuple[str, list[Result]]]:
    """Partition `results` into groups with equal `configurations`, in order of first occurrence.

    Returns:
        Each group's label and members. A label lists the first few settings that differ between
        groups, as in " (epochs=6)", and is "" for a single group.
    """
    differing_names = _find_differing_names(configurations)
    groups: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    for result, configuration in zip(results, configurations, strict=True):
        names = (name for name in differing_names if name in configuration)
        differences = tuple(f"{name}={_format_value(configuration[name])}" for name in names)
        groups[differences].append(result)
    return [
        (f" ({format_list(differences, MAX_LABEL_SETTINGS)})" if differences else "", members)
        for differences, members in groups.items()
    ]


def _split_equal_seeds(results: Iterable[Scores], are_declared_seeds: bool) -> list[list[Scores]]:
    """Separate different results of one seed, which must differ in an unrecorded setting."""
    groups: dict[int, list[Scores]] = defaultdict(list)
    counts: dict[Any, int] = defaultdict(int)
    for scores in results:
        seed = scores.about.get("seed")
        groups[counts[seed]].append(scores)
        counts[seed] += seed is not None or not are_declared_seeds
    return list(groups.values())


def _get_configuration(scores: Scores, is_tuned: bool) -> dict[str, Any]:
    provenance = scores.provenance
    # Without a recorded decision, the method's name is all that is known of it.
    decision = provenance.decision or {"method": scores.about.get("method")}
    configuration = provenance.settings | ({} if is_tuned else decision)
    if not provenance.settings and "seed" in scores.about:
        configuration["model"] = scores.about.get("model")
    return configuration | {"annotations": scores.target_fingerprint}


def _find_differing_names(configurations: Sequence[Mapping[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for configuration in configurations for name in configuration)
    first, *others = configurations
    return [name for name in names if any(other.get(name) != first.get(name) for other in others)]


def _format_value(value: Any) -> str:
    if isinstance(value, list) and value and not isinstance(value[0], list | dict):
        return ",".join(map(str, value))
    if isinstance(value, list | tuple | dict):  # registered code, or another nested value
        return compute_fingerprint(value)[:8] if value else "none"
    return "none" if value is None else str(value)


def describe_differences(rows: Mapping[str, Sequence[Scores]]) -> list[str]:
    """List the settings that differ between rows and that no row's name states.

    Args:
        rows: The seeds of each row, by the row's name.

    Returns:
        One sentence for a caption, or none.
    """
    settings = {name: seeds[0].provenance.settings for name, seeds in rows.items()}
    settings = {name: values for name, values in settings.items() if values}
    if not settings:
        return []
    differences = []
    for setting in _find_differing_names(list(settings.values())):
        if setting in LABELLED_SETTINGS or all(f"{setting}=" in name for name in settings):
            continue
        names_by_value = defaultdict(list)
        for name, values in settings.items():
            is_default = "." in setting and setting not in values  # an unset hyper-parameter
            names_by_value["default" if is_default else _format_value(values.get(setting))].append(
                name
            )
        values_text = "; ".join(
            f"{value} in “{names[0]}”" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
            for value, names in names_by_value.items()
        )
        differences.append(f"{setting} ({values_text})")
    text = f"Settings that differ between rows: {format_list(differences, MAX_LABEL_SETTINGS)}."
    return [text] if differences else []


def collect_warnings(rows: Mapping[str, Sequence[Scores]]) -> list[str]:
    """List each distinct warning once, with the names of its rows unless it applies to all.

    Args:
        rows: The seeds of each row, by the row's name.
    """
    names_by_warning: dict[str, dict[str, None]] = defaultdict(dict)
    for name, seeds in rows.items():
        for scores in seeds:
            for warning in scores.warnings:
                names_by_warning[warning][name] = None
    return [
        f"Warning: {warning}"
        if len(names) == len(rows)
        else f"Warning for {format_list(f'“{name}”' for name in names)}: {warning}"
        for warning, names in names_by_warning.items()
    ]
