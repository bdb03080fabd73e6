"""The `tabular` baseline in hand-written JAX: `jit` around `vmap` over seeds around `scan` over steps.

As in lanes, each run draws its data, weights and order, trains on every example of each epoch, and scores
both held-out splits. All of it is one compiled call. The rate and the weight decay are arguments, so one
compilation serves a whole grid. The draws are JAX's own, so the scores match torch's only on average.
"""

import os
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"

import jax
import jax.numpy as jnp
from jax import lax, random

EXAMPLES, BATCH, EPOCHS, WIDTHS = 1000, 64, 20, (10, 64, 64, 1)
WHOLE_BATCHES = EXAMPLES // BATCH
STEPS = EPOCHS * (WHOLE_BATCHES + 1)
BETAS, EPS = (0.9, 0.999), 1e-8


def friedman(key: Any) -> tuple[Any, Any]:
    inputs, noise = random.split(key)
    x = random.uniform(inputs, (3, EXAMPLES, 10))
    a, b, c, d, e = (x[..., k] for k in range(5))
    y = 10 * jnp.sin(jnp.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    return x, y + random.normal(noise, y.shape)


def initial_weights(key: Any) -> list[tuple[Any, Any]]:
    def uniform(key: Any, shape: tuple[int, ...], inputs: int) -> Any:
        return random.uniform(key, shape, minval=-(inputs**-0.5), maxval=inputs**-0.5)

    keys = random.split(key, (len(WIDTHS) - 1, 2))
    return [
        (uniform(pair[0], (inputs, outputs), inputs), uniform(pair[1], (outputs,), inputs))
        for pair, (inputs, outputs) in zip(keys, pairwise(WIDTHS), strict=True)
    ]


def squared_error(weights: list[tuple[Any, Any]], x: Any, y: Any) -> Any:
    for matrix, bias in weights[:-1]:
        x = jax.nn.relu(x @ matrix + bias)
    return jnp.mean(((x @ weights[-1][0] + weights[-1][1])[:, 0] - y) ** 2)


def run(seed: Any, lr: Any, weight_decay: Any) -> Any:
    """Return the validation and the test error of one run."""
    data_key, weights_key, order_key = random.split(random.key(seed), 3)
    x, y = friedman(data_key)
    scale = y[0].std(ddof=1)
    x, y = (x - x[0].mean(0)) / x[0].std(0, ddof=1), (y - y[0].mean()) / scale

    def step(state: Any, rows: Any) -> tuple[Any, None]:
        weights, means, squares, done = state
        slopes = jax.grad(squared_error)(weights, x[0][rows], y[0][rows])
        slopes = jax.tree.map(lambda g, w: g + weight_decay * w, slopes, weights)
        means = jax.tree.map(lambda m, g: BETAS[0] * m + (1 - BETAS[0]) * g, means, slopes)
        squares = jax.tree.map(lambda v, g: BETAS[1] * v + (1 - BETAS[1]) * g * g, squares, slopes)
        root = jnp.sqrt(1 - BETAS[1] ** (done + 1))
        rate = lr * (1 + jnp.cos(jnp.pi * done / STEPS)) / 2 * root / (1 - BETAS[0] ** (done + 1))
        weights = jax.tree.map(
            lambda w, m, v: w - rate * m / (jnp.sqrt(v) + EPS * root), weights, means, squares
        )
        return (weights, means, squares, done + 1), None

    def epoch(state: Any, key: Any) -> tuple[Any, None]:
        whole, rest = jnp.split(random.permutation(key, EXAMPLES), [WHOLE_BATCHES * BATCH])
        state, _ = lax.scan(step, state, whole.reshape(WHOLE_BATCHES, BATCH))
        return step(state, rest)

    weights = initial_weights(weights_key)
    zeros = jax.tree.map(jnp.zeros_like, weights)
    (weights, *_), _ = lax.scan(epoch, (weights, zeros, zeros, 0.0), random.split(order_key, EPOCHS))
    return jnp.stack([squared_error(weights, x[k], y[k]) for k in (1, 2)]) * scale**2


def compiled(width: int, config: dict[str, float]) -> Callable[[Sequence[int]], list[float]]:
    """Compile `width` runs side by side, and return a function from seeds to their test errors."""
    knobs = config["lr"], config["weight_decay"]
    runs = jax.jit(jax.vmap(run, (0, None, None))).lower(jnp.arange(width), *knobs).compile()

    def test_errors(seeds: Sequence[int]) -> list[float]:
        packs = [runs(part, *knobs) for part in jnp.array(seeds).reshape(-1, width)]
        return [error for pack in packs for _, error in pack.tolist()]

    return test_errors
