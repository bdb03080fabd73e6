"""The files of one arm, held in memory: their identity, their archive and their difference from another's."""

import ast
import difflib
import gzip
import hashlib
import io
import os
import stat
import tarfile
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from raybench import limits
from raybench.cache import recall, remember
from raybench.errors import InputError
from raybench.ids import digest
from raybench.plugins.syntax import dump

REGULAR, EXECUTABLE, LINK = "100644", "100755", "120000"
LONGEST_DIFF = 100_000


class Blob(NamedTuple):
    """One file, with its mode as git writes it. A link's content is its target."""

    mode: str
    content: bytes


Tree = dict[str, Blob]
"""Files by their path from the repository's root."""


def check_size(sizes: Mapping[str, int], what: str) -> None:
    """Refuse a tree past the limits, before any of it is read."""
    limits.TREE_FILES.check(len(sizes), what)
    largest = max(sizes, key=sizes.__getitem__, default="")
    limits.TREE_BYTES.check(sum(sizes.values()), f"{what}, whose largest file is {largest},")


def read_files(folder: Path, names: Iterable[str], what: str, beside: Tree | None = None) -> Tree:
    """Read those of the named files that exist. The files `beside` them count towards the limits too."""
    found = {name: os.lstat(folder / name) for name in names if os.path.lexists(folder / name)}
    found = {name: s for name, s in found.items() if stat.S_ISREG(s.st_mode) or stat.S_ISLNK(s.st_mode)}
    sizes = {name: len(blob.content) for name, blob in (beside or {}).items()}
    check_size(sizes | {name: status.st_size for name, status in found.items()}, what)
    try:
        return {
            name: Blob(LINK, os.readlink(os.fsencode(folder / name)))
            if stat.S_ISLNK(status.st_mode)
            else Blob(EXECUTABLE if status.st_mode & stat.S_IXUSR else REGULAR, (folder / name).read_bytes())
            for name, status in found.items()
        }
    except OSError as error:
        raise InputError(
            f"{error.filename} cannot be read: {error.strerror}.", "Check its permissions."
        ) from None


def write_files(tree: Tree, folder: Path) -> None:
    """Write a tree into an empty folder. Links come last, so that nothing is written through one."""
    for name, blob in sorted(tree.items(), key=lambda item: item[1].mode == LINK):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if blob.mode == LINK:
            os.symlink(blob.content, path)
        else:
            path.write_bytes(blob.content)
            path.chmod(int(blob.mode[3:], 8))


def archive(tree: Tree) -> bytes:
    """Return a tree as a `.tar.gz` whose bytes depend on nothing else."""
    buffer = io.BytesIO()
    with gzip.GzipFile("", "wb", 1, buffer, mtime=0) as zipped, tarfile.open(fileobj=zipped, mode="w") as tar:
        for name, blob in sorted(tree.items()):
            member = tarfile.TarInfo(name)
            if blob.mode == LINK:
                member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(blob.content)
            else:
                member.mode, member.size = int(blob.mode[3:], 8), len(blob.content)
            tar.addfile(member, io.BytesIO(blob.content))
    return buffer.getvalue()


def from_archive(path: Path) -> Tree:
    tree = {}
    with tarfile.open(path) as tar:
        for member in tar:
            if os.path.isabs(member.name) or ".." in member.name.split("/"):
                raise InputError(f"{path} holds a file outside its folder.", "It is damaged: delete it.")
            if member.issym():
                tree[member.name] = Blob(LINK, os.fsencode(member.linkname))
            elif file := tar.extractfile(member):
                tree[member.name] = Blob(EXECUTABLE if member.mode & stat.S_IXUSR else REGULAR, file.read())
    return tree


class ContentHashes:
    """Hashes files, leaving out the comments and the layout of Python. Parsing is cached for each project."""

    def __init__(self, root: Path) -> None:
        self._key = digest("python hashes", str(root))
        self._known: dict[str, str] = recall(self._key) or {}
        self._used: dict[str, str] = {}

    def of(self, tree: Tree) -> dict[str, str]:
        hashes = {name: f"{blob.mode} {self._hash(name, blob)}" for name, blob in tree.items()}
        if self._used.keys() - self._known.keys():
            self._known = dict(list((self._known | self._used).items())[-limits.TREE_FILES.most :])
            remember(self._key, self._known)
        return hashes

    def _hash(self, name: str, blob: Blob) -> str:
        raw = hashlib.sha256(blob.content).hexdigest()
        if not name.endswith(".py") or blob.mode == LINK:
            return raw
        if raw not in self._used:
            self._used[raw] = self._known.get(raw) or _syntax_hash(blob.content) or raw
        return self._used[raw]


def _syntax_hash(source: bytes) -> str | None:
    # Two kinds of comment choose the interpreter and the packages.
    inline_metadata = source.partition(b"# /// script")[2].partition(b"# ///")[0]
    shebang = source.partition(b"\n")[0] if source.startswith(b"#!") else b""
    try:
        with warnings.catch_warnings(action="ignore"):
            return digest(dump(ast.parse(source)), shebang.hex(), inline_metadata.hex())
    except (SyntaxError, ValueError, RecursionError):
        return None


def unified_diff(old: Tree, new: Tree, names: Iterable[str]) -> str:
    """Return the changes to the named files, cut off if they are very long."""
    lines: list[str] = []
    for name in names:
        before, after = (tree[name].content if name in tree else b"" for tree in (old, new))
        if b"\0" in before + after or max(len(before), len(after)) > 10 * LONGEST_DIFF or before == after:
            lines.append(f"The file {name} differs.")
            continue
        texts = [content.decode(errors="replace").splitlines() for content in (before, after)]
        lines += difflib.unified_diff(texts[0], texts[1], f"a/{name}", f"b/{name}", lineterm="")
    text = "\n".join(lines)
    return text if len(text) <= LONGEST_DIFF else f"{text[:LONGEST_DIFF]}\nThe rest is left out."
