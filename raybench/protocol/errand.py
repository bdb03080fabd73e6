"""A campaign that tunes and tests nothing, and only fetches the runs that a generator asks for."""

from typing import Generic

from raybench.protocol.design import SHARED_BANK, Bank, Design
from raybench.protocol.follow_ups import FollowedCampaign
from raybench.protocol.needs import Asking, Scores, T
from raybench.protocol.outcome import Outcome
from raybench.protocol.plan import Plan


class Errand(FollowedCampaign, Generic[T]):
    """Runs `steps` on the arms of one comparison, and keeps what it returns as `result`.

    It counts as finished from the start, so a run that fails reaches `steps` as an error, as in a follow-up.
    """

    def __init__(self, steps: Asking[T]) -> None:
        super().__init__(Design(), 1)
        self.result: T | None = None
        """This stays None if an arm could not be prepared."""
        self._errand, self._followed = steps, []

    @property
    def finished(self) -> bool:
        return True

    def is_open(self, comparison: int) -> bool:
        return self.result is None

    def begin(
        self, comparison: int, plan: Plan, replication: int | None = None, bank: Bank = SHARED_BANK
    ) -> None:
        self._send(None)

    def answer(self, comparison: int, scores: list[Scores]) -> None:
        self._send(scores)

    def outcomes(self) -> list[Outcome | None]:
        return []

    def _send(self, scores: list[Scores] | None) -> None:
        try:
            self._requests[0] = next(self._errand) if scores is None else self._errand.send(scores)
        except StopIteration as stop:
            self.result = stop.value
