"""CUDA graphs replace a series of launches by one launch, which saves the cost of dispatching each."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from raybench.training import cuda_state

Launch = Callable[[], Any]


def capture(launch: Launch) -> Launch:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph):
            launch()
    except RuntimeError:
        # If ending the capture fails too, torch stays on the capture's stream and keeps its memory pool.
        torch.cuda.set_stream(stream)
        cuda_state.mark_damaged()
        raise
    return graph.replay


class Graphed:
    """A series of launches that touch only `memory`, and that is captured as a graph at its second use.

    The graph is used only if it produces the same bytes as the launches do one by one.
    """

    def __init__(
        self, launches: Sequence[Launch], memory: Tensor, capture: Callable[[Launch], Launch] = capture
    ) -> None:
        self._launches = launches
        self._memory = memory
        self._capture = capture
        self._uses = 0
        self.replay: Launch | None = None

    def __call__(self) -> None:
        self._uses += 1
        if self._uses == 2:
            self._try_capture()
        else:
            (self.replay or self._one_by_one)()

    def _one_by_one(self) -> None:
        for launch in self._launches:
            launch()

    def _try_capture(self) -> None:
        before = self._memory.clone()
        self._one_by_one()
        expected = self._memory.clone()
        try:
            replay = self._capture(self._one_by_one)
            self._memory.copy_(before)
            replay()
            # Lane by lane, since on a GPU `equal` makes a temporary as large as its operands.
            self.replay = replay if all(map(torch.equal, self._memory, expected)) else None
        except RuntimeError:
            self.replay = None
        self._memory.copy_(expected)
