"""Losses for `tabular`, which raybench and its peers share.

Fifty pair one of ten ways to weigh an error with one of five penalties on a knob. `l1_K` has no knob.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

STRENGTHS = [0.001, 0.01, 0.1]
L1_UNIT = 1e-7
"""`l1_K` adds K times this much of the weights' L1 norm."""

ERRORS = {
    "square": lambda e: e.square(),
    "absolute": lambda e: e.abs(),
    "huber": lambda e: F.huber_loss(e, torch.zeros_like(e), reduction="none", delta=0.3),
    "log_cosh": lambda e: e.cosh().log(),
    "cauchy": lambda e: e.square().log1p(),
    "charbonnier": lambda e: (e.square() + 0.01).sqrt(),
    "welsch": lambda e: 1 - (-e.square() / 2).exp(),
    "geman": lambda e: e.square() / (1 + e.square()),
    "tube": lambda e: (e.abs() - 0.05).relu().square(),
    "expectile": lambda e: torch.where(e > 0, 0.55, 0.45) * e.square(),
}
PENALTIES = {
    "ridge": lambda model, output, y: sum(layer.weight.square().mean() for layer in model[::2]),
    "lasso": lambda model, output, y: sum(layer.weight.abs().mean() for layer in model[::2]),
    "groups": lambda model, output, y: (model[0].weight.square().sum(0) + 1e-8).sqrt().mean(),
    "unbiased": lambda model, output, y: (output - y).mean().square(),
    "spread": lambda model, output, y: (output.square().mean() - y.square().mean()).square(),
}
NAMES = [f"{error}_{penalty}" for penalty in PENALTIES for error in ERRORS]


def loss(name: str, config: dict, model: nn.Module, output: Tensor, y: Tensor) -> Tensor:
    first, _, last = name.rpartition("_")
    if first == "l1":
        size = sum(weight.abs().sum() for weight in model.parameters())
        return (output - y).square().mean() + int(last) * L1_UNIT * size
    return ERRORS[first](output - y).mean() + config["strength"] * PENALTIES[last](model, output, y)
