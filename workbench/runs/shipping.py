"""Builds the shipped model: `python -m workbench.runs.shipping VRD`; see docs/model-card.md."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from workbench.common.errors import WorkbenchError
from workbench.common.files import write_atomically
from workbench.common.weights import read_tensors, write_weights
from workbench.detection.open_vocabulary import RESCORED
from workbench.runs.run import Run
from workbench.runs.storage.checkpoints import SHIPPED_MODEL_PATH
from workbench.runs.storage.metadata import METADATA_FILENAME, WEIGHTS_FILENAME
from workbench.runs.storage.training_statistics import SIGNATURE_PREFIX
from workbench.runs.training.train import train

MAX_BYTES = 10_000_000
SETTINGS: dict[str, Any] = {  # all others keep their defaults
    "features": "layout",
    "epochs": 6,
    # These act only on detected boxes, and not in training.
    "open_vocabulary": RESCORED,
    "max_boxes": 40,
    "score_threshold": 1e-4,
}


def pack_run(run: Run, output_path: Path) -> None:
    """Write a run as one safetensors file, with float16 layers and no reference to its data.

    Raises:
        WorkbenchError: If the file would exceed `MAX_BYTES`.
    """
    weights = {
        name: tensor.half() if tensor.is_floating_point() and tensor.ndim > 1 else tensor
        for name, tensor in read_tensors(run.path / WEIGHTS_FILENAME).items()
        if not name.startswith(SIGNATURE_PREFIX)  # these hold the training images' boxes
    }
    metadata = json.loads((run.path / METADATA_FILENAME).read_bytes()) | {"data": None}
    weights[METADATA_FILENAME] = torch.tensor(
        list(json.dumps(metadata).encode()), dtype=torch.uint8
    )
    with write_atomically(output_path) as temporary_path:
        write_weights(temporary_path, weights)
        if (size := temporary_path.stat().st_size) > MAX_BYTES:
            raise WorkbenchError(f"The model takes {size:,} bytes, and {MAX_BYTES:,} may ship.")


def main(data: str) -> None:
    """Train on `data`, replace the shipped model, and print its validation scores."""
    with tempfile.TemporaryDirectory() as directory:
        pack_run(train(data, directory, **SETTINGS), SHIPPED_MODEL_PATH)
    print(f"Wrote {SHIPPED_MODEL_PATH}.\n{Run(SHIPPED_MODEL_PATH, data).evaluate(split='val')}")


if __name__ == "__main__":
    try:
        if len(sys.argv) != 2:
            raise WorkbenchError("Give the directory of the VRD annotations.")
        main(sys.argv[1])
    except WorkbenchError as error:
        sys.exit(f"Error: {error}")
