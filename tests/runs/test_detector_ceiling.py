"""The detector's recall and ceilings, which SGDet training reports before its first step."""

import pytest
import torch

import workbench as wb
from tests.support import stub_detector
from tests.support.backbones import build_small_resnet
from tests.support.settings import SMALL_DETECTOR_SETTINGS, TINY_SETTINGS
from workbench.data.synthetic.demo import generate_demo
from workbench.detection.open_vocabulary import OpenVocabularyDetector
from workbench.runs.detector_ceiling import report_detector_ceiling

SETTINGS = TINY_SETTINGS | {"model": "freq", "word_vectors": None, "score_threshold": 0}
NAMES = "detector_recall", "R_ceiling", "mR_ceiling"


def test_ceiling_is_that_of_the_open_vocabulary_boxes(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(OpenVocabularyDetector, "_detect_batch", stub_detector.detect_objects)
    vocabulary = wb.Vocabulary.from_names(["person", "horse", "hat", "sky"], ["riding", "wearing"])
    splits = {}
    for number, split in enumerate(["train", "val"]):
        # The stub finds the person and the horse, and places the hat elsewhere.
        path = stub_detector.write_stub_image(tmp_path / f"{split}.png", 100 + number)
        boxes = [[60, 10, 120, 70 + number], [30, 40, 170, 99], [0, 80, 10, 90]]
        splits[split] = wb.SceneGraphs.single(
            split, boxes, [1, 2, 3], [(0, 1, 1), (0, 2, 2)], photo=wb.PhotoFile(str(path))
        )
    dataset = wb.Dataset("stub", vocabulary, splits)
    run = wb.train(dataset, tmp_path / "run", task="sgdet", backbone="pixels", steps=1, **SETTINGS)
    assert "detector_recall 66.7. With its boxes and labels, R@K is at most 50.0" in caplog.text
    values = report_detector_ceiling(run.predictor, splits["val"])
    assert [values[name] for name in NAMES] == pytest.approx([200 / 3, 50, 50])
    assert (
        report_detector_ceiling(wb.Run(run.path, dataset, task="predcls").predictor, splits["val"])
        == {}
    )


def test_ceiling_is_that_of_a_faster_rcnn(tmp_path, caplog):
    dataset = generate_demo(train_count=10, test_count=1)
    torch.save(build_small_resnet().state_dict(), tmp_path / "resnet.pth")
    detector = wb.train_detector(
        dataset,
        tmp_path / "detector",
        backbone=tmp_path / "resnet.pth",
        **SMALL_DETECTOR_SETTINGS | {"epochs": 1},
    )
    run = wb.train(dataset, tmp_path / "run", task="sgdet", detector=detector.path, **SETTINGS)
    assert "Detector on 1 validation images" in caplog.text
    # Ground truth that consists of the detector's own boxes is covered completely.
    detections = detector.detect(run.split("val"), score_threshold=0)
    targets = wb.SceneGraphs.single(
        "own", detections.boxes[:2], detections.labels[:2], [(0, 1, 1)], photo=detections.images[0]
    )
    assert report_detector_ceiling(run.predictor, targets) == dict.fromkeys(NAMES, 100)
