"""The inference loop."""

import numpy as np
import pytest
import torch

from tests.support.builders import build_batch
from tests.support.settings import TINY_SETTINGS
from workbench.evidence.predictor import Predictor
from workbench.runs.training.initialization import initialize_new_model


@pytest.mark.parametrize("model_name", ["motifs", "transformer", "penet", "imp", "kern", "freq"])
def test_forward_output_equals_predictor_evidence(small_demo, model_name):
    model = initialize_new_model(
        small_demo, TINY_SETTINGS | {"model": model_name, "features": "layout"}
    ).model.eval()
    graphs = small_demo.split("test")[:3]
    output = model(build_batch(model.source, graphs))
    [evidence] = Predictor(model, small_demo.vocabulary, False)(graphs, output.branch_logits)
    np.testing.assert_array_equal(output.pair_indices.cpu(), evidence.pairs)
    torch.testing.assert_close(output.branch_logits, evidence.branches, check_device=False)
    assert output.predicate_targets is None
