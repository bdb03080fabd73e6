"""The top level of a document: the verdict, its findings and its sentences."""

from collections.abc import Iterable
from typing import Annotated, get_args

from pydantic import Field, WithJsonSchema

from raybench.analysis.document.bench import BenchReport
from raybench.analysis.fields import Bool, Int, Json, JsonModel, Str
from raybench.protocol.outcome import Verdict

NOT_JUDGED = "not judged"
PracticalVerdict = Annotated[Str, WithJsonSchema({"enum": [*get_args(Verdict), NOT_JUDGED]})]


class Finding(JsonModel):
    """Something about a comparison that its p-value does not show."""

    code: Str = ""
    severity: Str = ""
    message: Str = ""


class UncheckedFinding(JsonModel):
    """A finding that could be neither raised nor ruled out, because the facts for it are missing."""

    code: Str = ""
    reason: Str = ""


class MetricSentences(JsonModel):
    """One sentence on each part of the comparison."""

    baseline: Str = ""
    idea: Str = ""
    comparison: Str = ""
    cost: Str = ""
    mechanism: Str = ""


class FailureReport(JsonModel):
    """The reason that an idea was not judged. `detail` is a traceback or a fix."""

    stage: Str = ""
    kind: Str = ""
    message: Str = ""
    detail: Str = ""
    code: Str | None = None
    file: Str | None = None
    line: Int | None = None


class Document(JsonModel):
    """The report on one idea and track. With no arguments it has every key, and is `not judged`."""

    idea: Str | None = None
    description: Str = ""
    practical_verdict: PracticalVerdict = NOT_JUDGED
    verdict: Str = ""
    summary: Str = ""
    findings: list[Finding] = []
    worked: Bool = False
    system_verdict: Str = "failed"
    system_judged: Bool = False
    mechanism_ok: Int = 0
    metrics: MetricSentences = Field(default_factory=MetricSentences)
    limitations: Str = ""
    unchecked: list[UncheckedFinding] = []
    how_to_run: Str = ""
    files: list[Str] = []
    tags: dict[str, Str] = {}
    failure: FailureReport | None = None
    bench_report: BenchReport = Field(default_factory=BenchReport)

    @property
    def blocking(self) -> list[str]:
        """The codes of the blocking findings."""
        return blocking_codes(self.findings)

    def derive_verdict_fields(self) -> None:
        """Set the four fields that follow from the verdict, the signature and the findings."""
        helps = self.practical_verdict == "helps"
        signature = self.bench_report.mechanism_signature.status
        self.worked = helps and not self.blocking and signature != "refuted"
        self.system_verdict = "worked" if helps else "failed"
        self.system_judged = self.practical_verdict != NOT_JUDGED
        self.mechanism_ok = int(signature == "confirmed")


def blocking_codes(findings: Iterable[Finding]) -> list[str]:
    """Return the codes of those findings that are blocking."""
    return [finding.code for finding in findings if finding.severity == "blocking"]


def read_documents(documents: Iterable[Document | Json]) -> list[Document]:
    """Return the typed form of each document. One that is typed already is returned as it is."""
    return [Document.model_validate(document) for document in documents]
