"""Training of retrieval models on the graphs that a run predicts, and their reuse."""

import logging
import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from workbench.common.cache import CacheDirectory
from workbench.common.devices import Device, select_device
from workbench.common.errors import WorkbenchError
from workbench.common.files import PathLike, get_cache_root, resolve_path
from workbench.common.fingerprints import (
    compute_file_digest,
    compute_fingerprint,
    compute_legacy_file_signature,
)
from workbench.common.weights import Weights
from workbench.data.dataset import SPLITS
from workbench.data.graphs import SceneGraphs
from workbench.data.readers.captions import CaptionFiles, Captions, has_captions, load_captions
from workbench.data.vocabulary import Vocabulary
from workbench.engine.callbacks import check_callbacks
from workbench.engine.reproducibility import use_seed
from workbench.engine.trainer import Callback
from workbench.retrieval.encoder import GraphEncoder
from workbench.retrieval.image_graphs import (
    GraphSource,
    build_image_graphs,
    describe_graph_source,
    format_method_name,
    parse_graph_source,
)
from workbench.retrieval.objective import train_encoder
from workbench.retrieval.parser import GRAMMAR_VERSION, lemmatize_vocabulary, parse_captions
from workbench.retrieval.ranking import CaptionImagePairs
from workbench.retrieval.retriever import Retriever
from workbench.retrieval.settings import DEFAULT_MATCHING_WEIGHT, RetrievalSettings
from workbench.retrieval.storage import (
    FILE_SUFFIX,
    FORMAT_VERSION,
    RetrieverFile,
    RetrieverMetadata,
)
from workbench.retrieval.text_graph import TextGraph
from workbench.retrieval.vocabulary import CaptionVocabulary
from workbench.runs.image_selection import exclude_images, find_leaking_ids
from workbench.runs.run import Run
from workbench.runs.storage.metadata import RETRIEVAL_DIRECTORY, WEIGHTS_FILENAME

LEGACY_VERSIONS = 1, 2  # the file format and the grammar of retrievers without graph matching
logger = logging.getLogger("workbench")


def train_retriever(
    run: Run,
    graphs: GraphSource = "none",
    *,
    captions: CaptionFiles = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    device: Device = None,
    deterministic: bool | None = None,
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> Retriever:
    """Train a model that retrieves images by a run's graphs, or open it if it is already stored.

    Args:
        run: The relation model that predicts the graphs, on its own device.
        graphs: A `Decision`, an effect's name, "objects only" or "ground truth".
        captions: COCO-style caption files. By default, those in the dataset's directory. If it
            has none, the default of `matching_weight` is 1, which needs no training.
        out: A .safetensors file. By default, one in the run directory.
        overwrite: Whether to train again, and to replace another retrieval model at `out`.
        device: The encoder's device, as for `train`. By default, the run's.
        deterministic: As for `train`.
        callbacks: As for `train`.
        **settings: Fields of `RetrievalSettings`. The default seed is the run's.

    Raises:
        WorkbenchError: `out` holds another file, or a split has too few captions.
    """
    training = RetrieverTraining(run, captions, settings, device, deterministic, callbacks)
    source = parse_graph_source(graphs)
    path = resolve_path(out) if out else training.resolve_path(source)
    if path.suffix != FILE_SUFFIX:
        raise WorkbenchError(f"out must be a file whose name ends in {FILE_SUFFIX}; got {path}.")
    if out and path.exists():
        key = RetrieverFile.read(path).metadata.key  # raises for a damaged or an unrelated file
        if not (
            overwrite or key in (training.compute_key(source), *training.list_legacy_keys(source))
        ):
            raise WorkbenchError(
                f"{path} holds another retrieval model. Pass overwrite=True, or name another file."
            )
    if overwrite or not _is_intact(path):
        training.train_and_save({source: path})
    return training.open_retriever(source, path)


def train_retrievers(
    run: Run, graphs: Sequence[GraphSource], captions: CaptionFiles = None, **settings: Any
) -> list[Retriever]:
    """Do `train_retriever` for each of `graphs`, with one forward pass of the run per image."""
    training = RetrieverTraining(run, captions, settings)
    sources = [parse_graph_source(source) for source in graphs]
    paths = {source: training.resolve_path(source) for source in sources}
    missing_paths = {source: path for source, path in paths.items() if not _is_intact(path)}
    if missing_paths:
        training.train_and_save(missing_paths)
    return [training.open_retriever(source, paths[source]) for source in sources]


def _is_intact(path: Path) -> bool:
    try:
        RetrieverFile.read(path)
    except WorkbenchError as error:
        if path.exists():
            logger.warning("%s The retriever is trained again.", error)
        return False
    return True


class RetrieverTraining:
    """The inputs that all retrieval models of one run share. See `train_retriever`."""

    def __init__(
        self,
        run: Run,
        captions: CaptionFiles,
        settings: dict[str, Any],
        device: Device = None,
        deterministic: bool | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        check_callbacks(callbacks)
        self.run = run
        self.device = select_device(device or run.device)
        self.deterministic = deterministic
        self.callbacks = callbacks
        is_captioned = captions is not None or has_captions(run.dataset)
        defaults = {"seed": run.settings.seed} | ({} if is_captioned else {"matching_weight": 1})
        self.settings = RetrievalSettings.create(**defaults | settings)
        # Format 1 has no graph matching, so its files do not serve an explicit request for it.
        self._accepts_legacy_file = not (
            "matching_weight" in settings and self.settings.matching_weight
        )
        self.captions: Captions = {split: {} for split in SPLITS}
        if is_captioned or self.settings.has_encoder:
            self.captions = load_captions(run.dataset, captions)
        self._model_digest = compute_file_digest(self._weights_path)
        self._data_fingerprint = run.dataset.compute_fingerprint(include_images=True)
        self._key = self._hash_inputs(
            (FORMAT_VERSION, GRAMMAR_VERSION),
            self.settings,
            self._model_digest,
            self._data_fingerprint,
        )

    @property
    def _weights_path(self) -> Path:
        return self.run.path / WEIGHTS_FILENAME if self.run.path.is_dir() else self.run.path

    def _hash_inputs(
        self,
        versions: tuple[int, int],
        settings: RetrievalSettings,
        model_digest: str,
        data_fingerprint: str,
    ) -> str:
        model = model_digest, self.run.settings
        data = data_fingerprint, self.run.dataset.held_out_ids, self.captions
        return compute_fingerprint(*versions, settings, model, data)

    @cached_property
    def _legacy_keys(self) -> list[str]:
        settings = self.settings.model_copy(update={"matching_weight": DEFAULT_MATCHING_WEIGHT})
        digests = [
            (self._model_digest, self._data_fingerprint),
            (  # version 0.2.0
                compute_legacy_file_signature(self._weights_path),
                self.run.dataset.compute_legacy_fingerprint(),
            ),
        ]
        return [self._hash_inputs(LEGACY_VERSIONS, settings, *pair) for pair in digests]

    def compute_key(self, source: GraphSource) -> str:
        """Return a fingerprint of everything that determines the retriever of `source`."""
        return compute_fingerprint(self._key, source)

    def list_legacy_keys(self, source: GraphSource) -> list[str]:
        """Return the keys under which a file of format 1 may hold the retriever of `source`."""
        if not self._accepts_legacy_file:
            return []
        return [compute_fingerprint(key, source) for key in self._legacy_keys]

    def resolve_path(self, source: GraphSource) -> Path:
        """Return the retriever's file in the run directory or, if that is read-only, the cache."""
        is_writable = self.run.path.is_dir() and os.access(self.run.path, os.W_OK)
        root_directory = self.run.path if is_writable else get_cache_root()
        cache_directory = CacheDirectory(root_directory / RETRIEVAL_DIRECTORY, FILE_SUFFIX)

        def get_path(key: str) -> Path:
            name = f"{format_method_name(self.run, source)} {key[:12]}".lower()
            return cache_directory.get_path(re.sub(r"\W+", "-", name))

        for legacy_path in map(get_path, self.list_legacy_keys(source)):
            # A file of version 0.2.0 stores no warnings.
            if _is_intact(legacy_path) and not self.run.check_split("test"):
                return legacy_path
        return get_path(self.compute_key(source))

    def open_retriever(self, source: GraphSource, path: Path) -> Retriever:
        """Open the stored retriever of `source`."""
        retriever = Retriever(path, self.run.dataset, device=self.device)
        if retriever.metadata.format == 1:  # it does not store its configuration
            retriever.metadata.configuration = self._describe_inputs(source, LEGACY_VERSIONS[1])
            logger.warning(
                "%s is from an earlier version, and ranks without graph matching. To retrain it, "
                "delete it or pass overwrite=True.",
                path,
            )
        return retriever

    def _describe_inputs(self, source: GraphSource, grammar_version: int) -> dict[str, Any]:
        configuration = describe_graph_source(self.run, source)
        return configuration | {"captions": self._captions_fingerprint, "grammar": grammar_version}

    @cached_property
    def _captions_fingerprint(self) -> str:
        return compute_fingerprint(self.captions)[:8]

    @cached_property
    def duplicate_ids(self) -> tuple[str, ...]:
        """The training images that are excluded because they are also validation or test images."""
        return find_leaking_ids(self.run.split("train"), self.run.dataset)

    @cached_property
    def images(self) -> dict[str, SceneGraphs]:
        """The captioned images of each split, but all test images, so that any can be retrieved."""
        if not self.settings.has_encoder:
            return {"test": self.run.split("test")}
        images = {split: self.run.split(split) for split in SPLITS}
        images["train"] = exclude_images(images["train"], self.duplicate_ids)
        for split, graphs in images.items():
            is_captioned = [image_id in self.captions[split] for image_id in graphs.ids]
            if sum(is_captioned) < 2:
                raise WorkbenchError(
                    "Retrieval needs captions for at least two images of each split, and has "
                    f"them for {sum(is_captioned)} of {self.run.dataset.title}'s {split} split."
                )
            if split != "test":
                images[split] = graphs[is_captioned]
        return images

    def build_text_graphs(self, split: str) -> dict[str, TextGraph]:
        """Parse the captions of a split, and combine them into one graph per image id."""
        captions = self.captions[split]
        image_ids = [image_id for image_id in self.images[split].ids if image_id in captions]
        graphs = parse_captions([text for image_id in image_ids for text in captions[image_id]])
        return {
            image_id: TextGraph.concat(graphs[text] for text in captions[image_id])
            for image_id in image_ids
        }

    def train_and_save(self, paths: dict[GraphSource, Path]) -> None:
        """Train a retriever for each source, and write it to that source's path."""
        run, settings = self.run, self.settings
        warnings = run.check_split("test")  # raises if the relation model was trained on it
        text_graphs = {split: self.build_text_graphs(split) for split in self.images}
        lemmas = lemmatize_vocabulary(run.vocabulary)
        caption_vocabulary = CaptionVocabulary.from_graphs(
            list(text_graphs.get("train", {}).values()),
            settings.min_count,
            required_names=lemmas if settings.start == "overlap" else None,
        )
        queries = {
            split: caption_vocabulary.index_graphs(graphs) for split, graphs in text_graphs.items()
        }
        image_graphs = {
            split: build_image_graphs(run, images, list(paths), settings)
            for split, images in self.images.items()
        }
        for source, path in paths.items():
            gallery = image_graphs["test"][source]
            if (empty_fraction := (gallery.graphs.box_counts == 0).mean()) > 0.5:
                logger.warning(
                    "%.0f%% of the graphs have no box that scores %g. Lower the setting min_score.",
                    100 * empty_fraction,
                    settings.min_score,
                )
            weights: Weights = {}
            history = []
            if settings.has_encoder:
                training_pairs, validation_pairs = (
                    CaptionImagePairs(queries[split], image_graphs[split][source].graphs)
                    for split in ("train", "val")
                )
                with use_seed(settings.seed, self.deterministic, self.device):
                    encoder = self._build_encoder(caption_vocabulary, lemmas)
                    history = train_encoder(
                        encoder, training_pairs, validation_pairs, settings, self.callbacks
                    )
                weights = encoder.state_dict()
            metadata = RetrieverMetadata(
                key=self.compute_key(source),
                settings=settings,
                words=caption_vocabulary.names,
                names=run.vocabulary,
                lemmas=lemmas,
                about={
                    "dataset": run.dataset.title,
                    "model": run.model_name,
                    "seed": settings.seed,
                    "duplicate_count": len(self.duplicate_ids),
                    "warnings": warnings,
                    "method": format_method_name(self.run, source),
                    "protocol": run.settings.task,
                },
                history=history,
                ids=list(self.images["test"].ids),
                captions={
                    image_id: self.captions["test"][image_id] for image_id in text_graphs["test"]
                },
                text_graphs=text_graphs["test"],
                configuration=self._describe_inputs(source, GRAMMAR_VERSION),
            )
            RetrieverFile(metadata, weights, gallery, queries["test"]).write(path)

    def _build_encoder(self, vocabulary: CaptionVocabulary, lemmas: Vocabulary) -> GraphEncoder:
        encoder = GraphEncoder(vocabulary.names, lemmas, self.settings)
        if self.settings.start == "overlap":
            encoder.initialize_as_overlap(
                [vocabulary.get_entity_index(name) for name in lemmas.classes[1:]],
                [vocabulary.get_predicate_index(name) for name in lemmas.predicates[1:]],
            )
        return encoder.to(self.device)
