"""The loop of a sweep that has a budget. It trains in waves, so that it never pays for half a look."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace

from raybench.engine.budget import Budget, Cost
from raybench.engine.demand import Lacking, specs_of
from raybench.engine.driver import Driver
from raybench.engine.fitting import fit_tuning
from raybench.engine.forecast import Forecast
from raybench.engine.state import ComparisonState
from raybench.engine.store import Store
from raybench.engine.verdicts import Decision, Unjudged
from raybench.execution.executor import Executor, Update
from raybench.inputs.comparisons import Planned
from raybench.inputs.options import Options
from raybench.jobs import Cancelled, Checked, CheckpointNews, Failure, Measure, Train

MOST_LOSSES = 3
"""Each start is paid for, so a run fails when it has lost its worker this often since a checkpoint."""


class BudgetedDriver(Driver):
    """Holds every request until nothing is training, and then orders those that the budget covers whole.

    The comparisons that have made the fewest looks go first, in the order in which they were given. So which
    of them the budget cuts short does not depend on the order in which runs end. Replays for signatures come
    last.
    """

    def __init__(
        self,
        planned: Planned,
        options: Options,
        store: Store,
        executor: Executor,
        budget: Budget,
        *,
        trial_for_each_run: bool = False,
    ) -> None:
        self._budget = budget
        self._planned, self._options = planned, options
        # This refuses a budget that is too small before anything starts. The checks may still change the fit.
        fit_tuning(planned, Forecast(planned, options, store, executor.platform()), budget)
        self._losses: Counter[str] = Counter()
        self._is_fitted = budget.frozen
        self._replays: list[tuple[int, Hashable, Measure, Checked]] = []
        super().__init__(planned, options, store, executor, trial_for_each_run=trial_for_each_run)
        self._scheduler.budget = budget
        self._start_again(budget.design)

    def run(self, tick: Callable[[], None]) -> list[Decision]:
        def watch() -> None:
            self._budget.record(if_due=True)
            if self._budget.is_overdrawn:
                self._scheduler.cancel_training()
            tick()

        try:
            return super().run(watch)
        finally:
            self._budget.record()

    def _receive(self, update: Update) -> None:
        super()._receive(self._counting_losses(update))
        self._budget.heard(update)

    def _counting_losses(self, update: Update) -> Update:
        """Return the update, or a final failure in its place if its job keeps losing its worker."""
        for event in update.events:
            if isinstance(event, CheckpointNews) and event.kind == "saved":
                del self._losses[event.run_id]
        if (
            not isinstance(job := update.job, Train)
            or update.result != Cancelled()
            or self._budget.is_overdrawn
        ):
            return update
        run_id = next((spec.run_id for spec in job.runs if self._demand.wanted(spec.run_id)), None)
        if run_id is None:
            return update
        self._losses[run_id] += 1
        if self._losses[run_id] < MOST_LOSSES:
            return update
        failure = Failure("crash", f"Ray lost its worker {MOST_LOSSES} times", run_id=run_id)
        return replace(update, job=replace(job, after_failure=failure), result=failure)

    def _fit(self) -> bool:
        """Fit the tuning of the comparisons that can still be judged, and return whether that is final."""
        forecast = Forecast(self._planned, self._options, self._store, self._platform)
        for index in self._unjudged:
            forecast.comparisons.pop(index, None)
        return fit_tuning(self._planned, forecast, self._budget)

    def _order_runs(self, state: ComparisonState, lacking: Lacking) -> None:
        """Leave the runs to the next wave."""

    def _order_replays(self, priority: int, key: Hashable, job: Measure, checked: Checked) -> None:
        self._replays.append((priority, key, job, checked))

    def _order_more(self) -> bool:
        if not self._is_fitted:
            self._is_fitted = self._fit()
            if self._budget.design != self._campaign.design:
                self._replays.clear()
                for state in self._admitted():
                    state.probed = False
                self._start_again(self._budget.design)
                return True
        if waiting := [state for state in self._admitted() if self._demand.is_waiting(state.index)]:
            if not self._is_fitted:
                # No look is made before the tuning is final, which waits for a run of every track.
                untimed = [state for state in waiting if None in self._hours(state).values()]
                tuning = [state for state in waiting if state.needs[0].phase == "tune"]
                self._is_fitted = not (untimed or tuning)
                waiting = untimed or tuning or waiting
            if self._is_fitted and any(state.needs[0].phase == "confirm" for state in waiting):
                self._budget.freeze()
            fewest = min(self._campaign.looks_made(state.index) for state in waiting)
            first = [state for state in waiting if self._campaign.looks_made(state.index) == fewest]
            if not self._order_wave(first):
                for state in first:
                    self._cut(state)
            return True
        return self._order_affordable_replays()

    def _hours(self, state: ComparisonState) -> dict[str, float | None]:
        """Return the hours of each run that a comparison's request commits the budget to, by the run's id."""
        comparison = state.comparison
        assert comparison
        return {
            spec.run_id: self._budget.times.of(comparison, need.role, need.phase)
            for need in (*state.needs, *self._campaign.rest_of_look(state.index))
            for spec in specs_of(comparison, need)
            if self._demand.lacks(need, spec.run_id)
        }

    def _order_wave(self, states: list[ComparisonState]) -> bool:
        """Order as many of these requests as the budget covers, and return whether there was one."""
        budget, wave = self._budget, dict[str, float | None]()
        for state in states:
            assert state.comparison
            lacking = self._demand.ask(state.index, state.comparison, state.needs)
            hours = self._hours(state)
            both = wave | hours
            if not budget.covers(Cost(len(both), sum(filter(None, both.values())))):
                continue
            if budget.max_hours and None in hours.values():
                # One run is timed alone, since many at once could use up the hours and finish none.
                if not wave:
                    super()._order_runs(state, [(lacking[0][0], lacking[0][1][:1])])
                return True
            super()._order_runs(state, lacking)
            wave = both
        return bool(wave)

    def _cut(self, state: ComparisonState) -> None:
        self._demand.withdraw(state.index)
        if not (self._campaign.has_looked(state.index) or self._campaign.finished):
            fix = "Run the same command with a larger --max-runs or --max-hours, and it goes on from here."
            self._unjudged[state.index] = Unjudged(state.needs[0].phase, "budget", "The budget ran out", fix)
        self._campaign.cut(state.index)
        if self._campaign.has_looked(state.index):
            self._unjudged.pop(state.index, None)

    def _order_affordable_replays(self) -> bool:
        """Order the replays of the next comparison whose signature the budget covers whole."""
        while self._replays:
            index = self._replays[0][0]
            own = [replay for replay in self._replays if replay[0] == index]
            self._replays = [replay for replay in self._replays if replay[0] != index]
            if self._budget.covers(sum((self._budget.cost_of(job) for _, _, job, _ in own), Cost())):
                for replay in own:
                    super()._order_replays(*replay)
                return True
            self.progress.note(
                f"The budget left no room to measure the signature of {own[0][2].probes_of.name}."
            )
        return False
