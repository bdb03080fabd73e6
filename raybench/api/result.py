"""The objects that `rb.sweep` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import polars as pl

from raybench.analysis.document import Document, read_documents
from raybench.analysis.document.brief import brief_of
from raybench.analysis.fields import Json
from raybench.analysis.paired import paired_deltas
from raybench.lake import Lake
from raybench.plugins.space import canonical, distinct, on_one_scale
from raybench.protocol.outcome import ROLES, WINS
from raybench.report import terminal
from raybench.report.progress import Status

if TYPE_CHECKING:
    from matplotlib.figure import Figure


PASSING = {
    "helps": ("helps",),
    "no-worse": ("helps", "no worse", "no effect"),
    "replicated": WINS,
}


@dataclass(frozen=True, repr=False)
class SweepResult(Sequence[Json]):
    """The verdicts of a sweep: a sequence with one dict for each idea and track.

    The dicts are the documents that `raybench sweep --json` prints. The properties give the same results as
    polars frames, and printing the object shows what the command would.

    Attributes:
        documents: The same dicts, as a list.
        lake: The lake that holds the sweep's runs and verdicts.
        sweep_id: The sweep's key in that lake.
        status: The counts of runs that were trained and that came from the lake.
        fail_unless: The condition that `exit_code` holds every verdict to, if one was given.
    """

    documents: list[Json]
    lake: Lake
    sweep_id: str
    status: Status
    fail_unless: str | None = None

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, position: Any) -> Any:
        return self.documents[position]

    def __repr__(self) -> str:
        return terminal.as_text(terminal.verdicts(self.typed_documents))

    def _repr_html_(self) -> str:
        from raybench.report.notebook import as_html

        return as_html(
            self.typed_documents, terminal.as_text(terminal.footer(self.status, self.lake.location))
        )

    @property
    def brief(self) -> list[Json]:
        """Each verdict in under 1 kB, as `raybench sweep --brief` prints it."""
        return list(map(brief_of, self.typed_documents))

    @property
    def verdicts(self) -> pl.DataFrame:
        """A frame with a row for each idea and track."""
        return self._verdicts().drop("document").collect()

    @property
    def pairs(self) -> pl.DataFrame:
        """A frame with both test scores, and idea minus baseline as `delta`, for each verdict and seed."""
        return paired_deltas(self._verdicts(), self.lake.scan("runs")).collect()

    @property
    def tuning(self) -> pl.DataFrame:
        """A frame with each config that an arm tried: its knobs as `hp_<knob>`, its mean and any error."""
        rows = [
            {
                "track": document.bench_report.track,
                "idea": document.idea,
                "role": role,
                **{f"hp_{knob}": value for knob, value in tried.cfg.items()},
                "mean": tried.mean,
                "failures": tried.failures,
                "best": canonical(tried.cfg) == canonical(document.bench_report.arm(role).best_cfg or {}),
                "error": tried.error,
            }
            for document in self.typed_documents
            for role in ROLES
            for tried in document.bench_report.arm(role).sweep
        ]
        columns = sorted(
            {key: None for row in rows for key in row}, key=("mean", "failures", "best", "error").count
        )
        return pl.DataFrame([_column(name, [row.get(name) for row in rows]) for name in columns])

    @property
    def runs(self) -> pl.DataFrame:
        """A frame with the lake's row for each run in `pairs`."""
        return self.lake.runs.filter(self._is_shown()).collect()

    @property
    def curves(self) -> pl.DataFrame:
        """A frame with each point of those runs' learning curves and logged series."""
        runs = self.lake.scan("runs").filter(self._is_shown()).select("run_id", "track", "arm", "seed")
        points = self.lake.curves.filter(self._is_shown()).select("run_id", "name", "step", "value")
        return runs.join(points, on="run_id").explode("step", "value").collect()

    def plot(self, idea: str | None = None, track: str | None = None) -> "Figure":
        """Draw one verdict's pairs, tuning, curves and signature, or the forest plot of several verdicts.

        Args:
            idea: If given, only this idea's verdicts are drawn.
            track: If given, only the verdicts on this track are drawn.

        Returns:
            A matplotlib figure.
        """
        from raybench.report.notebook import plot

        return plot(self.lake, self.sweep_id, idea, track)

    @cached_property
    def typed_documents(self) -> list[Document]:
        return read_documents(self.documents)

    def _verdicts(self) -> pl.LazyFrame:
        return self.lake.verdicts.filter(sweep_id=self.sweep_id)

    def _is_shown(self) -> pl.Expr:
        arms = (document.bench_report.arm(role) for document in self.typed_documents for role in ROLES)
        return pl.col("run_id").is_in([run_id for arm in arms for run_id in arm.run_ids])

    @property
    def exit_code(self) -> int:
        """The command's exit code: 1 if an idea failed, 2 for bad input, 3 if `fail_unless` is unmet."""
        failures = [document.failure.kind for document in self.typed_documents if document.failure]
        if len(failures) == len(self.documents) and set(failures) <= {"input", "unfit"}:
            return 2
        if failures:
            return 1
        return 3 if self.fail_unless and not all(map(self._passes, self.typed_documents)) else 0

    def _passes(self, document: Document) -> bool:
        assert self.fail_unless
        if self.fail_unless == "replicated" and not document.bench_report.comparison.replicated:
            return False
        return document.practical_verdict in PASSING[self.fail_unless] and not document.blocking


def _column(name: str, values: list[Any]) -> pl.Series:
    """Make a column of `tuning`. A knob whose values are of several types becomes text."""
    if name == "error":
        return pl.Series(name, values, pl.String)
    kinds = {type(value) for value in values if value is not None}
    if kinds == {int, float} and on_one_scale([value for value in distinct(values) if value is not None]):
        return pl.Series(name, values, pl.Float64)
    if len(kinds) > 1 or list in kinds:
        return pl.Series(name, [None if value is None else str(value) for value in values])
    return pl.Series(name, values)


@dataclass(frozen=True, repr=False)
class DryRun:
    """The plan of a sweep that was not run. `document` is what `sweep --dry-run --json` prints."""

    document: Json

    def __repr__(self) -> str:
        return terminal.as_text(terminal.dry_run(self.document))
