"""The memory check that precedes training."""

import psutil
import pytest
import torch

import workbench as wb
from tests.support.builders import generate_dataset
from tests.support.settings import TINY_SETTINGS
from workbench.runs.training import memory

LAYOUT_SETTINGS = TINY_SETTINGS | {"features": "layout", "word_vectors": None}


def test_model_that_exceeds_memory_is_rejected_before_construction(tmp_path):
    with pytest.raises(wb.WorkbenchError, match=r"MB are free\. The largest part .* for pair\."):
        wb.train(generate_dataset(), tmp_path / "run", **LAYOUT_SETTINGS | {"pair_width": 10**11})
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(not psutil.LINUX or torch.cuda.is_available(), reason="needs a Linux CPU")
def test_the_limit_of_an_enclosing_cgroup_applies_to_fine_tuning(tmp_path, monkeypatch):
    run = wb.train(data := generate_dataset(), tmp_path / "run", **LAYOUT_SETTINGS)
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "job" / "step" / "memory.max").write_text("max\n")
    (tmp_path / "job" / "memory.max").write_text("1000000\n")
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "PROCESS_CGROUPS", tmp_path / "cgroup")
    with pytest.raises(wb.WorkbenchError, match="and 0 MB are free"):
        wb.train(data, tmp_path / "tuned", init=run.path)
    assert not (tmp_path / "tuned").exists()
