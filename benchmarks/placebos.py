"""Real training on `tabular` with ideas whose truth is known: placebos, a gain, a harm, and unfair wins.

python -m benchmarks.placebos [--lake PATH]
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import raybench as rb

P_VALUES = ("p_value", "p_adjusted")
UNSHOWN = ("underpowered", "retested")
HEADER = "import torch\nfrom torch import nn\n\nimport raybench as rb\n"

RESCALED = """
class RateTimes{name}(rb.Intervention):
    def lr_scale(self, run, progress):
        return {factor} * super().lr_scale(run, progress)
"""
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

# Each placebo of the first four is alone in its sweep, where a false claim is easiest.
SWEEPS = [
    *(RESCALED.format(name=str(factor).replace(".", ""), factor=factor) for factor in (0.5, 0.6, 1.7)),
    DEAD_KNOB,
    "".join(REDRAWN.format(number=number) for number in range(50)),
    KNOWN,
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lake", help="keep the runs here, to look at them or to resume")
    arguments = parser.parse_args()
    print("| Idea | Verdict | Change | p | Adjusted p | Seeds | Findings |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for number, source in enumerate(SWEEPS):
            file = Path(folder, f"ideas{number}.py")
            file.write_text(HEADER + source)
            result = rb.sweep(file, lake=arguments.lake or Path(folder, "lake"), quiet=True)
            for row in rows(result.documents):
                print(f"| {' | '.join(row)} |", flush=True)


def rows(documents: list[dict]) -> list[list[str]]:
    figures = [document["bench_report"]["comparison"] for document in documents]
    if len(documents) > 10:
        verdicts = Counter(document["practical_verdict"] for document in documents)
        tally = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
        least = [f"least {min(figure[key] for figure in figures):.2g}" for key in P_VALUES]
        return [[f"{len(documents)} ideas that redraw the initial weights", tally, "", *least, "", ""]]
    return [
        [
            f"`{document['idea']}`",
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
