# pip install transformers peft
# raybench sweep clip --track examples/lora.py --protocol lean --grid clip=0.3 --keep-trained

import inspect
import math
import os
import random
from functools import cache
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import raybench as rb

MODEL = "distilbert/distilgpt2"
IGNORED, LONGEST = -100, 16


@cache
def tokenizer() -> Any:
    return AutoTokenizer.from_pretrained(MODEL)


def summaries() -> list[tuple[str, str]]:
    """Names from Python's library and the first lines of their docstrings, so that no data set is needed."""
    members = {name: value for module in (math, os, random) for name, value in inspect.getmembers(module)}
    documented = {name: value.__doc__ for name, value in members.items() if inspect.isroutine(value)}
    return [(name, doc.strip().splitlines()[0]) for name, doc in documented.items() if doc and name[0] != "_"]


def example(name: str, summary: str) -> tuple[Tensor, Tensor]:
    """The tokens, and the next token at each position. Those of the prompt are not predicted."""
    prompt, answer = tokenizer()([f"{name}:", f" {summary}"])["input_ids"]
    targets = [IGNORED] * (len(prompt) - 1) + answer
    return torch.tensor((prompt + answer)[:-1][:LONGEST]), torch.tensor(targets[:LONGEST])


class Docstrings(rb.Track):
    """Teach DistilGPT2 to describe a function from its name, with LoRA."""

    task = "classification"
    model_name = "DistilGPT2 with LoRA"
    metric_name = "cross-entropy of a token"
    sampling = "resplit"
    rank = 8
    steps = 8
    validate_every = 4
    batch_size = 4
    grid = {"lr": [0.003, 0.01]}

    def data(self, seed: int) -> rb.Data:
        examples = [example(*pair) for pair in random.sample(summaries(), 64)]
        return rb.Data(examples[:32], examples[32:44], examples[44:])

    def collate(self, examples: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        # The padding comes last, where a causal model does not look, so it needs no attention mask.
        x, y = map(list, zip(*examples, strict=True))
        return pad_sequence(x, batch_first=True), pad_sequence(y, batch_first=True, padding_value=IGNORED)

    def model(self) -> nn.Module:
        adapters = LoraConfig(
            r=self.rank, lora_alpha=2 * self.rank, fan_in_fan_out=True, task_type="CAUSAL_LM"
        )
        return get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), adapters)

    def forward(self, model: nn.Module, x: Tensor) -> Any:
        return model(input_ids=x, use_cache=False).logits

    def counted(self, y: Tensor) -> Tensor:
        return y != IGNORED

    def criterion(self, output: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(output.flatten(0, 1), y.flatten(), reduction="none").view_as(y)

    def further_metrics(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {"accuracy": output.argmax(2) == y}
