"""Real training on `tabular` with ideas whose truth is known: placebos, a gain, a harm, and unfair wins.

python -m benchmarks.placebos [--lake PATH]
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import raybench as rb

P_VALUES = ("p_value", "p_adjusted")
CLAIMS = ("helps", "harms")
UNSHOWN = ("underpowered", "retested")
HEADER = "import torch\nfrom torch import nn\n\nimport raybench as rb\n"

RESCALED = """
class RateTimes{name}(rb.Intervention):
    def lr_scale(self, run, progress):
        return {factor} * super().lr_scale(run, progress)
"""
PENALTY = """
class {name}(rb.Intervention):
    space = {{"size": {sizes}}}

    def loss(self, run, batch):
        squares = sum(weight.square().sum() for weight in run.model.parameters())
        return super().loss(run, batch) + run.hp.size / 2 * squares
"""
COARSE_DECAY = {"grid": {"weight_decay": [0, 0.001, 0.01]}}
"""The best decay lies between two of these, so a penalty has something to win."""
DEAD_KNOB = """
class DeadKnob(rb.Intervention):
    space = {"knob": range(81)}
"""
REDRAWN = """
class Redrawn{number}(rb.Intervention):
    def model(self, run, model):
        torch.rand(100 * {number} + 1)
        return run.track.model()
"""
KNOWN = """
class DropsNoiseInputs(rb.Intervention):
    def model(self, run, model):
        model.register_buffer("used", (torch.arange(10) < 5).float())
        model.register_forward_pre_hook(lambda module, inputs: inputs[0] * module.used)
        return model

class NoisyLabels(rb.Intervention):
    def loss(self, run, batch):
        return super().loss(run, batch._replace(y=batch.y + torch.randn_like(batch.y)))

class ExtraSteps(rb.Intervention):
    def batches(self, run):
        for _ in range(3):
            yield from super().batches(run)

    def lr_scale(self, run, progress):
        return super().lr_scale(run, run.step / (3 * run.steps))

class Wider(rb.Intervention):
    def model(self, run, model):
        return nn.Sequential(nn.Linear(10, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))

class TrainsOnValidation(rb.Intervention):
    def loss(self, run, batch):
        return (super().loss(run, batch) + super().loss(run, run.val[batch.index])) / 2
"""

# A lone placebo has a sweep to itself, where a false claim is easiest.
PLACEBOS = [
    *((RESCALED.format(name=str(factor).replace(".", ""), factor=factor), {}) for factor in (0.5, 0.6, 1.7)),
    (PENALTY.format(name="TunedPenalty", sizes=[1e-4, 1e-3, 1e-2]), COARSE_DECAY),
    (PENALTY.format(name="FixedPenalty", sizes=[0.002]), COARSE_DECAY),
    (DEAD_KNOB, {}),
    ("".join(REDRAWN.format(number=number) for number in range(50)), {}),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lake", help="keep the runs here, to look at them or to resume")
    arguments = parser.parse_args()
    print("| Idea | Verdict | Change | p | Adjusted p | Seeds | Findings |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:

        def sweep(source: str, **options: Any) -> list[dict]:
            file = Path(folder, "ideas.py")
            file.write_text(HEADER + source)
            result = rb.sweep(file, lake=arguments.lake or Path(folder, "lake"), quiet=True, **options)
            for row in rows(result.documents):
                print(f"| {' | '.join(row)} |", flush=True)
            return result.documents

        for source, options in PLACEBOS:
            if any(document["practical_verdict"] in CLAIMS for document in sweep(source, **options)):
                sweep(source, **options, replicate=True)
        sweep(KNOWN)


def rows(documents: list[dict]) -> list[list[str]]:
    figures = [document["bench_report"]["comparison"] for document in documents]
    if len(documents) > 10:
        verdicts = Counter(document["practical_verdict"] for document in documents)
        tally = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
        least = [f"least {min(figure[key] for figure in figures):.2g}" for key in P_VALUES]
        return [[f"{len(documents)} ideas that redraw the initial weights", tally, "", *least, "", ""]]
    return [
        [
            f"`{document['idea']}`" + (", with `--replicate`" if figure["replication"] else ""),
            document["practical_verdict"],
            f"{figure['delta_mean']:+.3f}",
            *(f"{figure[key]:.2g}" for key in P_VALUES),
            str(figure["n_pairs"]),
            ", ".join(f"`{f['code']}`" for f in document["findings"] if f["code"] not in UNSHOWN),
        ]
        for document, figure in zip(documents, figures, strict=True)
    ]


if __name__ == "__main__":
    main()
