"""Small backbones with random weights."""

import torch
from torchvision.models.resnet import Bottleneck, ResNet


def build_small_resnet(block=Bottleneck, **options):
    """Return a small torchvision ResNet whose batch norms are not the identity."""
    torch.manual_seed(0)
    network = ResNet(block, [1, 2, 1, 1], **options).eval()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            for tensor in layer.weight.data, layer.running_var:
                tensor.uniform_(0.5, 1)
            layer.running_mean.normal_(0, 0.1)
    return network


def save_small_siglip(directory):
    """Save a SigLIP image encoder with 4 x 4 patches of 8 pixels, and return it."""
    from transformers import SiglipVisionConfig, SiglipVisionModel

    torch.manual_seed(0)
    config = SiglipVisionConfig(
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=32,
        patch_size=8,
    )
    network = SiglipVisionModel(config).eval()
    for parameter in network.head.parameters():  # the initial attention is almost uniform
        parameter.data.normal_(0, 0.35)
    network.save_pretrained(directory)
    return network
