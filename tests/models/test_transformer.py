"""The Transformer context encoder, in the causal model."""

import numpy as np
import torch
from torch import nn

from tests.support.builders import record_effect_logits
from workbench.decision.effects import EFFECTS
from workbench.features.base import PaddedGrid
from workbench.models.contexts.transformer import AttentionLayout, EncoderLayer, LayerShape


def test_a_layer_equals_the_encoder_layer_of_torch():
    layer = EncoderLayer(LayerShape(8, 2, 4, 4, 12, dropout=0))
    reference = nn.TransformerEncoderLayer(8, 2, 12, dropout=0)
    projections = layer.query, layer.key, layer.value
    reference.self_attn.in_proj_weight.data = torch.cat([x.weight.data for x in projections])
    reference.self_attn.in_proj_bias.data = torch.cat([x.bias.data for x in projections])
    reference.self_attn.out_proj = layer.attention_output
    reference.linear1, reference.linear2 = layer.inner, layer.output
    states = torch.randn(5, 8)
    grid = PaddedGrid(torch.tensor([0, 0, 1, 1, 1]), torch.tensor([0, 1, 0, 1, 2]), (2, 3))
    key_mask = torch.tensor([[True, True, False], [True, True, True]])[:, None, None]
    expected = torch.cat([reference(image) for image in states.split([2, 3])])
    torch.testing.assert_close(layer(states, AttentionLayout(grid, key_mask)), expected)


def test_every_effect_applies(tiny_run):
    run = tiny_run(model="transformer", task="sgcls")
    assert set(run.effects) == set(EFFECTS)
    logits = {effect: record_effect_logits(run, run.split()[:4], effect) for effect in run.effects}
    np.testing.assert_allclose(logits["te"], logits["tde"] + logits["nie"], atol=1e-4)
    for effect, values in logits.items():
        assert np.isfinite(values).all(), effect
        assert np.abs(values).max() > 0.01, effect
