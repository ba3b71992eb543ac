"""Vision-language features, against SigLIP's own attention head."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import workbench as wb
from tests.support.backbones import save_small_siglip
from tests.support.builders import build_batch
from tests.support.settings import TINY_SETTINGS
from workbench.features.tokens import TokenCache, TokenEncoder
from workbench.features.vision_language import MaskedAttention, VisionLanguageExtractor


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    directory = tmp_path_factory.mktemp("siglip")
    return str(directory), save_small_siglip(directory)


@torch.no_grad()
@pytest.mark.parametrize("cells", [(0, 0, 4, 4), (1, 0, 3, 2), (3, 2, 4, 3), (0.5, 1, 2.25, 3.5)])
def test_pooling_equals_the_attention_head_with_a_mask(siglip, small_demo, cells):
    directory, network = siglip
    images = small_demo.split("test")[:2]
    tokens = TokenCache(directory, 32).read_tokens(images)
    boxes = torch.tensor(cells) / 4
    attention = MaskedAttention.from_tokens(
        torch.tensor(tokens["values"]), torch.tensor(tokens["logits"]), boxes[None]
    )
    pooled = attention.pool_boxes(boxes[None, None], torch.tensor([1]))[0, 0]

    pixels = np.array(images.images[1].open().resize((32, 32), Image.Resampling.BICUBIC))
    states = network(torch.tensor(pixels / 127.5 - 1).float().permute(2, 0, 1)[None])[0]
    x1, y1, x2, y2 = cells
    edges = torch.arange(5.0)
    coverage = edges.clamp(y1, y2).diff()[:, None] * edges.clamp(x1, x2).diff()
    head = network.head
    expected, _ = head.attention(head.probe, states, states, attn_mask=coverage.log().view(1, 16))
    actual = head.attention.out_proj(pooled)
    torch.testing.assert_close(actual, expected[0, 0], atol=0.01, rtol=0)  # float16 in the cache


def test_unknown_image_size_is_read_from_the_cache(siglip, small_demo):
    images = small_demo.split("test")[:2]
    extractor = VisionLanguageExtractor(8, TokenCache(siglip[0], 32), 16, 5, 0)
    sizes = np.array([image.open().size for image in images.images], np.float32)
    known, unknown = (
        extractor.preprocessor(replace(images, sizes=x), np.zeros(2, bool)).cached_features["boxes"]
        for x in (sizes, 0 * sizes)
    )
    assert np.array_equal(known, unknown)
    assert 0.5 < known.max() <= 1.01


def test_other_boxes_need_no_encoder_pass(siglip, small_demo, monkeypatch):
    images = small_demo.split("test")[:3]
    TokenCache(siglip[0], 32).fill_entries(images)
    monkeypatch.delattr(TokenEncoder, "forward")
    extractor = VisionLanguageExtractor(8, TokenCache(siglip[0], 32), 16, 5, 0)
    moved = replace(images, boxes=images.boxes / 2)
    extractor.fill_cache(moved)
    windows, moved_windows = (
        extractor.pool_regions(build_batch(extractor, x))[0] for x in (images, moved)
    )
    assert not torch.allclose(windows, moved_windows)


def test_run_trains_and_reopens(siglip, small_demo, tmp_path):
    settings = {"features": "vision_language", "backbone": siglip[0], "input_side": 44}
    run = wb.train(small_demo, tmp_path / "run", task="sgcls", **TINY_SETTINGS | settings)
    scores = run.evaluate(wb.Decision("tde"))
    assert wb.Run(run.path, small_demo).evaluate(wb.Decision("tde")).metrics == scores.metrics
    assert run.metadata.channels == 16


def test_other_backbone_is_refused_by_name(small_demo, tmp_path):
    from transformers import ResNetConfig

    ResNetConfig().save_pretrained(tmp_path / "resnet")
    with pytest.raises(wb.WorkbenchError, match=r"resnet' has model_type='resnet'.*'frozen'"):
        TokenCache(str(tmp_path / "resnet"), 32).fill_entries(small_demo.split("test")[0])
