"""Varies the seeds that a script has written into its code.

Each seed that the script gives to `random`, NumPy, torch or JAX is shifted by an amount that depends on the
run's seed. So equal seeds stay equal, different ones stay different, and both arms get the same.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import hashlib
import linecache
import operator
import os
import sys
from collections.abc import Callable
from typing import Any

from .imports import Finder
from .run import HookedRun

SEEDED = "RAYBENCH_SEEDED_RANK"
SEED_KEYWORDS = ("seed", "a", "entropy")
NUMPY_CLASSES = ("RandomState", "SeedSequence", "PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
DERIVING = ("torch.utils.data", "torch.cuda", "torch.mps", "torch.xpu", "torch.mtia", "numpy.random._pickle")
"""These modules only pass on seeds that have been shifted already, or that a generator drew."""


class Reseeder:
    """Wraps each way of seeding a generator, as its library is imported."""

    def __init__(self, run: HookedRun) -> None:
        self._run = run
        self._shift = int.from_bytes(hashlib.sha256(str(run.seed).encode()).digest()[:4], "little")
        # Global generators start from the run's seed, but not in a rank's own workers, which must differ.
        rank = os.environ.get("RANK", "main")
        digest = hashlib.sha256(f"{run.seed}/{rank}".encode()).digest()
        self._start = None if os.environ.get(SEEDED) == rank else int.from_bytes(digest[:4], "little")
        os.environ[SEEDED] = rank

    def install(self, finder: Finder) -> None:
        finder.after_import("random", self._patch_random)
        finder.after_import("numpy.random", self._patch_numpy)
        finder.after_import("torch", self._patch_torch)
        finder.after_import("jax.random", lambda module: self._wrap(module, "PRNGKey", "key"))

    def _shifted(self, seed: Any) -> Any:
        if isinstance(seed, (list, tuple)):
            return type(seed)(map(self._shifted, seed))
        if isinstance(seed, (str, bytes, float)):
            return f"{self._shift}/{seed!r}"
        try:
            number = operator.index(seed)
        except TypeError:
            return seed
        # Only the low bits move, so that a seed stays within the range that its library takes.
        return number - number % 2**31 + (number + self._shift) % 2**31

    def _call_site(self, caller: Any) -> str | None:
        """Name the script's line that is seeding, or return None if the seed is to stay as it is."""
        if caller.f_globals.get("__name__", "").startswith(DERIVING):
            return None
        site, frame = None, caller
        while frame:
            file = os.path.abspath(frame.f_code.co_filename)
            if frame.f_code.co_filename.startswith("<frozen importlib") and site is None:
                return None  # A library is seeding a table of its own as it is imported.
            if file.startswith(self._run.copy) and "site-packages" not in file and os.path.isfile(file):
                name, line = file[len(self._run.copy) :], linecache.getline(file, frame.f_lineno).strip()
                if [name, line] in self._run.kept_seeds:
                    return None
                site = site or f"{name}:{frame.f_lineno}: {line}"
            frame = frame.f_back
        return site or f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"

    def _reseeding(self, function: Callable[..., Any], position: int = 0) -> Callable[..., Any]:
        """Wrap a function that takes a seed at this position, or by one of the usual keywords."""

        @functools.wraps(function)
        def reseeding(*arguments: Any, **keywords: Any) -> Any:
            key = next((key for key in SEED_KEYWORDS if key in keywords), None)
            seed = keywords[key] if key else arguments[position] if len(arguments) > position else None
            shifted = self._shifted(seed)
            # A spawned sequence inherits its parent's entropy, which has been shifted.
            if (
                shifted is not seed
                and not keywords.get("spawn_key")
                and (site := self._call_site(sys._getframe(1)))
            ):
                self._run.note("reseeded", site)
                if key:
                    keywords[key] = shifted
                else:
                    arguments = (*arguments[:position], shifted, *arguments[position + 1 :])
            return function(*arguments, **keywords)

        return reseeding

    def _wrap(self, module: Any, *names: str) -> None:
        for name in names:
            setattr(module, name, self._reseeding(getattr(module, name)))

    def _patch_random(self, random: Any) -> None:
        if self._start is not None:
            random.seed(self._start)
        self._wrap(random, "seed")
        random.Random.seed = self._reseeding(random.Random.seed, 1)

    def _patch_numpy(self, numpy_random: Any) -> None:
        if self._start is not None:
            numpy_random.seed(self._start)
        self._wrap(numpy_random, "seed", "default_rng")
        for name in NUMPY_CLASSES:
            if hasattr(numpy_random, name):
                setattr(numpy_random, name, self._reseeding_class(getattr(numpy_random, name)))

    def _reseeding_class(self, original: Any) -> type:
        """Return a stand-in for a compiled class. Its instances are the original's, as pickles need."""
        make = self._reseeding(original)

        class StandIn(type):
            """Treats the stand-in as the original, and a class that is derived from it as usual."""

            def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
                return (make if cls is stand_in else super().__call__)(*arguments, **keywords)

            def __instancecheck__(cls, instance: Any) -> bool:
                return (
                    isinstance(instance, original) if cls is stand_in else super().__instancecheck__(instance)
                )

        members = {"__module__": "numpy.random", "__init__": self._reseeding(original.__init__, 1)}
        stand_in: type = StandIn(original.__name__, (original,), members)
        return stand_in

    def _patch_torch(self, torch: Any) -> None:
        if self._start is not None:
            torch.manual_seed(self._start)
        self._wrap(torch.cuda, "manual_seed", "manual_seed_all")
        # Every other seed ends in this method. Its class is compiled, and takes no assignment.
        [methods] = gc.get_referents(torch.Generator.__dict__)
        methods["manual_seed"] = self._reseeding(methods["manual_seed"], 1)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.Generator))
