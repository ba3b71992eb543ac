"""Checks that a pretrained backbone is a plain ResNet or ResNeXt, as the detector implements it."""

import re
from pathlib import Path

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.weights import NamedTensors, check_finite

UNUSED_TENSORS = re.compile(r"^fc\.|\.num_batches_tracked$")
# timm's anti-aliased ResNets have exactly the tensors of the plain ones.
ANTI_ALIASED_ARCHITECTURE = re.compile(r"resne(x?)t(blur|aa)\d+", re.IGNORECASE)
ANTI_ALIASED_MODULE = "maxpool.1"


def check_plain_resnet(state_dict: NamedTensors, path: Path) -> None:
    """Raise a WorkbenchError if the backbone has layers that the detector would omit.

    Args:
        state_dict: The backbone's tensors, after the detector has read those that it uses. Its
            `source` is the hub name or path that the user gave.
        path: The file that holds the state dict. A `config.json` beside it names the architecture.
    """
    unused_names = [
        name
        for name in state_dict.list_names()
        if name not in state_dict.used_names and not UNUSED_TENSORS.search(name)
    ]
    unsupported_layers = sorted({name.rpartition(".")[0] or name for name in unused_names})
    config_path = path.with_name("config.json")
    config = config_path.read_text("utf-8", "replace") if config_path.is_file() else ""
    if ANTI_ALIASED_MODULE in getattr(state_dict.tensors, "_metadata", ()) or (
        ANTI_ALIASED_ARCHITECTURE.search(f"{Path(str(state_dict.source)).name} {config}")
    ):
        unsupported_layers.insert(0, "blur pooling (anti-aliased downsampling)")
    if unsupported_layers:
        raise WorkbenchError(
            f"backbone={str(state_dict.source)!r} has unsupported layers: "
            f"{format_list(unsupported_layers)}. "
            "Use a plain ResNet or ResNeXt with torchvision's tensor names."
        )
    check_finite(
        {name: state_dict.tensors[name] for name in sorted(state_dict.used_names)},
        state_dict.source,
    )
