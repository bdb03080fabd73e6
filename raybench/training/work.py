"""Counts the work of a run from its first line, whichever hook does it and with whichever optimizer."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from raybench.plugins.data import tensors_in
from raybench.plugins.intervention import overrides
from raybench.plugins.run import Run
from raybench.training import torch_compat

Unobserved = Callable[[], AbstractContextManager[Any]]
"""Makes a context in which tensors can be read without lanes recording it."""


class _Updates:
    """The number of times that each weight was stepped. Optimizers of different weights step side by side."""

    def __init__(self) -> None:
        self.most = 0
        self._counts: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def add(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                known = self._counts.get(id(weight))
                count = known[1] + 1 if known and known[0]() is weight else 1
                self._counts[id(weight)] = weakref.ref(weight), count
                self.most = max(self.most, count)


class Work:
    """What one run has done so far. Torch's own hooks report to the one that is `current`."""

    current: ClassVar["Work | None"] = None

    def __init__(self, run: Run, unobserved: Unobserved = nullcontext) -> None:
        self.run = run
        self.backward_passes = 0
        self.flops = 0
        self.data_sources: set[str] = set()
        """The track's functions and attributes from which a hook took labelled data."""
        self._unobserved = unobserved
        self._in_steps, self._elsewhere = _Updates(), _Updates()
        self._stepping = self._in_same_pass = False
        self._innermost: Optimizer | None = None
        self._trained_examples = 0
        self._by_hand_in_steps = self._by_hand_elsewhere = 0
        self._last_checksum: float | None = None
        self._inputs: list[tuple[Tensor, Tensor | None]] = []
        """What this step fed to the model, each but the first with a checksum of the weights it met."""

    def counts(self) -> dict[str, Any]:
        """Return the fields of the run's result that say what it did."""
        run = self.run
        elsewhere = max(self._elsewhere.most, self._by_hand_elsewhere)
        examples = max(run.train.fetched, self._trained_examples)
        return {
            "steps": max(run.step + self._by_hand_in_steps, self._in_steps.most) + elsewhere,
            "examples": examples,
            "trained_examples": examples if elsewhere else self._trained_examples,
            "backward_passes": self.backward_passes,
            "read_validation": run.read_validation or run._val.fetched > 0,
            "data_sources": sorted(self.data_sources),
        }

    @contextmanager
    def step(self) -> Iterator[None]:
        """Count one step of the loop: its batch, whatever else it trains on, and each of its updates."""
        train, self._stepping = self.run.train, True
        fetched, self._inputs = train.fetched, []
        try:
            yield
        finally:
            self._stepping, self._last_checksum = False, None
        examples = len(tensors_in(self.run.batch[1])[0]) + train.fetched - fetched
        if len(self._inputs) > 2 or sum(len(x) for x, _ in self._inputs) > examples:
            with self._unobserved(), torch.no_grad():
                examples = max(examples, self._training_rows_fed())
                self._by_hand_in_steps += self._updates_between_inputs()
        self._trained_examples += examples

    @contextmanager
    def watching_inputs(self) -> Iterator[None]:
        """Look at what the steps feed to the model, if the idea has a say in that."""
        if not any(overrides(type(self.run.idea), hook) for hook in ("loss", "gradients", "step")):
            yield
            return
        entry = self.run.model
        while type(entry) is nn.Sequential and len(entry):
            entry = entry[0]

        def note(module: nn.Module, args: tuple[Any, ...]) -> None:
            if not torch.compiler.is_compiling() and module is entry and self._stepping and args:
                self._note_input(args[0])

        with register_module_forward_pre_hook(note):
            yield

    @contextmanager
    def same_pass(self) -> Iterator[None]:
        """Count nothing new for a later micro-batch of a batch, whose first stands for the whole."""
        before, self._in_same_pass = (self.backward_passes, self._in_same_pass), True
        try:
            yield
        finally:
            self.backward_passes, self._in_same_pass = before

    def _note_input(self, x: Any) -> None:
        plain = type(x) is Tensor and x.layout is torch.strided and not x.is_nested and x.ndim
        if (
            self._in_same_pass
            or not (plain and torch.is_grad_enabled())
            or torch_compat.in_function_transform()
        ):
            return
        if not any(x is other for other, _ in self._inputs):
            self._inputs.append((x, self._checksum() if self._inputs else None))

    def _training_rows_fed(self) -> int:
        """Count the different training examples among the inputs, such as those kept from earlier batches."""
        keys = [set(_row_keys(x)) for x, _ in self._inputs]
        return len(set().union(*(rows for rows in keys if rows <= self._training_keys)))

    @cached_property
    def _training_keys(self) -> set[int]:
        x = tensors_in(self.run.train.uncounted_tensors)[:1]
        return {key for whole in x for part in whole.split(1024) for key in _row_keys(part)}

    def _updates_between_inputs(self) -> int:
        """Count the extra updates of an inner loop, which moves the weights and goes on to other inputs.

        One move is let pass, since methods such as SAM look ahead once and then go back.
        """
        checksums: dict[tuple[int, ...], Tensor | None] = {}
        for x, checksum in self._inputs:
            checksums.setdefault(tuple(_row_keys(x)), checksum)
        moves = len({checksum.item() for checksum in checksums.values() if checksum is not None})
        return moves if moves > 1 else 0

    def _checksum(self) -> Tensor:
        with self._unobserved(), torch.no_grad():
            weights = [w for w in self.run.model.parameters() if type(w) is nn.Parameter and w.requires_grad]
            sums = [weight.sum(dtype=torch.float64).to(self.run.device) for weight in weights]
            return torch.stack(sums).sum().nan_to_num() if sums else torch.zeros(())

    def _before_optimizer(self, optimizer: Optimizer) -> None:
        self._innermost = optimizer

    def _after_optimizer(self, optimizer: Optimizer) -> None:
        """An optimizer that only wraps another has taken no step of its own."""
        if optimizer is self._innermost:
            (self._in_steps if self._stepping else self._elsewhere).add(optimizer)
        self._innermost = None

    def _before_backward(self) -> None:
        """Outside the loop's steps, a gradient at weights that have moved shows an update made by hand."""
        self.backward_passes += 1
        if not (self._stepping or torch_compat.in_function_transform()):
            checksum = self._checksum().item()
            self._by_hand_elsewhere += self._last_checksum not in (None, checksum)
            self._last_checksum = checksum


STATE_CLASSES = (Work, _Updates)
"""The classes that hold a run's counts, which its checkpoints must hold too."""


@contextmanager
def uncounted() -> Iterator[None]:
    """Count nothing for a while. This is for evaluations that only some runs make."""
    work, Work.current = Work.current, None
    try:
        yield
    finally:
        Work.current = work


def _row_keys(x: Tensor) -> list[int]:
    """Hash each row. Integers are summed, since the rounding of floats would depend on the batch."""
    bits = x.float().reshape(len(x), -1).contiguous().view(torch.int32).long()
    factors = torch.arange(1, bits.shape[1] + 1, device=x.device) * 2654435761 % 2147483647
    return (bits * factors).sum(1).tolist()


def _report_backward() -> None:
    # `torch.compile` traces backward passes on fake tensors, unless it finds the result in its cache.
    if Work.current and not torch_compat.in_compiler():
        Work.current._before_backward()


def _reporting(method: Callable[[Work, Optimizer], None]) -> Callable[..., None]:
    def hook(optimizer: Optimizer, *_: Any) -> None:
        if Work.current:
            method(Work.current, optimizer)

    return hook


register_optimizer_step_pre_hook(_reporting(Work._before_optimizer))
register_optimizer_step_post_hook(_reporting(Work._after_optimizer))
torch_compat.before_each_backward(_report_backward)
