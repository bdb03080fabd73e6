"""Ordinary projects and habits that must not lead to a wrong or a stale verdict."""

import math
import subprocess

import pytest
from scripts.projects import PYTHON, TRAIN

from raybench.errors import InputError
from raybench.scripts.command import filled_words
from raybench.scripts.constants import with_constants
from raybench.scripts.process import FOLDER_VARIABLE, ScriptProcess
from raybench.scripts.scores import ScoreReader


def planned(project, arm, **options):
    [entry] = project.request(arm, **options).planned
    return entry


def test_lines_of_the_two_streams_keep_their_order(tmp_path):
    code = "i=0; while [ $i -lt 200 ]; do echo $i >&2; echo $((i + 1)); i=$((i + 2)); done; printf 200"
    with ScriptProcess(["/bin/sh", "-c", code], tmp_path, {FOLDER_VARIABLE: str(tmp_path)}) as process:
        assert [int(line) for line in process.lines() if line] == list(range(201))


@pytest.mark.parametrize(
    ("metric", "regex", "line", "expected"),
    [
        ("val_loss", r"val_loss=([\d.]+)", "val_loss=5.04e-05", 5.04e-5),
        ("val_loss", r"val_loss=([\d.]+)", "val_loss=nan", math.nan),
        ("val_loss", r"val_loss=(\S+)", "9/9 [00:01<00:00, 7it/s, val_loss=0.41]", 0.41),
        ("val_loss", None, "\rstep 8/9\rstep 9/9val_loss 0.41", 0.41),
        ("val_loss", None, "\r 90%|#### | 9/10 [00:01<00:00, 7it/s]val_loss 0.41", 0.41),
        ("val_loss", None, "Best: val_loss 0.1", 0.3),
        ("accuracy", None, "Train set accuracy: 0.99", 0.3),
    ],
)
def test_the_last_score(metric, regex, line, expected):
    reader = ScoreReader([metric], regex)
    reader.read(f"{metric}=0.3")
    reader.read(line)
    assert reader.last(metric) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("place", ["{name}", '"{name}"', "'{name}'", '"$(printf %s "{name}")"'])
@pytest.mark.parametrize("value", ["$(touch RAN)", "it's;`touch RAN`\"", "a b"])
def test_a_value_in_shell_code_is_never_run(tmp_path, place, value):
    words = filled_words(["sh", "-c", f"printf %s 'x'; printf '[%s]' {place}"], {"name": value})
    printed = subprocess.check_output(words, cwd=tmp_path, text=True)
    assert list(tmp_path.iterdir()) == []
    assert printed == f"x[{value}]" or place.startswith('"$(')


def test_every_plain_value_of_a_constant_is_replaced():
    source = b"LR = 1.0\nLR = 0.9\nLR = LR * 2\n"
    assert with_constants(source, {"LR": 0.1}, {}) == b"LR = 0.1\nLR = 0.1\nLR = LR * 2\n"


def test_a_crash_behind_a_pipe_is_no_score(project):
    project.branch("crashes", {"train.py": TRAIN.replace("5.0", "1.0") + "\nraise MemoryError"})
    [document] = project.sweep("crashes", script=f'sh -c "{PYTHON} train.py 2>&1 | tee log"', seeds=2)
    assert document["practical_verdict"] == "not judged"
    assert "train.py raised MemoryError" in document["failure"]["message"]


def test_a_new_file_that_only_an_edit_names_is_part_of_the_arm(project):
    project.commit({"train.py": f"{TRAIN}\nopen('input.txt')"})
    project.write(project.edited("5.0", "float(open('level').read())") | {"level": "4", "input.txt": "a"})
    first = planned(project, ".").idea
    project.write({"input.txt": "b", "study.toml": "\ufeffscript = 'x'"})
    assert planned(project, ".").idea.id == first.id
    project.write({"level": "6"})
    assert planned(project, ".").idea.id != first.id


def test_a_path_to_the_checkout_is_redirected_warned_of_or_refused(project):
    entry = planned(project, ".", script=f"sh -c 'cd {project.root}; python \"{project.root}/train.py\"'")
    assert entry.track.code.main.text.count("{root}") == 2
    project.branch("reads", {"config.yaml": f"data: {project.root}/data"})
    assert "config.yaml holds the path" in planned(project, "reads").track.warnings[0]
    project.commit({"run.sh": f"cd {project.root}\npython train.py"})
    with pytest.raises(InputError, match="all arms would run the same files"):
        planned(project, ".", script="sh run.sh")


def test_a_patch_that_fits_two_places_is_refused(project, monkeypatch):
    project.commit({"sub/train.py": TRAIN})
    project.branch("better", project.edited(file="sub/train.py"))
    project.write({"sub/idea.patch": project.git("diff", "--relative=sub", "main", "better")})
    monkeypatch.chdir("sub")
    with pytest.raises(InputError, match="applies both"):
        planned(project, "idea.patch")


def test_links_out_of_the_project_and_untracked_folders_work_in_the_copy(project):
    project.write({"../beside/level": "5", "results/old": "", ".gitignore": "results"})
    (project.root / "models").mkdir()
    (project.root / "data").symlink_to("../beside")
    project.git("add", "data")
    uses = "import os; assert not os.listdir('results'); open('models/m', 'w'); open('results/r', 'w')"
    project.commit({"train.py": f"{uses}\nopen('data/level')\n{TRAIN}"})
    [document] = project.sweep("LEVEL=4", seeds=2)
    assert document["system_judged"], document["failure"]
    assert not (project.root / "models/m").exists()
