"""What every built-in track and idea must satisfy."""

import ast
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import combinations

import pytest
import torch
from science.support import IDEAS, SEED, TRACKS, Small, flat, idea, marked_slow, middle_config, track

import raybench as rb
from raybench.builtin_files import builtin_files
from raybench.jobs import RunSpec
from raybench.plugins.describe import describe_file
from raybench.plugins.intervention import overrides
from raybench.plugins.loading import stack
from raybench.plugins.stacking import stacked
from raybench.training.factory import RunFactory
from raybench.training.probing import measure
from raybench.training.reference import train, train_run

NO_ACTIVATION = {"dynamics", "manufactured_heat_pde", "sequence"}
CLASSIFICATION = {"vision", "language", "mnist1d", "fashion_mnist", "byte_gpt"}
UNFIT = {
    "dropout": NO_ACTIVATION,
    "gelu": NO_ACTIVATION,
    "greedy_growth": CLASSIFICATION,
    "label_smoothing": set(TRACKS) - CLASSIFICATION,
    "mixup": {"language", "byte_gpt"},
    "muon": {"manufactured_heat_pde"},
    "quadrature_whitening": set(TRACKS) - {"manufactured_heat_pde"},
    "schur_trust_adam": {"manufactured_heat_pde"},
}
FILES = [path for kind in ("tracks", "interventions") for path in builtin_files(kind).values()]
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@cache
def shortened(name):
    """The track with 32 examples a split, and 12 steps."""

    class Short(track(name)):
        epochs, steps = 3, None
        batch_size = 8
        examples = 32

        def data(self, seed):
            return rb.Data(*((x[:32], y[:32]) for x, y in super().data(seed)))

    if Short.metric_name == "error rate":
        Short.metric = rb.Track.metric  # On 32 examples it is too coarse to tell two runs apart.
    return Short


def short_config(plugin):
    return middle_config(plugin, **({"atoms": 3} if "atoms" in plugin.space else {}))


def result(factory, config, seed=SEED):
    return replace(train_run(factory, RunSpec("", config, seed), score_test=True), seconds=0)


def described(name):
    return describe_file(str(builtin_files("interventions")[name]))[0][0]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_file_holds_one_plugin_of_its_name_and_uses_only_the_public_api(path):
    if path.parent.name == "tracks":
        track(path.stem)
    ideas, tracks, _ = describe_file(str(path))
    (plugin,) = [*ideas, *tracks]
    assert plugin.name == path.stem
    assert plugin.doc
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    imported = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    imported += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert [name for name in imported if name.startswith("raybench")] == ["raybench"]
    used = {n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") == "rb"}
    assert used <= set(rb.__all__)


@pytest.mark.parametrize("name", TRACKS)
def test_splits_share_no_example(name):
    task = RunFactory(track(name)).seed_data(SEED)
    rows = [
        {row.numpy().tobytes() for row in split.tensors[0]} for split in (task.train, task.val, task.test)
    ]
    for first, second in combinations(rows, 2):
        # Independent draws from a finite language repeat a likely sentence now and then.
        assert len(first & second) <= (0.1 * len(second) if name == "language" else 0)


@pytest.mark.parametrize("name", TRACKS)
def test_a_seed_decides_the_data_as_the_track_declares(name):
    def examples(seed):
        task = RunFactory(track(name)).seed_data(seed)
        return [split.tensors[0] for split in (task.train, task.val, task.test)]

    first, again, other = examples(SEED), examples(SEED), examples(SEED + 1)
    assert all(map(torch.equal, first, again))
    same_test = torch.equal(first[2], other[2])
    # The new splits of a large data set may leave a part of it out, but they meet the same examples again.
    pools = [{row.numpy().tobytes() for row in torch.cat(splits)} for splits in (first, other)]
    same_pool = len(pools[0] & pools[1]) > 0.2 * len(pools[0])
    assert track(name).sampling == ("fixed" if same_test else "resplit" if same_pool else "fresh")


@pytest.mark.parametrize("name", TRACKS)
def test_the_baseline_repeats_on_its_seed_and_differs_on_another(name):
    first, again, other = (result(RunFactory(shortened(name)), {"lr": 0.01}, SEED + k) for k in (0, 0, 1))
    assert first == again
    assert first.test_metric != other.test_metric


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("track_name", marked_slow(TRACKS, "fashion_mnist", "byte_gpt"))
@pytest.mark.parametrize("name", IDEAS)
def test_an_idea_trains_repeatably_within_budget_or_says_that_it_does_not_fit(name, track_name, device):
    plugin = idea(name)
    factory, config = RunFactory(shortened(track_name), plugin, device), short_config(plugin)
    if track_name in UNFIT.get(name, ()):
        steps = []
        with pytest.raises(rb.Unfit, match=r"\w+ \w+"):
            run = factory.start(config, SEED)
            train(
                run,
                factory.seed_data(SEED),
                around_step=contextmanager(lambda run: (yield steps.append(run.step))),
            )
        assert steps in ([], [0])
        return
    first = result(factory, config)
    assert first.status == "ok"
    assert not first.read_validation
    assert (first.steps, first.trained_examples) == ((0, 0) if overrides(plugin, "fit") else (12, 96))
    if device == "cpu":
        assert first == result(factory, config)


@pytest.mark.parametrize("name", IDEAS)
def test_an_idea_changes_the_result_on_its_own_track(name):
    plugin = idea(name)
    on, config = shortened(plugin.track), short_config(plugin) | {"warmup": 0.3, "weight_decay": 0.1}
    assert result(RunFactory(on, plugin), config).val_metric != result(RunFactory(on), config).val_metric


@pytest.mark.parametrize("name", IDEAS)
def test_both_arms_get_the_same_data_weights_and_order(name):
    plugin = idea(name)

    def observed(*parts):
        seen = []

        class Witness(rb.Intervention):
            def model(self, run, model):
                seen.extend([flat(model), *model.buffers(), *run.train.tensors])
                return super().model(run, model)

            def step(self, run, backward):
                seen.append(run.order() if name == "curriculum" else run.batch.index)
                super().step(run, backward)

        result(RunFactory(shortened(plugin.track), stack([Witness, *parts])), short_config(plugin))
        return seen

    baseline, with_idea = observed(), observed(plugin)
    assert len(with_idea) == len(baseline) - (12 if overrides(plugin, "fit") else 0)
    assert all(map(torch.equal, baseline, with_idea))


@pytest.mark.parametrize("name", IDEAS)
def test_the_self_check_passes(name):
    assert idea(name)().self_check() is None


@pytest.mark.parametrize("on_baseline", [False, True])
@pytest.mark.parametrize("name", [name for name in IDEAS if idea(name).predictions])
def test_probes_measure_both_arms_and_leave_training_unchanged(name, on_baseline):
    plugin = idea(name)
    config = short_config(plugin)
    factory = RunFactory(shortened(plugin.track), rb.Intervention if on_baseline else plugin)
    spec = RunSpec("", {"lr": 0.01} if on_baseline else config, SEED)
    weights = []
    last = rb.Bound("weights", lambda run: weights.append(flat(run.model)), at_most=0)
    measure(factory, spec, [last], config)
    *measured, _ = measure(factory, spec, [*plugin.predictions, last], config)
    assert weights[0].dtype == weights[1].dtype
    assert torch.equal(*weights)
    assert {m.status for m in measured} <= ({"ok", "not_applicable"} if on_baseline else {"ok"})


@pytest.mark.parametrize(
    "names",
    [
        "weight_ema+lookahead+sam+clip+warmup+adamw",
        "sam+schur_trust_adam+lyapunov_regularizer+tikhonov_damping+sgd_momentum",
        "mixup+label_smoothing+curriculum+dropout+gelu+muon",
        "gelu+dropout+lion",
    ],
)
def test_each_idea_in_a_stack_has_an_effect(names):
    parts = [idea(name) for name in names.split("+")]
    assert stacked(names, [described(part.name) for part in parts]).name == names
    config = {knob: value for part in parts for knob, value in middle_config(part).items()}
    config |= {"warmup": 0.3, "clip": 0.1, "weight_decay": 0.1}
    on = shortened("vision") if {"gelu", "mixup"} & set(names.split("+")) else Small
    whole = result(RunFactory(on, stack(parts)), config).val_metric
    for left_out in parts:
        rest = stack([part for part in parts if part is not left_out])
        assert result(RunFactory(on, rest), config).val_metric != whole, left_out.name
