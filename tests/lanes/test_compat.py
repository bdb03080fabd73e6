"""Torch's private names stay in the two compatibility files, and a torch without them gets no lanes."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lanes_corpus import Dropout, ItemInArithmetic, Lion
from lanes_tracks import Mlp

from raybench import lanes
from raybench.jobs import RunSpec
from raybench.lanes import compat
from raybench.lanes.parity import difference
from raybench.training import torch_compat
from raybench.training.factory import RunFactory

ROOT = Path(__file__).parents[2]
ALLOWED = {"raybench/lanes/compat.py", "raybench/training/torch_compat.py"}
OBJECTS = (
    torch.Tensor,
    torch.Generator,
    torch.UntypedStorage,
    torch.ops.aten.add.Tensor,
    torch_compat.DispatchMode,
)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


PRIVATE_ATTRIBUTES = {name for owner in OBJECTS for name in dir(owner) if is_private(name)}


def dotted_names(node):
    match node:
        case ast.Import(names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module, names):
            return [f"{module}.{alias.name}" for alias in names]
        case ast.Attribute(ast.Name(root), name):
            return [f"{root}.{name}"]
        case ast.Attribute(owner, name):
            return [f"{dotted_names(owner)[0] if isinstance(owner, ast.Attribute) else '?'}.{name}"]
        case ast.Constant(str(text)) if " " not in text:
            return [text]
        case ast.Call(ast.Name("getattr" | "setattr" | "hasattr"), [owner, ast.Constant(str(name)), *_]):
            return [f"{ast.unparse(owner)}.{name}"]
    return []


def private_names(source):
    """Private paths below what is imported from torch, and private attributes of torch's objects."""
    nodes, roots = list(ast.walk(ast.parse(source))), {"torch"}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias, name in zip(node.names, dotted_names(node), strict=True):
                if name.partition(".")[0] == "torch":
                    roots.add(alias.asname or alias.name)
    found = set()
    for name in (name for node in nodes for name in dotted_names(node)):
        root, *path = name.split(".")
        below_torch = root in roots and any(map(is_private, path))
        is_own = name.rpartition(".")[0] == "self"
        if below_torch or (path and path[-1] in PRIVATE_ATTRIBUTES and not is_own):
            found.add(name)
    return found


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.DispatchKey",
        "import torch._dynamo",
        "from torch.utils._python_dispatch import TorchDispatchMode",
        "from torch import _C",
        "from torch.nn import functional as F; F._canonical_mask",
        "sys.modules['torch._dynamo']",
        "getattr(torch, '_C')",
        "operation._schema",
        "self.weight._version",
        "getattr(generator, '_cdata')",
    ],
)
def test_the_scan_finds_each_way_to_reach_a_private_name(source):
    assert private_names(source)


def test_only_the_compatibility_files_use_private_names():
    paths = [
        path for folder in ("raybench", "tracks", "interventions") for path in (ROOT / folder).rglob("*.py")
    ]
    found = {path.relative_to(ROOT).as_posix(): private_names(path.read_text("utf-8")) for path in paths}
    assert {path for path, names in found.items() if names} == ALLOWED


def test_importing_lanes_names_what_a_torch_lacks():
    script = "import torch; del torch.library._scoped_library; import raybench.lanes"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: lanes need torch.library._scoped_library, which torch 2." in done.stderr


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        (lambda tensor: 1 / 0, "raised ZeroDivisionError"),
        (lambda tensor: 0.0, "in lanes than in the reference loop"),
    ],
    ids=["raises", "wrong values"],
)
def test_a_private_name_that_behaves_differently_is_refused(monkeypatch, changed, reason):
    monkeypatch.setattr(compat, "unpatched_item", changed)
    qualification = lanes.qualify(RunFactory(Mlp), [{"lr": 0.01}])
    assert qualification.kernels == ()
    assert reason in qualification.reason


@pytest.mark.parametrize("idea", [Lion, Dropout, ItemInArithmetic])
def test_the_wrappers_for_torch_2_8_record_the_same_run(monkeypatch, idea):
    def train():
        specs = [RunSpec("", {"lr": 0.01 * seed, "weight_decay": 0.01, "knob": 0.3}, seed) for seed in (1, 2)]
        wanted = {"score_test": True, "curve": True}
        return lanes.train_pack(RunFactory(Mlp, idea), "batched", specs, tick=lambda: None, **wanted)[1]

    expected, before = train(), (torch.add, torch.Tensor.add_)
    monkeypatch.setattr(compat, "numbers_can_override", lambda: False)
    assert difference(train(), expected, 0, 0) is None
    assert (torch.add, torch.Tensor.add_) == before
