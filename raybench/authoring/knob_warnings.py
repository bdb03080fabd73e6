"""Finds knobs that a sweep would tune to no purpose."""

import re
from collections.abc import Iterator, Sequence

from raybench.plugins.description import Arm, TrackDescription
from raybench.plugins.space import COUNTS, RATES, Config

_READS_ANY_KNOB = re.compile(r"\.hp\b(?!\.\w|\[[\"'])")
"""Code that passes `run.hp` on, or computes a knob's name, may read a knob without naming it."""


def unread_knobs(idea: Arm, track: TrackDescription) -> Iterator[str]:
    """Yield a warning for each of an idea's knobs whose name stands nowhere but in its `space`."""
    codes = [plugin.code for plugin in (track, *idea.parts)]
    text = "\n".join({source.text for code in codes for source in (code.main, *code.modules.values())})
    if idea.trainer or _READS_ANY_KNOB.search(text):
        return
    for knob in sorted(idea.space.keys() - {*RATES, *COUNTS, "steps", *track.grid}):
        if len(re.findall(rf"\b{knob}\b", text)) == 1:
            yield (
                f"Nothing reads its knob {knob}. Read it as run.hp.{knob}. "
                f"The knobs that raybench applies itself are {', '.join((*RATES, *COUNTS))}."
            )


def ignored_rate(configs: Sequence[Config], outcomes: Sequence[str | None]) -> Iterator[str]:
    """Yield a warning if runs at different rates ended with the same predictions."""
    rates = {config.get("lr") for config in configs[: len(outcomes)]}
    if len(rates) > 1 and len(set(outcomes)) == 1 and outcomes[0] is not None:
        yield (
            "It predicts the same at every learning rate. See that its optimizer takes run.hp.lr, holds "
            "this model's weights, and is stepped."
        )
