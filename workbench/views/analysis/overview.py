"""The static form of the explorer."""

from collections.abc import Sequence
from dataclasses import dataclass

from workbench.views.analysis.analysis import Analysis
from workbench.views.analysis.scene import Scene
from workbench.views.base import StaticPart, View
from workbench.views.export.panels import Panel
from workbench.views.markup import Html


@dataclass(frozen=True)
class Overview(View):
    """The content of each explorer tab, in sequence and without widgets."""

    analysis: Analysis
    has_save_buttons = False

    @property
    def view(self) -> Scene:
        """The view on which the interactive explorer opens."""
        return self.analysis.scene()

    def build_panels(self) -> Sequence[Sequence[Panel]]:
        """Return the panels of `view`, so that `save` writes what the explorer's does."""
        return self.view.build_panels()

    def render_static(self) -> list[StaticPart]:
        """Return each view that the analysis supports, below a heading."""
        analysis = self.analysis
        scene = analysis.scene()
        views: dict[str, View] = {"Scene": scene}
        if scene.find_pair() and analysis.source.has_model:
            views["Causal graph"] = analysis.causal()
            if analysis.source.run.model.fusion:
                views["What if"] = analysis.choose(effect="none").what_if(wipe="X")
        if analysis.is_annotated:
            views["Dashboard"] = analysis.dashboard()
        parts: list[StaticPart] = []
        for title, view in views.items():
            parts += [Html(f"<h4>{title}</h4>"), *view.render_static()]
        return parts
