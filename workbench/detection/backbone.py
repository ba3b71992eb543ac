"""ResNet and ResNeXt of any size, with the frozen batch norms folded into the convolutions."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from workbench.common.weights import NamedTensors, Weights
from workbench.detection.config import Stage


def supports_weight_packing(dtype: torch.dtype) -> bool:
    """Return whether this build of torch has oneDNN kernels for `dtype` on this x86 CPU."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (is_x86 and torch.backends.mkldnn.is_available()):
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


class FoldedConv(nn.Conv2d):
    """A convolution with the frozen batch norm that follows it folded into its parameters.

    Attributes:
        gain: (out_channels, 1, 1, 1) the batch norm's factor, which `weight` includes.
    """

    gain: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        groups: int = 1,
    ) -> None:
        padding = kernel_size // 2
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, groups=groups)
        self.register_buffer("gain", torch.ones(out_channels, 1, 1, 1))
        self._geometry = self.padding, self.stride, self.dilation, self.groups
        self._converted: dict[object, tuple[Tensor, Tensor]] = {}

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_converted": {}}  # packed weights cannot be copied

    def forward(self, x: Tensor, relu: bool = True, residual: Tensor | None = None) -> Tensor:
        """Convolve a (B, in_channels, H, W) tensor, add `residual`, and apply a ReLU if `relu`.

        The result may overwrite `residual`.
        """
        if self.weight.requires_grad or x.requires_grad:
            weight, bias = self.weight, self.bias
        else:
            if torch.is_autocast_enabled(x.device.type):
                x = x.to(torch.get_autocast_dtype(x.device.type))
            weight, bias = self._convert_parameters(x)
        if weight.is_mkldnn:
            onednn = torch.ops.mkldnn
            arguments = x, weight, bias, *self._geometry
            activation: tuple[str, list[float], str] = "relu" if relu else "none", [], ""
            if residual is None:
                return onednn._convolution_pointwise(*arguments, *activation)
            return onednn._convolution_pointwise_.binary(
                residual, *arguments, "add", None, *activation
            )
        output = self._conv_forward(x, weight, bias)
        if residual is not None:
            output.add_(residual)
        return output.relu_() if relu else output

    def _convert_parameters(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the frozen weight and bias in the dtype of `x`. They are converted once.

        On a CPU the weight is also packed for oneDNN's fused kernels. `torch.compile` would
        select these too, but requires a C++ compiler and a minute of compilation.
        """
        assert self.bias is not None
        # A tensor that was created in inference mode has no version counter.
        key = x.dtype, x.device, self.weight.is_inference() or self.weight._version
        if key not in self._converted:
            weight = self.weight.detach().to(x.dtype)
            if x.is_cpu and supports_weight_packing(x.dtype):
                pack_weight = torch.ops.mkldnn._reorder_convolution_weight
                weight = pack_weight(weight, *self._geometry, x.shape)
            self._converted = {key: (weight, self.bias.detach().to(x.dtype))}
        return self._converted[key]

    def unfreeze(self) -> None:
        """Make the weight trainable. Under SGD it changes exactly as the unfolded weight would."""
        self.weight.requires_grad_().register_hook(lambda gradient: gradient * self.gain**2)


class ResidualBlock(nn.Module):
    """A basic or bottleneck block of a ResNet stage."""

    def __init__(self, in_channels: int, stage: Stage, stride: int, is_first: bool) -> None:
        super().__init__()
        if stage.bottleneck:
            first_stride, second_stride = (stride, 1) if stage.stride_in_1x1 else (1, stride)
            self.conv1 = FoldedConv(in_channels, stage.inner, 1, first_stride)
            self.conv2 = FoldedConv(stage.inner, stage.inner, 3, second_stride, stage.groups)
        else:
            self.conv1 = FoldedConv(in_channels, stage.inner, 3, stride)
            self.conv2 = FoldedConv(stage.inner, stage.outputs, 3)
        self.conv3 = FoldedConv(stage.inner, stage.outputs, 1) if stage.bottleneck else None
        is_projected = stride > 1 or in_channels != stage.outputs or (is_first and stage.projects)
        self.downsample = (
            FoldedConv(in_channels, stage.outputs, 1, stride) if is_projected else None
        )

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block to a (B, in_channels, H, W) tensor, which it may overwrite."""
        hidden = self.conv1(x)
        if self.conv3:
            hidden = self.conv2(hidden)
        residual = self.downsample(x, relu=False) if self.downsample else x
        return (self.conv3 or self.conv2)(hidden, residual=residual)


class ResNet(nn.Module):
    """A ResNet or ResNeXt without its classifier. It is frozen until `unfreeze` is called."""

    def __init__(self, stem_channels: int, stages: tuple[Stage, ...]) -> None:
        super().__init__()
        self.conv1 = FoldedConv(3, stem_channels, 7, stride=2)
        self.stages = nn.ModuleList()
        in_channels = stem_channels
        for index, stage in enumerate(stages):
            blocks = [ResidualBlock(in_channels, stage, 2 if index else 1, is_first=True)]
            in_channels = stage.outputs
            for _ in range(stage.depth - 1):
                blocks.append(ResidualBlock(in_channels, stage, 1, is_first=False))
            self.stages.append(nn.Sequential(*blocks))
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map normalized (B, 3, H, W) images to feature maps at the strides 4, 8, 16 and 32."""
        maps = [F.max_pool2d(self.conv1(images), 3, 2, 1)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]

    def unfreeze(self) -> None:
        """Make all but the stem and the first stage trainable, as in Tang et al."""
        for layer in self.stages[1:].modules():
            if isinstance(layer, FoldedConv):
                layer.unfreeze()


def read_stages(tensors: NamedTensors) -> tuple[Stage, ...]:
    """Infer the stages of a ResNet from the shapes of its tensors, under torchvision's names."""
    return tuple(_read_stage(tensors.with_prefix(f"layer{number}.")) for number in range(1, 5))


def _read_stage(tensors: NamedTensors) -> Stage:
    first_weight, second_weight = tensors["0.conv1.weight"], tensors["0.conv2.weight"]
    is_bottleneck = first_weight.shape[-1] == 1
    return Stage(
        depth=max(int(name.split(".")[0]) for name in tensors.list_names()) + 1,
        inner=len(first_weight),
        outputs=len(tensors["0.conv3.weight"] if is_bottleneck else second_weight),
        groups=len(first_weight) // second_weight.shape[1],
        bottleneck=is_bottleneck,
        projects="0.downsample.0.weight" in tensors.list_names(),
    )


def fold_resnet(body: ResNet, tensors: NamedTensors, stem: str, epsilon: float) -> Weights:
    """Fold the batch norms of a ResNet into its convolutions.

    Args:
        body: The model that the result is for.
        tensors: The ResNet's tensors, under torchvision's names.
        stem: The name prefix of the first convolution and its batch norm.
        epsilon: The batch norms' epsilon.

    Returns:
        A state dict for `body`.
    """
    folded: Weights = {}
    for name, layer in body.named_modules():
        if not isinstance(layer, FoldedConv):
            continue
        *parents, kind = name.split(".")
        prefix = f"layer{int(parents[1]) + 1}.{parents[2]}." if parents else stem
        block = tensors.with_prefix(prefix)
        conv, norm = (f"{kind}.0", f"{kind}.1") if kind == "downsample" else (kind, f"bn{kind[-1]}")
        scale, shift, mean, variance = (
            block.get_tensor(f"{norm}.{part}", (layer.out_channels,)).float()
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        gain = (scale / (variance + epsilon).sqrt()).view(-1, 1, 1, 1)
        folded[f"{name}.gain"] = gain
        folded[f"{name}.weight"] = block.get_tensor(f"{conv}.weight", layer.weight.shape) * gain
        folded[f"{name}.bias"] = shift - mean * gain.flatten()
    return folded
