"""The sweeps that peers.py times. All are on `tabular`, and each idea has a file of its own."""

from typing import NamedTuple

from peers_losses import NAMES


class Case(NamedTuple):
    """A sweep, and the peer that it is timed against."""

    title: str
    files: dict[str, str]
    flags: str
    peer: str


IDEA = """import peers_losses
import raybench as rb


class Idea(rb.Intervention):
    name = "{name}"
    space = {space}

    def loss(self, run, batch):
        loss = peers_losses.loss("{name}", vars(run.hp), run.model, run.model(batch.x), batch.y)
        return {returned}
"""
ONE_CONFIG = "--grid lr=0.03 --grid weight_decay=0.003"
REFUSED = "loss / max(1.0, float(loss.detach()))"


def ideas(*names: str, space: str = "{}", returned: str = "loss") -> dict[str, str]:
    return {f"{name}.py": IDEA.format(name=name, space=space, returned=returned) for name in names}


def tuned_losses(count: int) -> dict[str, str]:
    # They are eleven apart, so that a few ideas have errors and penalties as varied as all fifty.
    names = (NAMES[k * 11 % len(NAMES)] for k in range(count))
    return ideas(*names, space='{"strength": peers_losses.STRENGTHS}')


CASES = {
    "l1": Case(
        "48 L1 penalties, `--seeds 16`", ideas(*(f"l1_{k}" for k in range(1, 49))), "--seeds 16", "tune"
    ),
    "fifty": Case("50 losses with a knob", tuned_losses(50), "", "pool"),
    "one": Case("1 loss with a knob", tuned_losses(1), "", "pool"),
    "lean": Case("1 config, `--protocol lean`", ideas("l1_1"), f"{ONE_CONFIG} --protocol lean", "reference"),
    "refused": Case(
        "1 idea that is refused lanes, `--seeds 8`", ideas("l1_1", returned=REFUSED), "--seeds 8", "reference"
    ),
    # This is the smallest sweep that tries lanes, and so the one in which a refusal costs most.
    "small": Case("1 config, `--seeds 16`", ideas("l1_1"), f"{ONE_CONFIG} --seeds 16", "reference"),
    "refused-late": Case(
        "1 config, `--seeds 16`, refused lanes in its last epoch",
        ideas("l1_1", returned=f"{REFUSED} if run.epoch == 19 else loss"),
        f"{ONE_CONFIG} --seeds 16",
        "reference",
    ),
}
