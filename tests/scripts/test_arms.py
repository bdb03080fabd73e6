"""From the user's words to arms and their ids. Nothing trains here."""

import hashlib
import shutil

import pytest
from scripts.projects import PYTHON, TRAIN, Project

from raybench import limits
from raybench.errors import InputError
from raybench.scripts.constants import with_constants
from raybench.scripts.git import Repository
from raybench.scripts.workspace import arm_files

BETTER = TRAIN.replace("5.0", "4.0")


def planned(project, arm, **options):
    [entry] = project.request(arm, **options).planned
    return entry


def files(arm):
    return {name: blob.content.decode() for name, blob in arm_files(arm.parts[0].code).items()}


def test_every_kind_of_arm_with_the_same_content_is_the_same_arm(project, tmp_path):
    project.branch("better", {"train.py": BETTER})
    project.write({"idea.patch": project.git("diff", "main", "better"), "other.py": BETTER})
    project.write({"plain.diff": project.git("diff", "--no-prefix", "main", "better")})
    project.git("worktree", "add", "--quiet", str(tmp_path / "worktree"), "better")
    shutil.copytree(tmp_path / "worktree", tmp_path / "folder", ignore=shutil.ignore_patterns(".git"))
    project.write({"train.py": f"# A comment.\n{BETTER.replace('(1, 2, 3)', '( 1,2,3 )')}"})
    words = (
        "better",
        "refs/heads/better",
        "idea.patch",
        "plain.diff",
        "other.py",
        "../worktree",
        "../folder",
        ".",
    )
    entries = project.request(*words).planned
    assert len({entry.idea.id for entry in entries}) == 1
    assert entries[0].idea.id != entries[0].baseline.id
    assert "-LEVEL = 5.0\n+LEVEL = 4.0" in entries[0].idea.parts[0].diff


def test_the_working_tree_has_new_source_and_neither_data_nor_outputs(project):
    project.commit({".gitignore": "local.py\n", "gone.txt": "x"})
    (project.root / "gone.txt").unlink()
    project.write(
        dict.fromkeys(["new.py", "conf/a.yaml", "local.py", "data.csv", "out/results.json"], "x = 1")
    )
    project.write({"study.toml": 'script = "x"'})
    assert set(files(planned(project, ".").idea)) == {".gitignore", "train.py", "new.py", "conf/a.yaml"}


def test_new_text_is_source_if_only_an_edit_names_it_and_head_is_read_once(project, monkeypatch):
    project.commit({"load.py": "open('data.txt')"})
    project.write({"load.py": "open('data.txt'), open('prompt.txt')"})
    project.write(dict.fromkeys(["data.txt", "prompt.txt", "notes.txt"], "text"))
    reads, read = [], Repository._read_tree
    monkeypatch.setattr(Repository, "_read_tree", lambda *args: reads.append(args) or read(*args))
    assert set(files(planned(project, ".").idea)) == {"train.py", "load.py", "prompt.txt"}
    assert len(reads) == 1


def test_what_is_in_the_tasks_identity(project, tmp_path, monkeypatch):
    project.write({"data.bin": "1"})
    (packages := tmp_path / "site").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(packages))

    def task(**options):
        return planned(project, "LEVEL=4", **{"file": "data.bin", **options}).track.id

    seen = [
        task(),
        task(env="A=1"),
        task(script=f"{PYTHON} train.py -x"),
        task(cpus_per_trial=2),
        task(file=[]),
    ]
    project.write({"notes.txt": "x"})
    assert task(script=f"{PYTHON}  'train.py'", seeds=9, protect="train.py") == seen[0]
    project.write({"data.bin": "2"})
    seen.append(task())
    (packages / "library-2.0.dist-info").mkdir()
    assert len({*seen, task()}) == 7


def test_a_script_in_a_subfolder(project, monkeypatch):
    project.commit({"lab/run.py": TRAIN})
    project.write({"lab/run.py": BETTER})
    monkeypatch.chdir(project.root / "lab")
    project.write({"lab/idea.patch": project.git("-C", "lab", "diff", "--relative")})
    entry = planned(project, "idea.patch", script=f"{PYTHON} {project.root}/lab/run.py")
    assert files(entry.idea) == {"train.py": TRAIN, "lab/run.py": BETTER}
    assert (entry.track.name, str(project.root) in str(entry.track.code.main.text.split('"words"')[1])) == (
        "run.py",
        False,
    )


def test_a_branch_that_is_behind_is_warned_of(project):
    base = project.git("rev-parse", "HEAD")[:12]
    project.branch("old", {"train.py": BETTER})
    assert planned(project, "old").track.warnings == ()
    project.commit({"later.txt": "x"})
    assert f"merge base {base}" in planned(project, "old").track.warnings[0]
    assert "same code" in planned(project, ".").track.warnings[0]


def test_submodules_and_large_files_are_included_or_refused(project, tmp_path):
    (tmp_path / "library").mkdir()
    Project(tmp_path / "library")
    project.git("submodule", "add", "--quiet", str(tmp_path / "library"), "library")
    oid = hashlib.sha256(b"weights").hexdigest()
    project.commit({"model.bin": f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize 7\n"})
    with pytest.raises(InputError, match="git lfs fetch"):
        planned(project, ".")
    project.write({"model.bin": "weights", "library/train.py": BETTER})
    entry = planned(project, ".")
    assert (files(entry.baseline)["model.bin"], entry.idea.parts[0].changed) == (
        "weights",
        ("library/train.py",),
    )
    project.git("submodule", "deinit", "--force", "library")
    with pytest.raises(InputError, match="git submodule update"):
        planned(project, ".")


@pytest.mark.parametrize(
    ("arm", "options", "said"),
    [
        ("beter", {}, "not a git revision.*\nDid you mean better"),
        ("--output=x", {}, "not a git revision"),
        ("better", {"against": "v9"}, "not a git revision"),
        ("both", {}, "both a git revision and a path"),
        ("bad.patch", {}, "does not apply to HEAD.*\nMake it again"),
        ("notes.txt", {}, "cannot stand in"),
        ("LEVEL=4", {"grid": "LEVEL=1,2"}, "both set"),
        ("LEVL=4", {}, "no place.*\n.*Did you mean LEVEL"),
        ("seed=4", {}, "filled in by raybench"),
        ("opt=a", {"script": "sh train.py {opt}"}, "HEAD gives no value for {opt}"),
        ("better", {"script": "{opt} train.py"}, "never run"),
        ("better", {"script": "sh train.py | tee log"}, "no shell"),
        ("better", {"script": "A=1 sh train.py"}, "--env A=1"),
        ("better", {"script": "sh 'train.py"}, "quotes"),
        ("better", {"script": "pythno train.py"}, "no program pythno"),
        ("better", {"lower_is_better": None}, "--lower-is-better"),
        ("better", {"track": "tabular"}, "does not apply"),
        ("better", {"script": None}, "--metric is for a script"),
        ("better", {"env": "A"}, "NAME=VALUE"),
        ("better", {"file": "absent"}, "does not exist"),
        ("better", {"protect": "absent.py"}, "not among the files"),
        ("better", {"keep_seed": "train.py:99"}, "no line of code"),
        ("better", {"keep_seed": "train.py:4"}, "lacks in better"),
        ("better", {"metric_file": "/tmp/results.json"}, "all runs would share"),
    ],
)
def test_mistakes_name_their_cause_and_fix(project, arm, options, said):
    project.branch("better", {"train.py": BETTER})
    project.git("branch", "both")
    project.write({"both": "", "notes.txt": "", "bad.patch": project.git("diff", "better", "main")})
    with pytest.raises(InputError, match=said):
        project.request(arm, **options)
    assert not (project.root / "x").exists()


def test_an_arm_that_does_not_exist_is_set_aside_under_keep_going(project):
    project.commit({"train.py": "LR = 1\nprint('val_loss', LR)\n"})
    missing, fine = project.request("no-such-branch", "LR=2", keep_going=True).planned
    assert (missing.idea.name, missing.idea.failure.kind) == ("no-such-branch", "input")
    assert (missing.track.id, fine.idea.name) == (fine.track.id, "LR=2")


def test_no_repository_and_too_large_a_tree_are_refused(project, tmp_path, monkeypatch):
    with (project.root / "big.bin").open("wb") as file:
        file.truncate(limits.TREE_BYTES.most + 1)
    project.git("add", "--intent-to-add", "big.bin")
    with pytest.raises(InputError, match=r"largest file is big\.bin.*\n.*\.gitignore"):
        project.request(".")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"(?s)needs a git repository.*git init"):
        project.request(".")


def test_constants_are_replaced_and_every_line_keeps_its_number():
    source = '# coding: latin-1\nA = "é"; B: int = (1 +\n  2)\nC, D = 1, None\nA += "!"\nname = "x"\nE = 0\n'
    rewritten = with_constants(
        source.encode("latin-1"), {"B": 7, "D": ("ü", 1.5)}, {"name": "007", "E": "true"}
    )
    exec(compile(rewritten, "", "exec"), found := {})
    assert [found[name] for name in ("A", "B", "C", "D", "name", "E")] == [
        "é!",
        7,
        1,
        ("ü", 1.5),
        "007",
        True,
    ]
    assert rewritten.count(b"\n") == source.count("\n")


def test_several_gpus_make_another_task_and_a_share_of_one_does_not(project):
    one, half, two, four = (planned(project, ".", gpus_per_trial=n).track.id for n in (None, 0.5, 2, 4))
    assert one == half
    assert len({one, two, four}) == 3


def test_settings_that_carry_uncommitted_edits_are_warned_of(project):
    assert planned(project, "LEVEL=4").track.warnings == ()
    project.write({"train.py": BETTER})
    assert "uncommitted changes to train.py" in planned(project, "LEVEL=4").track.warnings[0]
    assert planned(project, "LEVEL=4", against=".").track.warnings == ()
