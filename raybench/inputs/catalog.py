"""From the user's words to descriptions: a built-in's name, a file, `file.py:Class`, a folder, or `a+b`."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from raybench import limits
from raybench.builtin_files import Kind, builtin_files
from raybench.errors import InputError, RaybenchError, suggest
from raybench.execution.executor import Executor
from raybench.inputs.descriptions import describe_all, with_file_hashes
from raybench.inputs.generated import generated_folder
from raybench.jobs import Describe, Described, Failure
from raybench.plugins.description import IdeaDescription, Plugin, TrackDescription
from raybench.plugins.locations import locate
from raybench.plugins.source import read_source

P = TypeVar("P", bound=Plugin)
T = TypeVar("T")
Stack = tuple[IdeaDescription, ...]

MAY_DEFINE_AN_IDEA = re.compile(r"^\s*class\s+\w+\s*\(|Intervention|trainer", re.MULTILINE)
"""Other files in a folder are helpers or scripts, and are not run."""


class Unloaded(NamedTuple):
    """An idea whose file could not be imported or, under `--keep-going`, has a mistake."""

    name: str
    failure: Failure


class _Reference(NamedTuple):
    path: Path
    member: str = ""
    builtin: bool = False
    in_folder: bool = False


class Catalog:
    """Finds the ideas and tracks that the user names, and has each of their files described once."""

    def __init__(self, executor: Executor, *, keep_going: bool = False) -> None:
        """With `keep_going`, a mistake in one idea makes it `Unloaded`, and is not raised."""
        self._executor = executor
        self.keep_going = keep_going
        self._described: dict[Path, Described | Failure] = {}
        self._tracks: dict[_Reference, TrackDescription] = {}

    def ideas(self, texts: Sequence[str]) -> list[Stack | Unloaded]:
        limits.COMPARISONS.check(len(texts), "The sweep")
        stacks = [stack for text in texts for stack in self.attempt(text, partial(_stacks, text))]
        limits.COMPARISONS.check(len(stacks), "The sweep")
        self._describe_all(reference for stack in stacks if isinstance(stack, list) for reference in stack)
        found: list[Stack | Unloaded] = []
        for stack in stacks:
            if isinstance(stack, Unloaded):
                found.append(stack)
            else:
                found += self.attempt(_name(stack), partial(self._ideas_in, stack))
        if not found:
            raise InputError(
                f"There is no idea in {', '.join(texts)}.", "An idea is a subclass of raybench.Intervention."
            )
        return found

    def attempt(self, name: str, work: Callable[[], Sequence[T]]) -> Sequence[T | Unloaded]:
        """Return what some work on one idea gives. Under `keep_going`, a mistake sets that idea aside."""
        try:
            return work()
        except RaybenchError as error:
            if not self.keep_going:
                raise
            return [Unloaded(name, Failure.of_mistake(error))]

    def one_idea(self, text: str) -> Stack:
        found = self.ideas([text])
        if isinstance(found[0], Unloaded):
            raise _unusable(found[0].name, found[0].failure)
        if len(found) > 1:
            raise InputError(
                f"{text} holds {len(found)} ideas, where one is needed.", "Name one as file.py:Class."
            )
        return found[0]

    def beside(self, idea: IdeaDescription, name: str) -> Stack:
        """The idea of this name in the same file, if there is one."""
        described = self._described[Path(idea.code.main.path)]
        assert isinstance(described, Described)
        return tuple(with_file_hashes(other) for other in described.ideas if other.name == name)[:1]

    def contents(self, text: str) -> Iterator[tuple[Path, Described | Failure]]:
        """All that a file, or each file of a folder, defines."""
        references = [reference for stack in _stacks(text) for reference in stack]
        self._describe_all(references)
        return ((reference.path, self._described[reference.path]) for reference in references)

    def track(self, text: str, of: IdeaDescription | None = None) -> TrackDescription:
        """The track that an idea names is looked for in the idea's own file, and beside it."""
        own = self._described.get(Path(of.code.main.path)) if of else None
        if of and isinstance(own, Described) and any(text in _names(track) for track in own.tracks):
            reference = _Reference(Path(of.code.main.path), text)
        else:
            reference = _reference(text, "tracks", Path(of.code.folder if of else ""))
        if reference not in self._tracks:
            self._describe_all([reference])
            described = self._described[reference.path]
            if isinstance(described, Failure):
                raise _unusable(f"The track {text}", described)
            [track] = _chosen(described.tracks, reference, "track", only_one=True)
            self._tracks[reference] = with_file_hashes(track)
        return self._tracks[reference]

    def _describe_all(self, references: Iterable[_Reference]) -> None:
        jobs = {
            reference.path: Describe(str(reference.path), _import_folders(reference))
            for reference in references
            if reference.path not in self._described
        }
        described = describe_all(list(jobs.values()), self._executor, keep_going=self.keep_going)
        self._described.update(zip(jobs, described, strict=True))

    def _ideas_in(self, stack: list[_Reference]) -> list[Stack | Unloaded]:
        parts = []
        for reference in stack:
            described = self._described[reference.path]
            if isinstance(described, Failure):
                return [Unloaded(_name(stack), described)]
            parts += _chosen(described.ideas, reference, "idea", only_one=len(stack) > 1)
        hashed = tuple(map(with_file_hashes, parts))
        return [hashed] if len(stack) > 1 else [(idea,) for idea in hashed]


def _name(stack: list[_Reference]) -> str:
    return "+".join(item.member or item.path.stem for item in stack)


def check_idea_exists(text: str) -> None:
    _stacks(text)


def check_track_exists(text: str) -> None:
    _reference(text, "tracks", Path())


def _import_folders(reference: _Reference) -> str:
    """Where else a file's imports are looked for. A script's class imports what lies beside the script."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    if script and reference.path.is_relative_to(generated_folder()):
        return os.pathsep.join([os.path.dirname(os.path.realpath(script)), os.getcwd()])
    return "" if reference.builtin else os.getcwd()


def _stacks(text: str) -> list[list[_Reference]]:
    if os.path.isdir(text) and text not in builtin_files("interventions"):
        files = [path for path in sorted(Path(text).resolve().glob("[!_.]*.py")) if path.is_file()]
        limits.COMPARISONS.check(len(files), "The sweep")
        return [[_Reference(path, in_folder=True)] for path in files if _may_define_an_idea(path)]
    return [[_reference(part.strip(), "interventions", Path()) for part in _split_stack(text)]]


def _may_define_an_idea(path: Path) -> bool:
    """A file that cannot be read is kept, so that it is reported under its own name."""
    try:
        return bool(MAY_DEFINE_AN_IDEA.search(read_source(path).text))
    except InputError:
        return True


def _split_stack(text: str) -> list[str]:
    """A path may hold a plus sign too, so each part is the longest one that names something."""
    pieces = text.split("+")
    end = next((end for end in range(len(pieces), 0, -1) if _is_known("+".join(pieces[:end]).strip())), 1)
    return ["+".join(pieces[:end]), *(_split_stack("+".join(pieces[end:])) if pieces[end:] else [])]


def _is_known(text: str) -> bool:
    file, _, member = text.rpartition(":")
    paths = [text] if "+" in member else [text, file]
    return text in builtin_files("interventions") or any(os.path.isfile(os.path.expanduser(p)) for p in paths)


def _reference(text: str, kind: Kind, folder: Path) -> _Reference:
    builtins = builtin_files(kind)
    if text in builtins:
        return _Reference(builtins[text], builtin=True)
    file, _, member = text.rpartition(":")
    for name, chosen in ((text, ""), (file, member)):
        path = folder / os.path.expanduser(name)
        if name and os.path.isfile(path):
            if path.suffix.lower() != ".py":
                raise InputError(f"{name} is not a Python file.", "Give a .py file.")
            return _Reference(path.resolve(), chosen)
    noun = "track" if kind == "tracks" else "idea"
    wanted = Path(file if file.endswith(".py") else text)
    beside = folder / wanted.parent
    nearby = (
        [str(wanted.parent / path.name) for path in beside.glob("[!_.]*.py")] if os.path.isdir(beside) else []
    )
    if wanted.suffix == ".py" or len(wanted.parts) > 1:
        raise InputError(
            f"There is no file {folder / wanted}.",
            suggest(str(wanted), nearby) if nearby else "Check the path.",
            code="not_found",
        )
    raise InputError(
        f"There is no {noun} named {text!r}.", suggest(text, [*builtins, *nearby]), code="not_found"
    )


def _chosen(plugins: Sequence[P], reference: _Reference, noun: str, *, only_one: bool) -> list[P]:
    found = [plugin for plugin in plugins if not reference.member or reference.member in _names(plugin)]
    classes = [plugin.code.class_name for plugin in plugins]
    if not plugins and not reference.in_folder:
        fix = (
            "Define a subclass of rb.Track in it."
            if noun == "track"
            else "Define a subclass of rb.Intervention in it, or a function under @rb.trainer. "
            "A track goes after --track."
        )
        raise InputError(f"{reference.path} defines no {noun}.", fix, "invalid_plugin", str(reference.path))
    if plugins and not found:
        raise InputError(
            f"{reference.path} has no {noun} {reference.member}.",
            suggest(reference.member, classes),
            "not_found",
            str(reference.path),
        )
    if only_one and len(found) > 1:
        raise InputError(
            f"{reference.path} defines {', '.join(classes)}, where one {noun} is needed.",
            f"Name one, as in {reference.path.name}:{classes[0]}.",
        )
    return found


def _names(plugin: Plugin) -> tuple[str, str]:
    return plugin.name, plugin.code.class_name


def _unusable(what: str, failure: Failure) -> RaybenchError:
    fault = locate(failure.kind, failure.detail, failure.fault, what)
    if failure.kind == "input":
        return InputError(failure.message, failure.detail, *fault)
    cause = f"{what} could not be imported: {failure.message}"
    return RaybenchError(cause, failure.detail or "Correct it.", *fault)
