"""Evaluating a run without disturbing it."""

import inspect
import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from raybench.ids import digest
from raybench.jobs import KeptWeights
from raybench.plugins.data import map_tensors
from raybench.plugins.intervention import overrides
from raybench.plugins.run import Run
from raybench.plugins.streams import globals_restored
from raybench.plugins.track import Track
from raybench.stats.blocks import block_positions
from raybench.training.examples import ExampleScores, example_scores, may_be_classes
from raybench.training.factory import SeedData, returned_module
from raybench.training.frozen import kept_state
from raybench.training.row_check import rows_interact
from raybench.training.state import SavedState
from raybench.training.work import uncounted

BUFFER_BYTES = 16 << 20
"""The most that is copied of a model's buffers before an evaluation that must leave no trace."""


class SplitScores(NamedTuple):
    val: float
    test: float | None = None
    test_blocks: list[float] | None = None
    further: dict[str, float] | None = None
    """The further metrics, on the test split if that was scored."""

    @property
    def finite(self) -> bool:
        return math.isfinite(self.val) and (self.test is None or math.isfinite(self.test))


class Evaluation(NamedTuple):
    """The scores of a trained run, and the fields of its result that describe its predictor."""

    scores: SplitScores
    facts: dict[str, Any]


@contextmanager
def undisturbed(run: Run) -> Iterator[None]:
    """Restore the model's modes and every random stream afterwards."""
    modes = [(module, module.training) for module in run.model.modules()]
    own = run.generator.get_state()
    try:
        with globals_restored(run.device):
            yield
    finally:
        run.generator.set_state(own)
        for module, training in modes:
            module.training = training


@contextmanager
def leaving_no_trace(run: Run) -> Iterator[None]:
    """Undo all that an evaluation does to a run that goes on training, and count none of its work.

    Tuning runs are not evaluated along the way, so this makes the algorithm confirmed the one that was tuned.
    """
    undo = undoing_evaluation(run)
    with uncounted():
        yield
    undo()


def undoing_evaluation(run: Run) -> Callable[[], None]:
    """Save all that an evaluation could change in a run, and return a function that puts it back."""
    splits = [run.train, run._val]
    data = [split.uncounted_tensors for split in splits]
    # Only an idea's own predictor can change the weights, and copying those of a large model takes memory.
    if overrides(type(run.idea), "predictor"):
        own = SavedState([run], skip=[run.track, *splits], budget=math.inf)
    else:
        own = SavedState([run.model], tensors="untrained", budget=BUFFER_BYTES)
    others = SavedState([run.track, *splits], skip=[run.model, *data], tensors="none")

    def undo() -> None:
        own.overwrite()
        others.overwrite()

    return undo


@contextmanager
def predicting(run: Run) -> Iterator[nn.Module]:
    """The idea's predictor, in evaluation mode."""
    with undisturbed(run):
        made: Any = run.idea.predictor(run)
        undo = made if inspect.isgenerator(made) else None
        module = returned_module(next(undo, None) if undo else made, "predictor")
        modes = [(part, part.training) for part in module.modules()]
        yield module.eval()
        for part, training in modes:
            part.training = training
        if undo:
            next(undo, None)


def _block_scores(track: Track, test: ExampleScores, targets: Sequence[Any]) -> list[float]:
    labels = None
    if (
        test.lengths is None
        and all(map(may_be_classes, targets))
        and len({y.shape[1:] for y in targets}) == 1
    ):
        labels = torch.cat(list(targets)).detach().cpu().float().numpy()
    if test.lengths is None:
        blocks = block_positions(test.examples, labels, classes=track.task == "classification")
        parts = test.metric[torch.from_numpy(np.concatenate(blocks))].split([*map(len, blocks)])
    else:
        # An example with no counted position has no score, so it must not make up a block.
        scored = test.lengths.nonzero().flatten().cpu()
        parts = tuple(test.of(scored[torch.from_numpy(block)]) for block in block_positions(len(scored)))
    return [float(track.summarise(part)) for part in parts]


def summarise(
    track: Track,
    val: ExampleScores | None,
    test: ExampleScores | None,
    score_test: bool,
    targets: Sequence[Any] = (),
) -> SplitScores:
    """A run's scores from those of its examples. NaN marks a run that diverged.

    `targets` are those of the test split, in batches. They decide how it is cut into blocks.
    """
    if val is None or (score_test and test is None):
        return SplitScores(math.nan)
    further = {name: values.double().mean().item() for name, values in (test or val).further.items()}
    scores = SplitScores(float(track.summarise(val.metric)), further=further or None)
    if test is None:
        return scores
    blocks = _block_scores(track, test, targets)
    return scores._replace(test=float(track.summarise(test.metric)), test_blocks=blocks)


def saved_weights(state: dict[str, Any]) -> bytes:
    """Copies on the CPU, since `torch.save` would write all of a storage that a weight is a view of."""
    file = io.BytesIO()
    torch.save(map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), state), file)
    return file.getvalue()


def model_facts(trained: nn.Module, predictor: nn.Module, called: Iterable[nn.Module] = ()) -> dict[str, Any]:
    """Describe what predicts: the predictor, and any module that it `called` without registering it."""
    weights = {
        id(weight): weight for module in (predictor, *called) for weight in module.parameters()
    }.values()
    return {
        "parameters": sum(weight.numel() for weight in weights),
        "trainable_parameters": sum(weight.numel() for weight in weights if weight.requires_grad),
        "model": type(trained).__name__,
        "model_shape": digest(sorted(list(weight.shape) for weight in weights))[:12],
    }


@contextmanager
def modules_called() -> Iterator[dict[nn.Module, None]]:
    """Yield the modules that are called from now on, as the keys of a dict."""
    called: dict[nn.Module, None] = {}

    def note(module: nn.Module, _: Any) -> None:
        if not torch.compiler.is_compiling():
            called[module] = None

    with register_module_forward_pre_hook(note):
        yield called


def validation_score(run: Run, seed_data: SeedData) -> float:
    """Score the validation split of a run that goes on training."""
    with leaving_no_trace(run), predicting(run) as model, run._track_state.as_it_was():
        val = example_scores(seed_data.track, model, seed_data.val, run._evaluation_batch)
        return summarise(seed_data.track, val, None, False).val


def evaluate(
    run: Run, seed_data: SeedData, *, score_test: bool, keep_weights: KeptWeights = False
) -> Evaluation:
    """Score a trained run with the track as it was before the idea could touch it."""
    track, test, found, targets = seed_data.track, None, None, list[Tensor]()
    batch = run._evaluation_batch
    with predicting(run) as model, run._track_state.as_it_was():
        with modules_called() as called:
            val = example_scores(track, model, seed_data.val, batch)
        facts = model_facts(run.model, model, called)
        weights = saved_weights(kept_state(model.state_dict(), run._frozen)) if keep_weights else None
        if score_test:
            with uncounted():
                test = example_scores(track, model, seed_data.test, batch, targets=targets)
                found = rows_interact(track, model, seed_data.val, batch.size, lambda: undisturbed(run))
        scores = summarise(track, val, test, score_test, targets)
    if scores.finite:
        facts |= {"weights": weights, "reads_other_rows": None if found is None else bool(found)}
    return Evaluation(scores, facts)
