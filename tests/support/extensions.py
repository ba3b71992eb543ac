"""One user component of each kind, which tests run as a notebook cell or as WORKBENCH_IMPORT."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import nn
from torch.nn import functional as F

import workbench as wb


@wb.register_head("mlp")
class MlpHead(wb.RelationHead):
    def __init__(
        self, settings, feature_width, class_count, predicate_count, *, width: PositiveInt = 8
    ):
        super().__init__(settings, feature_width, class_count, predicate_count)
        self.hidden = nn.Linear(feature_width + self.pair_geometry_width, width)
        self.classifier = nn.Linear(width, predicate_count)

    def forward(self, objects, pair_indices, union_features):
        geometry = self.compute_pair_geometry(objects, pair_indices)
        hidden = self.hidden(torch.cat([union_features, geometry], 1)).relu()
        return wb.HeadOutput(self.classifier(hidden), intermediates={"hidden": hidden})

    def compute_losses(self, output):
        return {"sparsity": 0.01 * output.intermediates["hidden"].mean()}


@wb.register_loss("margin")
class MarginLoss(wb.PredicateLoss):
    def __init__(self, predicate_counts, *, growth: float = 0.0):
        super().__init__(predicate_counts)
        self.margins = nn.Parameter(torch.rand(len(predicate_counts)))
        self.growth = growth
        self.call_count = 0

    def forward(self, logits, targets):
        self.call_count += 1
        scale = 1 + self.growth * self.call_count
        return F.cross_entropy(scale * logits + self.margins, targets, 1 / self.predicate_counts)


@wb.register_auxiliary_loss("probe")
class ProbeLoss(wb.AuxiliaryLoss):
    def __init__(self, settings, feature_width, class_count, predicate_counts, *, weight=1.0):
        super().__init__(settings, feature_width, class_count, predicate_counts)
        self.probe = nn.Linear(feature_width, class_count)
        self.weight = weight

    def forward(self, output, batch):
        self.weight *= 0.99
        logits = self.probe(output.objects.features)
        return {"probe": self.weight * F.cross_entropy(logits, output.objects.labels)}


@wb.register_auxiliary_loss("constant")
def compute_constant_loss(output, batch, *, value: float = 1.0):
    return value + 0 * output.intermediates["predicate_logits"].sum()


@wb.register_pair_sampler("fewer")
class FewerBackgroundPairs(wb.PairSampler):
    def __init__(self, settings, *, fraction: Annotated[float, Field(ge=0, le=1)] = 1.0):
        super().__init__(settings)
        self.fraction = fraction

    def sample_pairs(self, proposals, targets, rng):
        samples = super().sample_pairs(proposals, targets, rng)
        return samples[(samples[:, 2] > 0) | (rng.random(len(samples)) < self.fraction)]


@wb.register_image_sampler("leading")
def sample_leading_images(graphs, rng, *, image_count: PositiveInt = 1000):
    return rng.integers(min(image_count, len(graphs)), size=len(graphs))


@wb.register_transform("merge")
def merge_predicates(graphs, vocabulary, *, source: PositiveInt = 1):
    graphs.relations[graphs.relations[:, 2] == source, 2] = 1
    return graphs


@wb.register_metric("early")
class EarlyRecall(wb.Metric):
    def __init__(self, config, *, k: PositiveInt = 1):
        super().__init__(config)
        self.k = k
        self.hits = []

    def update(self, targets, predictions, matches):
        self.hits += (matches.target_ranks < self.k).tolist()

    def merge_state(self, other):
        self.hits += other.hits

    def compute(self):
        return {f"early@{self.k}": 100 * float(np.mean(self.hits))}


@wb.register_features("areas", reads_images=False)
class AreaExtractor(wb.LayoutExtractor):
    def __init__(self, config, *, scale: float = 1.0):
        super().__init__(config.settings.feature_width)
        self.projection = nn.Linear(1, self.feature_width)
        self.scale = scale

    def forward(self, batch):
        objects = super().forward(batch)
        areas = (batch.boxes[:, 2:] - batch.boxes[:, :2] + 1).prod(1, keepdim=True)
        return replace(
            objects, features=objects.features + self.scale * self.projection(areas.log())
        )


@wb.register_detector("stored")
class StoredDetector(wb.ObjectDetector):
    def __init__(self, vocabulary, device, *, path: Path | None = None):
        super().__init__(vocabulary, device)
        self.records = json.loads(path.read_text())

    def detect_objects(self, graphs, max_boxes, score_threshold):
        assert not len(graphs.boxes)
        records = [self.records[image_id] for image_id in graphs.ids]
        boxes, labels = (
            np.concatenate([record[key] for record in records]) for key in ("boxes", "labels")
        )
        counts = [len(record["labels"]) for record in records]
        return graphs.replace_boxes(counts, boxes, labels, np.ones(len(labels)))


@wb.register_reader("lines")
class LinesReader(wb.DatasetReader):
    def __init__(self, *, scale: float = 1.0):
        self.scale = scale

    def detect_format(self, directory):
        return directory.find_entry("*.scenes") is not None

    def read_dataset(self, directory, image_index, options):
        stored = {}
        for path in directory.find_entries("*.scenes"):
            records = map(json.loads, path.read_text().splitlines())
            stored[path.stem] = wb.SceneGraphs.concat(
                [
                    wb.SceneGraphs.single(image_id, self.scale * np.array(boxes), labels, relations)
                    for image_id, boxes, labels, relations in records
                ]
            )
        return wb.Dataset(directory.name, wb.Vocabulary.from_names("abc", "xyz"), stored, "lines")


@wb.register_callback("interrupt")
class InterruptCallback(wb.Callback):
    def __init__(self, *, step: int = 1):
        self.step = step

    def on_step_end(self, trainer, losses):
        if trainer.step == self.step:
            raise wb.WorkbenchError(f"Interrupted at step {self.step}.")
