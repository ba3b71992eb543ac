"""The variants of plain SGB checkpoints, and of those of IETrans and PE-Net."""

import numpy as np
import pytest
import torch
import yaml

import workbench as wb
from tests.support.builders import record_effect_logits
from tests.support.parity import (
    PARITY_DATASET,
    PARITY_HEADS,
    PREDICTOR_PREFIX,
    read_sgb_tensors,
    save_sgb_checkpoint,
)

TABLE_NAME = PREDICTOR_PREFIX + "freq_bias.obj_baseline.weight"


def open_checkpoint(directory, tensors, test_config=None, task=None, **head_config):
    directory.mkdir(exist_ok=True)
    if head_config:
        config = {"MODEL": {"ROI_RELATION_HEAD": head_config}, "TEST": {"RELATION": test_config}}
        (directory / "config.yml").write_text(yaml.safe_dump(config))
    options = {"task": task} if task else {}
    return wb.Run(save_sgb_checkpoint(directory, tensors), PARITY_DATASET, **options)


def record_logits(run):
    run.model.source.detector.shape = run.metadata.shape.model_copy(update={"short_side": 96})
    return record_effect_logits(run, run.split()[0], "none")


def remove_tensors(tensors, part):
    return {name: tensor for name, tensor in tensors.items() if part not in name}


@pytest.mark.parametrize("model", ["plain-motifs", "plain-vctree"])
def test_the_causal_means_are_optional(tmp_path, model):
    tensors = read_sgb_tensors(model)
    variants = {"all": tensors, "some": remove_tensors(tensors, "untreated_")}
    runs = [open_checkpoint(tmp_path / name, x, task="sgcls") for name, x in variants.items()]
    np.testing.assert_array_equal(*map(record_logits, runs))


def test_frequency_bias_follows_the_tensors_and_the_config_of_ietrans(tmp_path):
    tensors = read_sgb_tensors("plain-motifs")
    runs = {
        "trained": open_checkpoint(tmp_path / "a", tensors),
        "inference": open_checkpoint(
            tmp_path / "b", tensors, TRAIN_USE_BIAS=False, PREDICT_USE_BIAS=True
        ),
        "off": open_checkpoint(
            tmp_path / "c", tensors, TRAIN_USE_BIAS=False, PREDICT_USE_BIAS=False
        ),
    }
    assert [run.model.head.frequency_bias for run in runs.values()] == [*runs]
    np.testing.assert_array_equal(record_logits(runs["trained"]), record_logits(runs["inference"]))
    zero_table = {TABLE_NAME: torch.zeros_like(tensors[TABLE_NAME])}
    expected = record_logits(open_checkpoint(tmp_path / "d", tensors | zero_table))
    absent = open_checkpoint(tmp_path / "e", remove_tensors(tensors, "freq_bias"))
    for run in runs["off"], absent:
        np.testing.assert_array_equal(record_logits(run), expected)


def test_up_dim_projects_the_union_features_unless_vision_is_off(tmp_path):
    tensors = read_sgb_tensors("plain-motifs")
    width = len(tensors[PREDICTOR_PREFIX + "post_cat.bias"])
    widened = dict(tensors)
    for name, dim in ("post_cat.weight", 0), ("post_cat.bias", 0), ("rel_compress.weight", 1):
        widened[PREDICTOR_PREFIX + name] = torch.cat([tensors[PREDICTOR_PREFIX + name]] * 2, dim)

    def record_projected(name, weight, bias):
        layer = {PREDICTOR_PREFIX + "up_dim.weight": weight, PREDICTOR_PREFIX + "up_dim.bias": bias}
        return record_logits(open_checkpoint(tmp_path / name, widened | layer))

    halves, zeros = torch.eye(width).repeat(2, 1) / 2, torch.zeros(2 * width)
    expected = record_logits(open_checkpoint(tmp_path / "a", tensors))
    np.testing.assert_allclose(record_projected("b", halves, zeros), expected, atol=1e-4)
    blind = record_logits(open_checkpoint(tmp_path / "c", tensors, PREDICT_USE_VISION=False))
    np.testing.assert_allclose(record_projected("d", 0 * halves, zeros + 0.5), blind, atol=1e-4)


def test_the_head_count_is_read_from_the_config_or_its_assumption_is_reported(tmp_path):
    tensors = read_sgb_tensors("transformer")
    assert "8 attention heads" in open_checkpoint(tmp_path, tensors).metadata.warnings[0]
    run = open_checkpoint(tmp_path, tensors, TRANSFORMER={"NUM_HEAD": 2})
    assert run.model.head.context.edge_encoder.layers[0].shape[1:4] == (2, 16, 16)
    assert not run.metadata.warnings
    with pytest.raises(wb.WorkbenchError, match="which 5 attention heads cannot share"):
        open_checkpoint(tmp_path, tensors, TRANSFORMER={"NUM_HEAD": 5})


def test_unsupported_sgdet_options_are_reported(tmp_path):
    test_config = {"REQUIRE_OVERLAP": True, "LATER_NMS_PREDICTION_THRES": 0.3}
    run = open_checkpoint(tmp_path, read_sgb_tensors("penet"), test_config, USE_GT_BOX=False)
    for name, warning in zip(test_config, run.metadata.warnings, strict=True):
        assert name in warning


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("penet", "out_obj.bias"),
        ("plain-vctree", "context_layer.decoder_rnn.decoderLSTM.px.bias"),
        ("transformer", "context_layer.out_obj.weight"),
    ],
)
def test_a_predcls_checkpoint_is_rejected_for_sgcls(tmp_path, model, name):
    tensors = read_sgb_tensors(model)
    tensors[PREDICTOR_PREFIX + name].zero_()
    with pytest.raises(wb.WorkbenchError, match="trained for predcls"):
        open_checkpoint(tmp_path, tensors, task="sgcls")


def test_another_predictor_is_rejected(tmp_path):
    tensors = remove_tensors(read_sgb_tensors("plain-motifs"), "obj_ctx_rnn")
    with pytest.raises(wb.WorkbenchError, match="supported ones are CausalAnalysisPredictor"):
        open_checkpoint(tmp_path, tensors)


@pytest.mark.parametrize("model", PARITY_HEADS)
def test_an_imported_run_reopens_with_the_same_logits(tmp_path, model):
    run = open_checkpoint(tmp_path, read_sgb_tensors(model))
    run.save(tmp_path / "run")
    reopened = wb.Run(tmp_path / "run", PARITY_DATASET)
    np.testing.assert_array_equal(record_logits(reopened), record_logits(run))
