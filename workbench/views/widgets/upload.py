"""`upload`: the explorer on an image that is uploaded from the browser."""

import re
import tempfile
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from workbench.common.errors import WorkbenchError
from workbench.common.files import PathLike
from workbench.runs.inference import open_run
from workbench.runs.run import Run
from workbench.runs.storage.checkpoints import SHIPPED_MODEL_PATH
from workbench.views import markup
from workbench.views.analysis.analysis import Analysis
from workbench.views.analysis.overview import Overview
from workbench.views.base import View, is_live
from workbench.views.frontend.component import Component, Message
from workbench.views.frontend.page import Page
from workbench.views.markup import Html
from workbench.views.widgets.components import Panel
from workbench.views.widgets.explorer import Explorer
from workbench.views.widgets.state import render_alert


class Uploader(Page):
    """An upload button above `explorer`, which shows the last readable image or is None."""

    def __init__(self, run: Run, controls: dict[str, Any]) -> None:
        self.run = run
        self.controls = controls
        self.explorer: Explorer | None = None
        self.button = Component("upload", "upload")
        self.error = Panel("error")
        self.button.on_msg(lambda _, message, buffers: self.receive_chunk(message, buffers[0]))
        self._directory = tempfile.TemporaryDirectory()
        self._upload_count = 0
        self._container = widgets.VBox()
        super().__init__([self.button, self.error, self._container])

    @property
    def analysis(self) -> Analysis:
        """The analysis of the image on screen, under the current controls."""
        return self._get_explorer().analysis

    @property
    def view(self) -> View:
        """The view of the open tab, as it is on screen."""
        return self._get_explorer().view

    def save(self, path: PathLike) -> Path:
        """Write the open tab as an .svg, .pdf or .png file, and return its path."""
        return self.view.save(path)

    def _get_explorer(self) -> Explorer:
        if self.explorer is None:
            raise WorkbenchError("No image has been uploaded yet.")
        return self.explorer

    def receive_chunk(self, message: Message, chunk: bytes) -> None:
        """Append a chunk to the uploaded file, and open the image after the last chunk."""
        self._upload_count += message["first"]
        name = re.sub(r'[\\/:*?"<>|\0]', "_", message["name"]).lstrip(".") or "image"
        path = Path(self._directory.name, str(self._upload_count), name[-80:])
        try:
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                file.write(chunk)
            if message["last"]:
                self.show_image(path)
        except WorkbenchError as error:
            self.error.html = render_alert(WorkbenchError(str(error).replace(str(path), name)))
        except Exception as error:  # Jupyter would only log it
            self.error.html = render_alert(error)
            raise
        finally:
            if message["last"]:
                self.button.send({})

    def show_image(self, path: PathLike, **image_options: Any) -> None:
        """Open an image with the current controls. `image_options` apply to this image only."""
        analysis = Analysis(self.run, photos=path, **self.controls | image_options)
        analysis.scene()  # raises for an unreadable image, before the previous one is replaced
        if self.explorer:
            self.explorer.show_analysis(analysis)
        else:
            self.explorer = Explorer(analysis)
            self._container.children = (self.explorer.body,)
        self.error.html = ""


def upload(
    photo: PathLike | None = None,
    checkpoint: Run | PathLike = SHIPPED_MODEL_PATH,
    live: bool | None = None,
    **controls: Any,
) -> Uploader | Overview | Html:
    """Show an upload button above the explorer.

    Args:
        photo: The initial image file, if any.
        checkpoint: A run or its path. The default is the shipped model.
        live: True for the widget and False for the static views of `photo`. None gives the widget
            except in a batch job, such as under papermill.
        **controls: As for `explore`. `boxes`, `categories` and `image` apply only to `photo`.
    """
    run = open_run(checkpoint)
    if not is_live(live):
        if photo is None:
            return markup.render_paragraph("In JupyterLab, this is a button that uploads an image.")
        return Overview(Analysis(run, photos=photo, **controls))
    image_options = {
        name: controls.pop(name) for name in ("boxes", "categories", "image") if name in controls
    }
    uploader = Uploader(run, controls)
    if photo is not None:
        uploader.show_image(photo, **image_options)
    return uploader
