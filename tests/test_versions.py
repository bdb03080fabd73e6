"""What must hold on every supported Python, torch and Ray. `make test-versions` runs it on the extremes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from golden import pins


def find_python(version):
    """Look on PATH, and beside this interpreter, where pyenv and uv install the others."""
    name = f"python{version}"
    for path in filter(None, [shutil.which(name), *Path(sys.base_prefix).parent.glob(f"*/bin/{name}")]):
        # A shim of pyenv's is on PATH even when it is switched off.
        if subprocess.run([path, "--version"], capture_output=True).returncode == 0:
            return path
    pytest.skip(f"there is no {name}")


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_source_hashes_are_the_same_on_each_python(version):
    script = "import json; from golden import pins; print(json.dumps(pins.source_hashes()))"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, pins.HERE.parents[:2]))}
    printed = subprocess.check_output([find_python(version), "-B", "-c", script], env=environment)
    assert json.loads(printed) == pins.golden("hashes")


def test_a_fresh_sweep_gives_the_demos_verdicts_in_lanes(tmp_path):
    command = [sys.executable, "-m", "raybench", "sweep", *pins.SWEEPS["demo"], "--gpus-per-trial", "0"]
    documents = json.loads(subprocess.check_output([*command, "--json"], cwd=tmp_path))
    for document, pinned in zip(documents, pins.golden("documents")["demo"], strict=True):
        assert document["idea"] == pinned["idea"]
        assert document["practical_verdict"] == pinned["practical_verdict"], document["verdict"]
        ours, theirs = document["bench_report"]["idea"], pinned["bench_report"]["idea"]
        assert ours["kernel"] in ("native", "batched"), ours["engine_reason"]
        # Rounding differs between versions of torch, and training magnifies it.
        assert ours["mean"] == pytest.approx(theirs["mean"], rel=0.05)
