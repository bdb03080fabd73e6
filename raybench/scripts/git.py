"""Reads a git repository. Nothing here writes to it, not even to refresh its index."""

import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

from raybench.errors import InputError
from raybench.scripts import trees
from raybench.scripts.trees import Blob, Tree

SUBMODULE = "160000"
LFS_POINTER = re.compile(rb"version https://git-lfs\S+\noid sha256:(\w{64})\nsize (\d+)\n")


def _git(folder: Path, *words: str, given: bytes = b"", **env: str) -> subprocess.CompletedProcess[bytes]:
    # Inside one of git's hooks, these name another repository than the folder's.
    inherited = {
        k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    try:
        return subprocess.run(
            ["git", "--no-optional-locks", *words],
            cwd=folder,
            input=given,
            capture_output=True,
            env=inherited | env,
        )
    except FileNotFoundError:
        raise InputError("--script needs git, which is not installed.", "Install git.") from None


def _text(content: bytes) -> str:
    return os.fsdecode(content).rstrip("\n")


class Repository:
    """The repository that a folder lies in."""

    def __init__(self, folder: Path) -> None:
        found = _git(folder, "rev-parse", "--show-toplevel")
        if found.returncode:
            raise InputError(
                f"--script needs a git repository, and {folder} is in none: {_text(found.stderr)}",
                "Run it in your project's checkout, or make one: "
                "git init && git add . && git commit -m Start",
            )
        self.root = Path(_text(found.stdout)).resolve()
        self._trees: dict[str, Tree] = {}

    def _read(self, *words: str, given: bytes = b"") -> bytes:
        done = _git(self.root, *words, given=given)
        if done.returncode:
            raise InputError(
                f"git {words[0]} failed in {self.root}: {_text(done.stderr)}", "See `git status`."
            )
        return done.stdout

    def _names(self, *words: str) -> list[str]:
        return [os.fsdecode(name) for name in self._read(*words).split(b"\0") if name]

    def commit(self, revision: str) -> str | None:
        """Return the commit that a revision names, if any."""
        found = _git(
            self.root, "rev-parse", "--quiet", "--verify", "--end-of-options", f"{revision}^{{commit}}"
        )
        return _text(found.stdout) if re.fullmatch(rb"[0-9a-f]+\n", found.stdout) else None

    def branches(self) -> list[str]:
        return _text(self._read("for-each-ref", "--format=%(refname:short)", "refs/heads")).splitlines()

    def merge_base(self, first: str, second: str) -> str | None:
        return _text(_git(self.root, "merge-base", first, second).stdout) or None

    def tracked(self) -> list[str]:
        """Return the tracked files, including those of submodules."""
        for line in self._names("ls-files", "-z", "--stage"):
            if line.startswith(SUBMODULE):
                self._submodule(line.partition("\t")[2])
        return self._names("ls-files", "-z", "--recurse-submodules")

    def untracked(self) -> list[str]:
        """Return the untracked files that are not ignored."""
        return self._names("ls-files", "-z", "--others", "--exclude-standard")

    def outside_index(self) -> list[str]:
        """Return all that is not tracked, ignored or not. A wholly untracked folder is one entry."""
        return [name.rstrip("/") for name in self._names("ls-files", "-z", "--others", "--directory")]

    def tree(self, commit: str, what: str) -> Tree:
        """Return the files of a commit, with those of its submodules and its large files."""
        if commit not in self._trees:
            self._trees[commit] = self._read_tree(commit, what)
        return dict(self._trees[commit])

    def _read_tree(self, commit: str, what: str) -> Tree:
        rows = [line.split("\t", 1) for line in self._names("ls-tree", "-z", "-r", "-l", commit)]
        entries = {name: facts.split() for facts, name in rows}
        blobs = {name: facts for name, facts in entries.items() if facts[0] != SUBMODULE}
        trees.check_size({name: int(facts[3]) for name, facts in blobs.items()}, what)
        stream = self._read(
            "cat-file", "--batch", given="".join(f"{f[2]}\n" for f in blobs.values()).encode()
        )
        tree, position = {}, 0
        for name, (mode, _, _, size) in blobs.items():
            start = stream.index(b"\n", position) + 1
            position = start + int(size) + 1
            tree[name] = Blob(mode, self._unpointed(name, stream[start : position - 1], what))
        for name, (_, _, inner, _) in ((name, entries[name]) for name in entries.keys() - blobs.keys()):
            files = self._submodule(name, inner).tree(inner, what)
            tree |= {f"{name}/{path}": blob for path, blob in files.items()}
        return tree

    def _submodule(self, name: str, commit: str = "HEAD") -> "Repository":
        if (self.root / name / ".git").exists() and (inner := Repository(self.root / name)).commit(commit):
            return inner
        raise InputError(
            f"The submodule {name} is not checked out, or lacks the commit {commit[:12]}.",
            "Run `git submodule update --init`, and `git fetch` inside it.",
        )

    def _unpointed(self, name: str, content: bytes, what: str) -> bytes:
        """Return a large file's content in place of its Git LFS pointer."""
        if not (pointer := LFS_POINTER.match(content)):
            return content
        oid = pointer[1].decode()
        trees.check_size({name: int(pointer[2])}, what)
        store = self.root / _text(self._read("rev-parse", "--git-common-dir")) / "lfs" / "objects"
        for path in (store / oid[:2] / oid[2:4] / oid, self.root / name):
            if path.is_file() and hashlib.sha256(content := path.read_bytes()).hexdigest() == oid:
                return content
        raise InputError(
            f"{what} keeps {name} in Git LFS, and it has not been fetched.", "Run `git lfs fetch --all`."
        )


def patched(tree: Tree, patch: Path, folder: str, base_name: str) -> Tree:
    """Return a tree with a patch applied. Its paths may start at the root, or at `folder` within it."""
    errors = []
    for strip in ("-p1", "-p0"):
        results = []
        for start in dict.fromkeys((".", folder)):
            with tempfile.TemporaryDirectory() as name:
                trees.write_files(tree, scratch := Path(name, "tree"))
                options = [strip, *[f"--directory={start}"] * (start != ".")]
                done = _git(
                    scratch, "apply", *options, given=patch.read_bytes(), GIT_CEILING_DIRECTORIES=name
                )
                errors.append(done.stderr)
                if not done.returncode:
                    files = (path.relative_to(scratch).as_posix() for path in scratch.rglob("*"))
                    results.append(trees.read_files(scratch, files, patch.name))
        if len(results) > 1:
            raise InputError(
                f"{patch.name} applies both at the top of the repository and in {folder}.",
                "Commit it to a branch, and name that.",
            )
        if results:
            return results[0]
    raise InputError(
        f"{patch.name} does not apply to {base_name}: {' '.join(_text(errors[0]).split())}",
        "Make it again with `git diff --output=FILE`, since Windows line ends or UTF-16 spoil a patch. "
        "Or name the revision that it was made from with --against.",
    )
