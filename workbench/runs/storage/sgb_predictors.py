"""The relation predictor of an SGB checkpoint: its settings, its weights and its training task."""

from dataclasses import replace
from typing import Any

import torch

from workbench.common.errors import WorkbenchError
from workbench.common.registry import bypass_user_components
from workbench.common.settings import Settings
from workbench.common.weights import NamedTensors, Weights
from workbench.models.contexts.transformer import DEFAULT_HEAD_COUNT
from workbench.runs.storage import sgb_keys
from workbench.runs.storage.build import build_model
from workbench.runs.storage.metadata import RunMetadata
from workbench.runs.storage.sgb_config import SgbConfig
from workbench.runs.storage.sgb_keys import CONTEXT_PREFIX, PREDICTOR_PREFIX

# A layer that only one context encoder has.
CONTEXT_LAYERS = {
    "pred_layer": "vtranse",
    "score_pre": "vctree",
    "context_obj": "transformer",
    "obj_ctx_rnn": "motifs",
}
# SGB initializes these to 0.
DECODER_BIASES = {
    "motifs": ("decoder.from_input.bias", "decoder.from_state.bias"),
    "vctree": ("decoder.cell.direct.bias",),
    "transformer": (),
}


def infer_settings(checkpoint: NamedTensors, config: SgbConfig) -> tuple[Settings, list[str]]:
    """Infer the settings from the tensors' names and shapes, and from the training configuration.

    Returns:
        The settings, and a warning for each assumption or unsupported option.

    Raises:
        WorkbenchError: If the predictor is none of those that can be imported.
    """
    predictor = checkpoint.with_prefix(PREDICTOR_PREFIX)
    context = checkpoint.with_prefix(CONTEXT_PREFIX)
    layers, context_layers = _list_children(predictor), _list_children(context)
    model = next((name for layer, name in CONTEXT_LAYERS.items() if layer in context_layers), None)
    warnings = config.list_warnings()
    values: dict[str, Any]
    if {"W_pred", "down_samp"} <= layers:
        values = {
            "model": "penet",
            "embedding_width": predictor["obj_embed1.weight"].shape[-1],
            "hidden_width": len(predictor["lin_obj_cyx.weight"]),
            "pair_width": len(predictor["post_emb.weight"]),
            "position_width": len(predictor["pos_embed.2.weight"]),
        }
    elif model is None:
        raise WorkbenchError(
            f"The predictor of {checkpoint.source} cannot be imported. The supported ones are "
            "CausalAnalysisPredictor, MotifPredictor, VCTreePredictor, TransformerPredictor and "
            "PrototypeEmbeddingNetwork."
        )
    else:
        position_layer = "bbox_embed.3" if model == "transformer" else "pos_embed.2"
        values = {
            "model": model,
            "embedding_width": context["obj_embed1.weight"].shape[-1],
            "hidden_width": predictor["post_emb.weight"].shape[-1],
            "position_width": len(context[f"{position_layer}.weight"]),
        }
        if layers & {"vis_compress", "spt_emb"}:
            values["fusion"] = "gate" if "ctx_gate_fc" in layers else "sum"
            values["pair_width"] = predictor["ctx_compress.weight"].shape[-1]
        else:
            values["fusion"] = "none"
            values["pair_width"] = len(predictor["post_cat.weight"])
            values["plain"] = _infer_plain_options(layers, config)
    if model == "transformer":
        values["transformer"] = _infer_transformer_shape(context, config)
        if config.head_count is None:
            warnings.append(
                f"The Transformer is assumed to have {DEFAULT_HEAD_COUNT} attention heads, since "
                "no config.yml beside the checkpoint states NUM_HEAD."
            )
    values = bypass_user_components(values)
    settings = Settings.create(preset="paper", intervention="release", word_vectors=None, **values)
    return settings, warnings


def _list_children(tensors: NamedTensors) -> set[str]:
    return {name.split(".")[0] for name in tensors.list_names()}


def _infer_plain_options(layers: set[str], config: SgbConfig) -> dict[str, Any]:
    """Only IETrans has TRAIN_USE_BIAS. It saves the frequency bias even if it does not use it."""
    is_ietrans = config.train_use_bias is not None
    if "freq_bias" not in layers or (is_ietrans and config.predict_use_bias is False):
        frequency_bias = "off"
    else:
        frequency_bias = "inference" if config.train_use_bias is False else "trained"
    return {"frequency_bias": frequency_bias, "use_vision": config.use_vision is not False}


def _infer_transformer_shape(context: NamedTensors, config: SgbConfig) -> dict[str, int]:
    head_count = config.head_count or DEFAULT_HEAD_COUNT
    layer = context.with_prefix("context_obj.layer_stack.0.")
    key_count, value_count = (len(layer[f"slf_attn.{name}.weight"]) for name in ("w_ks", "w_vs"))
    if key_count % head_count or value_count % head_count:
        raise WorkbenchError(
            f"{context.source} has keys of width {key_count} and values of width {value_count}, "
            f"which {head_count} attention heads cannot share. Put its config.yml beside it, with "
            "MODEL.ROI_RELATION_HEAD.TRANSFORMER.NUM_HEAD."
        )
    return {
        "object_layers": len(_list_children(context.with_prefix("context_obj.layer_stack."))),
        "edge_layers": len(_list_children(context.with_prefix("context_edge.layer_stack."))) or 1,
        "head_count": head_count,
        "key_width": key_count // head_count,
        "value_width": value_count // head_count,
        "inner_width": len(layer["pos_ffn.w_1.weight"]),
    }


def count_predicates(checkpoint: NamedTensors, settings: Settings) -> int:
    """Return the number of predicates, including the background."""
    layer = "rel_embed" if settings.model == "penet" else _get_classifier_name(settings)
    return len(checkpoint[f"{PREDICTOR_PREFIX}{layer}.weight"])


def _get_classifier_name(settings: Settings) -> str:
    has_own_name = settings.fusion == "none" and settings.model != "vctree"
    return "rel_compress" if has_own_name else "ctx_compress"


def _is_causal(settings: Settings) -> bool:
    return settings.model != "penet" and settings.fusion != "none"


def _get_context_path(settings: Settings) -> str:
    return "context." if _is_causal(settings) else "head.context."


def convert_relation_weights(metadata: RunMetadata, checkpoint: NamedTensors) -> Weights:
    """Return the weights of the model of `metadata`, except those of its detector."""
    settings = metadata.settings
    with torch.device("meta"):
        model = build_model(metadata, torch.device("meta"))
    is_causal = _is_causal(settings)
    if settings.model == "penet":
        predictor_key_map = sgb_keys.PENET_KEY_MAP
    elif is_causal:
        predictor_key_map = sgb_keys.CAUSAL_KEY_MAP
    else:
        classifier_key = {"head.classifier": _get_classifier_name(settings)}
        predictor_key_map = sgb_keys.PLAIN_KEY_MAP | classifier_key
    key_map = sgb_keys.EXTRACTOR_KEY_MAP | {
        key: PREDICTOR_PREFIX + sgb_key for key, sgb_key in predictor_key_map.items()
    }
    for key, sgb_key in sgb_keys.CONTEXT_KEY_MAPS.get(settings.model, {}).items():
        if is_causal or not key.endswith(".mean"):
            key_map[_get_context_path(settings) + key] = CONTEXT_PREFIX + sgb_key
    if settings.model == "transformer":
        checkpoint = _convert_transformer_layout(checkpoint, settings.embedding_width)
    if not is_causal:
        names = checkpoint.with_prefix(PREDICTOR_PREFIX).list_names()
        unused_names = filter(sgb_keys.UNUSED_PLAIN_TENSORS.search, names)
        checkpoint.used_names.update(PREDICTOR_PREFIX + name for name in unused_names)
    # SGB stores no mean label, and a model without a causal graph has no other means either.
    weights = {
        name: torch.full(buffer.shape, torch.nan)
        for name, buffer in model.named_buffers()
        if name.endswith("_node.mean")
    }
    weights["trained"] = torch.ones(len(metadata.vocabulary.predicates), dtype=torch.bool)
    return weights | sgb_keys.map_weights(model, key_map, checkpoint)


def _convert_transformer_layout(checkpoint: NamedTensors, embedding_width: int) -> NamedTensors:
    """Make the 1x1 convolutions linear, and put the label embedding first in the edge input."""
    tensors = {
        name: tensor.squeeze(-1) if ".pos_ffn." in name and tensor.ndim == 3 else tensor
        for name, tensor in checkpoint.tensors.items()
    }
    name = CONTEXT_PREFIX + "lin_edge.weight"
    tensors[name] = checkpoint[name].roll(embedding_width, 1)
    return replace(checkpoint, tensors=tensors)


def has_untrained_decoder(weights: Weights, settings: Settings) -> bool:
    """Return whether the label decoder is as SGB initializes it, and so as PredCls leaves it.

    VTransE has no decoder, and trains its classifier in every task.
    """
    if settings.model == "penet":
        return not weights["head.object_classifier.1.bias"].any()
    if settings.model not in DECODER_BIASES:
        return False
    context = NamedTensors(weights, settings.model, _get_context_path(settings))
    classifier = context["decoder.classifier.weight"]
    biases = [context[name] for name in DECODER_BIASES[settings.model]]
    return bool(
        (biases and not any(bias.any() for bias in biases))
        or classifier.abs().max() <= classifier.shape[1] ** -0.5  # the range of a new nn.Linear
        # Only a decoder that runs updates VCTree's mean. MOTIFS updates its mean in every task.
        or (context["edge_node.mean"].any() and not context["classifier_node.mean"].any())
    )
