"""A git project with a nearly free script, and sweeps of it in the real sandbox, with no Ray."""

import hashlib
import shlex
import subprocess
import sys
import textwrap

from schemas import conforming

import raybench as rb
from raybench.engine.session import SweepRequest, run_sweep
from raybench.inputs.catalog import Catalog
from raybench.inputs.comparisons import plan_comparisons
from raybench.inputs.study import with_study

PYTHON = shlex.quote(sys.executable)
TRAIN = """
import random

LEVEL = 5.0
random.seed(42)
for step in (1, 2, 3):
    print(f"step {step}: val_loss {LEVEL + 3 - step + random.gauss(0, 0.05):.5f} lr 0.1")
"""


class Project:
    def __init__(self, root, executor=None):
        self.root, self.executor = root, executor
        self.git("init", "--quiet", "--initial-branch", "main")
        self.commit({"train.py": TRAIN})

    @property
    def lake(self):
        return rb.Lake(self.root / "raybench-lake")

    def git(self, *words):
        settings = ("user.name=Test", "user.email=test@example.com", "protocol.file.allow=always")
        command = ["git", "--no-optional-locks", *(word for s in settings for word in ("-c", s)), *words]
        return subprocess.run(command, cwd=self.root, check=True, capture_output=True, text=True).stdout

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(textwrap.dedent(text))

    def commit(self, files):
        self.write(files)
        self.git("add", "--force", "--", *files)
        self.git("commit", "--quiet", "--message", "Change")

    def edited(self, old="5.0", new="4.0", file="train.py"):
        text = (self.root / file).read_text()
        assert old in text
        return {file: text.replace(old, new)}

    def branch(self, name, files):
        self.git("switch", "--quiet", "--detach")
        self.commit(files)
        self.git("update-ref", f"refs/heads/{name}", "HEAD")
        self.git("switch", "--quiet", "main")

    def state(self):
        """Every file of the checkout and of its repository, less the lake."""
        files = (
            path for path in self.root.rglob("*") if path.is_file() and "raybench-lake" not in path.parts
        )
        return self.git("status", "--porcelain"), {
            path: hashlib.sha256(path.read_bytes()).digest() for path in files
        }

    def request(self, *arms, **given):
        defaults = {"script": f"{PYTHON} train.py", "metric": "val_loss", "lower_is_better": True, "seeds": 7}
        arms, options = with_study(arms, defaults | given)
        options.check()
        return SweepRequest(
            plan_comparisons(arms, options, Catalog(self.executor, keep_going=options.keep_going)),
            options,
            options.command(arms),
        )

    def sweep(self, *arms, **given):
        completed = run_sweep(self.request(*arms, **given), self.lake, self.executor, lambda news: None)
        self.trained = completed.status.trained
        return conforming(completed.documents)

    def verdict(self, arm, **given):
        [document] = self.sweep(arm, **given)
        assert document["system_judged"], document["failure"]
        return document["practical_verdict"]


def codes(document):
    return {finding["code"]: finding["severity"] for finding in document["findings"]}


def scores(document):
    return document["bench_report"]["baseline"]["full"]["per_seed"], document["bench_report"]["idea"][
        "per_seed"
    ]
