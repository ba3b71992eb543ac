"""The arrangement of panels on one matplotlib figure. One screen pixel is exported as one point."""

from collections.abc import Sequence

from matplotlib import rc_context
from matplotlib.figure import Figure

from workbench.common.errors import WorkbenchError
from workbench.views.export.files import RC_PARAMS, ExportedFigure
from workbench.views.export.panels import Panel, TablePanel
from workbench.views.export.plotly_figures import PlotlyPainter
from workbench.views.export.text_tables import TablePainter

POINTS_PER_INCH = 72
MAX_RASTER_PIXELS = 200_000_000


@rc_context(RC_PARAMS)
def render_page(rows: Sequence[Sequence[Panel]], file_format: str, dpi: int) -> bytes:
    """Render rows of panels on a white background, as `Exportable.render_file` describes."""
    painter_rows = [
        [
            TablePainter(panel) if isinstance(panel, TablePanel) else PlotlyPainter(panel)
            for panel in row
        ]
        for row in rows
        if row
    ]
    if not painter_rows:
        raise WorkbenchError("This view has no figure or table to save.")
    row_widths = [sum(painter.width for painter in row) for row in painter_rows]
    row_heights = [max(painter.height for painter in row) for row in painter_rows]
    width, height = max(row_widths), sum(row_heights)
    pixel_count = width * height * (dpi / POINTS_PER_INCH) ** 2
    if file_format not in ("svg", "pdf") and pixel_count > MAX_RASTER_PIXELS:
        raise WorkbenchError(
            f"As {file_format.upper()}, the figure would have {pixel_count:,.0f} pixels, and the "
            f"limit is {MAX_RASTER_PIXELS:,}. Save it as PDF or SVG."
        )
    figure = Figure((width / POINTS_PER_INCH, height / POINTS_PER_INCH), facecolor="white")
    top = 1.0
    for row, row_height in zip(painter_rows, row_heights, strict=True):
        left = 0.0
        for painter in row:
            relative_width, relative_height = painter.width / width, painter.height / height
            painter.draw(figure, (left, top - relative_height, relative_width, relative_height))
            left += relative_width
        top -= row_height / height
    exported_figure = ExportedFigure(figure)
    for row in painter_rows:
        for painter in row:
            if isinstance(painter, PlotlyPainter):
                painter.fit_margins(figure)  # after `ExportedFigure` has assigned the fonts
    return exported_figure.render_file(file_format, dpi)
