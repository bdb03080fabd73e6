"""Each lane has its own random generators, so that its draws do not depend on the other lanes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from raybench.lanes.trace.randomness import global_generators
from raybench.plugins.run import epoch_order
from raybench.plugins.streams import stream_seed


class LaneGenerators:
    """The random generators of one lane, which give exactly the draws of the reference loop."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed = seed
        self._globals = global_generators(device)
        self.own = torch.Generator(device).manual_seed(stream_seed(seed, "idea"))
        self._saved: list[list[torch.Tensor]] = []
        self._parked: list[torch.Tensor] = []

    def enter_stream(self, stream: str) -> None:
        for generator in self._globals:
            generator.manual_seed(stream_seed(self._seed, stream))

    def draw_order(self, out: torch.Tensor, epoch: int) -> None:
        out.copy_(epoch_order(self._seed, epoch, out.numel()))

    def save_streams(self) -> None:
        self._saved.append([generator.get_state() for generator in (*self._globals, self.own)])

    def restore_streams(self) -> None:
        for generator, state in zip((*self._globals, self.own), self._saved.pop(), strict=True):
            generator.set_state(state)

    def snapshot(self) -> list[torch.Tensor]:
        """Return the state of all the streams, between two turns."""
        return [self.own.get_state(), *self._parked]

    def go_back_to(self, snapshot: list[torch.Tensor]) -> None:
        own, *self._parked = snapshot
        self.own.set_state(own)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Lend torch's global generators to this lane, in the state in which it last left them."""
        for generator, state in zip(self._globals, self._parked, strict=False):
            generator.set_state(state)
        yield
        self._parked = [generator.get_state() for generator in self._globals]
