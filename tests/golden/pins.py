"""What the golden files hold. `python tests/golden/pins.py` writes them again from this checkout.

Do that only for a change that is meant to alter an id or a result, and say why in its commit.
"""

import ast
import json
import os
import sys
import tempfile
from pathlib import Path

from raybench.builtin_files import builtin_files
from raybench.plugins.identity import Identity
from raybench.plugins.source import parse, read_source

HERE = Path(__file__).parent
STUDY = HERE / "study"
SWEEPS = {
    "demo": ["gelu", "clip", "weight_ema"],
    "replication": ["gelu", "--replicate"],
    "trainers": ["trainers.py", "--seeds", "8", "--margin", "1%"],
}
VARYING = {"sweep_id", "how_to_run", "files"}


def source_hashes():
    """The hashes of each class and function of the built-ins and the study. This needs no torch."""
    paths = [*builtin_files("tracks").values(), *builtin_files("interventions").values()]
    hashes = {}
    for path in [*paths, *sorted(STUDY.glob("*.py"))]:
        source = read_source(path)
        defined = [node for node in parse(source).body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
        names = [node.name for node in defined if isinstance(node, ast.ClassDef) or node.decorator_list]
        identity = Identity(source, {}, names)
        for name in names:
            hashes[f"{path.name}:{name}"] = [identity.training_hash(name), identity.checks_hash(name)]
    return hashes


def track_score(name):
    """The baseline's scores after one epoch of the reference loop, or 40 steps if it counts those."""
    from raybench.jobs import RunSpec
    from raybench.plugins.loading import load_file
    from raybench.plugins.track import Track
    from raybench.training.factory import RunFactory
    from raybench.training.reference import train_run

    track = [cls for cls in load_file(builtin_files("tracks")[name]) if issubclass(cls, Track)][-1]
    budget = {"steps": 40} if track.steps else {"epochs": 1}
    spec = RunSpec("", {"lr": 0.001, "weight_decay": 1e-4, **budget}, 7)
    result = train_run(RunFactory(track), spec, score_test=True)
    return [result.val_metric, result.test_metric]


def without_varying(value):
    if isinstance(value, dict):
        return {key: without_varying(item) for key, item in value.items() if key not in VARYING}
    return [without_varying(item) for item in value] if isinstance(value, list) else value


def golden(name):
    return json.loads((HERE / f"{name}.json").read_text("utf-8"))


if __name__ == "__main__":
    sys.path.insert(0, str(HERE.parent))
    from sample_text import write_sample_text

    with tempfile.TemporaryDirectory() as folder:
        os.environ["BYTE_GPT_TEXT"] = write_sample_text(Path(folder))
        scores = {name: track_score(name) for name in builtin_files("tracks")}
    for name, value in {"hashes": source_hashes(), "scores": scores}.items():
        (HERE / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n", "utf-8")
