"""Does this training idea beat a properly tuned baseline, and for the reason claimed?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raybench.api.sweeping import sweep
from raybench.errors import InputError, RaybenchError, Unfit
from raybench.report.writing import report
from raybench.version import __version__

if TYPE_CHECKING:
    from raybench.analysis.paired import paired_deltas, paired_statistics
    from raybench.analysis.pooling import over_tracks
    from raybench.api.gating import GateDecision, gate, incumbent
    from raybench.api.schema import schema
    from raybench.authoring.checking import check
    from raybench.authoring.listing import available
    from raybench.authoring.replaying import replay
    from raybench.authoring.starting import new
    from raybench.external.audit import audit
    from raybench.external.compare import compare
    from raybench.external.importing import import_reports
    from raybench.lake.lake import Lake, compact
    from raybench.lake.logs import logs
    from raybench.lake.queries import query
    from raybench.lake.standings import coverage_note
    from raybench.lake.status import status
    from raybench.plugins.data import Batch, Data, Split, map_tensors
    from raybench.plugins.intervention import Backward, Intervention
    from raybench.plugins.predictions import Bound, Contrast, Invariant, Match, Monotone, Trend
    from raybench.plugins.run import Run
    from raybench.plugins.space import Grid, IntRange, LogRange, Range
    from raybench.plugins.track import Track
    from raybench.plugins.trainer import TrainerRun, trainer

# Loaded on first use, so that the driver never imports torch and workers never import polars.
_LAZY = {
    "raybench.api.gating": ("GateDecision", "gate", "incumbent"),
    "raybench.api.schema": ("schema",),
    "raybench.external.audit": ("audit",),
    "raybench.external.compare": ("compare",),
    "raybench.external.importing": ("import_reports",),
    "raybench.analysis.paired": ("paired_deltas", "paired_statistics"),
    "raybench.analysis.pooling": ("over_tracks",),
    "raybench.authoring.checking": ("check",),
    "raybench.authoring.listing": ("available",),
    "raybench.authoring.replaying": ("replay",),
    "raybench.authoring.starting": ("new",),
    "raybench.lake.lake": ("Lake", "compact"),
    "raybench.lake.logs": ("logs",),
    "raybench.lake.queries": ("query",),
    "raybench.lake.standings": ("coverage_note",),
    "raybench.lake.status": ("status",),
    "raybench.plugins.data": ("Batch", "Data", "Split", "map_tensors"),
    "raybench.plugins.intervention": ("Backward", "Intervention"),
    "raybench.plugins.predictions": ("Bound", "Contrast", "Invariant", "Match", "Monotone", "Trend"),
    "raybench.plugins.run": ("Run",),
    "raybench.plugins.space": ("Grid", "IntRange", "LogRange", "Range"),
    "raybench.plugins.track": ("Track",),
    "raybench.plugins.trainer": ("TrainerRun", "trainer"),
}

__all__ = [
    "Backward",
    "Batch",
    "Bound",
    "Contrast",
    "Data",
    "GateDecision",
    "Grid",
    "InputError",
    "IntRange",
    "Intervention",
    "Invariant",
    "Lake",
    "LogRange",
    "Match",
    "Monotone",
    "Range",
    "RaybenchError",
    "Run",
    "Split",
    "Track",
    "TrainerRun",
    "Trend",
    "Unfit",
    "__version__",
    "audit",
    "available",
    "check",
    "compact",
    "compare",
    "coverage_note",
    "gate",
    "import_reports",
    "incumbent",
    "logs",
    "map_tensors",
    "new",
    "over_tracks",
    "paired_deltas",
    "paired_statistics",
    "query",
    "replay",
    "report",
    "schema",
    "status",
    "sweep",
    "trainer",
]


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            globals()[name] = getattr(import_module(module), name)
            return globals()[name]
    raise AttributeError(f"module 'raybench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
