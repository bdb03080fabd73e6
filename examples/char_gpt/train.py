"""A small character-level GPT, trained for a few seconds on the text of Python's own help pages.

It knows nothing of raybench: its seed is written in, its knobs are constants, and it prints its loss.
"""

from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F

LEARNING_RATE = 0.005
STEPS = 150
BATCH_SIZE = 16
CONTEXT = 32
WIDTH = 48
HEADS = 4

torch.manual_seed(1337)

text = "\n".join(dict.fromkeys(" ".join(topics[name].split()) for name in sorted(topics)))
codes = {character: code for code, character in enumerate(sorted(set(text)))}
data = torch.tensor([codes[character] for character in text])
train_data, val_data = data[: len(data) * 9 // 10], data[len(data) * 9 // 10 :]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.characters = nn.Embedding(len(codes), WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(codes)))

    def forward(self, tokens):
        x = self.characters(tokens)
        return self.head(self.blocks(x + self.positions.weight))


def loss_on(source, starts):
    windows = source[starts[:, None] + torch.arange(CONTEXT + 1)]
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


model = GPT()
optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, eps=1e-8)
for step in range(1, STEPS + 1):
    loss = loss_on(train_data, torch.randint(len(train_data) - CONTEXT, (BATCH_SIZE,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 50 == 0 or step == STEPS:
        with torch.no_grad():
            val_loss = loss_on(val_data, torch.arange(0, len(val_data) - CONTEXT, 4 * CONTEXT))
        print(f"step {step}: train loss {loss:.4f}, val loss {val_loss:.4f}")
