"""`Exportable`: the one way in which a view becomes an SVG, PDF or PNG file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from workbench.common.errors import resolve_choice
from workbench.common.files import PathLike
from workbench.common.outputs import stage_output_file
from workbench.views.export.panels import Panel

FIGURE_FORMATS = ("svg", "pdf", "png")
DEFAULT_DPI = 216  # three image pixels for each screen pixel


def get_file_format(path: PathLike, file_formats: Sequence[str] = FIGURE_FORMATS) -> str:
    """Return the lowercase suffix of `path` without its dot, if it is one of `file_formats`."""
    return resolve_choice("file type", Path(path).suffix.removeprefix("."), file_formats)


class Exportable:
    """An object that saves as a figure file, without a browser. Subclasses define the panels."""

    def build_panels(self) -> Sequence[Sequence[Panel]]:
        """Return the rows of the file from top to bottom, each with its panels from the left."""
        raise NotImplementedError

    def render_file(self, file_format: str, dpi: int = DEFAULT_DPI) -> bytes:
        """Render the content of a file. SVG and PDF have vector shapes and embedded fonts.

        Args:
            file_format: "svg", "pdf", "png" or "jpeg".
            dpi: The resolution of a raster format. At 72, a screen pixel is one image pixel.

        Raises:
            WorkbenchError: No installed font has a character, and the format is not "svg".
        """
        # Imported here, so that the on-screen views do not pay for the import of matplotlib.
        from workbench.views.export.page import render_page

        return render_page(self.build_panels(), file_format, dpi)

    def save(self, path: PathLike) -> Path:
        """Write an .svg, .pdf or .png file, and return its path.

        Raises:
            WorkbenchError: `path` has another suffix, or is a file that the user wrote or edited.
        """
        file_format = get_file_format(path)
        with stage_output_file(path) as temporary_path:
            temporary_path.write_bytes(self.render_file(file_format))
        return Path(path).expanduser()


@dataclass(frozen=True)
class PanelGrid(Exportable):
    """Several panels in one file.

    Attributes:
        rows: The rows from top to bottom, each with its panels from left to right.
    """

    rows: Sequence[Sequence[Panel]]

    def build_panels(self) -> Sequence[Sequence[Panel]]:
        """Return `rows`."""
        return self.rows
