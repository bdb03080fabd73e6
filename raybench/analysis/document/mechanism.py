"""The part of a document that holds the idea's predictions about its mechanism."""

from typing import Any

from raybench.analysis.fields import Bool, Float, Int, JsonModel, Str
from raybench.protocol.outcome import Role


class PredictionReport(JsonModel):
    """One prediction of the idea, with its status and both arms' measured value on each seed."""

    name: Str = ""
    kind: Str = ""
    low: Float | None = None
    high: Float | None = None
    sign: Int = 0
    status: Str = ""
    baseline_status: Str = ""
    detail: Str = ""
    idea: list[Float | None] = []
    baseline: list[Float | None] = []
    flaw: Str | None = None
    """Why it is no evidence for the mechanism, even if it is confirmed."""

    def measured(self, role: Role) -> list[float | None]:
        """Return one arm's values."""
        return self.baseline if role == "baseline" else self.idea


class WithdrawnPrediction(JsonModel):
    """A prediction that the sweep `sweep_id` refuted, and that has since been deleted or rewritten."""

    name: Str = ""
    kind: Str = ""
    detail: Str = ""
    sweep_id: Str | None = None
    stands: Bool = False
    """Whether it was deleted from code that is otherwise the same, so that the signature stays refuted."""


class SignatureReport(JsonModel):
    """The idea's predictions about its own mechanism, and whether they held."""

    status: Str = "undeclared"
    confirmed: Bool = False
    seeds: list[Int] = []
    predictions: list[PredictionReport] = []
    withdrawn: list[WithdrawnPrediction] = []

    @property
    def stated(self) -> Any:
        """The free-form signature of a report made elsewhere. A sweep's own document has no such key."""
        return (self.model_extra or {}).get("stated")
