"""Small pretrained models with random weights, saved in the layout of a hub repository."""

import string

import torch
import transformers

SWIN = {"embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4, "window_size": 2}
ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VOCABULARY_SIZE = 1100


def create_tokenizer(**options):
    """Return a tokenizer with one token per letter, and BERT's ids for the delimiters."""
    tokens = [f"[unused{index}]" for index in range(VOCABULARY_SIZE)]
    tokens[0], tokens[1012], tokens[1029] = "[PAD]", ".", "?"
    tokens[100:104] = "[UNK]", "[CLS]", "[SEP]", "[MASK]"
    tokens[200:254] = "-", ",", *(x + y for x in ("", "##") for y in string.ascii_lowercase)
    return transformers.BertTokenizer({x: index for index, x in enumerate(tokens)}, **options)


def create_owl(prefix):
    config = getattr(transformers, f"{prefix}Config")(
        text_config=ENCODER | {"vocab_size": VOCABULARY_SIZE, "max_position_embeddings": 32},
        vision_config=ENCODER | {"image_size": 64, "patch_size": 16},
        projection_dim=16,
    )
    model = getattr(transformers, f"{prefix}ForObjectDetection")(config)
    for head in model.box_head, model.class_head:  # the default initialization saturates them
        for parameter in head.parameters():
            torch.nn.init.normal_(parameter, std=0.2)
    images = getattr(transformers, f"{prefix}ImageProcessor")(size={"height": 64, "width": 64})
    tokenizer = create_tokenizer(model_input_names=["input_ids", "attention_mask"])
    return model, getattr(transformers, f"{prefix}Processor")(images, tokenizer)


def create_grounding_dino():
    config = transformers.GroundingDinoConfig(
        backbone_config=transformers.SwinConfig(**SWIN, out_indices=[2, 3, 4]),
        text_config=transformers.BertConfig(**ENCODER, vocab_size=VOCABULARY_SIZE),
        **dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 64),
        encoder_layers=1,
        decoder_layers=2,
        num_queries=10,
        max_text_len=24,
    )
    images = transformers.GroundingDinoImageProcessor(
        size={"shortest_edge": 64, "longest_edge": 128}
    )
    processor = transformers.GroundingDinoProcessor(images, create_tokenizer())
    return transformers.GroundingDinoForObjectDetection(config), processor


def create_omdet_turbo():
    widths = "encoder_hidden_dim", "decoder_hidden_dim", "task_encoder_hidden_dim"
    widths += "encoder_dim_feedforward", "decoder_dim_feedforward"
    config = transformers.OmDetTurboConfig(
        backbone_config=transformers.SwinConfig(**SWIN, out_indices=[2, 3, 4]),
        text_config=transformers.CLIPTextConfig(**ENCODER, vocab_size=VOCABULARY_SIZE),
        **dict.fromkeys(widths, 32),
        **dict.fromkeys(
            ("text_projection_in_dim", "text_projection_out_dim", "class_embed_dim"), 16
        ),
        apply_layernorm_after_vision_backbone=False,
        encoder_in_channels=[16, 32, 64],
        vision_features_channels=[32] * 3,
        image_size=64,
        decoder_num_layers=1,
        num_queries=10,
    )
    images = transformers.DetrImageProcessor(size={"height": 64, "width": 64}, do_pad=False)
    processor = transformers.OmDetTurboProcessor(images, create_tokenizer())
    return transformers.OmDetTurboForObjectDetection(config), processor


def create_dinov2(**options):
    config = transformers.Dinov2Config(**ENCODER, patch_size=56, image_size=112, **options)
    return transformers.Dinov2Model(config), transformers.BitImageProcessor()


def create_text_encoder():
    config = transformers.BertConfig(**ENCODER, vocab_size=VOCABULARY_SIZE)
    return transformers.BertModel(config), create_tokenizer()


FACTORIES = {
    "owlvit": lambda: create_owl("OwlViT"),
    "owlv2": lambda: create_owl("Owlv2"),
    "grounding-dino": create_grounding_dino,
    "omdet-turbo": create_omdet_turbo,
    "dinov2": create_dinov2,
    "bert": create_text_encoder,
}


def save_model(model_type, directory, seed=0, **options):
    """Write a model and its processor to `directory`, and return its path as a string."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        for part in FACTORIES[model_type](**options):
            part.save_pretrained(directory)
    return str(directory)
