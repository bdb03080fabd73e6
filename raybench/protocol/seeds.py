"""Notices an arm that ignores its seed. Its pairs would repeat one result, and make any gap significant."""

from collections.abc import Sequence

from raybench.errors import InputError

SEEDS_TO_DIFFER = 5
"""A score such as accuracy can be the same on fewer seeds by chance."""
SATURATED = (0.0, 1.0, 100.0)


def repeats_one_score(scores: Sequence[float | None]) -> bool:
    """Return whether all the scores are one number, other than a perfect score or a divergence."""
    return len(set(scores)) == 1 and scores[0] not in (None, *SATURATED)


def seed_has_no_effect(name: str, score: float | None, *, script: bool = False) -> InputError:
    """Return the error that refuses such an arm."""
    return InputError(
        f"{name} scores {score:g} on every seed, so more seeds would only repeat one result.",
        "Put {seed} where the command takes its seed, and print the score with more digits."
        if script
        else 'Split the data with `seed`. If the test set must stay as it is, declare sampling="fixed".',
    )
