from functools import cache

import torch
from statsmodels.datasets import co2
from torch import Tensor, nn

import raybench as rb

WINDOW = 24


@cache
def weekly_changes() -> Tensor:
    return torch.tensor(co2.load_pandas().data["co2"].ffill().to_numpy()).diff().float()


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(1, 32, batch_first=True)
        self.head = nn.Linear(32, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(x)[0][:, -1])


class Sequence(rb.Track):
    """Forecast next week's change in atmospheric CO₂, with a small GRU. A linear model does as well.

    The Mauna Loa record of 1958–2001 is C. D. Keeling and T. P. Whorf's, as statsmodels ships it.
    """

    model_name = "rnn_small"
    metric_name = "MSE"
    sampling = "fixed"
    epochs = 3
    batch_size = 64
    grid = {"lr": [0.003, 0.01, 0.03, 0.1], "weight_decay": [0.0, 1e-4, 1e-3]}

    def data(self, seed: int) -> rb.Data:
        changes = weekly_changes()
        # Cut in time order before windowing, so that no week is in two splits.
        periods = changes.tensor_split([len(changes) * 6 // 10, len(changes) * 8 // 10])
        mean, std = periods[0].mean(), periods[0].std()
        windows = [((period - mean) / std).unfold(0, WINDOW + 1, 1) for period in periods]
        return rb.Data(*((weeks[:, :-1, None], weeks[:, -1:]) for weeks in windows))

    def model(self) -> nn.Module:
        return Forecaster()

    def criterion(self, output: Tensor, y: Tensor) -> Tensor:
        return (output - y).square().mean(1)
