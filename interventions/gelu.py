from torch import nn

import raybench as rb


class Gelu(rb.Intervention):
    """Replace each ReLU with a GELU."""

    track = "tabular"

    def model(self, run: rb.Run, model: nn.Module) -> nn.Module:
        model = super().model(run, model)
        layers = model.named_modules(remove_duplicate=False)
        relus = [name for name, layer in layers if isinstance(layer, nn.ReLU)]
        if not relus:
            raise rb.Unfit("The model has no nn.ReLU layer to replace.")
        for name in relus:
            model.set_submodule(name, nn.GELU())
        return model
