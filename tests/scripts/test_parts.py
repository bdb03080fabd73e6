"""`--ablate`, further metrics and the answer over tracks, from the flags to every report."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright
from scripts.projects import PYTHON

import raybench as rb
from raybench.report import terminal

TRAIN = """
import random

GOOD = 0
IDLE = 0
BAD = 0
random.seed(42)
noise = random.Random(f"{random.random()} {GOOD} {BAD}").gauss(0, 0.001)
print(f"loss {2 - 0.3 * GOOD + 0.1 * BAD + noise:.6f} gpu_gb {8 + GOOD + 20 * noise:.6f} layers 4")
"""
SCRIPT = {"script": f"{PYTHON} train.py", "metric": "loss", "lower_is_better": True}
STACK = "GOOD=1,IDLE=1,BAD=1"
PLANTED = """
import torch
import raybench as rb


class Faster(rb.Intervention):
    def lr_scale(self, run, progress):
        return 4 * super().lr_scale(run, progress)


class NoisyLabels(rb.Intervention):
    def loss(self, run, batch):
        return super().loss(run, batch._replace(y=batch.y + 0.3 * torch.randn_like(batch.y)))
"""


def test_a_scripts_settings_are_ablated_and_reported(project, tmp_path):
    project.commit({"train.py": TRAIN})
    [document] = project.sweep(STACK, ablate=True, seeds=None, **SCRIPT)
    report = document["bench_report"]
    parts = {part["name"]: (part["verdict"], part["without"]) for part in report["ablation"]["parts"]}
    assert parts == {
        "GOOD=1": ("helps", "IDLE=1,BAD=1"),
        "IDLE=1": ("no effect", "GOOD=1,BAD=1"),
        "BAD=1": ("harms", "GOOD=1,IDLE=1"),
    }
    assert report["ablation"]["adds_up"] == "yes" and project.trained == 5 * 4
    [memory] = report["further_metrics"]
    assert memory["name"] == "gpu_gb" and memory["ci95"][0] < 1 < memory["ci95"][1]
    assert document["practical_verdict"] == "helps"
    json.dumps(document, allow_nan=False)

    text = " ".join(terminal.as_text(terminal.verdicts([document])).split())
    assert "Parts: the parts add up" in text and "GOOD=1 helps; BAD=1 harms; IDLE=1 has no effect" in text
    assert "Further metrics: secondary" in text and "only loss decides" in text
    gains = rb.query("parts", project.lake)
    assert gains["gain"].to_list() == pytest.approx([0.3, 0, -0.1], abs=0.005)
    assert (gains["gain_low"] < gains["gain"]).all() and (gains["gain"] < gains["gain_high"]).all()
    assert rb.query("further_metrics", project.lake).select("further_metric", "shift").rows() == [
        ("gpu_gb", "higher")
    ]
    page, latex, *figures = rb.report(
        project.lake, output=[tmp_path / "r.html", tmp_path / "r.tex"], figures=tmp_path / "figures"
    )
    assert "parts.pdf" in {path.name for path in figures}
    assert r"GOOD=1 & helps" in latex.read_text() and r"gpu\_gb & higher" in latex.read_text()
    if chromium := shutil.which("chromium"):
        with sync_playwright() as playwright:
            shown = playwright.chromium.launch(executable_path=chromium).new_page(offline=True)
            shown.goto(page.as_uri())
            chart = shown.locator("figure", has_text="interaction")
            helps, harms = (chart.locator(f"circle.{ink}").bounding_box() for ink in ("good", "bad"))
            zero = chart.locator("polyline.dashed").bounding_box()
            assert harms["x"] < zero["x"] < helps["x"] and helps["y"] < harms["y"]


def test_a_setting_that_is_left_out_takes_the_baselines_value(project):
    project.commit({"train.py": TRAIN})
    [entry] = project.request(STACK, against="GOOD=2,IDLE=1,BAD=3", ablate=True, **SCRIPT).planned
    assert [(part.name, part.rest.name) for part in entry.plan.parts] == [
        ("GOOD=1", "GOOD=2,IDLE=1,BAD=1"),
        ("BAD=1", "GOOD=1,IDLE=1,BAD=3"),
    ]


@pytest.mark.parametrize(
    ("idea", "options", "message"),
    [
        ("GOOD=1", SCRIPT, "two parts or more"),
        ("clip", {}, "two parts or more"),
        ("clip", {"baseline": "gelu"}, "two parts or more"),
        ("clip+gelu", {"against": "lion"}, "a rival"),
        ("clip+gelu", {"across": "epochs=1,2"}, "--across"),
        ("clip+gelu", {"protocol": "v1"}, "v1 has no --ablate"),
    ],
)
def test_what_cannot_be_ablated_is_refused(project, idea, options, message):
    project.commit({"train.py": TRAIN})
    with pytest.raises(rb.InputError, match=message):
        rb.sweep(idea, ablate=True, dry_run=True, **options)


@pytest.mark.slow
def test_a_planted_stack_is_told_apart_in_real_training(project):
    project.write({"planted.py": PLANTED})
    [document] = rb.sweep("gelu+planted.py:Faster+planted.py:NoisyLabels", ablate=True)
    useful, idle, harmful = (part["verdict"] for part in document["bench_report"]["ablation"]["parts"])
    assert (useful, harmful) == ("helps", "harms") and idle in ("no effect", "inconclusive")
