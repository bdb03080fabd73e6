"""Turns the word that names an arm of a script into its files and settings."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from raybench.errors import InputError, suggest
from raybench.scripts import trees, untracked
from raybench.scripts.git import Repository, patched
from raybench.scripts.trees import Tree

SETTINGS = re.compile(r"[^\W\d]\w*=.*", re.DOTALL)
NEXT_SETTING = re.compile(r",\s*(?=[^\W\d]\w*=)")
PATCHES = (".patch", ".diff")


@dataclass(frozen=True)
class Version:
    """One arm as the user named it."""

    name: str
    tree: Tree
    commit: str | None
    """The commit that it is, or was made from."""
    settings: dict[str, str] = field(default_factory=dict)


def settings_in(word: str) -> dict[str, str]:
    """Return the settings of a word such as `a=1,b=2`. Any other word has none."""
    pairs = (setting.partition("=") for setting in NEXT_SETTING.split(word) if SETTINGS.fullmatch(word))
    return {knob: value for knob, _, value in pairs}


class Project:
    """The checkout in which a script runs, as it is when the sweep begins."""

    def __init__(self, folder: Path, left_out: Collection[str]) -> None:
        """`left_out` holds paths, such as the lake's and the arms', that are no part of the project."""
        self.folder = folder.resolve()
        self.repository = Repository(self.folder)
        self.root = self.repository.root
        self.prefix = self.folder.relative_to(self.root).as_posix()
        self.left_out = {self.inside(path) for path in left_out if path != "."} - {".", self.prefix}
        self.head = self.repository.commit("HEAD")

    def inside(self, path: str) -> str:
        """Return a path of the user's as one from the repository's root."""
        whole = os.path.normpath(self.folder / os.path.expanduser(path))
        return os.path.relpath(Path(whole).parent.resolve() / Path(whole).name, self.root)

    @cached_property
    def working_tree(self) -> Tree:
        return untracked.working_tree(self.repository, self.left_out, "The working tree")

    def data_files(self) -> tuple[list[str], list[str], list[str]]:
        """Return the untracked files that a run gets copies of or links to, and its empty folders."""
        return untracked.data_files(
            self.root, self.repository.outside_index(), {*self.left_out, *self.working_tree}
        )

    def version(self, word: str, base: Version | None, script: str | None) -> Version:
        """Return the arm that a word names. A patch or a stand-in applies to `base`, or else to HEAD."""
        if word == ".":
            return Version(word, self.working_tree, self.head)
        path, commit = self.folder / os.path.expanduser(word), self.repository.commit(word)
        if commit and os.path.exists(path):
            raise InputError(
                f"{word} is both a git revision and a path.",
                f"Write ./{word} for the path, or refs/heads/{word} for a branch.",
            )
        if commit:
            return Version(word, self.repository.tree(commit, word), commit)
        if os.path.isdir(path):
            return self._folder(word, path.resolve(), script)
        if os.path.isfile(path):
            base = base or self.version("HEAD", None, script)
            return Version(word, self._changed_by(word, path, base, script), base.commit, base.settings)
        if settings := settings_in(word):
            return Version(word, self.working_tree, self.head, settings)
        if not self.head:
            raise InputError(
                f"{self.root} has no commit yet.", "Commit the baseline: git add . && git commit"
            )
        raise InputError(
            f"{word} is not a git revision, a file, a folder or KNOB=VALUE.",
            suggest(word, self.repository.branches()),
        )

    def _changed_by(self, word: str, path: Path, base: Version, script: str | None) -> Tree:
        trees.check_size({word: path.stat().st_size}, word)
        if path.suffix.lower() in PATCHES:
            return patched(base.tree, path, self.prefix, base.name)
        if script not in base.tree or Path(script).suffix != path.suffix:
            raise InputError(
                f"{word} cannot stand in for "
                f"{script or 'the script, since the command names no tracked file'}.",
                "Give a file of the script's own kind, or a patch whose name ends in .patch or .diff.",
            )
        return base.tree | {script: base.tree[script]._replace(content=path.read_bytes())}

    def _folder(self, word: str, path: Path, script: str | None) -> Version:
        """Return a folder in place of the project or, if the script is not there, of this folder."""
        if (path / ".git").exists():
            return Version(word, untracked.working_tree(Repository(path), (), word), None)
        names = (file.relative_to(path).as_posix() for file in path.rglob("*"))
        copied, linked, _ = self.data_files()
        start = "" if self.prefix == "." or (script and (path / script).exists()) else f"{self.prefix}/"
        kept = (n for n in names if n.endswith(".py") or not untracked.OUTPUTS.search(n))
        data = {*copied, *linked}
        files = trees.read_files(
            path, (n for n in kept if start + n not in data or untracked.SOURCE.fullmatch(n)), word
        )
        rest = {name: blob for name, blob in self.working_tree.items() if not name.startswith(start)}
        return Version(word, rest | {start + name: blob for name, blob in files.items()}, None)
