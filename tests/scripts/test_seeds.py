"""The hooks that vary a Python script's own seeds."""

import json
import subprocess
import sys

import pytest

from raybench.scripts.description import ScriptTask
from raybench.scripts.environment import environment_of, read_notes

DRAWS = {
    "random": "random.seed({}) or random.random()",
    "Random": "random.Random({}).random()",
    "text": "random.Random('run {}').random()",
    "numpy": "np.random.seed({}) or np.random.rand()",
    "default_rng": "np.random.default_rng(seed={}).random()",
    "RandomState": "pickle.loads(pickle.dumps(np.random.RandomState({}))).rand()",
    "PCG64": "copy.deepcopy(np.random.Generator(np.random.PCG64({}))).random()",
    "spawned": "np.random.default_rng(np.random.SeedSequence([{}, 0]).spawn(2)[1]).random()",
    "subclass": "Own({}).rand()",
    "torch": "torch.manual_seed({}) and torch.rand(()).item()",
    "Generator": "torch.rand((), generator=torch.Generator().manual_seed({})).item()",
}
ENTRIES = "".join(f"{name!r}: [{', '.join(map(draw.format, (1, 1, 2)))}],\n" for name, draw in DRAWS.items())
SCRIPT = f"""
import copy, json, pickle, random
import numpy as np, torch
unseeded = [random.random(), np.random.rand(), torch.rand(()).item()]
class Own(np.random.RandomState):
    def __init__(self, seed):
        np.random.RandomState.__init__(self, seed)
kept = np.random.RandomState(1).rand()
assert isinstance(np.random.mtrand._rand, np.random.RandomState)
loader = torch.utils.data.DataLoader(range(4), shuffle=True)
list(loader)
draws = {{
{ENTRIES}}}
print(json.dumps([unseeded, kept, draws]))
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """What the script draws on the seeds 0, 0 again and 1, and the calls that were named."""
    folder = tmp_path_factory.mktemp("copy")
    (folder / "train.py").write_text(SCRIPT)
    kept = [["train.py", "kept = np.random.RandomState(1).rand()"]]
    task = ScriptTask("/nowhere", ".", ["python"], {}, "train.py", "loss", kept_seeds=kept)
    drawn = []
    for seed in (0, 0, 1):
        values = {"root": str(folder), "dir": str(folder), "port": 1, "gpus": 0, "seed": seed}
        environment = environment_of(task, values, "", folder / "notes")
        drawn.append(
            json.loads(subprocess.check_output([sys.executable, "train.py"], cwd=folder, env=environment))
        )
    return *drawn, read_notes(folder / "notes")["reseeded"]


@pytest.mark.parametrize("generator", DRAWS)
def test_a_written_seed_varies_with_the_run_and_different_ones_stay_different(runs, generator):
    first, again, other = (run[2][generator] for run in runs[:3])
    assert first == again
    assert first[0] == first[1]
    assert len({first[0], first[2], other[0], other[2]}) == 4


def test_global_generators_follow_the_runs_seed_and_a_kept_seed_does_not(runs):
    import numpy as np

    first, again, other, _ = runs
    assert first[0] == again[0]
    assert not set(first[0]) & set(other[0])
    assert first[1] == other[1] == np.random.RandomState(1).rand()


def test_each_reseeded_line_is_named_and_no_other(runs):
    assert len(runs[3]) == len(DRAWS)
    assert not any("kept" in call or "loader" in call for call in runs[3])
