"""The state that a registered loss keeps in plain attributes, which a state dict would omit."""

from typing import Any

import torch
from torch import Tensor, nn

AttributeState = dict[str, dict[str, Any]]  # by submodule path and attribute name


def get_attribute_state(root: nn.Module) -> AttributeState:
    """Return each submodule's numbers and tensors that are plain attributes, not buffers."""
    return {
        path: {
            name: value.detach() if isinstance(value, Tensor) else value
            for name, value in vars(module).items()
            if name != "training" and type(value) in (bool, int, float, Tensor)
        }
        for path, module in root.named_modules()
    }


def set_attribute_state(root: nn.Module, state: AttributeState, device: torch.device) -> None:
    """Restore the attributes that `get_attribute_state` returned, with tensors on `device`."""
    for path, attributes in state.items():
        for name, value in attributes.items():
            restored = value.to(device, copy=True) if isinstance(value, Tensor) else value
            setattr(root.get_submodule(path), name, restored)
