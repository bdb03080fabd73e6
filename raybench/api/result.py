"""What `rb.sweep` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import polars as pl

from raybench.analysis.document import Document, blocking
from raybench.analysis.paired import paired_deltas
from raybench.lake import Lake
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
class SweepResult(Sequence[Document]):
    """One document for each idea and track, as `raybench sweep --json` prints them."""

    documents: list[Document]
    lake: Lake
    sweep_id: str
    status: Status
    fail_unless: str | None = None

    def __len__(self) -> int:
        return len(self.documents)

    def __getitem__(self, position: Any) -> Any:
        return self.documents[position]

    def __repr__(self) -> str:
        return terminal.as_text(terminal.verdicts(self.documents))

    def _repr_html_(self) -> str:
        from raybench.report.notebook import as_html

        return as_html(self.documents, terminal.as_text(terminal.footer(self.status, self.lake.location)))

    @property
    def verdicts(self) -> pl.DataFrame:
        """A row for each idea and track."""
        return self._verdicts().drop("document").collect()

    @property
    def pairs(self) -> pl.DataFrame:
        """A row for each verdict and seed: both arms' test scores, and `delta`, idea minus baseline."""
        return paired_deltas(self._verdicts(), self.lake.scan("runs")).collect()

    @property
    def tuning(self) -> pl.DataFrame:
        """A row for each config that an arm tried: its knobs as `hp_<knob>`, and its mean tuning score."""
        rows = [
            {
                "track": document["bench_report"]["track"],
                "idea": document["idea"],
                "role": role,
                **{f"hp_{knob}": value for knob, value in tried["cfg"].items()},
                "mean": tried["mean"],
                "failures": tried["failures"],
                "best": tried["cfg"] == document["bench_report"][role]["best_cfg"],
            }
            for document in self.documents
            for role in ROLES
            for tried in document["bench_report"][role]["sweep"]
        ]
        columns = sorted({key: None for row in rows for key in row}, key=("mean", "failures", "best").count)
        return pl.DataFrame([_column(name, [row.get(name) for row in rows]) for name in columns])

    @property
    def runs(self) -> pl.DataFrame:
        """The lake's rows for the runs in `pairs`."""
        return self.lake.runs.filter(self._is_shown()).collect()

    @property
    def curves(self) -> pl.DataFrame:
        """Those runs' learning curves and logged series, with a row for each point."""
        runs = self.lake.scan("runs").filter(self._is_shown()).select("run_id", "track", "arm", "seed")
        points = self.lake.curves.filter(self._is_shown()).select("run_id", "name", "step", "value")
        return runs.join(points, on="run_id").explode("step", "value").collect()

    def plot(self, idea: str | None = None, track: str | None = None) -> "Figure":
        """One verdict's pairs, tuning, curves and signature; or, for several, their forest plot."""
        from raybench.report.notebook import plot

        return plot(self.lake, self.sweep_id, idea, track)

    def _verdicts(self) -> pl.LazyFrame:
        return self.lake.verdicts.filter(sweep_id=self.sweep_id)

    def _is_shown(self) -> pl.Expr:
        arms = (document["bench_report"][role] for document in self.documents for role in ROLES)
        return pl.col("run_id").is_in([run_id for arm in arms for run_id in arm["run_ids"]])

    @property
    def exit_code(self) -> int:
        """What the command exits with."""
        failures = [document["failure"]["kind"] for document in self.documents if document["failure"]]
        if len(failures) == len(self.documents) and set(failures) <= {"input", "unfit"}:
            return 2
        if failures:
            return 1
        return 3 if self.fail_unless and not all(map(self._passes, self.documents)) else 0

    def _passes(self, document: Document) -> bool:
        assert self.fail_unless
        if self.fail_unless == "replicated" and not document["bench_report"]["comparison"]["replicated"]:
            return False
        return document["practical_verdict"] in PASSING[self.fail_unless] and not blocking(document)


def _column(name: str, values: list[Any]) -> pl.Series:
    """A knob whose values are of several kinds becomes text."""
    kinds = {type(value) for value in values if value is not None}
    if kinds == {int, float}:
        return pl.Series(name, values, pl.Float64)
    if len(kinds) > 1 or list in kinds:
        return pl.Series(name, [None if value is None else str(value) for value in values])
    return pl.Series(name, values)


@dataclass(frozen=True, repr=False)
class DryRun:
    """What a sweep would do, as `raybench sweep --dry-run --json` prints it."""

    document: Document

    def __repr__(self) -> str:
        return terminal.as_text(terminal.dry_run(self.document))
