import inspect

import pytest
from lanes_corpus import FALLS_BACK, GETS_LANES
from lanes_tracks import Transformer

from raybench import lanes
from raybench.jobs import RunSpec
from raybench.lanes.kernels.library import library
from raybench.lanes.parity import NORM_TOLERANCE, difference, in_float64
from raybench.training.factory import RunFactory
from raybench.training.reference import train_run

CHECKED = [{"lr": 0.003, "weight_decay": 0.0, "knob": 0.3}, {"lr": 0.01, "weight_decay": 0.01, "knob": 0.6}]
UNSEEN = [
    RunSpec("a", {"lr": 0.02, "weight_decay": 0.1, "knob": 0.4}, 11),
    RunSpec("b", {"lr": 0.005, "weight_decay": 0.02, "knob": 0.4}, 12),
    RunSpec("c", {"lr": 0.01, "weight_decay": 0.0, "knob": 0.7}, 13),
]


pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


def name(idea):
    return idea.__name__


@pytest.mark.parametrize("idea", GETS_LANES, ids=name)
def test_gets_lanes_and_matches_the_reference_loop(idea):
    factory = RunFactory(idea.on, idea)
    qualification = lanes.qualify(factory, CHECKED)
    assert qualification.kernels, qualification.reason
    loose = NORM_TOLERANCE if idea.on is Transformer else 1e-8
    with in_float64(factory) as exact:
        for wanted in ({"score_test": True, "curve": True}, {"score_test": False, "curve": False}):
            expected = [train_run(exact, spec, **wanted) for spec in UNSEEN]
            assert {result.status for result in expected} == {"ok"}
            for kernel in ["batched", "native"] if library() else ["batched"]:
                results = lanes.train_pack(exact, kernel, UNSEEN, tick=lambda: None, **wanted)
                differences = [difference(*pair, 1e-8, loose) for pair in zip(results, expected, strict=True)]
                assert differences == [None] * 3, (kernel, wanted)


@pytest.mark.parametrize("idea", FALLS_BACK, ids=name)
def test_falls_back_and_names_the_line(idea):
    lines, first = inspect.getsourcelines(idea)
    (blamed,) = (first + offset for offset, line in enumerate(lines) if "# blamed" in line)
    factory = RunFactory(idea.on, idea)
    qualification = lanes.qualify(factory, CHECKED)
    assert qualification.kernels == ()
    assert qualification.reason.startswith(f"lanes_corpus.py:{blamed} ")
    assert train_run(factory, UNSEEN[0], score_test=True).status == "ok"
