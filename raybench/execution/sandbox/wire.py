"""The messages between a client, the fork server and its children."""

from dataclasses import dataclass

FOR_SCRIPTS = "RAYBENCH_SERVES_SCRIPTS"
"""Unless this variable is empty, the server imports torch only when a job needs it."""

HEARTBEAT, EVENT, RESULT, LAST_RESULT = b"h", b"e", b"r", b"l"
"""The first byte of a child's message. A pickle follows, except in a heartbeat.

After its last result a child exits, and the server passes that result on only when it has.
"""
HEARTBEAT_SECONDS = 0.05
"""A child leaves out a heartbeat that follows another this closely, so each time-out is this much longer."""


@dataclass(frozen=True)
class JobRequest:
    """What the fork server knows of a job. The job itself follows as bytes, which only the child reads."""

    ticket: int
    reuse_key: str | None
    """A child is kept afterwards, for training jobs with the same key and GPUs."""
    fresh: bool
    """Whether the job needs a child that has done nothing yet."""
    gpus: tuple[str, ...] | None
    """The GPUs that the child may see. None leaves it those of the server."""
    timeout: float | None
    torch: bool
    """Whether the child will need torch, as all do but a script's."""
    lanes: bool
    """Whether the child will need lanes, which the server then imports before it forks."""
    free_memory: bool = False
    """Whether to end all idle children first, on any GPU, since it may lack the machine's own memory."""
    exclusive: bool = False
    """Whether to run it only when no other job is using its GPUs or, with none, the machine."""


@dataclass(frozen=True)
class CancelRequest:
    """Asks the server to stop a job, even one that has not reached it yet."""

    ticket: int


@dataclass(frozen=True)
class LanesExpected:
    """Says that a job which needs lanes is on its way, so that their kernel can be built meanwhile."""


@dataclass(frozen=True)
class Died:
    """Says that the child ended without a result."""

    exit_code: int
    timed_out: bool
    stack: str


@dataclass(frozen=True)
class Broken:
    """Says that the server could not import torch."""

    reason: str
