"""The shipped model's targets: `make quality`. Each test prints what docs/model-card.md quotes."""

import json

import pytest

import workbench as wb
from workbench.common.files import get_cache_root
from workbench.detection import rescoring
from workbench.runs.refit import fit_rescoring_weights

pytestmark = pytest.mark.quality
PERSISTENT_CACHE = get_cache_root()


@pytest.fixture(autouse=True)
def _use_persistent_cache(monkeypatch):
    monkeypatch.setenv(
        "WORKBENCH_CACHE", str(PERSISTENT_CACHE)
    )  # image features take minutes to cache


def test_relationship_detection_recall_on_real_images(cli, real_data):
    options = {"checkpoint": "default", "task": "sgdet", "effect": "none", "protocol": "vrd"}
    result = json.loads(cli("evaluate", "--json", data=real_data("vrd-photos"), **options))
    print({name: value for name, value in result.items() if isinstance(value, int | float)})
    assert result["R@100"] >= 22


def test_refit_reproduces_the_rescoring_weights(real_data):
    print(fitted := fit_rescoring_weights(real_data("vrd-photos")))
    # A CPU that supports bfloat16 detects slightly different boxes.
    assert fitted == pytest.approx(rescoring.WEIGHTS | {"bias": rescoring.BIAS}, abs=0.1)


def test_shipped_model_was_trained_only_on_the_train_split(real_data):
    run = wb.Run("default", real_data("vrd"))
    statistics = run._training_statistics
    assert statistics.contains_images(run.dataset.split("train")).sum() == len(statistics.images)
    assert not statistics.contains_images(run.dataset.split("test", unrelated=True)).any()
