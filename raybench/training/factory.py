"""Starting a run: its data, its model and its optimizer, each from its own random stream."""

import gc
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, cast

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from raybench.errors import InputError
from raybench.jobs import KeptWeights
from raybench.plugins.data import Split, tensors_in
from raybench.plugins.intervention import Intervention, overrides
from raybench.plugins.run import Run
from raybench.plugins.space import Config
from raybench.plugins.streamed import StreamedSplit
from raybench.plugins.streams import seed_globals, stream_seed
from raybench.plugins.track import Track
from raybench.plugins.track_knobs import budget_in_steps, keeps_own_steps, settable, task_knobs
from raybench.training.context import RunContext
from raybench.training.data_cache import DataCache
from raybench.training.data_sources import watch_attributes
from raybench.training.examples import EvaluationBatch, fitting_batch
from raybench.training.frozen import frozen_weights, weight_checksums
from raybench.training.independence import SharedState
from raybench.training.lazy import materialise
from raybench.training.state import SavedState, generators_in
from raybench.training.track_state import TrackState
from raybench.training.work import Work

LARGE_MODEL = 1_000_000


@dataclass(frozen=True)
class SeedData:
    """A track's instance and its data, for one seed."""

    track: Track
    train: Split
    val: Split
    test: Split
    state: SavedState
    """The track, its datasets and the plug-ins' modules, as they stood when the data had been drawn."""

    def tensor_bytes(self) -> int:
        """Return the size of the splits that are held as tensors."""
        splits = (self.train, self.val, self.test)
        return sum(tensor.nbytes for tensor in tensors_in([split.tensors for split in splits]))


class Optimizers:
    """Several optimizers that step as one."""

    def __init__(self, members: list[Optimizer]) -> None:
        self.members = members

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.param_groups]

    @property
    def state(self) -> dict[torch.Tensor, Any]:
        return {key: value for member in self.members for key, value in member.state.items()}

    def __getitem__(self, position: int) -> Optimizer:
        return self.members[position]

    def step(self) -> None:
        for member in self.members:
            member.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.members:
            member.zero_grad(set_to_none)


def optimizers_of(run: Run) -> list[Optimizer]:
    optimizer: Any = getattr(run, "optimizer", None)
    if optimizer is None:
        return []
    return optimizer.members if isinstance(optimizer, Optimizers) else [optimizer]


class RunFactory:
    """Starts runs of one arm on one track.

    `dtype` recasts the data and the model, for checks in float64. `shared` is what the runs could pass to
    each other through their modules. Without it, only the track's instance and data are reset between runs.
    """

    def __init__(
        self,
        track: type[Track],
        idea: type[Intervention] = Intervention,
        device: str = "cpu",
        dtype: torch.dtype | None = None,
        shared: SharedState | None = None,
    ) -> None:
        self.shared = shared
        self.track = track
        self.idea = idea
        self.device = torch.device(device)
        self.dtype = dtype
        self._knobs, self._task_knobs = settable(track), task_knobs(track)
        self._evaluation_batches: dict[tuple[str, int | None], EvaluationBatch] = {}
        self._made_a_large_model = False
        self.identity: str | None = None
        """Names the code of the track and the arm, so that processes can share what lanes record."""
        self.holds_runs = False
        """Whether a run is left as its training ended, in `held`, so that probes can look at it."""
        self.held: Run | None = None
        self.keep_weights: KeptWeights = False
        """Whether results carry their predictor's weights."""
        self.seed_data = DataCache(self._draw_data, SeedData.tensor_bytes)
        """Returns the data of a seed."""

    def _draw_data(self, seed: int) -> SeedData:
        self._reset_modules()
        track = self.track()
        data_seed = stream_seed(seed, "data")
        seed_globals(data_seed, self.device)
        collate = None if self.track.collate is Track.collate else track.collate
        drawn, workers = track.data(data_seed), track.loader_workers
        if isinstance(drawn, Mapping):
            raise TypeError("the track's `data` returned a dict")
        data = list(drawn)
        train, val, test = splits = [
            (StreamedSplit if position == 0 and isinstance(source, IterableDataset) else Split)(
                source, self.device, self.dtype, collate, stream_seed(seed, f"split/{position}"), workers
            )
            for position, source in enumerate(data)
        ]
        sizes = ["a stream" if isinstance(split, StreamedSplit) else len(split) for split in splits]
        if not all(sizes):
            raise ValueError("a split is empty: train {}, val {}, test {}".format(*sizes))
        for split in splits:
            if split._reads_in_workers:
                # A worker's copy of a generator would repeat the others' draws, and be lost to a checkpoint.
                split._generators = generators_in([split._dataset, collate])
        vars(track)["data"] = _keep_test_split_hidden
        if not self.shared:
            return SeedData(track, train, val, test, SavedState([track, *splits], skip=[self.track]))
        watch_attributes(track, data, splits)
        return SeedData(track, train, val, test, SavedState([track, *splits, *self.shared.modules]))

    def _reset_modules(self) -> None:
        Work.current = None
        if self.shared:
            self.shared.reset()

    def rewind(self, seed_data: SeedData) -> None:
        """Undo all that runs have done since a seed's data was drawn, or else have it drawn again."""
        self._reset_modules()
        if not seed_data.state.restore():
            self.seed_data.forget(seed_data)

    def initial_model(self, seed: int) -> nn.Module:
        """The track's model as both arms receive it."""
        track = self.seed_data(seed).track
        self._enter_stream(seed, "init")
        model = self._place(returned_module(track.model(), "model"), seed)
        self._made_a_large_model = sum(weight.numel() for weight in model.parameters()) > LARGE_MODEL
        return model

    def evaluation_batch(self, config: Config, seed: int) -> EvaluationBatch:
        """Return the evaluation batch of a run, which is found once for each model and shape of data."""
        seed_data, given = self.seed_data(seed), track_settings(self.track, self.idea, config)
        knobs = {knob: given[knob] for knob in sorted(given.keys() & self._knobs)}
        key = repr(knobs), seed if seed_data.val.uncounted_tensors is None else None
        if key not in self._evaluation_batches:
            self.rewind(seed_data)
            seed_data = self.seed_data(seed)
            self._configure(seed_data.track, config)
            new_model = partial(self.initial_model, seed)
            self._evaluation_batches[key] = fitting_batch(seed_data.track, new_model, seed_data.val)
            self.rewind(seed_data)
        return self._evaluation_batches[key]

    def start(self, config: Config, seed: int, context: RunContext | None = None) -> Run:
        """A run that is ready for its first step, with the global generators seeded for training."""
        evaluation_batch = self.evaluation_batch(config, seed)
        self.rewind(self.seed_data(seed))
        if self._made_a_large_model:
            gc.collect()  # The last run's model and optimizer are held in reference cycles.
        steps = self._configure(self.seed_data(seed).track, config)
        run = self._new_run(self.seed_data(seed), config, seed, steps)
        run._context = context or RunContext()
        run._evaluation_batch = evaluation_batch
        run.model = self.initial_model(seed)
        initial = weight_checksums(run.model) if self.keep_weights == "trained" else None
        self._guard(run)
        Work.current = run._work
        self._enter_stream(seed, "setup")
        run.idea = self.idea()
        run.model = self._place(returned_module(run.idea.model(run, run.model), "model"), seed)
        if not overrides(self.idea, "fit"):
            run.optimizer = _one_optimizer(run.idea.optimizer(run, run.model))
        run.model.train()
        run._frozen = frozen_weights(run.model, initial) if initial else {}
        if self.track.compile:
            _compile_forward(run)
        self._enter_stream(seed, "training")
        return run

    def _configure(self, track: Track, config: Config) -> int | None:
        """Set the attributes that the config names, and return the budget if it is in steps."""
        given = track_settings(self.track, self.idea, config)
        for knob in given.keys() & self._task_knobs:
            if (value := given.pop(knob)) != getattr(self.track, knob, None):
                raise InputError(
                    f"The track's data depends on {knob}, and was not drawn with {knob}={value!r}.",
                    f"Give it one value for the whole sweep, with --grid {knob}=VALUE.",
                )
        vars(track).update({knob: given[knob] for knob in given.keys() & self._knobs})
        return self.budget(config)

    def budget(self, config: Config) -> int | None:
        """Return the steps that a config is trained for, or None if its budget is in epochs."""
        given = track_settings(self.track, self.idea, config)
        if "steps" not in given or keeps_own_steps(self.track):
            return None if "epochs" in given else budget_in_steps(self.track)
        if "steps" in declared_knobs(self.idea):
            raise InputError(
                f"{self.idea.__name__} has a knob `steps`, which on {self.track.name} is the run's budget.",
                "Rename the knob. To train one arm for longer, use --grid idea.steps=N.",
            )
        return int(given["steps"])

    def _new_run(self, seed_data: SeedData, config: Config, seed: int, steps: int | None) -> Run:
        return Run(seed_data.track, config, seed, seed_data.train, seed_data.val, steps)

    def _guard(self, run: Run) -> None:
        """Save the track and start counting, just before the first line of the idea runs."""
        run._track_state, run._work = TrackState([run.track], run.model), Work(run)

    def _enter_stream(self, seed: int, stream: str) -> None:
        seed_globals(stream_seed(seed, stream), self.device)

    def _place(self, model: nn.Module, seed: int) -> nn.Module:
        """Move a model to the device, and give its lazy modules their weights."""
        model, seed_data = model.to(self.device, self.dtype), self.seed_data(seed)
        materialise(model, seed_data.track, seed_data.train, seed_data.val)
        return model


def _compile_forward(run: Run) -> None:
    """Compile the track's `forward` for the run's model in training. Evaluation stays eager."""
    # What an earlier run compiled must not decide this run's kernels, or use up torch's limit on them.
    torch.compiler.reset()
    trained, eager = run.model, run.track.forward
    compiled = torch.compile(lambda x: eager(trained, x), dynamic=False)

    def forward(model: nn.Module, x: Any) -> Any:
        return compiled(x) if model is trained and model.training else eager(model, x)

    vars(run.track)["forward"] = forward


def declared_knobs(idea: type[Intervention]) -> set[str]:
    """Return the knobs in the `space` of an idea, of its base classes and of the other parts of a stack."""
    return {knob for kind in idea.__mro__ for knob in vars(kind).get("space", ())}


def track_settings(track: type[Track], idea: type[Intervention], config: Config) -> Config:
    """Return the config without the knobs that only the idea declares, which never reach the track."""
    shared = {*track.grid, "epochs", *["steps"] * bool(budget_in_steps(track))}
    own = declared_knobs(idea) - shared
    return {knob: value for knob, value in config.items() if knob not in own}


def returned_module(module: Any, hook: str) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"the `{hook}` hook must return a torch module, but it returned {reprlib.repr(module)}"
        )
    return module


def _one_optimizer(made: Any) -> Optimizer:
    members = list(made) if isinstance(made, list | tuple) else [made]
    if not members or not all(isinstance(member, Optimizer) for member in members):
        raise TypeError(
            f"the `optimizer` hook must return an optimizer or a list of them, not {reprlib.repr(made)}"
        )
    return members[0] if len(members) == 1 else cast(Optimizer, Optimizers(members))


def _keep_test_split_hidden(seed: int) -> NoReturn:
    raise PermissionError("run.track.data() holds the test split; use run.train")
