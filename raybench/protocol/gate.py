"""The gate's rule, which keeps or discards one candidate against a moving incumbent.

At each look it asks two separate questions. A one-sided t-test decides whether to keep the candidate, and its
levels add up to `alpha`. A heuristic decides whether another run is worth its cost. The heuristic can only
discard, so it cannot raise the chance of keeping a useless edit. Its constants were fitted in the simulated
loops of `benchmarks/gate.py`.
"""

import math
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from raybench.protocol.seeds import SEEDS_TO_DIFFER, repeats_one_score
from raybench.stats.unpaired import rounding_variance

Scores = Sequence[float | None]
"""The scores of an arm's runs, in the order of their seeds. None stands for a run that gave no score."""
Reason = Literal["better", "not better", "no score", "no incumbent", "frozen seed"]


class GateLook(NamedTuple):
    """The runs that one look needs, its share of `alpha`, and the t below which the gate gives up."""

    candidate: int
    incumbent: int
    weight: float
    give_up: float


LOOKS = (
    GateLook(1, 1, 0.02, 1.2),
    GateLook(2, 1, 0.05, 1.45),
    GateLook(3, 2, 0.15, 1.75),
    GateLook(5, 4, 0.78, math.inf),
)
FIRST_BANK = 3
"""The runs of an incumbent that give the first estimate of the noise."""
NOISIER = 4.0
"""An arm whose variance is this many times the pooled one is tested on its own."""
MOST_POOLED = 16.0
"""A discarded candidate counts as at most this many times the pooled variance, since it may be unstable."""
FARTHEST = 8.0
"""The most that a run of an incumbent counts as worse than its best, in pooled sd."""
NEAR_MISS_WEIGHT, NEAR_MISS_LOSS, NEAR_MISS_REACH = 0.6, 0.4, 3.5
"""What a near miss is worth in runs of the incumbent, and its usual loss and its reach in sd of one run."""
USUAL_PACE, PACE_PRIOR, PACE_EFFECT, PACE_RANGE = 0.2, 15, 0.27, (0.03, 0.5)
"""The gain per candidate in sd that is assumed at first, and for how many candidates; and how far the bar for
another run moves with the logarithm of the pace."""
REMEMBERED = 100
"""The candidates that count toward the pace, and toward the near misses."""


class Wanted(NamedTuple):
    """How many runs each arm must have before the rule can go on."""

    candidate: int
    incumbent: int


@dataclass(frozen=True)
class Ruling:
    """What the gate found about one candidate, and the scores that it rests on."""

    reason: Reason
    candidate: Scores
    incumbent: Scores
    fresh: bool = False
    """Whether the incumbent's runs were made for this candidate alone, and so are no part of its bank."""
    gain: float | None = None
    """The difference of the means, signed so that a positive one favours the candidate."""
    sd: float | None = None
    p_value: float | None = None
    """The last look's one-sided p-value, divided by its weight. The candidate is kept at `alpha` or below."""

    @property
    def keep(self) -> bool:
        return self.reason == "better"


class Noise(NamedTuple):
    """A sum of squared deviations, and its degrees of freedom."""

    squares: float = 0.0
    freedom: int = 0

    def plus(self, scores: Sequence[float], most: float = math.inf) -> "Noise":
        """Pool one arm's scores into this, as if their variance were at most `most`."""
        if not (freedom := _independent(scores) - 1):
            return self
        return Noise(self.squares + freedom * min(_variance(scores), most), self.freedom + freedom)

    @property
    def variance(self) -> float:
        return self.squares / self.freedom if self.freedom else 0.0


@dataclass
class Experience:
    """What a line of candidates has taught the gate: the incumbent's scores, the noise and the pace."""

    lower_is_better: bool
    bank: Scores = ()
    """The incumbent's scores. Those that won it its place flatter it, which only makes a keep harder."""
    noise: Noise = field(default_factory=Noise)
    """This is pooled over every arm so far except the incumbent, whose bank may still grow."""
    misses: deque[float] = field(default_factory=lambda: deque(maxlen=REMEMBERED))
    """The first score of each candidate that this incumbent has turned away, with higher being better."""
    gains: deque[float] = field(default_factory=lambda: deque(maxlen=REMEMBERED))
    """The measured gain of each recent candidate that was kept, and 0 for the others."""
    seen: deque[float] = field(default_factory=lambda: deque(maxlen=REMEMBERED))
    """Recent scores, which show how coarsely the script rounds."""

    def signed(self, scores: Scores) -> list[float]:
        """Return the scores that exist, with higher being better."""
        return [-score if self.lower_is_better else score for score in scores if score is not None]

    def defending(self, scores: Scores) -> list[float]:
        """Return an incumbent's signed scores, with any that blew up moved to `FARTHEST` below its best.

        One such run would otherwise make the noise too large for anything to be kept again.
        """
        signed = self.signed(scores)
        if not (signed and self.noise.freedom):
            return signed
        least = max(signed) - FARTHEST * math.sqrt(self.noise.variance)
        return [max(score, least) for score in signed]

    def add(self, ruling: Ruling) -> None:
        """Take note of a candidate that was judged against the present incumbent."""
        own = self.signed(ruling.candidate)
        if ruling.fresh:
            self.noise = self.noise.plus(self.defending(ruling.incumbent))
        elif len(ruling.incumbent) > len(self.bank):
            self.bank = ruling.incumbent
        self.gains.append(ruling.gain if ruling.keep and ruling.gain else 0.0)
        if ruling.keep:
            self.replace_incumbent(ruling.candidate)
        elif own:
            most = MOST_POOLED * self.noise.plus(self.defending(self.bank)).variance
            self.noise = self.noise.plus(own, most)
            self.misses.extend(own[: not ruling.fresh])
            self.seen.extend(own)

    def replace_incumbent(self, scores: Scores) -> None:
        """Begin the reign of an incumbent that has these scores."""
        self.noise = self.noise.plus(self.defending(self.bank))
        self.seen.extend(self.signed(self.bank))
        self.bank = scores
        self.misses.clear()


Judging = Generator[Wanted, tuple[Scores, Scores], Ruling]
"""It yields the runs that it wants, and is sent all the scores of the candidate and of the incumbent."""


def fill_bank(experience: Experience) -> Judging:
    """Train the incumbent until the noise can be estimated. The ruling says whether that failed."""
    bank, known = experience.bank, experience.noise
    if known.plus(experience.defending(bank)).freedom < FIRST_BANK - 1 and len(bank) < FIRST_BANK:
        _, bank = yield Wanted(0, FIRST_BANK)
    scored = experience.defending(bank)
    if scored and not known.plus(scored).freedom and len(bank) < SEEDS_TO_DIFFER:
        _, bank = yield Wanted(0, SEEDS_TO_DIFFER)
        scored = experience.defending(bank)
    if bank and not known.plus(scored).freedom:
        if len(scored) < 2:
            return Ruling("no incumbent", (), bank)
        if repeats_one_score([score for score in bank if score is not None]):
            return Ruling("frozen seed", (), bank)
    return Ruling("not better", (), bank)


def judge(experience: Experience, alpha: float, *, fresh: bool = False) -> Judging:
    """Keep or discard one candidate. With `fresh` the incumbent trains anew, as often as the candidate."""
    if fresh:
        noise = experience.noise.plus(experience.defending(experience.bank))
        experience = replace(experience, bank=(), noise=noise, misses=deque())
    filled = yield from fill_bank(experience)
    if filled.reason != "not better":
        return filled
    incumbent = filled.incumbent
    for look in LOOKS:
        least = look.candidate if fresh else look.incumbent
        candidate, incumbent = yield Wanted(look.candidate, max(least, len(incumbent)))
        own, others = experience.signed(candidate), experience.defending(incumbent)
        if not others:
            return Ruling("no incumbent", candidate, incumbent, fresh)
        if None in candidate:
            return Ruling("no score", candidate, incumbent, fresh)
        pooled = experience.noise.plus(others).plus(own)
        variance = max(pooled.variance, rounding_variance(np.array([*experience.seen, *others, *own])))
        gain, sd = _mean(own) - _mean(others), math.sqrt(variance)
        error = math.sqrt(_variance_of_mean(own, variance) + _variance_of_mean(others, variance))
        p = min(1.0, _tail(gain / error, max(1, pooled.freedom)) / look.weight) if gain > 0 and error else 1.0
        if p <= alpha or not 0 < sd < math.inf:
            break
        if _promise(own, others, experience.misses, sd) < look.give_up + _haste(experience.gains, sd):
            break
    return Ruling("better" if p <= alpha else "not better", candidate, incumbent, fresh, gain, sd, p)


def _promise(own: Sequence[float], others: Sequence[float], misses: Sequence[float], sd: float) -> float:
    """Return a t-statistic of the candidate against the best guess of the incumbent's true score.

    Many edits change little. So the candidates that narrowly missed are almost free runs of the incumbent,
    and they correct the luck of its own few runs. The guess is two steps of a biweight mean.
    """
    level, runs = _mean(others), float(len(others))
    near = np.array(misses) + NEAR_MISS_LOSS * sd
    for _ in range(2 if misses else 0):
        closeness = 1 - np.minimum(1, abs(near - level) / (NEAR_MISS_REACH * sd)) ** 2
        weights = NEAR_MISS_WEIGHT * closeness**2
        runs = len(others) + weights.sum()
        level = (sum(others) + weights @ near) / runs
    return (_mean(own) - level) / (sd * math.sqrt(1 / len(own) + 1 / runs))


def _haste(gains: Sequence[float], sd: float) -> float:
    """Return how much higher the bar for another run is, given that it could try a new candidate instead."""
    pace = (sum(gains) / sd + USUAL_PACE * PACE_PRIOR) / (len(gains) + PACE_PRIOR)
    return PACE_EFFECT * math.log(min(max(pace, PACE_RANGE[0]), PACE_RANGE[1]) / USUAL_PACE)


def _independent(scores: Sequence[float]) -> int:
    """Count runs that all have one score as one run, since their seed may have been ignored."""
    return len(scores) if len(set(scores)) > 1 else 1


def _variance_of_mean(scores: Sequence[float], pooled: float) -> float:
    runs = _independent(scores)
    own = _variance(scores) if runs > 1 else 0.0
    return (own if own > NOISIER * pooled else pooled) / runs


def _mean(scores: Sequence[float]) -> float:
    return sum(scores) / len(scores)


def _variance(scores: Sequence[float]) -> float:
    mean = _mean(scores)
    # A product overflows to infinity, where a power would raise.
    return sum((score - mean) * (score - mean) for score in scores) / (len(scores) - 1)


def _tail(t: float, freedom: int) -> float:
    from scipy.special import stdtr

    return float(stdtr(freedom, -t))
