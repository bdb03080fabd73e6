"""Tells which of a model's weights were never trained, so that they can be left out of a saved one."""

from typing import Any

from torch import nn

from raybench.plugins.run import Run
from raybench.training.torch_compat import writes_to


def frozen_weights(model: nn.Module) -> dict[str, int]:
    """Return the name of each weight that takes no gradient, with the number of writes that it has had."""
    named = model.named_parameters(remove_duplicate=False)
    return {name: writes_to(weight) for name, weight in named if not weight.requires_grad}


def kept_state(run: Run, predictor: nn.Module) -> dict[str, Any]:
    """Return the predictor's `state_dict`, less the weights that the run noted as frozen and never changed.

    They are found in the trained model, since a predictor such as an average may be frozen as a whole.
    """
    still = frozen_weights(run.model) if run._frozen else {}
    left_out = {name for name, writes in run._frozen.items() if still.get(name) == writes}
    return {name: value for name, value in predictor.state_dict().items() if name not in left_out}
