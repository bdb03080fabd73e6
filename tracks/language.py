import math

import torch
from torch import Tensor, nn

import raybench as rb

VOCABULARY, LENGTH, WIDTH, HEADS = 8, 12, 32, 2
ODDS = torch.tensor([0.7, 0.2, 0.1])


def grammar() -> Tensor:
    """For each pair of tokens, the three that may follow it, with the chances in `ODDS`."""
    generator = torch.Generator().manual_seed(0)
    return torch.rand(VOCABULARY, VOCABULARY, VOCABULARY, generator=generator).argsort()[..., : len(ODDS)]


def sentences(n: int) -> tuple[Tensor, Tensor]:
    """Two random tokens, then `LENGTH` that follow the grammar. Only those are predicted."""
    followers, tokens = grammar(), list(torch.randint(VOCABULARY, (2, n)))
    for _ in range(LENGTH):
        tokens.append(followers[tokens[-2], tokens[-1], torch.multinomial(ODDS, n, replacement=True)])
    text = torch.stack(tokens, dim=1)
    return text[:, :-1], text[:, 2:]


class Transformer(nn.Module):
    """One pre-norm block. Attention is written out, since the fused kernels have no second derivative."""

    def __init__(self) -> None:
        super().__init__()
        self.token = nn.Embedding(VOCABULARY, WIDTH)
        self.position = nn.Embedding(LENGTH + 1, WIDTH)
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, WIDTH))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
        self.future = nn.Buffer(torch.ones(LENGTH + 1, LENGTH + 1, dtype=torch.bool).triu(1))

    def forward(self, tokens: Tensor) -> Tensor:
        h = self.token(tokens) + self.position.weight
        q, k, v = self.qkv(h).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attention = (q @ k.mT / math.sqrt(WIDTH / HEADS)).masked_fill(self.future, -math.inf).softmax(-1)
        h = h + self.merge((attention @ v).transpose(1, 2).flatten(2))
        return self.head(h + self.mlp(h))[:, 1:]


class Language(rb.Track):
    """Predict the next token of a second-order Markov language, with a small causal transformer.

    No model can expect less than the entropy of `ODDS`: 0.802 nats a token.
    """

    task = "classification"
    model_name = "transformer_tiny"
    metric_name = "cross-entropy"
    epochs = 5
    batch_size = 32
    grid = {"lr": [0.003, 0.01, 0.03, 0.1], "weight_decay": [0.0, 1e-4, 1e-3]}

    def data(self, seed: int) -> rb.Data:
        return rb.Data(train=sentences(1024), val=sentences(512), test=sentences(512))

    def model(self) -> nn.Module:
        return Transformer()

    def criterion(self, output: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(output.transpose(1, 2), y, reduction="none").mean(1)

    def lr_scale(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2

    def linear_features(self, x: Tensor) -> Tensor:
        """At each position, the two tokens that decide the next."""
        return nn.functional.one_hot(x.unfold(1, 2, 1), VOCABULARY).flatten(2).float()
