"""The ideas, trainers and tracks that can be named."""

import ast
import os
from collections.abc import Iterator
from typing import Any

from raybench.builtin_files import Kind, builtin_files
from raybench.execution.local import LocalExecutor
from raybench.inputs.catalog import Catalog
from raybench.inputs.comparisons import DEFAULT_TRACK
from raybench.jobs import Failure
from raybench.plugins.source import parse, read_source

Entry = dict[str, Any]

RECOMMENDED_TRACKS = ("byte_gpt", "fashion_mnist", "lorenz", "mnist1d")
"""The built-in tracks with a size knob, and a baseline that is well ahead of a linear model."""


def available(*paths: str | os.PathLike[str]) -> list[Entry]:
    """The built-in ideas and tracks, or what the given files and folders define.

    Each is `{kind, name, reference, track, knobs, description, recommended}`. `reference` is how a sweep
    names it, and `kind` is `idea`, `trainer`, `track`, or `broken` for a file that fails to import.
    `recommended` marks the built-in tracks to start with.

    >>> [entry["name"] for entry in rb.available() if entry["kind"] == "track"]
    """
    if not paths:
        return [*_built_in("interventions"), *_built_in("tracks")]
    with LocalExecutor(keep=True) as executor:
        catalog = Catalog(executor)
        return [entry for path in paths for entry in _defined_in(os.fspath(path), catalog)]


def _entry(kind: str, name: str, reference: str, track: str | None, knobs: Any, description: str) -> Entry:
    return {
        "kind": kind,
        "name": name,
        "reference": reference,
        "track": track,
        "knobs": list(knobs),
        "description": description,
        "recommended": kind == "track" and reference in RECOMMENDED_TRACKS,
    }


def _built_in(kind: Kind) -> Iterator[Entry]:
    """From their source alone, which is at once, and works where a track's packages are not installed."""
    for name, path in builtin_files(kind).items():
        classes = [node for node in parse(read_source(path)).body if isinstance(node, ast.ClassDef)]
        plugin = next((cls for cls in classes if cls.name.lower() == name.replace("_", "")), classes[-1])
        values = {
            ast.unparse(node.targets[0]): node.value for node in plugin.body if isinstance(node, ast.Assign)
        }
        space = values.get("space") or values.get("grid")
        knobs = [ast.literal_eval(key) for key in getattr(space, "keys", ()) if key]
        doc = " ".join((ast.get_docstring(plugin) or "").split("\n\n")[0].split())
        if kind == "tracks":
            yield _entry("track", name, name, None, knobs, doc)
        else:
            track = ast.literal_eval(values["track"]) if "track" in values else DEFAULT_TRACK
            yield _entry("idea", name, name, track, knobs, doc)


def _defined_in(text: str, catalog: Catalog) -> Iterator[Entry]:
    for path, described in catalog.contents(text):
        file = os.path.relpath(path)
        if isinstance(described, Failure):
            yield _entry("broken", path.stem, file, None, (), described.message)
            continue
        for idea in described.ideas:
            kind, reference = "trainer" if idea.trainer else "idea", f"{file}:{idea.code.class_name}"
            yield _entry(kind, idea.name, reference, idea.track or None, idea.space, idea.doc)
        for track in described.tracks:
            yield _entry("track", track.name, f"{file}:{track.code.class_name}", None, track.grid, track.doc)
