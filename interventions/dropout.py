from torch import nn

import raybench as rb

ACTIVATIONS = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh)


class Dropout(rb.Intervention):
    """Drop units at random after each hidden activation."""

    track = "vision"
    space = {"dropout": rb.Grid([0.05, 0.1, 0.2], low=0, high=0.9)}

    def model(self, run: rb.Run, model: nn.Module) -> nn.Module:
        model = super().model(run, model)
        *hidden, _output = model.named_modules(remove_duplicate=False)
        activations = [(name, layer) for name, layer in hidden if isinstance(layer, ACTIVATIONS)]
        if not activations:
            raise rb.Unfit("The model has no activation layer, such as nn.ReLU, to put dropout after.")
        for name, layer in activations:
            model.set_submodule(name, nn.Sequential(layer, nn.Dropout(run.hp.dropout)))
        return model
