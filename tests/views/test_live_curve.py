"""The figure that training shows in a notebook."""

from types import SimpleNamespace

import plotly.graph_objects as go
import pytest

import workbench as wb
from tests.support.builders import generate_dataset
from tests.support.settings import TINY_SETTINGS
from workbench.common import progress
from workbench.views import live_curve


@pytest.mark.parametrize("is_interactive", [True, False])
def test_an_interactive_cell_shows_one_figure_that_follows_training(
    tmp_path, monkeypatch, is_interactive
):
    displays, figures = [], []

    def update_display(bundle, **_):
        figures.append(go.Figure(bundle["application/vnd.plotly.v1+json"]))

    def create_display(bundle, **_):
        displays.append(bundle)
        return SimpleNamespace(update=update_display)

    kernel = SimpleNamespace(get_parent=lambda: {"content": {"allow_stdin": is_interactive}})
    monkeypatch.setattr(progress, "_get_ipython_kernel", lambda: kernel)
    monkeypatch.setattr(progress, "NOTEBOOK_CALLBACK_FACTORIES", [wb.LiveCurve])
    monkeypatch.setattr(live_curve, "display", create_display)
    monkeypatch.setattr(live_curve, "UPDATE_INTERVAL", 0)
    monkeypatch.setattr(wb.LiveCurve, "_displays_by_cell", {})
    settings = TINY_SETTINGS | {"steps": 4, "validate_every": 2, "word_vectors": None}
    run = wb.train(generate_dataset(), tmp_path, **settings)
    assert len(displays) == is_interactive
    if is_interactive:
        assert {len(figure.data[0].y) for figure in figures} == {1, 2, 3, 4}
        curves = {trace.name: trace for trace in figures[-1].data}
        assert curves["mR@100"].x == (2, 4)
        assert curves["mR@100"].y == tuple(row["mR@100"] for row in run.history)
        loss_terms = [value for name, value in run.history[0].items() if name.startswith("loss/")]
        assert sum(curves["loss"].y[:2]) / 2 == pytest.approx(sum(loss_terms))
