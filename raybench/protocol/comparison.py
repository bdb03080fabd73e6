"""One idea against one baseline on one track, and the ids of the results it needs."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from raybench.plugins.description import Arm, TrackDescription, digest, text_digest
from raybench.plugins.space import Config, canonical
from raybench.protocol.outcome import Role

Phase = Literal["tune", "confirm"]


class Platform(NamedTuple):
    """What decides a run's rounding besides its code and its kernel."""

    device: str
    torch_minor: str
    semantics: int


@dataclass(frozen=True)
class Comparison:
    track: TrackDescription
    baseline: Arm
    idea: Arm
    platform: Platform
    kernel: str
    """Shared by both arms, so that the idea is the only difference between them."""
    tunes_on_test: bool = False

    @cached_property
    def id(self) -> str:
        """The same for as long as the code of the track and of both arms is."""
        return digest(self.track.id, self.baseline.id, self.idea.id)

    def arm(self, role: Role) -> Arm:
        return self.baseline if role == "baseline" else self.idea

    def split(self, phase: Phase) -> str:
        return "test" if phase == "confirm" or self.tunes_on_test else "val"

    def run_ids(self, role: Role, phase: Phase, config: Config, seeds: Iterable[int]) -> list[str]:
        arm, scored = self.arm(role), (phase, self.split(phase))
        shared = digest(
            self.track.id, arm.name, arm.id, canonical(config), scored, self.kernel, self.platform
        )
        return [text_digest(f"{shared}/{seed}") for seed in seeds]

    def measurement_id(self, run_id: str, prediction: str, idea_config: Config) -> str:
        return measurement_id(run_id, self.idea, prediction, idea_config)


def measurement_id(run_id: str, idea: Arm, prediction: str, idea_config: Config) -> str:
    return digest(run_id, idea.checks_id, prediction, canonical(idea_config))
