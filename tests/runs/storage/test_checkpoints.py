"""Reading of SGB checkpoints and run weights, and the errors for invalid ones."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from tests.support.builders import record_effect_logits
from tests.support.parity import (
    PARITY_MODELS,
    PREDICTOR_PREFIX,
    read_sgb_tensors,
    save_sgb_checkpoint,
)
from tests.support.paths import PARITY_DIRECTORY
from workbench.data.readers.vg150 import load_standard_vocabulary

VG_DIRECTORY = PARITY_DIRECTORY / "vg"
MOTIFS_PATH = PARITY_DIRECTORY / "checkpoints" / "motifs-sum.pth"


def test_error_names_an_invalid_path(cli, tmp_path):
    assert "modle.pth" in cli(
        "evaluate", data=VG_DIRECTORY, checkpoint=tmp_path / "modle.pth", fails=True
    )
    assert "has no run.json" in cli("evaluate", data=VG_DIRECTORY, checkpoint=tmp_path, fails=True)


@pytest.mark.parametrize("model", PARITY_MODELS)
@pytest.mark.parametrize("fraction", [0, 0.001, 0.5, 0.999])
def test_error_names_a_truncated_file(tmp_path, model, fraction):
    data = (PARITY_DIRECTORY / "checkpoints" / f"{model}.pth").read_bytes()
    (tmp_path / "cut.pth").write_bytes(data[: int(len(data) * fraction)])
    with pytest.raises(wb.WorkbenchError, match=r"cut\.pth"):
        wb.Run(tmp_path / "cut.pth")


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("motifs-sum", "backbone.body.layer3.2.conv2.weight"),
        ("motifs-sum", "backbone.body.layer1.0.bn1.running_var"),
        ("motifs-sum", "backbone.body.layer2.0.downsample.0.weight"),
        ("motifs-sum", "rpn.anchor_generator.cell_anchors.3"),
        ("motifs-sum", PREDICTOR_PREFIX + "context_layer.edge_ctx_rnn.bias_hh_l0_reverse"),
        ("motifs-gate", PREDICTOR_PREFIX + "ctx_gate_fc.weight"),
        ("vctree-sum", PREDICTOR_PREFIX + "context_layer.score_pre.weight"),
        ("vtranse-sum", PREDICTOR_PREFIX + "untreated_spt"),
        ("plain-motifs", PREDICTOR_PREFIX + "rel_compress.bias"),
        (
            "transformer",
            PREDICTOR_PREFIX + "context_layer.context_edge.layer_stack.1.pos_ffn.w_2.weight",
        ),
        ("penet", PREDICTOR_PREFIX + "logit_scale"),
    ],
)
def test_error_names_a_missing_tensor(tmp_path, model, name):
    tensors = read_sgb_tensors(model)
    del tensors[name]
    with pytest.raises(wb.WorkbenchError, match=re.escape(f"lacks the tensor {name}")):
        wb.Run(save_sgb_checkpoint(tmp_path, tensors))


@pytest.mark.parametrize(
    "name",
    [
        "roi_heads.attribute.fc6.weight",
        PREDICTOR_PREFIX + "rel_compress.weight",
        PREDICTOR_PREFIX + "post_cat.0.bias",
    ],
)
def test_error_names_an_unknown_or_misshapen_tensor(tmp_path, name):
    with pytest.raises(wb.WorkbenchError, match=name.removesuffix(".weight")):
        wb.Run(save_sgb_checkpoint(tmp_path, read_sgb_tensors() | {name: torch.zeros(3)}))


def test_run_weights_are_validated(tmp_path, tiny_run):
    path = shutil.copytree(tiny_run().path, tmp_path / "run") / "weights.safetensors"
    save_file(
        {name: tensor.clone() for name, tensor in load_file(path).items() if name != "prior.table"},
        path,
    )
    with pytest.raises(wb.WorkbenchError, match=r"lacks the tensors prior\.table"):
        wb.Run(path.parent)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(wb.WorkbenchError, match=r"weights\.safetensors: it is truncated"):
        wb.Run(path.parent)


def test_loading_runs_no_code(tmp_path):
    class CreateFile:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"model": read_sgb_tensors(), "extra": CreateFile()}, tmp_path / "model.pth")
    with pytest.raises(wb.WorkbenchError, match="running its code"):
        wb.Run(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()


def test_other_depths_and_widths_load(tmp_path):
    """A residual block with zero output, and hidden units with zero weights, change no score."""
    tensors = read_sgb_tensors()
    for name in [name for name in tensors if name.startswith("backbone.body.layer4.2.")]:
        is_zeroed = name.endswith(("bn3.weight", "bn3.bias"))
        tensors[name.replace("layer4.2.", "layer4.3.")] = tensors[name] * (not is_zeroed)
    for layer in "post_cat.0", "spt_emb.2":
        for name in f"{PREDICTOR_PREFIX}{layer}.weight", f"{PREDICTOR_PREFIX}{layer}.bias":
            tensors[name] = torch.cat([tensors[name], tensors[name][:5]])
    head = PREDICTOR_PREFIX + "ctx_compress.weight"
    tensors[head] = torch.nn.functional.pad(tensors[head], (0, 5))
    other, original = (
        wb.Run(path, VG_DIRECTORY, precision="fp32")
        for path in (save_sgb_checkpoint(tmp_path, tensors), MOTIFS_PATH)
    )
    assert (other.metadata.shape.stages[3].depth, other.settings.pair_width) == (4, 37)
    np.testing.assert_allclose(
        *(record_effect_logits(run, run.split()[0], "none") for run in (other, original)),
        atol=1e-4,
    )


def resize_to_vg150(tensors):
    sizes = {7: 51, 11: 151, 12: 152, 44: 604, 121: 151**2}
    resized_layers = (
        "cls_score",
        "box.predictor.bbox_pred",
        "obj_embed",
        "out_obj",
        "compress",
        "freq_bias",
    )
    generator = torch.Generator().manual_seed(0)
    return tensors | {
        name: torch.randn([sizes.get(size, size) for size in tensor.shape], generator=generator)
        for name, tensor in tensors.items()
        if any(part in name for part in resized_layers)
    }


def test_vocabulary_comes_from_the_dataset_or_vg150(tmp_path, small_demo):
    assert wb.Run(MOTIFS_PATH, VG_DIRECTORY).vocabulary.classes[9] == "man"
    with pytest.raises(wb.WorkbenchError, match="10 classes and 6 predicates; demo"):
        wb.Run(MOTIFS_PATH, small_demo)
    vg150_path, standard = (
        save_sgb_checkpoint(tmp_path, resize_to_vg150(read_sgb_tensors())),
        load_standard_vocabulary(),
    )
    assert (
        wb.Run(vg150_path).vocabulary.classes[78],
        wb.Run(vg150_path).vocabulary.predicates[31],
    ) == (
        "man",
        "on",
    )
    # Other data may have as many names as VG150 without being it.
    modified_vocabulary = replace(standard, predicates=(*standard.predicates[:-1], "be on"))
    data = replace(wb.load_dataset(VG_DIRECTORY), format="COCO-SG", vocabulary=modified_vocabulary)
    with pytest.raises(wb.WorkbenchError, match="lacks the predicates be on"):
        wb.Run(vg150_path, data)


def test_sgb_checkpoint_predicts_on_one_image(cli, tmp_path):
    cli(
        "predict",
        VG_DIRECTORY / "VG_100K" / "2721.jpg",
        checkpoint=MOTIFS_PATH,
        effect="tde",
        out=tmp_path / "a.json",
    )
    (image,) = json.loads((tmp_path / "a.json").read_text())["images"]
    assert (image["id"], len(image["pairs"]), len(image["boxes"])) == ("2721", 100, 80)
    assert (np.array(image["boxes"]) <= [500, 375, 500, 375]).all()


def test_an_imported_model_saves_as_a_run_and_can_be_fine_tuned(cli, tmp_path):
    cli("import", MOTIFS_PATH, data=VG_DIRECTORY, task="sgcls", out=tmp_path / "run")
    run, original = (
        wb.Run(tmp_path / "run", precision="fp32"),
        wb.Run(MOTIFS_PATH, VG_DIRECTORY, task="sgcls", precision="fp32"),
    )
    assert run.vocabulary == original.vocabulary
    graphs = run.split()[0]
    np.testing.assert_allclose(
        record_effect_logits(run, graphs, "te"),
        record_effect_logits(original, graphs, "te"),
        atol=1e-5,
    )

    cli("train", data=VG_DIRECTORY, init=tmp_path / "run", epochs=2, out=tmp_path / "tuned")
    before, after = (
        load_file(tmp_path / name / "weights.safetensors") for name in ("run", "tuned")
    )
    changed_names = {name for name in before if not torch.equal(before[name], after[name])}
    assert {
        "source.reduce.weight",
        "context.decoder.classifier.weight",
        "prior.table",
    } <= changed_names
    assert not any(name.startswith("source.detector.") for name in changed_names)
    assert (before["prior.table"] - after["prior.table"]).abs().max() < 0.1


def test_the_mean_label_of_an_imported_model_comes_from_its_data():
    graphs = wb.load_dataset(VG_DIRECTORY).split("test")[0]
    assert record_effect_logits(
        wb.Run(MOTIFS_PATH, VG_DIRECTORY, intervention="standard"), graphs, "nie"
    ).any()
    with pytest.raises(wb.WorkbenchError, match=r"with its data ?set"):
        record_effect_logits(wb.Run(MOTIFS_PATH, intervention="standard"), graphs, "nie")


def test_detector_checkpoint_detects_and_initializes_a_relation_model(cli, tmp_path):
    tensors = {
        name: tensor for name, tensor in read_sgb_tensors().items() if ".relation." not in name
    }
    path = save_sgb_checkpoint(tmp_path, tensors)
    expected = np.load(PARITY_DIRECTORY / "expected" / "motifs-sum.npz")
    detections = wb.Detector(path, VG_DIRECTORY, "fp32").detect(
        wb.load_dataset(VG_DIRECTORY).split("test")[0]
    )
    distances = (
        np.abs(detections.boxes[:, None] - expected["steps/sgdet/input_boxes"]).max(2).min(1)
    )
    assert (distances < 1).sum() >= 76
    assert "mAP" in json.loads(cli("evaluate", "--json", data=VG_DIRECTORY, checkpoint=path))
    assert "no relation model" in cli(
        "evaluate", data=VG_DIRECTORY, checkpoint=path, effect="tde", fails=True
    )
    run = wb.train(
        VG_DIRECTORY,
        tmp_path / "run",
        detector=path,
        word_vectors=None,
        epochs=1,
        learning_rate=1e-9,
        precision="fp32",
    )
    torch.testing.assert_close(
        run.model.source.union_extractor.fc7.weight,
        tensors["roi_heads.box.feature_extractor.fc7.weight"],
    )


def test_a_decoder_that_predcls_left_untrained_is_not_used(tmp_path):
    tensors = read_sgb_tensors()
    tensors[PREDICTOR_PREFIX + "context_layer.untreated_dcd_feat"].zero_()
    assert wb.Run(save_sgb_checkpoint(tmp_path, tensors)).settings.task == "predcls"
    with pytest.raises(wb.WorkbenchError, match="trained for predcls"):
        wb.Run(tmp_path / "model.pth", task="sgdet")
