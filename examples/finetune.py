# pip install transformers
# raybench sweep weight_ema --track examples/finetune.py --tune-seeds 1 --seeds 6 --grid ema_decay=0.8

import copy
import random
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import raybench as rb

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
THINGS = ["plot", "acting", "music", "ending", "dialogue", "camera work"]
OPINIONS = [
    ["dull", "clumsy", "tiresome", "forgettable", "shallow", "a mess", "lifeless", "overlong"],
    ["superb", "moving", "clever", "memorable", "gripping", "a delight", "fresh", "elegant"],
]


def review() -> dict[str, Any]:
    """A made-up review, so that the example needs no data set. A `datasets.Dataset` gives the same dicts."""
    liked, negated = random.randrange(2), random.random() < 0.3
    opinion = random.choice(OPINIONS[liked != negated])
    return {"text": f"The {random.choice(THINGS)} was {'not ' * negated}{opinion}.", "label": liked}


@cache
def pretrained() -> tuple[Any, nn.Module]:
    """Read once in each worker. Give a `revision` too, since a download is not part of a run's id."""
    # Loading draws random numbers, and a cached result that drew any is made again for each run.
    with torch.random.fork_rng([]):
        return AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)


class Classifier(nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder.requires_grad_(False)
        encoder.encoder.layer[-1].requires_grad_(True)
        self.head = nn.Linear(encoder.config.hidden_size, 2)

    def forward(self, **tokens: Tensor) -> Tensor:
        mask = tokens["attention_mask"].unsqueeze(2)
        states = self.encoder(**tokens).last_hidden_state * mask
        return self.head(states.sum(1) / mask.sum(1))


class Reviews(rb.Track):
    """Fine-tune the last layer of MiniLM to tell liking from dislike."""

    task = "classification"
    model_name = "MiniLM-L6"
    metric_name = "cross-entropy"
    epochs = 3
    batch_size = 8
    grid = {"lr": [1e-3, 3e-3]}

    def data(self, seed: int) -> rb.Data:
        return rb.Data(*([review() for _ in range(size)] for size in (64, 24, 48)))

    def collate(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        tokens = pretrained()[0]([example["text"] for example in examples], padding=True, return_tensors="pt")
        return {**tokens, "label": torch.tensor([example["label"] for example in examples])}

    def model(self) -> nn.Module:
        return Classifier(copy.deepcopy(pretrained()[1]))

    def criterion(self, output: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(output, y, reduction="none")
