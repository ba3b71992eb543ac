"""The file format of a retrieval model: one safetensors file, so that writing it is atomic."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel

from workbench.common.errors import WorkbenchError
from workbench.common.weights import NamedTensors, Weights, read_tensors, write_weights
from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import Vocabulary
from workbench.retrieval.image_graphs import ScoredGraphs
from workbench.retrieval.settings import RetrievalSettings
from workbench.retrieval.text_graph import TextGraph

FORMAT_VERSION = 2  # format 1 has no predicate scores, text graphs or configuration
FILE_SUFFIX = ".safetensors"
METADATA_KEY = "card"  # the tensor that holds the metadata as UTF-8 JSON
GRAPH_ARRAY_NAMES = [
    field.name for field in fields(SceneGraphs) if field.name not in ("ids", "images")
]
SCORE_ARRAY_NAMES = ("predicates", "predicate_scores")


class RetrieverMetadata(BaseModel):
    """The JSON part of a retrieval model's file.

    Attributes:
        format: The version of the file format.
        key: A fingerprint of all inputs of the training.
        settings: The training settings.
        words: The vocabulary of the training captions.
        names: The vocabulary of the scene graphs.
        lemmas: `names`, lemmatized as the parser does.
        about: The dataset, model, method and seed, and the graphs' task as "protocol".
        history: One row per validation.
        ids: The image ids of the gallery.
        captions: The captions of each gallery image that has any.
        text_graphs: The parse of those captions, as one graph per image.
        configuration: Everything except the seed and `settings` that determines the results.
    """

    format: int = FORMAT_VERSION
    key: str
    settings: RetrievalSettings
    words: Vocabulary
    names: Vocabulary
    lemmas: Vocabulary
    about: dict[str, Any]
    history: list[dict[str, float]]
    ids: list[str]
    captions: dict[str, list[str]]
    text_graphs: dict[str, TextGraph] = {}
    configuration: dict[str, Any] = {}


class RetrieverFile(NamedTuple):
    """The contents of a retrieval model's file.

    Attributes:
        metadata: The settings, vocabularies and labels.
        weights: The state dict of the `GraphEncoder`. It is empty for `matching_weight=1`.
        gallery: The graphs of the test images.
        queries: The graphs of their captions, with the indices of `metadata.words`.
    """

    metadata: RetrieverMetadata
    weights: Weights
    gallery: ScoredGraphs
    queries: SceneGraphs

    def write(self, path: Path) -> None:
        """Write the file atomically."""
        metadata_json = bytearray(self.metadata.model_dump_json().encode())
        tensors = {METADATA_KEY: torch.frombuffer(metadata_json, dtype=torch.uint8)}
        tensors |= {f"encoder.{name}": tensor for name, tensor in self.weights.items()}
        for prefix, graphs in ("gallery", self.gallery.graphs), ("queries", self.queries):
            for name in GRAPH_ARRAY_NAMES:
                tensors[f"{prefix}.{name}"] = torch.tensor(getattr(graphs, name))
        for name in SCORE_ARRAY_NAMES:
            tensors[f"gallery.{name}"] = torch.tensor(getattr(self.gallery, name))
        write_weights(path, tensors)

    @classmethod
    def read(cls, path: Path) -> "RetrieverFile":
        """Read the file.

        Raises:
            WorkbenchError: The file is missing, damaged, of another kind or of a newer format.
        """
        # `read_tensors` also reports a missing file, whatever its suffix.
        contents = read_tensors(path) if path.suffix == FILE_SUFFIX or not path.exists() else {}
        if METADATA_KEY not in contents:
            raise WorkbenchError(f"{path} is not a retrieval model.")
        tensors = NamedTensors(contents, path)
        metadata = _parse_metadata(contents[METADATA_KEY].numpy().tobytes(), path)
        encoder_tensors = tensors.with_prefix("encoder.")
        graphs = _read_graphs(tensors.with_prefix("gallery."), metadata.ids)
        if metadata.format == 1:
            gallery = ScoredGraphs.from_graphs(graphs)
        else:
            arrays = [tensors[f"gallery.{name}"].numpy() for name in SCORE_ARRAY_NAMES]
            gallery = ScoredGraphs(graphs, *arrays)
        return cls(
            metadata,
            {name: encoder_tensors[name] for name in encoder_tensors.list_names()},
            gallery,
            _read_graphs(tensors.with_prefix("queries."), list(metadata.captions)),
        )


def _parse_metadata(metadata_json: bytes, path: Path) -> RetrieverMetadata:
    try:
        content = json.loads(metadata_json)
        if content["format"] not in range(1, FORMAT_VERSION + 1):
            raise WorkbenchError(
                f"{path} has retrieval format {content['format']}, and this workbench reads "
                f"formats up to {FORMAT_VERSION}. Upgrade the workbench."
            )
        if content["format"] == 1:
            content["settings"]["matching_weight"] = 0
            # The settings behind its graphs are unknown, so it is averaged with no other file.
            content["configuration"] = {"file": content["key"][:8]}
        return RetrieverMetadata(**content)
    except (ValueError, KeyError, TypeError):
        raise WorkbenchError(f"{path} is damaged. Delete it, and train again.") from None


def _read_graphs(tensors: NamedTensors, ids: list[str]) -> SceneGraphs:
    arrays = {name: tensors[name].numpy() for name in GRAPH_ARRAY_NAMES}
    return SceneGraphs(ids=np.array(ids, object), images=np.full(len(ids), None), **arrays)
