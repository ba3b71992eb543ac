"""The registered code of the runs beside this file. Editing it invalidates the tests."""

import torch

import workbench as wb

SCALE = 1.0


@wb.register_context("pool")
class Pool(torch.nn.Module):
    width: int

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.single, self.pooled = (torch.nn.Linear(inputs, outputs) for _ in range(2))

    def forward(self, boxes, present):
        mean = boxes.sum(1, keepdim=True) / present.sum(1)[:, None, None]
        return torch.relu(self.single(boxes) - self.pooled(SCALE * mean))


@wb.register_loss("smooth")
def compute_smoothed_loss(logits, targets, counts):
    return torch.nn.functional.cross_entropy(logits, targets, label_smoothing=0.1)
