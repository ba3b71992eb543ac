"""The `search` and `evaluate-retrieval` commands."""

from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

import workbench as wb
from workbench.app.commands.options import (
    DATA_HELP,
    Allow,
    Device,
    Images,
    Json,
    SettingOverrides,
    Split,
    Task,
    load_optional_dataset,
    parse_settings,
    print_result,
)
from workbench.common.errors import WorkbenchError, format_list
from workbench.views.tables.renderers import render_text_table

if TYPE_CHECKING:
    from workbench.retrieval.search_results import SearchResult

LEGEND = (
    "* the query's triplet   ~ its two objects, with another best predicate\n"
    "A number is the model's score of the query's predicate."
)
MAX_ITEMS_PER_HIT = 3  # objects, and edges

ComparedEffect = Annotated[
    str | None, Option(help="The effect to compare with the baseline. By default tde.")
]
RunData = Annotated[str | None, Option(help=f"{DATA_HELP} By default, the run's.")]

commands = Typer()


@commands.command("search")
def run_search_command(
    run: Annotated[Path, Argument(help="A run, or a retrieval model.")],
    query: Annotated[str, Argument(help='Such as "a man riding a horse".')],
    top: Annotated[int, Option(min=1, help="The number of images to list.")] = 5,
    effect: ComparedEffect = None,
    task: Task = None,
    data: RunData = None,
    captions: Annotated[
        list[Path] | None, Option(help="COCO caption files, if they are outside the dataset.")
    ] = None,
    images: Images = None,
    allow: Allow = None,
    device: Device = None,
    setting_overrides: SettingOverrides = None,
    as_json: Json = False,
) -> None:
    """Find test images by a sentence. The first search trains a run's retrieval models."""
    from workbench.retrieval.parser import parse_caption
    from workbench.retrieval.settings import RetrievalSettings
    from workbench.retrieval.storage import FILE_SUFFIX

    if images and not data:
        raise WorkbenchError("--images requires --data.")
    query_graph = parse_caption(query)
    settings = parse_settings(setting_overrides)
    RetrievalSettings.create(**settings)  # report an invalid setting before the data is loaded
    if run.suffix == FILE_SUFFIX:
        if effect or task or captions or setting_overrides:
            raise WorkbenchError(
                f"{run} is trained already. --effect, --task, --captions and --set require a run "
                "directory."
            )
        retrievers = [wb.Retriever(run, device=device)]
    else:
        from workbench.retrieval.image_graphs import list_search_decisions
        from workbench.retrieval.train import train_retrievers

        dataset = load_optional_dataset(data, images)
        relation_run = wb.Run(run, dataset, allow=allow, task=task, device=device)
        decisions = list_search_decisions(relation_run, effect)
        retrievers = train_retrievers(relation_run, decisions, captions or None, **settings)

    results = [retriever.search(query, top) for retriever in retrievers]
    about = retrievers[0].metadata.about
    gallery_description = (
        f"{len(retrievers[0].gallery):,} test images of {about['dataset']}, by their "
        f"{about['protocol']} graphs"
    )
    warnings: list[str] = []
    for retriever in retrievers:
        warnings += retriever.metadata.about.get("warnings", ())
    warnings = list(dict.fromkeys(warnings))
    record = {
        "query": {"entities": query_graph.entities, "triplets": query_graph.triplets},
        "searched": gallery_description,
        "answers": [result.to_dict() for result in results],
        "warnings": warnings,
    }
    lines = [_format_results(results, gallery_description)]
    lines += [f"Warning: {warning}" for warning in warnings]
    print_result(record, "\n".join(lines), as_json)


@commands.command("evaluate-retrieval")
def run_evaluate_retrieval_command(
    runs: Annotated[
        list[Path], Argument(metavar="RUN...", help="Runs. Seeds of one model are averaged.")
    ],
    effect: ComparedEffect = None,
    split: Split = "test",
    task: Task = None,
    data: RunData = None,
    images: Images = None,
    allow: Allow = None,
    device: Device = None,
    setting_overrides: SettingOverrides = None,
    as_json: Json = False,
) -> None:
    """Measure how well a run's graphs retrieve images by triplets. It needs no captions."""
    from workbench.retrieval.image_graphs import CONTROLS, list_search_decisions
    from workbench.retrieval.triplets import evaluate_triplet_retrieval
    from workbench.views.retrieval import build_triplet_table

    if images and not data:
        raise WorkbenchError("--images requires --data.")
    settings = parse_settings(setting_overrides)
    dataset = load_optional_dataset(data, images)
    results = []
    for path in runs:
        run = wb.Run(path, dataset, allow=allow, task=task, device=device)
        sources = [*list_search_decisions(run, effect), *CONTROLS]
        results += evaluate_triplet_retrieval(run, sources, split=split, **settings)
    table = build_triplet_table(results)
    record = {"results": [scores.about | scores.metrics for scores in results]}
    text = "\n".join([render_text_table(table.list_rows(), 2), "", *table.notes])
    print_result(record, text, as_json)


def _format_results(results: Sequence["SearchResult"], gallery_description: str) -> str:
    """Format the parsed query, and the hits of each retriever in a column."""
    first = results[0]
    if not first.hits:
        return first.note
    relations = "; ".join(" -> ".join(triplet) for triplet in first.query.triplets)
    lines = [f"Objects: {format_list(first.query.entities)}", f"Relations: {relations or 'none'}"]
    if first.note:
        lines.append(first.note)
    lines += [f"Searched {gallery_description}.", ""]
    columns = [_format_column(result) for result in results]
    rows = [
        row for blocks in zip(*columns, strict=True) for row in zip_longest(*blocks, fillvalue="")
    ]
    return "\n".join([*lines, render_text_table(rows, len(columns)), "", LEGEND])


def _format_column(result: "SearchResult") -> list[list[str]]:
    """Return blocks of lines: the heading, followed by one block for each hit."""
    from workbench.retrieval.search_results import NO_MATCH, PAIR_MATCH, TRIPLET_MATCH

    markers = {TRIPLET_MATCH: "*", PAIR_MATCH: "~", NO_MATCH: " "}
    blocks = [[result.method]]
    for rank, hit in enumerate(result.hits, start=1):
        object_names = format_list(dict.fromkeys(hit.objects.values()), MAX_ITEMS_PER_HIT)
        heading = f"{rank}. {hit.id} ({object_names or 'none of these objects'})"
        edges = [f"  {markers[match]} {text}" for text, match in hit.describe_edges()]
        blocks.append([heading, *edges[:MAX_ITEMS_PER_HIT]])
    return blocks
