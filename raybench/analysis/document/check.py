"""The report that `raybench check` gives on one idea and track."""

from raybench.analysis.fields import Bool, Float, Int, JsonModel, Str


class CheckReport(JsonModel):
    """What a sweep would meet. `status` is `ok`, or the kind of the failure."""

    idea: Str = ""
    track: Str | None = None
    status: Str = "ok"
    message: Str | None = None
    detail: Str | None = None
    self_check: Str | None = None
    deterministic: Bool | None = None
    active: Bool | None = None
    diverged: Bool | None = None
    lanes: Bool | None = None
    lanes_reason: Str | None = None
    steps: Int | None = None
    seconds: Float | None = None
    warnings: list[Str] = []
    code: Str | None = None
    file: Str | None = None
    line: Int | None = None
