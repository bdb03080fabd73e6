"""Making an arm from several ideas, unless one would silently hide part of another."""

from collections.abc import Sequence
from itertools import combinations

from raybench.errors import InputError
from raybench.plugins.description import Arm, IdeaDescription
from raybench.plugins.space import COUNTS, RATES

LOOP_HOOKS = frozenset({"optimizer", "lr_scale", "batches", "loss", "gradients", "step"})


def stacked(name: str, parts: Sequence[IdeaDescription]) -> Arm:
    """`parts` are outermost first: `super()` in one reaches the next."""
    for outer, inner in combinations(parts, 2):
        if clash := _clash(outer, inner):
            raise InputError(f"{outer.name} cannot be stacked on {inner.name}: {clash[0]}.", clash[1])
    return Arm(name, tuple(parts))


def _clash(outer: IdeaDescription, inner: IdeaDescription) -> tuple[str, str] | None:
    rivals = f"To compare them as rivals, use --against {inner.name}."
    if outer.trainer or inner.trainer:
        return "a trainer runs its own loop", rivals
    if outer.id == inner.id:
        return "they are the same idea", "Name it once."
    for hook in sorted(set(outer.hooks) & set(inner.hooks) - set(outer.chained)):
        swap = f", or write {inner.name}+{outer.name}" if hook in inner.chained else ""
        cause = f"its `{hook}` does not call super(), so that of {inner.name} would never run"
        return cause, f"Call super().{hook}(...) in {outer.name}{swap}. {rivals}"
    for fits, other in ((outer, inner), (inner, outer)):
        if "fit" in fits.hooks and (skipped := LOOP_HOOKS.intersection(other.hooks)):
            return f"{fits.name} replaces the training loop, so `{min(skipped)}` would never run", rivals
    for knob in sorted(outer.space.keys() & inner.space.keys()):
        if knob not in (*RATES, *COUNTS):
            return f"both have a knob named {knob!r}", "Rename it in one of them."
        if outer.space[knob] != inner.space[knob]:
            return f"they search {knob!r} over different values", "Remove it from one `space`."
    for member in sorted(outer.members.keys() & inner.members.keys()):
        if outer.members[member] != inner.members[member]:
            return f"both use self.{member}", "Rename it in one of them."
    for name in sorted({p.name for p in outer.predictions} & {p.name for p in inner.predictions}):
        return f"both have a prediction named {name!r}", "Rename it in one of them."
    return None
