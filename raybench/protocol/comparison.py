"""One idea against one baseline on one track, and the ids of the results it needs."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from raybench import ids
from raybench.plugins.description import Arm, TrackDescription
from raybench.plugins.space import Config, canonical
from raybench.protocol.outcome import ArmKey

Phase = Literal["tune", "confirm"]


class Platform(NamedTuple):
    """The device and the versions that decide a run's rounding, besides its code and its kernel."""

    device: str
    torch_minor: str
    semantics: int
    model: str = ""
    """The GPU's model or, for a script on the CPU, the processor's. It is empty for other runs."""
    has_compiler: bool = True
    """Whether the machines that train can build the native kernel of lanes. No run's id holds this."""


@dataclass(frozen=True)
class Comparison:
    """An idea, its baseline and their track, with all else that the id of one of their runs depends on."""

    track: TrackDescription
    baseline: Arm
    idea: Arm
    platform: Platform
    kernel: str
    """Both arms use this kernel, so that the idea is the only difference between them."""
    tunes_on_test: bool = False
    rests: tuple[Arm, ...] = ()
    """The idea without each of its parts, if they are to be ablated."""

    @cached_property
    def id(self) -> str:
        """An id that stays the same for as long as the code of the track and of both arms does."""
        return ids.comparison_id(self.track.id, self.baseline.id, self.idea.id)

    def arm(self, role: ArmKey) -> Arm:
        if isinstance(role, int):
            return self.rests[role]
        return self.baseline if role == "baseline" else self.idea

    def split(self, phase: Phase) -> str:
        """Return the split on which the runs of a phase are scored."""
        return "test" if phase == "confirm" or self.tunes_on_test else "val"

    def run_ids(self, role: ArmKey, phase: Phase, config: Config, seeds: Iterable[int]) -> list[str]:
        arm = self.arm(role)
        # No hash holds a `space` or a `grid`, yet they decide whether a knob is the arm's or the track's.
        own = arm.space.keys() - self.track.claimed_knobs
        reaching = [] if arm.trainer else sorted(config.keys() & {*self.track.knobs, "steps"} - own)
        return ids.run_ids(
            track=self.track.id,
            arm_name="" if arm.is_script else arm.name,
            arm=ids.digest(arm.id, reaching) if reaching else arm.id,
            config=canonical(config),
            phase=phase,
            split=self.split(phase),
            kernel=self.kernel,
            platform=self.platform,
            seeds=seeds,
        )

    def measurement_id(self, run_id: str, prediction: str, idea_config: Config) -> str:
        return ids.measurement_id(run_id, self.idea.checks_id, prediction, canonical(idea_config))
