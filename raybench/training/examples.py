"""Scores each example of a split, in batches that fit in memory."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raybench.errors import InputError
from raybench.plugins.data import Batch, Split, tensors_in
from raybench.plugins.track import Track
from raybench.training.failures import lacks_memory

MOST_BATCHES = 16
"""Evaluation keeps no graph, so it takes up to this many training batches at a time."""
FREE_BYTES = 48 << 20
"""Evaluation may always take this much, however little training takes."""
LIVE_ACTIVATIONS = 3
"""Without a graph, about this many of a model's activations are in memory at once."""


class ExampleScores(NamedTuple):
    """The metrics of a split, for each example, or for each position that the track counts."""

    metric: Tensor
    further: dict[str, Tensor]
    lengths: Tensor | None = None
    """How many of the values in `metric` belong to each example, if they are those of positions."""

    @property
    def examples(self) -> int:
        return len(self.metric if self.lengths is None else self.lengths)

    def of(self, examples: Tensor) -> Tensor:
        """Return the metric's values at the positions of some of the examples."""
        assert self.lengths is not None
        chosen = torch.zeros(self.examples, dtype=torch.bool).index_fill_(0, examples, True)
        return self.metric[chosen.to(self.lengths.device).repeat_interleave(self.lengths)]


@dataclass
class EvaluationBatch:
    """How many examples are evaluated at a time. It is halved whenever that runs out of memory."""

    size: int

    def shrink(self, error: RuntimeError) -> None:
        """Halve the size, or raise the error if a smaller batch cannot help."""
        if not lacks_memory(error) or self.size == 1:
            raise error
        traceback.clear_frames(error.__traceback__)
        self.size //= 2


def precision(track: Track, device: torch.device) -> AbstractContextManager[Any]:
    """Return the context in which the track's forward passes are made."""
    return torch.autocast(device.type, torch.bfloat16) if track.autocast else nullcontext()


def any_nan(output: Any) -> bool:
    return any(tensor.isnan().any() for tensor in tensors_in(output))


@torch.no_grad()
def fitting_batch(track: Track, new_model: Callable[[], nn.Module], split: Split) -> EvaluationBatch:
    """Choose an evaluation batch that takes no more memory than a training step, and try it.

    The size follows from the track's own model, so both arms get the same.
    """
    trained = min(track.micro_batch_size or track.batch_size, track.batch_size)
    batch = EvaluationBatch(track.eval_batch_size or trained * MOST_BATCHES)
    # The track's own model may not run until an idea has completed it. A real fault shows in training.
    with suppress(Exception):
        model = new_model().eval()
        if not track.eval_batch_size:
            sizes = _activation_bytes(track, model, split[:trained])
            fitting = max(sum(sizes), FREE_BYTES) // (LIVE_ACTIVATIONS * max(sizes))
            batch.size = trained * min(max(fitting, 1), MOST_BATCHES)
        example_scores(track, model, split, batch, first_batch_only=True)
    return batch


def _activation_bytes(track: Track, model: nn.Module, batch: Batch) -> list[int]:
    sizes: list[int] = []

    def note(*given: Any) -> None:
        sizes.extend(tensor.numel() * tensor.element_size() for tensor in tensors_in(given[-1]))

    hooks = [part.register_forward_hook(note) for part in model.modules() if not any(part.children())]
    try:
        with precision(track, batch.index.device):
            note((batch.x, track.forward(model, batch.x)))
    finally:
        for hook in hooks:
            hook.remove()
    return sizes


@torch.no_grad()
def example_scores(
    track: Track,
    model: nn.Module,
    split: Split,
    batch: EvaluationBatch,
    is_lost: Callable[[Any], bool] = any_nan,
    targets: list[Tensor] | None = None,
    *,
    first_batch_only: bool = False,
) -> ExampleScores | None:
    """Return the metrics of each example, or None if an output is NaN, which an error rate would hide.

    Each batch's targets are added to `targets`, if they could be classes.
    """
    parts: list[ExampleScores] = []
    done = 0
    while done < (end := min(len(split), batch.size) if first_batch_only else len(split)):
        try:
            for rows in split.batches(slice(at, at + batch.size) for at in range(done, end, batch.size)):
                with precision(track, split.device):
                    output = track.forward(model, rows.x)
                    if is_lost(output):
                        return None
                    parts.append(batch_scores(track, output, rows))
                del output
                done += len(rows.index)
                if targets is not None and may_be_classes(rows.y):
                    targets.append(rows.y)
        except RuntimeError as error:
            output = rows = None
            batch.shrink(error)
    return _joined(parts)


def batch_scores(track: Track, output: Any, batch: Batch) -> ExampleScores:
    """Return the metrics of one batch, without the positions that the track does not count."""
    if track.autocast and isinstance(output, Tensor) and output.dtype == torch.bfloat16:
        output = output.float()
    named = {"metric": track.metric(output, batch.y)}
    further = track.further_metrics(output, batch.y)
    named |= {f"further metric {name!r}": values for name, values in further.items()}
    for name, values in named.items():
        if not isinstance(values, Tensor) or values.shape[:1] != batch.index.shape:
            shown = f"its shape is {tuple(values.shape)}" if isinstance(values, Tensor) else "it is no tensor"
            raise ValueError(
                f"the track's {name} must give one value for each of {len(batch.index)} examples, "
                f"but {shown}: pass reduction='none'"
            )
    if (counted := track.counted(batch.y)) is None:
        return ExampleScores(named["metric"], dict(further))
    mask = counted.bool()

    def kept(values: Tensor) -> Tensor:
        if values.ndim > 1 and values.shape[: mask.ndim] != mask.shape:
            raise ValueError(
                f"a metric has the shape {tuple(values.shape)}, but `counted` has {tuple(mask.shape)}"
            )
        return values[mask] if values.ndim >= mask.ndim else values

    lengths = mask.reshape(len(mask), -1).sum(1) if named["metric"].ndim >= mask.ndim else None
    return ExampleScores(kept(named["metric"]), {name: kept(v) for name, v in further.items()}, lengths)


def _joined(parts: Sequence[ExampleScores]) -> ExampleScores:
    for values in zip(*([part.metric, *part.further.values()] for part in parts), strict=True):
        if len(shapes := {tuple(batch.shape[1:]) for batch in values}) > 1:
            raise InputError(
                f"The track's metric gives an example the shape {min(shapes)} in one batch and "
                f"{max(shapes)} in another, so padding would count in the score.",
                "Give one number for each example. Or, to score each token, say which ones count: "
                "`def counted(self, y): return y != -100`.",
            )
    lengths = [part.lengths for part in parts if part.lengths is not None]
    return ExampleScores(
        torch.cat([part.metric for part in parts]),
        {str(name): torch.cat([part.further[name] for part in parts]) for name in parts[0].further},
        torch.cat(lengths) if lengths else None,
    )


def may_be_classes(y: Any) -> bool:
    return isinstance(y, Tensor) and y.dim() <= 2
