from dataclasses import replace

import pytest
from execution.kit import perform

from raybench.jobs import Check, Describe
from raybench.plugins.description import Arm

IDEA = """
import functools, torch, raybench as rb
import torch.nn.functional as F
{at_import}
class Idea(rb.Intervention):
    def gradients(self, run):
        {in_a_step}
"""


@pytest.mark.parametrize(
    ("at_import", "in_a_step", "patched"),
    [
        ("", "torch.nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)", ()),
        ("import torch.distributions, torch.func", "torch.optim.SGD(run.model.parameters()).step()", ()),
        ("F.relu = F.silu", "pass", ("torch.nn.functional.relu",)),
        ("", "F.relu = F.gelu", ("torch.nn.functional.relu",)),
        ("torch.randn = functools.partial(torch.rand)", "pass", ("torch.randn",)),
        ("", "torch.Tensor.square = lambda self: self * self", ("torch.Tensor.square",)),
        (
            "rb.Track.summarise = lambda self, scores: 0.0",
            "pass",
            ("raybench.plugins.track.Track.summarise",),
        ),
        ("torch.set_default_dtype(torch.float64)", "pass", ("torch's default dtype",)),
        ("torch.set_float32_matmul_precision('high')", "pass", ("torch's precision of matrix products",)),
        ("torch.backends.cudnn.allow_tf32 = False", "pass", ("torch's precision of convolutions",)),
    ],
)
def test_a_check_names_what_an_idea_patched(server, kit, tmp_path, at_import, in_a_step, patched):
    (tmp_path / "idea.py").write_text(IDEA.format(at_import=at_import, in_a_step=in_a_step))
    arm = Arm("idea", perform(server, Describe(str(tmp_path / "idea.py"))).ideas)
    assert perform(server, Check(kit.track, "cpu", arm, ({"lr": 0.1},), "auto")).patched == patched


def test_a_jobs_own_threads_are_no_patch(server, kit):
    job = Check(replace(kit.track, threads=2), "cpu", Arm("baseline"), ({"lr": 0.1},), "reference")
    assert perform(server, job).patched == ()
