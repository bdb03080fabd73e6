"""Plain descriptions of a script's task and of its arms.

Each is stored as JSON in the `Code.main` of an ordinary description, so that it travels to the workers, and
into the lake, as a plug-in's source does.
"""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Self

from raybench.plugins.description import SCRIPT, Code, IdeaDescription, Source
from raybench.scripts.command import placeholders

ARCHIVES = "trees"
"""The folder of a lake that keeps the arms' files."""


@dataclass(frozen=True)
class _Stored:
    def as_source(self) -> Source:
        return Source(SCRIPT, json.dumps(asdict(self)))

    @classmethod
    def of(cls, code: Code) -> Self:
        return cls(**json.loads(code.main.text))


@dataclass(frozen=True)
class ScriptTask(_Stored):
    """What all the arms of a script share. Paths are relative to the repository's root."""

    root: str
    folder: str
    """Where the command runs."""
    words: list[str]
    env: dict[str, str]
    script: str | None
    """The file that the command runs, if that can be told."""
    metric: str
    test_metric: str | None = None
    metric_regex: str | None = None
    metric_file: str | None = None
    kept_seeds: list[list[str]] = field(default_factory=list)
    """The file and the text of each line whose seed is to stay as it is."""
    threads: int | None = None
    gpus: int = 1
    """The GPUs that a run may spread over. A launcher starts a process on each, which changes the batch."""
    copied: list[str] = field(default_factory=list)
    """The small untracked files, of which a run gets copies."""
    linked: list[str] = field(default_factory=list)
    """The large untracked files and folders, to which a run gets links."""
    empty_folders: list[str] = field(default_factory=list)
    """The untracked folders that a run finds empty."""

    @property
    def takes_seed(self) -> bool:
        """Whether the command or its environment has a place for the seed."""
        return "seed" in placeholders([*self.words, *self.env.values()])


@dataclass(frozen=True)
class ScriptVersion(_Stored):
    """The files and the settings of one arm."""

    archives: list[str]
    """The baseline's files, and then those in which this arm differs."""
    deleted: list[str]
    settings: dict[str, str]
    commit: str


@dataclass(frozen=True)
class ScriptArm(IdeaDescription):
    """One version of a script, and how it differs from the baseline's."""

    diff: str = ""
    changed: tuple[str, ...] = ()
    protected: tuple[str, ...] = ()
    """Those of the changed files that `--protect` names."""

    @cached_property
    def id(self) -> str:
        # The hashes of its archives would make a comment count.
        return self.training_hash
