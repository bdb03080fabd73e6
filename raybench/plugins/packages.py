"""Identifies the installed packages that a plug-in imports, without importing them."""

import importlib.machinery
import importlib.util
import os
import re
import sys
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from raybench.ids import digest
from raybench.plugins.description import Release
from raybench.plugins.files import file_hash

COVERED_OTHERWISE = sys.stdlib_module_names | {"torch", "raybench", "__main__"}
"""A run's id holds torch's minor version and the version of raybench's semantics."""


class Package(NamedTuple):
    """An installed package, with a hash of its version and its code, and the files that were hashed."""

    release: Release
    hash: str
    files: list[Path]


@cache
def installed(name: str) -> Package | None:
    """Return the package that `import name` would load, or None if there is none.

    Its source is hashed as well as its version, since a package can be reinstalled or edited under one
    version. So is its compiled code, unless it came from an index.
    """
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    distribution = _distribution(name)
    from_an_index = distribution is not None and distribution.read_text("direct_url.json") is None
    suffixes = (".py", *(() if from_an_index else importlib.machinery.EXTENSION_SUFFIXES))
    files = [Path(spec.origin)] if spec.origin and not spec.submodule_search_locations else []
    for location in spec.submodule_search_locations or ():
        for folder, subfolders, names in os.walk(location):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__", "tests"})
            files += [Path(folder, file) for file in sorted(names) if file.endswith(suffixes)]
    files = [file for file in files if file.is_file()]
    release = Release(distribution.name, _public(distribution.version)) if distribution else Release(name, "")
    return Package(release, digest(release.version, [file_hash(file) for file in files]), files)


@cache
def version_here(distribution: str) -> str:
    """Return the version of a distribution on this machine, or an empty string if it has none."""
    try:
        return _public(metadata.version(distribution))
    except metadata.PackageNotFoundError:
        return ""


def _public(version: str) -> str:
    """Drop a label such as `+cpu`, in which one release differs between a laptop and a cluster."""
    return version.partition("+")[0]


def _distribution(name: str) -> metadata.Distribution | None:
    """Find a module's distribution. `metadata.packages_distributions` would take most of a second."""
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        listed = re.compile(rf"^{re.escape(name)}([/.]|$)", re.MULTILINE)
        for found in metadata.distributions():
            if listed.search(found.read_text("top_level.txt") or found.read_text("RECORD") or ""):
                return found
    return None
