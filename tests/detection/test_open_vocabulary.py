"""Open-vocabulary detection and frozen backbones, on small models with random weights."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import batched_nms

import workbench as wb
from tests.support.tiny_models import save_model
from workbench.detection import open_vocabulary
from workbench.detection.open_vocabulary import OpenVocabularyDetector
from workbench.detection.zero_shot_models import load_zero_shot_model
from workbench.features.pooling import FeatureCache

CLASSES = "__background__", "dog", "t-shirt", "st. bernard", "hot dog", "traffic light"
DETECTORS = "owlvit", "owlv2", "grounding-dino", "omdet-turbo"
SIZES = (120, 80), (80, 120), (120, 80), (120, 80), (80, 120)
DEVICES = ["default", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(scope="module")
def get_model_path(tmp_path_factory):
    return cache(lambda model_type: save_model(model_type, tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    directory, rng, graphs = tmp_path_factory.mktemp("images"), np.random.default_rng(0), []
    for index, size in enumerate(SIZES):
        path = directory / f"{index}.png"
        Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8)).resize(size).save(path)
        boxes = [[0, 0, 50, 60], [30, 20, 70, 75]]
        graphs.append(wb.SceneGraphs.single(str(index), boxes, photo=wb.PhotoFile(str(path))))
    return wb.SceneGraphs.concat(graphs)


def load_adapter(detector):
    return load_zero_shot_model(
        detector._model, detector.dtype, detector.device, tuple(detector.prompts)
    )


def test_grounding_dino_scores_each_class_by_its_tokens(get_model_path, images, monkeypatch):
    detector = OpenVocabularyDetector(get_model_path("grounding-dino"), CLASSES, "fp32")
    adapter = load_adapter(detector)
    scores = {"t-shirt": 0.88, "traffic light": 0.7, "st bernard": 0.5, "hot dog": 0.3, "dog": 0.2}

    def score_tokens(pixel_values, input_ids, **_):
        """Query q matches the tokens of the q-th name, where that is a whole phrase."""
        token_ids, probabilities = input_ids[0].tolist(), torch.full((1, 5, 24), 1e-4)
        assert len(token_ids) <= 24
        for query, (name, score) in enumerate(scores.items()):
            phrase = adapter.processor.tokenizer(f"{name}.")["input_ids"][1:-1]
            for start in range(1, len(token_ids)):
                is_phrase_start = token_ids[start - 1] in (101, 1012)
                if is_phrase_start and token_ids[start : start + len(phrase)] == phrase:
                    probabilities[0, query, start : start + len(phrase) - 1] = score
        boxes = torch.tensor([[[0.1 + 0.2 * query, 0.5, 0.1, 0.5] for query in range(5)]])
        device = pixel_values.device
        return SimpleNamespace(logits=probabilities.logit().to(device), pred_boxes=boxes.to(device))

    monkeypatch.setattr(adapter, "network", score_tokens)
    detections = detector.detect_objects(images[0], 80, 0.01, cache=False)
    expected = ["t-shirt", "traffic light", "st. bernard", "hot dog", "dog"]
    assert [CLASSES[label] for label in detections.labels] == expected
    assert detections.scores.tolist() == pytest.approx([*scores.values()])
    assert detections.boxes[0].tolist() == pytest.approx([6, 20, 18, 60])


def test_a_class_name_longer_than_the_text_limit_is_named(get_model_path, images):
    detector = OpenVocabularyDetector(get_model_path("grounding-dino"), ["", "x" * 30])
    with pytest.raises(wb.WorkbenchError, match=r"'x+' exceeds .* max_text_len=24"):
        detector.detect_objects(images[0], 80, 0)


@pytest.mark.parametrize("model_type", ["owlvit", "owlv2", "omdet-turbo"])
def test_detections_equal_those_of_the_models_own_processor(get_model_path, images, model_type):
    detector = OpenVocabularyDetector(get_model_path(model_type), CLASSES, "fp32")
    adapter, image = load_adapter(detector), images.images[0].open()
    prefix = "a photo of a " if model_type.startswith("owl") else ""
    text = [[prefix + name for name in CLASSES[1:]]]
    inputs = adapter.processor(
        images=image, text=text, padding="max_length", max_length=32, return_tensors="pt"
    )
    with torch.inference_mode():
        outputs = adapter.network(**inputs.to(adapter.network.device))
    [expected] = adapter.processor.post_process_grounded_object_detection(
        outputs, threshold=0, target_sizes=[image.size[::-1]]
    )
    boxes, scores, labels = (expected[name].cpu() for name in ("boxes", "scores", "labels"))
    boxes = boxes.clamp(min=0).minimum(torch.tensor(image.size * 2) - 1)
    kept = batched_nms(boxes, scores, labels, open_vocabulary.CLASS_NMS_THRESHOLD)
    detections = detector.detect_objects(images[0], 80, 0, cache=False)
    assert detections.labels.tolist() == (labels[kept] + 1).tolist()
    np.testing.assert_allclose(detections.scores, scores[kept], atol=1e-3)
    np.testing.assert_allclose(detections.boxes, boxes[kept], atol=0.05)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", DETECTORS)
def test_a_batch_gives_the_detections_of_single_images(
    get_model_path, images, monkeypatch, model_type, device
):
    path, batch_sizes = get_model_path(model_type), []
    single, batched = (OpenVocabularyDetector(path, CLASSES, "fp32", batch_size=n) for n in (1, 4))
    expected, adapter = single.detect_objects(images, 80, 0, cache=False), load_adapter(batched)
    predict = adapter.predict_candidates
    monkeypatch.setattr(
        adapter, "predict_candidates", lambda x: batch_sizes.append(len(x)) or predict(x)
    )
    actual = batched.detect_objects(images, 80, 0, cache=False)
    assert batch_sizes == ([3, 1, 1] if model_type == "grounding-dino" else [4, 1])
    assert expected.box_counts.min() > 0
    assert actual.labels.tolist() == expected.labels.tolist()
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.05)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", DETECTORS)
def test_detection_runs_in_16_bits(get_model_path, images, monkeypatch, model_type, device):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    detector = OpenVocabularyDetector(get_model_path(model_type), CLASSES, batch_size=2)
    detections = detector.detect_objects(images[[0, 2]], 80, 0, cache=False)
    assert detector.dtype != torch.float32
    assert detections.box_counts.min() > 0
    assert ((detections.scores > 0) & (detections.scores <= 1)).all()


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_gives_the_backbone_features_of_single_images(get_model_path, images, device):
    path = get_model_path("dinov2")
    single, batched = (FeatureCache(path, batch_size=n).read_features(images) for n in (1, 4))
    np.testing.assert_allclose(batched.objects, single.objects, atol=4e-3)
    np.testing.assert_allclose(batched.pairs, single.pairs, atol=4e-3)
