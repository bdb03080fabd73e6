"""What a user types and saves, up to the point where Ray would start."""

import codecs
import json
import subprocess
import sys
from pathlib import Path

import pytest
from execution.kit import perform

import raybench as rb
from raybench.execution.local import LocalExecutor
from raybench.inputs.catalog import Catalog, Unloaded
from raybench.inputs.comparisons import plan_comparisons, warnings_about
from raybench.inputs.options import Options
from raybench.jobs import Check, Measure, RunSpec, Train
from raybench.plugins.space import Grid


@pytest.fixture(scope="module")
def executor():
    with LocalExecutor() as executor:
        yield executor


@pytest.fixture
def server(executor):
    return executor.fork_server()


@pytest.fixture
def planned(executor, write):
    def planned(*ideas, **given):
        options = Options.read(given)
        options.check()
        options.design()
        return plan_comparisons(ideas, options, Catalog(executor))

    return planned


def idea(body="pass", name="Mine", base="rb.Intervention"):
    return f"class {name}({base}):\n" + "".join(f"    {line}\n" for line in body.splitlines())


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("tikhonov_damping", {}, True),
        ("adamw", {}, True),
        ("gelu", {}, False),
        ("gelu", {"baseline": "adamw"}, False),
        ("gelu", {"against": "adamw"}, True),
        ("tikhonov_damping", {"grid": {"weight_decay": [0]}}, False),
    ],
)
def test_weights_are_matched_where_an_arm_could_decay_them_and_the_baseline_tunes_decay(
    planned, name, options, expected
):
    [entry] = planned(name, **options)
    assert entry.plan.may_decay == expected


def names(entries):
    return [entry.idea.name for entry in entries]


def test_every_way_of_naming_an_idea(planned, write):
    write("ideas/two.py", idea(name="WideMLP") + idea('name = "second one"', "Second") + idea(name="_Hidden"))
    write("ideas/one.py", idea())
    write("ideas/script.py", "raise SystemExit('a script in the folder was run')", header="")
    write("c++/a+b.py", idea(name="Plus"))
    assert names(planned("ideas")) == ["mine", "wide_mlp", "second one"]
    assert names(planned("ideas/two.py:Second", "ideas/two.py:wide_mlp", "clip")) == [
        "second one",
        "wide_mlp",
        "clip",
    ]
    assert names(planned("clip+ideas/one.py+gelu", "c++/a+b.py", "clip+c++/a+b.py")) == [
        "clip+mine+gelu",
        "plus",
        "clip+plus",
    ]
    assert names(planned("ideas/one.py", "./ideas/one.py:Mine")) == ["mine"]


MISTAKES = {
    "syntax": ("class Mine(rb.Intervention)\n    pass", "Syntax error in .*mine.py, line 3"),
    "misspelt hook": (idea("def gradient(self, run): pass"), r"Did you mean `gradients`"),
    "foreign hook": (idea("def after_step(self, run): pass"), "not a hook(.|\n)*The hooks are batches, fit"),
    "misspelt space": (idea("spaces = {'a': [1]}"), "Did you mean `space`"),
    "a track's word": (idea("grid = {'a': [1]}"), "Did you mean `space`"),
    "wrong arguments": (idea("def loss(self, batch): pass"), r"def loss\(self, run, batch\)"),
    "empty grid": (idea("space = {'a': []}"), r"space\['a'\] is an empty grid"),
    "object in grid": (idea("space = {'a': [torch.relu]}"), "cannot be stored"),
    "nan in grid": (idea("space = {'a': [float('nan')]}"), "cannot be stored"),
    "backward range": (idea("space = {'a': rb.Range(2, 1)}"), "the smaller first"),
    "endless grid": (idea("space = {'a': range(10**12)}"), "the limit is 10,000"),
    "huge product": (idea("space = dict.fromkeys('abcdefgh', range(9))"), "--budget"),
    "no idea": ("x = 1", "defines no idea"),
    "reserved name": (idea(name="Baseline"), "cannot be named 'baseline'"),
    "constructor": (idea("def __init__(self, size): pass"), "creates it with none"),
    "missing file": (idea("files = ['teacher.pt']"), "there is no .*teacher.pt"),
    "files as text": (idea("files = 'teacher.pt'"), r"files = \['teacher.pt'\]"),
    "missing package": ("import not_a_package", "pip install not_a_package"),
    "unknown track": (idea("track = 'visoin'"), "Did you mean vision"),
    "open bound": (idea("predictions = [rb.Bound('b', len)]"), "needs at_most or at_least"),
}


@pytest.mark.parametrize(("source", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_in_an_idea_names_its_cause_and_its_fix(planned, write, source, message):
    with pytest.raises(rb.InputError, match=message):
        planned(write("mine.py", source))


def test_a_helper_method_that_is_used_is_no_misspelt_hook(planned, write):
    body = "def losses(self, run): return 1\ndef loss(self, run, batch): return self.losses(run)"
    assert names(planned(write("mine.py", idea(body)))) == ["mine"]


@pytest.mark.parametrize(
    ("ideas", "options", "message"),
    [
        (["clpi"], {}, "no idea named 'clpi'.\nDid you mean clip"),
        (["clip+gleu"], {}, "Did you mean gelu"),
        (["clpi+gelu"], {}, "Did you mean clip"),
        (["mine"], {}, "Did you mean mine.py"),
        (["mien.py"], {}, "no file mien.py.\nDid you mean mine.py"),
        (["mine.py:Nine"], {}, "Did you mean Mine"),
        (["mine.py", "twin.py"], {}, "Two ideas are named mine"),
        (["clip"], {"track": "tabluar"}, "Did you mean tabular"),
        (["clip"], {"track": "mine.py"}, "defines no track"),
        (["clip+clip"], {}, "the same idea"),
        (["lion"], {"baseline": "adamw"}, "would never run(.|\n)*--against adamw"),
        (["clip"], {"against": "clip"}, "name of both arms"),
        (["clip"], {"baseline": "adamw", "against": "lion"}, "both given"),
        (["clip"], {"grid": "clpi=1,2"}, "Did you mean clip"),
        (["clip"], {"grid": "baseline.clip=1"}, "no such arm"),
        (["clip"], {"grid": "lr="}, "empty grid"),
        (["clip"], {"grid": "lr"}, "cannot be read"),
        (["clip"], {"grid": "lr=0,1"}, "above zero"),
        (["clip"], {"seeds": 0}, "--seeds is 0"),
        (["clip"], {"seeds": 10**6}, "limit is 10,000"),
        (["clip"], {"seed": 8}, "Did you mean seeds"),
        (["clip"], {"margin": "-1%"}, "positive number"),
        (["clip"], {"claim": "no-worse"}, "needs a margin"),
        (["clip"], {"protocol": "v1", "replicate": True}, "has no --replicate"),
        (["clip"], {"allow": "unequal_budgte"}, "Did you mean unequal_budget"),
        (["clip"] * 10_001, {}, "limit is 10,000"),
    ],
)
def test_a_mistake_in_the_command_names_its_cause_and_its_fix(planned, write, ideas, options, message):
    write("mine.py", idea())
    write("twin.py", idea())
    with pytest.raises(rb.InputError, match=message):
        planned(*ideas, **options)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("space = {'k': [1]}", "space = {'k': [2]}", "both have a knob named 'k'"),
        (
            "def gradients(self, run): self.n = 1",
            "def lr_scale(self, run, p): self.n = 2",
            r"both use self\.n",
        ),
        ("def gradients(self, run): pass", "def gradients(self, run): super().gradients(run)", r"write b\+a"),
        ("def fit(self, run): pass", "def step(self, run, backward): pass", "replaces the training loop"),
    ],
)
def test_a_stack_that_would_drop_something_is_refused(planned, write, first, second, message):
    write("ab.py", idea(first, "A") + idea(second, "B"))
    with pytest.raises(rb.InputError, match=message):
        planned("ab.py:A+ab.py:B")


@pytest.mark.parametrize("ending", ["1 / 0", "raise SystemExit(3)", "import os; os._exit(1)"])
def test_a_file_that_fails_to_import_is_set_aside(planned, write, ending):
    broken, fine = planned(write("broken.py", ending), "clip")
    assert isinstance(broken.idea, Unloaded)
    assert (broken.idea.name, fine.idea.name) == ("broken", "clip")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"# coding: cp1252\n{text}".encode("cp1252"),
    ],
)
def test_a_file_as_an_editor_saves_it_is_the_same_idea(planned, write, save):
    clean = write(
        "clean.py", idea('"""Naïve."""\nword = "café"\ndef lr_scale(self, run, p): return len(self.word)')
    )
    Path("saved.py").write_bytes(save(Path(clean).read_text()))
    [first], [second] = planned(clean), planned("saved.py")
    assert (first.idea.id, first.idea.doc) == (second.idea.id, "Naïve.")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_file_that_python_cannot_decode_is_refused_with_the_fix(planned, encoding):
    Path("saved.py").write_bytes(idea('word = "café"').encode(encoding))
    with pytest.raises(rb.InputError, match="Save it as UTF-8"):
        planned("saved.py")


def test_every_local_module_and_data_file_is_part_of_the_identity(planned, write):
    local = ["ideas/top.py", "ideas/late.py", "ideas/kit/deep.py", "ideas/kit/deeper.py", "shared.py"]
    for name in [*local, "ideas/unused.py", "ideas/data/a.txt"]:
        write(name, "A = 1", header="")
    write("ideas/kit/deep.py", "from . import deeper", header="")
    body = "files = ['data']\ndef gradients(self, run):\n    import late\n    from kit import deep"
    write("ideas/mine.py", "import top, shared\n" + idea(body))

    def identity():
        return planned("ideas/mine.py")[0].idea.id

    seen = [identity()]
    for name in [*local, "ideas/data/a.txt", "ideas/data/new.txt"]:
        with open(name, "a") as file:
            file.write("\nB = 2")
        assert identity() not in seen, name
        seen.append(identity())
    write("ideas/unused.py", "A = 2")
    assert identity() == seen[-1]


def test_an_unchanged_file_is_not_imported_again(planned, write):
    first, unused = planned(write("mine.py", idea())), LocalExecutor()
    unused.submit = lambda job: pytest.fail("a process was started")
    assert plan_comparisons(["mine.py"], Options(), Catalog(unused)) == first


def searched(entry):
    return sorted(entry.plan.baseline), sorted(entry.plan.idea), sorted(entry.plan.inherited)


def test_what_each_arm_searches(planned, write):
    both = ["lr", "weight_decay"]
    write("mine.py", idea("space = {'atoms': [1, 2]}\ndef fit(self, run): pass"))
    assert searched(*planned("clip")) == (both, ["clip", "lr"], ["weight_decay"])
    assert searched(*planned("adamw")) == (both, both, [])
    assert searched(*planned("mine.py")) == (both, ["atoms"], [])
    assert searched(*planned("gelu", baseline="clip")) == (["clip", *both], ["lr"], ["clip", "weight_decay"])
    assert searched(*planned("gelu", against="clip")) == (["clip", *both], ["lr"], ["weight_decay"])
    assert searched(*planned("gelu", against="adamw")) == (both, both, [])
    assert searched(*planned("gelu", against="mine.py")) == (["atoms"], both, [])


def test_grids_from_the_command_line(planned):
    [entry] = planned("clip", grid=["lr=1e-3, .01", "idea.lr=0.5", "clip=2", "epochs=3"])
    assert entry.plan.baseline["lr"] == Grid([0.001, 0.01])
    assert entry.plan.idea == {"lr": Grid([0.5]), "clip": Grid([2])}
    assert "epochs" in entry.plan.inherited
    [same] = planned("clip", grid={"lr": [0.001, 0.01], "idea": {"lr": 0.5}, "clip": 2, "epochs": [3]})
    assert same == entry


def test_a_design_that_cannot_reach_significance_is_announced(planned):
    def warnings(comparisons, **options):
        return warnings_about(planned("clip") * comparisons, Options(**options).design())

    assert "Use --seeds 6 or more" in warnings(1, seeds=5)[0]
    assert "among 7 comparisons" in warnings(7, seeds=8)[0]
    assert warnings(6, seeds=8) == warnings(1000) == warnings(100, protocol="v1") == []


@pytest.mark.parametrize("arguments", [["clpi"], ["broken.py"], ["clip", "--lake", "broken.py/lake"]])
def test_the_command_exits_2_with_no_traceback(write, tmp_path, arguments):
    write("broken.py", "def f(:")
    done = subprocess.run(
        [sys.executable, "-m", "raybench", "sweep", *arguments, "--json"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == json.loads(done.stdout)["error"]["exit_code"] == 2
    assert done.stderr.startswith("Error: ")
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "raybench-lake").exists()


def test_a_computed_list_of_files_is_worked_out_each_time(planned, write):
    write("mine.py", "import glob\n" + idea("files = glob.glob('*.csv')"))
    assert planned("mine.py")[0].idea.parts[0].code.files == {}
    write("new.csv", "1", header="")
    assert list(planned("mine.py")[0].idea.parts[0].code.files) == ["new.csv"]


def test_data_that_changes_during_a_sweep_is_not_trained_on(planned, write, server):
    write("data.txt", "1", header="")
    [entry] = planned(write("mine.py", idea("files = ['data.txt']")))
    write("data.txt", "2", header="")
    failure = perform(server, Check(entry.track, "cpu", entry.idea, ({"lr": 0.01},), "reference"))
    assert "data.txt is not as it was" in failure.message


def test_nor_does_a_trainer_train_on_it(planned, write, server):
    write("data.txt", "1", header="")
    declared = "@rb.trainer(metric='loss', lower_is_better=True, files=['data.txt'])"
    body = "".join(f"{declared}\ndef {name}(config, seed): return seed\n" for name in ("baseline", "mine"))
    [entry] = planned(write("trainers.py", body))
    write("data.txt", "2", header="")
    failure = perform(
        server, Train(entry.track, "cpu", entry.idea, "reference", "tune", False, (RunSpec("id", {}, 0),))
    )
    assert "data.txt is not as it was" in failure.message


def test_a_probe_that_lacks_a_package_leaves_no_measurement_to_cache(planned, write, server):
    probe = "predictions = [rb.Bound('b', lambda run: __import__('not_a_package'), at_most=1)]"
    [entry] = planned(write("mine.py", idea(probe)))
    runs = (RunSpec("id", {"lr": 0.01, "epochs": 1}, 0),)
    failure = perform(server, Measure(entry.track, "cpu", entry.idea, entry.idea, {}, runs))
    assert "pip install not_a_package" in failure.detail


def test_two_different_rivals_of_one_name_are_refused(planned, write):
    trainer = (
        '@rb.trainer(metric="m", lower_is_better=True, track="t")\ndef {}(config, seed): return {}, seed\n'
    )
    for name, score in (("x", 1), ("y", 2)):
        write(f"{name}.py", trainer.format(name, 0) + trainer.format("baseline", score))
    with pytest.raises(rb.InputError, match="baseline"):
        planned("x.py:x", "y.py:y")


def test_a_late_replication_that_cannot_reach_significance_is_announced(planned):
    design = Options(seeds=8, replicate=True).design()
    assert warnings_about(planned("clip"), design, 2) == []
    assert "replication number 3" in warnings_about(planned("clip"), design, 3)[0]
