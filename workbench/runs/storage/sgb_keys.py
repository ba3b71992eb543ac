"""The state-dict keys of Scene-Graph-Benchmark.pytorch (SGB) and its fork PE-Net."""

import re

from torch import nn

from workbench.common.weights import NamedTensors, Weights

BODY_PREFIX = "backbone.body."
BOX_PREFIX = "roi_heads.box."
RELATION_PREFIX = "roi_heads.relation."
UNION_PREFIX = RELATION_PREFIX + "union_feature_extractor."
PREDICTOR_PREFIX = RELATION_PREFIX + "predictor."
CONTEXT_PREFIX = PREDICTOR_PREFIX + "context_layer."

# Each map takes a prefix of the workbench's state-dict keys to SGB's. The first match applies.
DETECTOR_KEY_MAP = {
    **{f"fpn.inner_blocks.{level}.0": f"backbone.fpn.fpn_inner{level + 1}" for level in range(4)},
    **{f"fpn.layer_blocks.{level}.0": f"backbone.fpn.fpn_layer{level + 1}" for level in range(4)},
    "rpn.head.conv.0.0": "rpn.head.conv",
    "rpn.head": "rpn.head",
    "extractor": BOX_PREFIX + "feature_extractor",
    "classifier": BOX_PREFIX + "predictor.cls_score",
    "regressor": BOX_PREFIX + "predictor.bbox_pred",
}
EXTRACTOR_KEY_MAP = {
    "source.object_extractor.object": RELATION_PREFIX + "box_feature_extractor",
    "source.object_extractor.attribute": RELATION_PREFIX + "att_feature_extractor",
    "source.union_extractor.object": UNION_PREFIX + "feature_extractor",
    "source.union_extractor.attribute": UNION_PREFIX + "att_feature_extractor",
    "source.object_extractor": RELATION_PREFIX + "box_feature_extractor",
    "source.union_extractor": UNION_PREFIX + "feature_extractor",
    "source.reduce": UNION_PREFIX + "feature_extractor.pooler.reduce_channel.0",
    "source.mask_network": UNION_PREFIX + "rect_conv",
}
# The values of the following maps are relative to PREDICTOR_PREFIX.
CAUSAL_KEY_MAP = {
    "prior.table": "freq_bias.obj_baseline.weight",
    "pair.roles": "post_emb",
    "pair.merge": "post_cat.0",
    "spatial_gate": "spt_emb",
    "heads.context": "ctx_compress",
    "heads.gate": "ctx_gate_fc",
    "visual_head": "vis_compress",
    "geometry_node.mean": "untreated_spt",
}
PLAIN_KEY_MAP = {
    "head.prior.table": "freq_bias.obj_baseline.weight",
    "head.pair.roles": "post_emb",
    "head.pair.merge": "post_cat",
    "head.union_projection": "up_dim",
    "head.classifier": "rel_compress",
    "head.role_classifier": "ctx_compress",
}
_PENET_MLPS = {
    "subject_mlp": "W_sub",
    "object_mlp": "W_obj",
    "predicate_mlp": "W_pred",
    "union_mlp": "down_samp",
    "projection": "project_head",
}
PENET_KEY_MAP = {
    "head.input_embedding": "obj_embed1",
    "head.position": "pos_embed",
    "head.object_classifier.0": "lin_obj_cyx",
    "head.object_classifier.1": "out_obj",
    "head.class_embedding": "obj_embed",
    "head.predicate_embedding": "rel_embed",
    "head.roles": "post_emb",
    "head.visual_to_semantic": "vis2sem",
    "head.logit_scale": "logit_scale",
    "head.union_fusion.gate": "gate_pred",
    "head.union_fusion.residual": "linear_rel_rep",
    "head.union_fusion.norm": "norm_rel_rep",
    **{
        f"head.{role}_fusion.{layer}": f"{sgb_layer}_{role[:3]}"
        for role in ("subject", "object")
        for layer, sgb_layer in (("gate", "gate"), ("residual", "linear"), ("norm", "norm"))
    },
    **{
        f"head.{name}.{2 * index}": f"{sgb_name}.layers.{index}"
        for name, sgb_name in _PENET_MLPS.items()
        for index in (0, 1)
    },
}
# The keys of the following maps are relative to the context encoder, and the values to
# CONTEXT_PREFIX. In both, "*" is the index of a layer.
_TRANSFORMER_LAYER_KEY_MAP = {
    "query": "slf_attn.w_qs",
    "key": "slf_attn.w_ks",
    "value": "slf_attn.w_vs",
    "attention_output": "slf_attn.fc",
    "attention_norm": "slf_attn.layer_norm",
    "inner": "pos_ffn.w_1",
    "output": "pos_ffn.w_2",
    "output_norm": "pos_ffn.layer_norm",
}
_SHARED_KEY_MAP = {
    "input_embedding": "obj_embed1",
    "edge_embedding": "obj_embed2",
    "position": "pos_embed",
    "edge_node.mean": "untreated_edg_feat",
}
_RECURRENT_KEY_MAP = _SHARED_KEY_MAP | {
    "encoder_node.mean": "untreated_obj_feat",
    "classifier_node.mean": "untreated_dcd_feat",
    "decoder.embedding": "decoder_rnn.obj_embed",
}
_ENCODER_NAMES = {"object_encoder": "obj", "edge_encoder": "edge"}
_TREE_LSTM = "ctx_rnn.multi_layer_lstm.0.treeLSTM"
_CELL_KEY_MAP = {"direct": "px", "from_input": "iofux", "from_neighbours.0": "iofuh"}
_UPWARD_CELL_KEY_MAP = _CELL_KEY_MAP | {
    "from_input": "ioffux",
    "from_neighbours.0": "ioffuh_left",
    "from_neighbours.1": "ioffuh_right",
}
CONTEXT_KEY_MAPS = {
    "motifs": _RECURRENT_KEY_MAP
    | {f"{key}.merge": f"lin_{sgb_key}_h" for key, sgb_key in _ENCODER_NAMES.items()}
    | {
        f"{key}.{direction}.{tensor}": f"{sgb_key}_ctx_rnn.{tensor}{suffix}"
        for key, sgb_key in _ENCODER_NAMES.items()
        for direction, suffix in (("onward", ""), ("back", "_reverse"))
        for tensor in ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")
    }
    | {
        "decoder.from_input": "decoder_rnn.input_linearity",
        "decoder.from_state": "decoder_rnn.state_linearity",
        "decoder.classifier": "decoder_rnn.out_obj",
    },
    "vctree": _RECURRENT_KEY_MAP
    | {
        f"{key}.{direction}.{layer}": f"{sgb_key}_{_TREE_LSTM}_{sgb_direction}.treeLSTM.{name}"
        for key, sgb_key in _ENCODER_NAMES.items()
        for direction, sgb_direction, cell in (
            ("upward", "foreward", _UPWARD_CELL_KEY_MAP),
            ("downward", "backward", _CELL_KEY_MAP),
        )
        for layer, name in cell.items()
    }
    | {
        f"decoder.cell.{layer}": f"decoder_rnn.decoderLSTM.{name}"
        for layer, name in _CELL_KEY_MAP.items()
    }
    | {
        "decoder.classifier": "decoder_rnn.out",
        "scorer.appearance": "obj_reduce",
        "scorer.label": "emb_reduce",
        "scorer.box": "box_embed",
        "scorer.overlap": "overlap_embed",
        "scorer.node": "score_pre",
        "scorer.as_child": "score_sub",
        "scorer.as_parent": "score_obj",
        "scorer.gate": "vision_prior",
        "scorer.prior": "bi_freq_prior.weight",
    },
    "vtranse": _SHARED_KEY_MAP
    | {
        "classifier_node.mean": "untreated_obj_feat",
        "classifier": "pred_layer",
        "edge_layer": "fc_layer",
    },
    "transformer": _SHARED_KEY_MAP
    | {"position": "bbox_embed", "decoder.classifier": "out_obj"}
    | {f"{key}.projection": f"lin_{sgb_key}" for key, sgb_key in _ENCODER_NAMES.items()}
    | {
        f"{key}.layers.*.{layer}": f"context_{sgb_key}.layer_stack.*.{name}"
        for key, sgb_key in _ENCODER_NAMES.items()
        for layer, name in _TRANSFORMER_LAYER_KEY_MAP.items()
    },
}
# Means that no effect reads, layers of VCTree's decoder that are saved a second time, and the
# attribute classifier, which the causal predictor does not read.
UNUSED_TENSORS = re.compile(
    r"predictor\.(untreated_conv_spt|avg_post_ctx|untreated_feat)$|decoderLSTM\.embed_(out_)?layer\."
    r"|^roi_heads\.attribute\.(feature_extractor|predictor)\."
)
# The plain predictors save the causal predictor's means, and PE-Net has one layer that never runs.
UNUSED_PLAIN_TENSORS = re.compile(r"context_layer\.untreated_|^(freq_bias|up_dim|linear_pred)\.")


def map_weights(module: nn.Module, key_map: dict[str, str], checkpoint: NamedTensors) -> Weights:
    """Read the SGB tensor for each key of `module` that has a prefix in `key_map`."""
    patterns = {
        re.compile(re.escape(prefix).replace(r"\*", r"(\d+)") + r"(?=\.|$)"): sgb_prefix
        for prefix, sgb_prefix in key_map.items()
    }
    weights = {}
    for name, tensor in module.state_dict().items():
        for pattern, sgb_prefix in patterns.items():
            if match := pattern.match(name):
                sgb_name = match.expand(sgb_prefix.replace("*", r"\1")) + name[match.end() :]
                weights[name] = checkpoint.get_tensor(sgb_name, tensor.shape)
                break
    return weights
