"""Real training on real Ray, through the public function and the command."""

import json
import subprocess
import sys
import textwrap

import polars as pl
import pytest
from schemas import conforming

import raybench as rb

TRACK = """
from torch import nn

class Small(rb.Track):
    metric_name = "MSE"
    epochs = 3
    batch_size = 16
    grid = {"lr": [0.003, 0.03, 0.3]}

    def data(self, seed):
        inputs = [torch.randn(64, 4) for _ in range(3)]
        return rb.Data(*((x, x[:, :1].abs() + x[:, 1:2] + 0.1 * torch.randn(64, 1)) for x in inputs))

    def model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))

    def criterion(self, output, y):
        return (output - y).square().mean(1)
"""

IDEAS = '''
import random
from torch import nn

class Nothing(rb.Intervention):
    """[bold red]Not markup[/]."""
    name = "[red]nothing\\\\"

class Draws(rb.Intervention):
    def gradients(self, run):
        torch.randn(5), torch.rand(3, generator=run.generator)

class DrawsInPython(rb.Intervention):
    def gradients(self, run):
        random.random()

class GoodFeature(rb.Intervention):
    """Hands the model the feature that it would have to learn."""
    def model(self, run, model):
        model.register_forward_hook(lambda module, x, output: 0.1 * output + x[0][:, :1].abs() + x[0][:, 1:2])
        return model

class WrongLabels(rb.Intervention):
    def loss(self, run, batch):
        return super().loss(run, batch._replace(y=batch.y + 1))

class ExtraSteps(rb.Intervention):
    def step(self, run, backward):
        for _ in range(8):
            super().step(run, backward)

class Wider(rb.Intervention):
    def model(self, run, model):
        return nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 1))

class Peeks(rb.Intervention):
    def loss(self, run, batch):
        return super().loss(run, batch) + super().loss(run, run.val[:64])

class Raises(rb.Intervention):
    def gradients(self, run):
        if run.step == 9:
            raise ValueError("a bug of my own")

class Picky(rb.Intervention):
    def model(self, run, model):
        raise rb.Unfit("it needs images")

class Unsound(rb.Intervention):
    def self_check(self):
        assert 1 + 1 == 3, "the identity does not hold"

class Undeclared(rb.Intervention):
    def lr_scale(self, run, progress):
        return float(open("scale.txt").read())
'''


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    for name, body in (("small.py", TRACK), ("ideas.py", IDEAS)):
        (folder / name).write_text("import torch\nimport raybench as rb\n" + body)
    (folder / "scale.txt").write_text("0.5")
    return folder


@pytest.fixture(scope="module")
def result(folder):
    return rb.sweep(folder / "ideas.py", track=folder / "small.py", lake=folder / "lake", quiet=True)


@pytest.fixture(scope="module")
def documents(result):
    return {document["idea"]: document for document in conforming(result)}


def findings(document):
    return {finding["code"]: finding["severity"] for finding in document["findings"]}


def command(folder, *arguments):
    words = [sys.executable, "-m", "raybench", "sweep", *arguments, "--track", "small.py", "--lake", "lake"]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["[red]nothing\\", "draws", "draws_in_python"])
def test_an_idea_that_changes_nothing_differs_by_exactly_zero(documents, name):
    assert documents[name]["bench_report"]["comparison"]["per_seed_diffs"] == [0] * 8
    assert documents[name]["practical_verdict"] == "no effect"
    assert "idea_inactive" in findings(documents[name])


def test_a_real_gain_and_a_real_harm_are_found(documents):
    assert (documents["good_feature"]["practical_verdict"], documents["good_feature"]["worked"]) == (
        "helps",
        True,
    )
    assert documents["wrong_labels"]["practical_verdict"] == "harms"


def test_a_win_by_unfair_means_is_flagged(documents):
    assert findings(documents["extra_steps"])["unequal_budget"] == "blocking"
    assert findings(documents["peeks"])["reads_validation"] == "blocking"
    assert "unequal_model" in findings(documents["wider"])
    assert (documents["extra_steps"]["practical_verdict"], documents["extra_steps"]["worked"]) == (
        "helps",
        False,
    )
    assert not {"unequal_budget", "reads_validation", "unequal_model"} & set(
        findings(documents["good_feature"])
    )


def test_each_broken_idea_is_reported_in_its_own_words(documents, result):
    failures = {name: document["failure"] for name, document in documents.items() if document["failure"]}
    assert sorted(failures) == ["picky", "raises", "undeclared", "unsound"]
    assert 'raise ValueError("a bug of my own")' in failures["raises"]["detail"]
    assert failures["raises"]["detail"].splitlines()[1].strip().endswith("in gradients")
    assert (failures["picky"]["kind"], failures["picky"]["message"]) == ("unfit", "it needs images")
    assert "the identity does not hold" in failures["unsound"]["message"]
    assert 'files = ["scale.txt"]' in failures["undeclared"]["detail"]
    assert result.exit_code == 1


def test_the_lake_holds_what_the_protocol_promises(folder, result):
    runs = pl.scan_parquet(folder / "lake/runs/**/*.parquet").collect()
    tune, confirm = (runs.filter(phase=phase) for phase in ("tune", "confirm"))
    assert runs["run_id"].is_unique().all()
    assert tune["test_metric"].is_null().all()
    assert not set(tune["seed"]) & set(confirm["seed"])
    assert tune["worker"].str.starts_with("tune:").all()
    assert confirm["worker"].str.starts_with("pool:").all()
    assert not {"picky", "unsound"} & set(runs["arm"])
    assert set(runs["engine"]) == {"lanes", "reference"}


def test_both_arms_of_a_comparison_share_a_kernel(documents):
    for report in (document["bench_report"] for document in documents.values() if document["system_judged"]):
        assert report["baseline"]["kernel"] == report["idea"]["kernel"]


def test_the_command_answers_from_the_lake_in_text_and_in_json(folder, documents):
    text = command(folder, "ideas.py:GoodFeature", "ideas.py:Nothing")
    assert text.returncode == 0
    assert "good_feature on small: helps" in text.stdout
    assert "[red]nothing\\ on small: no effect" in text.stdout
    assert "0 runs trained" in text.stdout
    [document] = json.loads(command(folder, "ideas.py:Nothing", "--json").stdout, parse_constant=pytest.fail)
    assert document["bench_report"]["idea"] == documents["[red]nothing\\"]["bench_report"]["idea"]


def test_a_cached_sweep_imports_neither_ray_nor_torch_and_starts_only_the_gpu_probe(folder, result):
    script = """
        import sys
        import raybench as rb
        started = []
        sys.addaudithook(lambda event, args: started.append(args[1]) if event == "subprocess.Popen" else None)
        assert rb.sweep("ideas.py:GoodFeature", track="small.py", lake="lake").status.trained == 0
        helpers = [words for words in started if "python" in str(words[0]) and "cuda_probe" not in words[-1]]
        print(sorted({"ray", "torch"} & set(sys.modules)), helpers)
    """
    for _ in range(2):  # the first call from this folder may have to describe the files
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(script)], cwd=folder, capture_output=True
        )
    assert done.stdout.strip() == b"[] []", done.stderr


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("ideas.py:GoodFeature --fail-unless helps", 0),
        ("ideas.py:GoodFeature ideas.py:Nothing --fail-unless helps", 3),
        ("ideas.py:ExtraSteps --fail-unless helps", 3),
        ("ideas.py:ExtraSteps --fail-unless helps --allow unequal_budget", 0),
        ("ideas.py:Picky", 2),
        ("ideas.py:Picky ideas.py:Nothing", 1),
    ],
)
def test_exit_codes(folder, result, arguments, code):
    assert command(folder, *arguments.split()).returncode == code


def test_edits_retrain_what_they_touch_and_nothing_else(folder, result, write):
    def trained_by(body, helper):
        write("helper.py", helper, header="")
        write("mine.py", body)
        done = rb.sweep("mine.py", folder / "ideas.py:Draws", track=folder / "small.py", seeds=8, quiet=True)
        assert [document["failure"] for document in done] == [None, None]
        return done.lake.runs.filter(sweep_id=done.sweep_id).collect(), done[0]

    body = """
        import helper

        class Mine(rb.Intervention):
            space = {"shift": [0.0, 0.5]}
            predictions = [rb.Bound("steps", lambda run: run.step, at_most=12)]

            def loss(self, run, batch):
                return super().loss(run, batch._replace(y=batch.y + helper.SIZE * run.hp.shift))
    """
    trained_by(body, "SIZE = 1")
    assert set(trained_by(body, "SIZE = 2")[0]["arm"]) == {"mine"}
    body = body.replace("batch.y +", "batch.y -")
    earlier, document = trained_by(body, "SIZE = 2")
    assert (
        set(earlier["arm"]),
        document["bench_report"]["mechanism_signature"]["predictions"][0]["status"],
    ) == (
        {"mine"},
        "confirmed",
    )
    runs, document = trained_by(body.replace("at_most=12)]", "at_most=11)]  # words"), "SIZE = 2  # two")
    assert (runs.height, document["bench_report"]["mechanism_signature"]["status"]) == (0, "refuted")
    runs, _ = trained_by(body.replace("[0.0, 0.5]", "[0.0, 0.5, 0.25]"), "SIZE = 2")
    # If the idea loses, its best shot tries values between those of its grid, and old ones on more seeds.
    on_the_first_seeds = runs.filter(
        pl.col("seed").is_in(earlier["seed"].to_list()), arm="mine", phase="tune"
    )
    assert set(on_the_first_seeds["hp_shift"]) & {0.0, 0.5, 0.25} == {0.25}
    assert runs.join(earlier, on=["arm", "phase", "config", "seed"]).is_empty()
    assert "draws" not in runs["arm"]


def test_several_tracks_give_a_verdict_each_and_a_fixed_test_set_is_noticed(folder, write):
    fixed = TRACK.replace("class Small", "class Frozen").replace(
        "inputs = [", "torch.manual_seed(0)\n        inputs = ["
    )
    fixed = fixed.replace("((x, x[", "((x * (1 + seed % 97 / 500), x[")  # as if standardised anew
    tracks = [folder / "small.py", write("frozen.py", fixed)]
    result = rb.sweep(folder / "ideas.py:WrongLabels", track=tracks, quiet=True)
    reports = [document["bench_report"] for document in result]
    assert [report["sampling"] for report in reports] == ["fresh", "fixed"]
    assert [report["comparison"]["test_set_error"] is None for report in reports] == [True, False]
    assert "wrong_labels: harms on small and frozen." in repr(result)
