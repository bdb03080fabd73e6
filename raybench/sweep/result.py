"""What `rb.sweep` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raybench.analysis.document import blocking
from raybench.lake import Lake
from raybench.report import terminal
from raybench.report.progress import Status

Document = dict[str, Any]

PASSING = {
    "helps": ("helps",),
    "no-worse": ("helps", "no worse", "no effect"),
    "replicated": ("helps", "no worse"),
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


@dataclass(frozen=True, repr=False)
class DryRun:
    """What a sweep would do, as `raybench sweep --dry-run --json` prints it."""

    document: Document

    def __repr__(self) -> str:
        return terminal.as_text(terminal.dry_run(self.document))
