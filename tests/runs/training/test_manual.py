"""A model in a training loop of the user's."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support.builders import build_batch
from tests.support.settings import TINY_SETTINGS
from workbench.runs.training.manual import ManualTraining


@pytest.mark.parametrize("model", ["transformer", "penet"])
def test_a_user_loop_trains_a_model_and_saves_a_run(small_demo, tmp_path, model):
    training = ManualTraining(small_demo, **TINY_SETTINGS, model=model, features="layout")
    optimizer = torch.optim.Adam(training.objective.parameters(), 0.01)
    totals = []
    for batch in training.iterate_batches():
        total = sum(training.objective(batch).values())
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        totals.append(total.item())
    assert np.mean(totals[-3:]) < np.mean(totals[:3])

    run = training.save_run(tmp_path / "run")
    images = run.split()[:3]
    output = training.model.eval()(build_batch(training.model.source, images))
    [evidence] = run.record(images)
    for name, logits in output.branch_logits.items():
        torch.testing.assert_close(evidence.branch(name), logits.cpu())
    assert run.evaluate(wb.Decision(run.effects[-1]))["R@100"] > 0
    norms = [x for x in training.model.modules() if isinstance(x, torch.nn.BatchNorm1d)]
    assert all(norm.momentum == 0.1 for norm in norms)
    with pytest.raises(wb.WorkbenchError, match="already holds a run"):
        training.save_run(tmp_path / "run")
    assert training.save_run(tmp_path / "run", overwrite=True).metadata.status == "finished"
