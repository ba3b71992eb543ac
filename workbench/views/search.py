"""Image search by sentence: the parsed query, and each retriever's top images side by side."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from typing import TYPE_CHECKING

from workbench.common.errors import WorkbenchError, format_list
from workbench.retrieval.retriever import Retriever
from workbench.retrieval.search_results import (
    NO_MATCH,
    PAIR_MATCH,
    TRIPLET_MATCH,
    SearchHit,
    SearchResult,
)
from workbench.retrieval.text_graph import TextGraph
from workbench.views import colors
from workbench.views.base import StaticPart, View, is_live
from workbench.views.drawing.image_overlay import ImageBackground, get_box_outline
from workbench.views.drawing.shapes import Drawing, Label, Stroke
from workbench.views.export.panels import Panel, TablePanel
from workbench.views.markup import (
    Html,
    encode_data_uri,
    join_html,
    render_badge,
    render_bold,
    render_note,
    render_nowrap,
    render_paragraph,
)

if TYPE_CHECKING:
    from workbench.views.widgets.search_box import SearchBox

# The prefix and fill of a relation's badge. The prefix makes it readable without color.
MATCH_STYLES = {
    TRIPLET_MATCH: ("✓ ", colors.LIGHT_GREEN),
    PAIR_MATCH: ("≈ ", "#FBE3B0"),
    NO_MATCH: ("", colors.LIGHT_GRAY),
}
MAX_LISTED_RELATIONS = 6
THUMBNAIL_WIDTH = 170  # in CSS pixels
THUMBNAIL_HEIGHT = 128
THUMBNAIL_DPI = 144  # two image pixels per CSS pixel
# The layout of a saved figure, in points.
HITS_PER_ROW = 5
CELL_WIDTH = THUMBNAIL_WIDTH + 10
LINE_HEIGHT = 17
MAX_SAVED_RELATIONS = 3
MAX_LINE_LENGTH = 32  # in characters
LEGEND = {
    TRIPLET_MATCH: "the query's triplet",
    PAIR_MATCH: "its two objects, with another best predicate",
}


@dataclass(frozen=True)
class SearchResultsView(View):
    """The `top` images that each retriever finds for `query`. `save` writes them as a figure."""

    retrievers: Sequence[Retriever]
    query: str
    top: int = 5

    @cached_property
    def results(self) -> list[SearchResult]:
        """The result of each retriever."""
        return [retriever.search(self.query, self.top) for retriever in self.retrievers]

    def build_panels(self) -> list[list[Panel]]:
        """Return the query, and for each retriever its images above their best relations."""
        first = self.results[0]
        if not first.hits:
            raise WorkbenchError(f"There is no result to save for {self.query!r}. {first.note}")
        legend = "   ".join(MATCH_STYLES[match][0] + text for match, text in LEGEND.items())
        notes = [first.note, f"{legend}. {self._describe_scores()}"]
        rows: list[list[Panel]] = [[TablePanel(title=f"Query: {self.query}", notes=notes)]]
        for result in self.results:
            rows.append([TablePanel(title=result.method)])
            for ranked_hits in batched(enumerate(result.hits, start=1), HITS_PER_ROW):
                rows.append([_build_thumbnail_panel(hit) for _, hit in ranked_hits])
                rows.append([_build_caption_panel(rank, hit) for rank, hit in ranked_hits])
        return rows

    def _describe_scores(self) -> str:
        retriever = self.retrievers[0]
        about = retriever.metadata.about
        return (
            "A number is the model's score of the query's predicate. Searched "
            f"{len(retriever.gallery):,} images of {about['dataset']} by their "
            f"{about['protocol']} graphs alone."
        )

    def render_static(self) -> list[StaticPart]:
        """Return the query and its results."""
        heading = render_paragraph(render_bold("Query: "), self.query)
        return [join_html(heading, self.render_html())]

    def render_html(self) -> Html:
        """Render the parsed query and a column of hits per retriever."""
        results = self.results
        parts = [_render_query_graph(results[0].query), render_paragraph(results[0].note)]
        if results[0].hits:
            badges = [join_html(_render_relation(text, key), " ") for key, text in LEGEND.items()]
            legend = render_note(*badges, self._describe_scores())
            parts += [_render_columns(results), legend]
        return join_html(*parts)


def search(
    retrievers: Retriever | Sequence[Retriever],
    query: str = "",
    top: int = 5,
    live: bool | None = None,
) -> "SearchBox[SearchResultsView] | SearchResultsView":
    """Search the test images by sentence.

    Args:
        retrievers: One retriever, or several to show side by side.
        query: The initial sentence.
        top: The number of images per retriever.
        live: True for a search box and False for the static results of `query`. None gives the
            search box except in a batch job, such as under papermill.
    """
    if isinstance(retrievers, Retriever):
        retrievers = [retrievers]
    if not retrievers:
        raise WorkbenchError("retrievers is empty. A search needs at least one retriever.")
    view = SearchResultsView(retrievers, query, top)
    if not is_live(live):
        return view
    from workbench.views.widgets.search_box import SearchBox

    return SearchBox(lambda text: replace(view, query=text), SearchResultsView.render_html, query)


def _render_query_graph(graph: TextGraph) -> Html:
    def render_entity(name: str) -> Html:
        return render_badge(name, colors.LIGHT_BLUE)

    related_indices = {index for relation in graph.relations for index in relation[:2]}
    parts = [
        join_html(render_entity(subject), f" — {predicate} → ", render_entity(object_))
        for subject, predicate, object_ in graph.triplets
    ]
    for index, name in enumerate(graph.entities):
        if index not in related_indices:
            parts.append(render_entity(name))
    if not parts:
        return Html()
    spaced_parts = [join_html(render_nowrap(part), " \N{EM SPACE}") for part in parts]
    return render_paragraph(render_bold("Parsed: "), *spaced_parts)


def _render_relation(text: str, match: str) -> Html:
    prefix, fill = MATCH_STYLES[match]
    return render_badge(prefix + text, fill)


def _render_columns(results: Sequence[SearchResult]) -> Html:
    cells = [render_paragraph(render_bold(result.method)) for result in results]
    hits_by_rank = zip(*(result.hits for result in results), strict=False)
    for rank, hits in enumerate(hits_by_rank, start=1):
        cells += [_render_hit(rank, hit) for hit in hits]
    columns = f"grid-template-columns:repeat({len(results)},minmax(0,1fr))"
    return Html(f'<div style="display:grid;{columns};gap:6px 16px">{join_html(*cells)}</div>')


def _render_hit(rank: int, hit: SearchHit) -> Html:
    relations = hit.describe_edges()
    badges = [
        join_html(_render_relation(text, match), " ")
        for text, match in relations[:MAX_LISTED_RELATIONS]
    ]
    omitted_count = len(relations) - len(badges)
    if relations:
        relation_list = render_paragraph(
            *badges, f"and {omitted_count} more" if omitted_count else ""
        )
    else:
        relation_list = render_note("Its graph has no relation.")
    classes = format_list(dict.fromkeys(hit.objects.values())) or "none of the query's objects"
    description = join_html(
        render_paragraph(render_bold(f"{rank}. {hit.id}"), f" has {classes}"),
        relation_list,
        *(render_note(f"“{caption}”") for caption in hit.captions[:1]),
    )
    style = f"display:flex;gap:8px;padding-top:6px;border-top:1px solid {colors.GRID}"
    return Html(
        f'<div class="wb-hit" style="{style}">{_render_thumbnail(hit)}'
        f'<div style="min-width:0;overflow-wrap:anywhere">{description}</div></div>'
    )


def _render_thumbnail(hit: SearchHit) -> Html:
    jpeg = _build_thumbnail_drawing(hit).render_file("jpeg", THUMBNAIL_DPI)
    uri = encode_data_uri(jpeg, "jpeg")
    style = f"flex:none;width:{THUMBNAIL_WIDTH}px;height:{THUMBNAIL_HEIGHT}px;object-fit:contain"
    return Html(f'<img src="{uri}" alt="The retrieved image" style="{style}">')


def _build_thumbnail_panel(hit: SearchHit) -> Panel:
    return _build_thumbnail_drawing(hit).build_figure(
        meta={"export_width": CELL_WIDTH},
        margin={"l": 5, "r": 5, "t": 0, "b": 0},
    )


def _build_caption_panel(rank: int, hit: SearchHit) -> Panel:
    """List the id and the best relations of a hit, below its thumbnail."""
    lines: list[tuple[str, str | None]] = [(f"{rank}. {hit.id}", None)]
    for text, match in hit.describe_edges()[:MAX_SAVED_RELATIONS]:
        prefix, fill = MATCH_STYLES[match]
        lines.append((prefix + text, fill))
    drawing = Drawing(CELL_WIDTH, 0)
    for text, line_fill in lines:
        wrapped_lines = textwrap.wrap(text, MAX_LINE_LENGTH, max_lines=2, placeholder="…")
        for line in wrapped_lines:
            position = 8, drawing.height + 12
            label = Label(position, line, line_fill, size=10, is_bold=not line_fill, anchor="left")
            drawing.labels.append(label)
            drawing.height += LINE_HEIGHT
    drawing.height += LINE_HEIGHT / 2
    return drawing.build_figure()


def _build_thumbnail_drawing(hit: SearchHit) -> Drawing:
    """Draw the boxes that the query names. Without an image file, draw the other boxes too."""
    background = ImageBackground.from_image(hit.image, 2 * THUMBNAIL_WIDTH)
    drawing = background.create_drawing((THUMBNAIL_WIDTH, THUMBNAIL_HEIGHT))
    matched_boxes = {
        box for edge in hit.edges if edge.match == TRIPLET_MATCH for box in edge.box_indices
    }
    for box, corners in enumerate(hit.image.boxes):
        outline = get_box_outline(corners)
        if box in hit.objects:
            color = colors.GREEN if box in matched_boxes else colors.BLUE
            drawing.strokes.append(Stroke(outline, color, 2.5, has_arrowhead=False))
        elif not background.has_image:
            drawing.strokes.append(Stroke(outline, colors.GRAY, 0.5, has_arrowhead=False))
    return drawing
