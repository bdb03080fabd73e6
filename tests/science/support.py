"""Loading built-ins as users' files are loaded, and training them briefly."""

import pytest
import torch
from torch import nn

import raybench as rb
from raybench.builtin_files import builtin_files
from raybench.plugins.loading import load_file
from raybench.plugins.space import read_space
from raybench.protocol.design import FIRST_TUNING_SEED
from raybench.protocol.grids import first_configs
from raybench.training.factory import RunFactory
from raybench.training.reference import train

TRACKS = list(builtin_files("tracks"))
IDEAS = list(builtin_files("interventions"))
SEED = FIRST_TUNING_SEED
OPTIONAL = {"vision": "sklearn", "sequence": "statsmodels", "mnist1d": "mnist1d"}


def track(name):
    if name in OPTIONAL:
        pytest.importorskip(OPTIONAL[name])
    try:
        (found,) = load_file(builtin_files("tracks")[name])
    except rb.InputError as error:
        if "Fashion-MNIST is not here" not in error.cause:
            raise
        pytest.skip(error.cause)
    return found


def marked_slow(names, *slow):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in slow)) for name in names]


def idea(name):
    (found,) = load_file(builtin_files("interventions")[name])
    return found


def names_in(plugin):
    """The helpers in a plug-in's file."""
    return __import__(plugin.__module__)


def _middle(axis):
    return axis.values[len(axis.values) // 2] if axis.values else first_configs({"knob": axis}, 1)[0]["knob"]


def middle_config(plugin, **changes):
    space = read_space(plugin.space, plugin.name)
    return {
        "lr": 0.01,
        **{knob: _middle(axis) for knob, axis in space.items()},
        **changes,
    }


def flat(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


class Small(rb.Track):
    """A smooth three-layer network on 24 points: small enough for dense Jacobians and Hessians."""

    epochs = 3
    batch_size = 8

    def data(self, seed):
        inputs = [torch.randn(24, 3) for _ in range(3)]
        return rb.Data(*((x, x.sum(1, keepdim=True).sin() + x[:, :1]) for x in inputs))

    def model(self):
        return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))

    def criterion(self, output, y):
        return (output - y).square().mean(1)


def started(plugin, config, on=Small):
    return RunFactory(on, plugin, dtype=torch.float64).start(config, SEED)


def trained(plugin, config, on=Small):
    """A finished run in float64."""
    factory = RunFactory(on, plugin, dtype=torch.float64)
    run = factory.start(config, SEED)
    train(run, factory.seed_data(SEED))
    return run
