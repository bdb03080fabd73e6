"""Random streams: each part of a run draws from its own, so that one part never shifts another's draws."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch


def stream_seed(seed: int, stream: str) -> int:
    """Return the seed of one named random stream."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{stream}".encode()).digest()[:4], "little")


def seed_globals(seed: int, device: torch.device) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def global_states() -> tuple[Any, ...]:
    """Return the states of the CPU's global generators, in a form that `==` can compare."""
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), rest, torch.get_rng_state().numpy().tobytes()


@contextmanager
def globals_restored(device: torch.device) -> Iterator[None]:
    """Put the global generators back afterwards, as if nothing had been drawn."""
    python, numpy, host = random.getstate(), np.random.get_state(), torch.get_rng_state()
    gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        if gpu is not None:
            torch.cuda.set_rng_state(gpu, device)


@contextmanager
def own_stream(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators for a while, and then put them back."""
    with globals_restored(device):
        seed_globals(seed, device)
        yield


@contextmanager
def reseeded(generators: Sequence[Any], seed: int) -> Iterator[None]:
    """Give each of some generators of torch, NumPy or Python a stream of its own for a while."""
    with ExitStack() as undo:
        for position, generator in enumerate(generators):
            own = stream_seed(seed, f"generator/{position}")
            if isinstance(generator, torch.Generator):
                undo.callback(generator.set_state, generator.get_state())
                generator.manual_seed(own)
            elif isinstance(generator, np.random.Generator):
                bits = generator.bit_generator
                undo.callback(setattr, bits, "state", bits.state)
                bits.state = type(bits)(own).state
            elif isinstance(generator, np.random.RandomState):
                undo.callback(generator.set_state, generator.get_state(legacy=False))
                generator.seed(own)
            else:
                undo.callback(generator.setstate, generator.getstate())
                generator.seed(own)
        yield
