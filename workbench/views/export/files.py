"""`ExportedFigure`: a matplotlib figure as the content of SVG, PDF and raster files."""

import io
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from workbench.views.export.fonts import (
    assign_fonts,
    check_characters,
    embed_svg_fonts,
    suppress_font_warnings,
)
from workbench.views.markup import encode_data_uri

RC_PARAMS: Any = {
    "text.parse_math": False,  # a name with dollar signs is not TeX
    "text.usetex": False,
    "svg.fonttype": "none",  # write text elements, not glyph paths
    "svg.hashsalt": "workbench",  # the same figure gives the same file
    "svg.image_inline": True,
    "pdf.fonttype": 42,  # TrueType; many publishers reject the default, Type 3
    "pdf.use14corefonts": False,
    "savefig.bbox": None,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titley": 1,  # automatic positioning would measure every tick on each draw
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
# Without dates, the same figure gives the same file. `is_legacy_output` recognizes the creator.
METADATA: dict[str, Any] = {
    "svg": {"Date": None, "Creator": "SGG Workbench"},
    "pdf": {"CreationDate": None},
}
SCREEN_DPI = 110


class ExportedFigure:
    """A matplotlib figure with a fixed layout, which caches its rendered files."""

    def __init__(self, figure: Figure) -> None:
        self.figure = figure
        self.missing_characters = assign_fonts(figure)
        # With a layout engine attached, each file would repeat the layout and draw twice.
        if layout_engine := figure.get_layout_engine():
            with suppress_font_warnings():
                layout_engine.execute(figure)
            figure.set_layout_engine("none")
        self._contents: dict[tuple[str, int], bytes] = {}

    def render_file(self, file_format: str, dpi: int = SCREEN_DPI) -> bytes:
        """Render the figure as "svg", "pdf", "png" or "jpeg". `dpi` applies to raster content."""
        check_characters(self.missing_characters, file_format)
        if (file_format, dpi) not in self._contents:
            buffer = io.BytesIO()
            metadata = METADATA.get(file_format)
            with rc_context(RC_PARAMS), suppress_font_warnings():
                self.figure.savefig(buffer, format=file_format, dpi=dpi, metadata=metadata)
            content = buffer.getvalue()
            if file_format == "svg":
                content = embed_svg_fonts(content, self.figure)
            self._contents[file_format, dpi] = content
        return self._contents[file_format, dpi]

    @property
    def data_uri(self) -> str:
        """A PNG for a notebook; or an SVG if glyphs are missing, which the browser may have."""
        if self.missing_characters:
            return encode_data_uri(self.render_file("svg"), "svg+xml")
        return encode_data_uri(self.render_file("png"), "png")
