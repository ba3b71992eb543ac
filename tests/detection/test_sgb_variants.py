"""SGB checkpoints of other tasks and backbones or with attribute heads, and detector scoring."""

import json
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import yaml
from safetensors.torch import save_file
from torchvision.ops import nms

import workbench as wb
from tests.support.builders import build_batch, record_effect_logits
from tests.support.paths import (
    PARITY_DIRECTORY,
)
from workbench.common.weights import read_tensors
from workbench.detection.rpn import select_proposals

VG = PARITY_DIRECTORY / "vg"
UNION = "roi_heads.relation.union_feature_extractor."
DECODER = "roi_heads.relation.predictor.context_layer.decoder_rnn."
TWINS = {
    "roi_heads.box.feature_extractor": "roi_heads.attribute.feature_extractor",
    "roi_heads.relation.box_feature_extractor": "roi_heads.relation.att_feature_extractor",
    UNION + "feature_extractor": UNION + "att_feature_extractor",
}


def read_state_dict(name):
    tensors = read_tensors(PARITY_DIRECTORY / "checkpoints" / f"{name}.pth")["model"]
    return {key.removeprefix("module."): tensor.clone() for key, tensor in tensors.items()}


def write_checkpoint(directory, tensors, **model_config):
    torch.save({"model": tensors}, directory / "model.pth")
    if model_config:
        config = {"MODEL": model_config, "SOLVER": {"STEPS": (1, 2)}}
        (directory / "config.yml").write_text(yaml.dump(config))
    return directory / "model.pth"


def add_attribute_head(tensors):
    """Split each extractor into twins whose concatenated output is the original's."""
    for extractor, twin in TWINS.items():
        for name in [name for name in tensors if name.startswith(extractor)]:
            tensors[name.replace(extractor, twin)] = tensors[name]
        for kind in "weight", "bias":
            halves = tensors[f"{extractor}.fc7.{kind}"].chunk(2)
            tensors[f"{extractor}.fc7.{kind}"], tensors[f"{twin}.fc7.{kind}"] = halves
            tensors[f"{twin}.fc6.{kind}"] = tensors[f"{twin}.fc6.{kind}"].flip(0)
        tensors[f"{twin}.fc7.weight"] = tensors[f"{twin}.fc7.weight"].flip(1)
    for layer in "cls_score", "bbox_pred":
        name = f"roi_heads.box.predictor.{layer}.weight"
        tensors[name] = tensors[name][:, :16]
    tensors["roi_heads.attribute.predictor.att_score.weight"] = torch.zeros(6, 16)
    tensors["roi_heads.attribute.predictor.att_score.bias"] = torch.zeros(6)
    return tensors


@pytest.mark.parametrize(
    ("model", "biases"),
    [
        ("motifs-sum", ["input_linearity.bias", "state_linearity.bias"]),
        ("vctree-sum", ["decoderLSTM.px.bias"]),
    ],
)
def test_decoder_with_initial_biases_is_rejected_despite_its_mean(tmp_path, model, biases):
    tensors = read_state_dict(model)
    for name in biases:
        tensors[DECODER + name].zero_()
    path = write_checkpoint(tmp_path, tensors)
    assert wb.Run(path).settings.task == "predcls"
    for task in "sgcls", "sgdet":
        with pytest.raises(wb.WorkbenchError, match="trained for predcls"):
            wb.Run(path, task=task)


def test_decoder_with_initial_classifier_is_rejected(tmp_path):
    tensors = read_state_dict("motifs-sum")
    tensors[DECODER + "out_obj.weight"] = torch.nn.Linear(16, 11).weight.data
    with pytest.raises(wb.WorkbenchError, match="trained for predcls"):
        wb.Run(write_checkpoint(tmp_path, tensors), task="sgcls")


def test_training_config_gives_the_task(tmp_path):
    tensors = read_state_dict("vtranse-sum")
    tasks = {"sgdet": (False, False), "sgcls": (True, False), "predcls": (True, True)}
    for task, (boxes, labels) in tasks.items():
        head = {"USE_GT_BOX": boxes, "USE_GT_OBJECT_LABEL": labels}
        path = write_checkpoint(tmp_path, tensors, ROI_RELATION_HEAD=head)
        assert wb.Run(path).settings.task == task
    with pytest.raises(wb.WorkbenchError, match="trained for predcls"):
        wb.Run(path, task="sgcls")
    (tmp_path / "config.yml").write_text("MODEL: [")
    with pytest.raises(wb.WorkbenchError, match=r"config\.yml"):
        wb.Run(path)


def test_ungrouped_backbone_strides_in_its_first_convolution(tmp_path):
    def get_strides(run):
        block = run.model.source.detector.body.stages[1][0]
        return block.conv1.stride[0], block.conv2.stride[0]

    tensors = read_state_dict("vctree-sum")
    assert get_strides(wb.Run(write_checkpoint(tmp_path, tensors))) == (1, 2)
    for name in [name for name in tensors if name.endswith("conv2.weight")]:
        tensors[name] = tensors[name].tile(1, 2, 1, 1)
    run = wb.Run(write_checkpoint(tmp_path, tensors))
    assert get_strides(run) == get_strides(run.save(tmp_path / "run")) == (2, 1)
    backbone = {"NUM_GROUPS": 1, "STRIDE_IN_1X1": False}
    assert get_strides(wb.Run(write_checkpoint(tmp_path, tensors, RESNETS=backbone))) == (1, 2)


def test_attribute_checkpoint_scores_as_its_source(tmp_path):
    tensors = add_attribute_head(read_state_dict("vctree-sum"))
    # Give the twin a reduce convolution of its own, and undo that in its fc6.
    twin = UNION + "att_feature_extractor."
    fc6 = tensors[twin + "fc6.weight"].unflatten(1, (8, -1))
    for name in [name for name in tensors if name.startswith(UNION + "rect_conv.6.")]:
        if name.endswith(("weight", "bias")):
            tensors[name] = torch.zeros_like(tensors[name])
    source = read_state_dict("vctree-sum") | {x: tensors[x] for x in tensors if "rect_conv" in x}
    permuted = tensors | {twin + "fc6.weight": fc6.flip(1).flatten(1)}
    for kind in "weight", "bias":
        name = f"{twin}pooler.reduce_channel.0.{kind}"
        permuted[name] = tensors[name].flip(0)
    image = wb.load_dataset(VG).split("test")[0]
    expected, actual = (
        record_effect_logits(wb.Run(write_checkpoint(tmp_path, x), precision="fp32"), image, "none")
        for x in (source, permuted)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_imported_attribute_checkpoint_matches_sgb(tmp_path):
    path = write_checkpoint(tmp_path, add_attribute_head(read_state_dict("vctree-sum")))
    run = wb.Run(path, VG, precision="fp32").save(tmp_path / "run")
    image, expected = run.split()[0], np.load(PARITY_DIRECTORY / "expected" / "vctree-sum.npz")
    [predictions] = run.predict(image, wb.Decision("tde"))
    key = f"predcls/{image.ids[0]}/tde"
    np.testing.assert_allclose(
        predictions.predicate_scores[np.lexsort(predictions.pairs.T)],
        expected[f"{key}/predicate_scores"][np.lexsort(expected[f"{key}/pairs"].T)],
        atol=1e-3,
    )


def test_attribute_detector_ignores_the_second_half_of_fc7(tmp_path):
    source, image = read_state_dict("vctree-sum"), wb.load_dataset(VG).split("test")[0]
    for layer in "cls_score", "bbox_pred":
        source[f"roi_heads.box.predictor.{layer}.weight"][:, 16:] = 0
    expected, actual = (
        wb.Detector(write_checkpoint(tmp_path, x), precision="fp32").detect(image)
        for x in (source, add_attribute_head(read_state_dict("vctree-sum")))
    )
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-2)
    assert actual.labels.tolist() == expected.labels.tolist()


def test_proposals_are_capped_per_level():
    # Disjoint anchors, where every anchor of level 0 is better than those of level 1.
    levels = [torch.zeros(1, 5, 10) for _ in range(2)]
    for level, anchors in enumerate(levels):
        left = 20 * torch.arange(5.0)[:, None] + 100 * level
        anchors[0, :, :4] = torch.tensor([0, 0, 9, 9]) + left * torch.tensor([1, 0, 1, 0])
        anchors[0, :, 8], anchors[0, :, 9] = -left[:, 0], level
    boxes, is_real = select_proposals(
        levels, torch.tensor([[500, 500]]), count=4, count_per_level=2
    )
    assert boxes[is_real][:, 0].tolist() == [0, 20, 100, 120]


def test_standalone_detections_follow_per_class_nms():
    model = wb.Detector(PARITY_DIRECTORY / "checkpoints" / "motifs-sum.pth", precision="fp32").model
    model.shape = model.shape.model_copy(update={"proposals": 50})
    batch = build_batch(model, wb.load_dataset(VG).split("test")[0])
    pyramids = model.compute_pyramids(batch)
    proposals, _ = select_proposals(model.rpn(pyramids), batch.image_sizes, 100, 50)
    [logits], [boxes] = model._apply_box_head(batch, pyramids, proposals)
    expected = []
    for label, scores in [*enumerate(logits.softmax(1).T)][1:]:
        kept = nms(boxes[:, label] + boxes.new_tensor([0, 0, 1, 1]), scores, 0.3)
        expected += [(score, label) for score in scores[kept].tolist() if score > 0.01]
    actual = model(batch, 120, 0.01, standalone=True)
    assert [*zip(actual.scores.tolist(), actual.labels.tolist(), strict=True)] == sorted(
        expected, reverse=True
    )[:120]
    assert len(actual.proposals.unique(dim=0)) < len(actual.scores) == 120


def test_detector_is_scored_on_every_image_with_a_box():
    dataset = wb.load_dataset(VG)
    related, other = dataset.stored["test"][0], dataset.stored["test"][1]
    unrelated = other.replace_boxes(other.box_counts, other.boxes, other.labels, other.scores)
    empty = dataset.stored["test"][2].replace_boxes([0], [], [], [])
    test = wb.SceneGraphs.concat([related, unrelated, empty])
    dataset = replace(dataset, stored=dataset.stored | {"test": test})
    assert len(dataset.split("test")) == 1
    result = wb.Detector(PARITY_DIRECTORY / "checkpoints" / "motifs-sum.pth", dataset).evaluate()
    assert (result["images"], result["proposals"], result["max_detections"]) == (2, 2000, 256)


@pytest.mark.parametrize(
    ("architecture", "filename", "message"),
    [
        ("seresnet18", "backbone.safetensors", r"layer1\.0\.se\.fc1"),
        ("resnetblur18", "backbone.pth", "blur pooling"),
        ("resnetblur18", "resnetblur18.safetensors", "blur pooling"),
        ("resnetblur18", "model.safetensors", "blur pooling"),
    ],
)
def test_backbone_with_unsupported_layers_is_rejected(tmp_path, architecture, filename, message):
    model = timm.create_model(architecture, channels=(8, 16, 32, 64), num_classes=2)
    save = torch.save if filename.endswith(".pth") else save_file
    save(model.state_dict(), tmp_path / filename)
    if filename == "model.safetensors":
        (tmp_path / "config.json").write_text(json.dumps({"architecture": architecture}))
    with pytest.raises(wb.WorkbenchError, match=f"unsupported layers: .*{message}"):
        wb.train_detector(VG, tmp_path / "run", backbone=tmp_path / filename)
    assert not (tmp_path / "run").exists()
