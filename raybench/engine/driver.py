"""The loop of a sweep: ask the protocol what it needs, take that from the lake or train it, and answer."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from raybench import jobs
from raybench.engine.banks import banks_of
from raybench.engine.checks import arms_of, check_job, comparison_of, refusal
from raybench.engine.demand import Demand, FailedRun, Lacking, specs_of
from raybench.engine.progress import ProgressTracker
from raybench.engine.replication import reserve
from raybench.engine.scheduler import SHARED, Scheduler
from raybench.engine.state import ComparisonState
from raybench.engine.store import Store
from raybench.engine.verdicts import Decision, Unjudged
from raybench.execution.executor import Executor, Update
from raybench.inputs.comparisons import LoadFailure, Planned
from raybench.inputs.options import Options
from raybench.jobs import (
    REFERENCE,
    Check,
    Checked,
    Failure,
    Measure,
    RunOutput,
    RunResult,
    Train,
    Yardsticks,
    job_label,
)
from raybench.protocol.design import FEWEST_SIGNATURE_SEEDS, SIGNATURE_SEEDS, Design
from raybench.protocol.follow_ups import FollowedCampaign
from raybench.protocol.outcome import ArmKey

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25


class Driver:
    """Takes every comparison of a sweep from its checks to its outcome, and stores each result on the way."""

    def __init__(
        self,
        planned: Planned,
        options: Options,
        store: Store,
        executor: Executor,
        *,
        trial_for_each_run: bool = False,
        campaign: FollowedCampaign | None = None,
    ) -> None:
        self._design = options.design()
        self._store = store
        self._platform = executor.platform()
        self._size = len(planned)
        self._campaign = campaign or FollowedCampaign(self._design, self._size)
        self._banks = banks_of(planned, self._design, store.lake)
        kept: jobs.KeptWeights = "trained" if options.keep_trained else options.keep_weights
        self._demand = Demand(store, keep_weights=kept)
        self._scheduler = Scheduler(
            executor,
            self._demand.wanted,
            keep_weights=kept,
            trial_for_each_run=trial_for_each_run,
        )
        self._states: dict[int, ComparisonState] = {}
        self._unjudged: dict[int, Unjudged] = {}
        self._users: defaultdict[tuple[str, ...], list[tuple[ComparisonState, ArmKey]]] = defaultdict(list)
        """The comparisons that need each check, by the names of its track, its arm and its engine."""
        for index, entry in enumerate(planned):
            if isinstance(entry, LoadFailure):
                failure = entry.idea.failure
                store.add_failure(entry.track, entry.idea.name, "load", failure)
                self._unjudged[index] = Unjudged(
                    "load", failure.kind, failure.message, failure.detail, failure.fault
                )
                self._campaign.fail(index)
                continue
            checks = {role: check_job(entry, role, self._platform, options) for role in arms_of(entry)}
            state = self._states[index] = ComparisonState(index, entry, checks)
            for role, (_, job) in checks.items():
                self._users[job.track.name, job.arm.name, job.engine].append((state, role))
        plans = {index: state.planned.plan for index, state in self._states.items()}
        self.progress = ProgressTracker(plans, self._design, self._demand, self._size, self._is_open)

    def run(self, tick: Callable[[], None]) -> list[Decision]:
        """Decide every comparison. `tick` is called several times a second."""
        for (state, role), *_ in self._users.values():
            check_id, job = state.checks[role]
            if check_id not in self._store.checks:
                self._scheduler.add_job(SHARED if role == "baseline" else state.index, job)
        for state in self._states.values():
            self._admit(state)
        while True:
            self._serve_requests()
            self._scheduler.submit()
            if not self._scheduler.busy:
                if self._order_more():
                    continue
                break
            tick()
            for update in self._scheduler.wait(TICK_SECONDS):
                self._receive(update)
                self._serve_requests()
        return [
            (comparison, outcome)
            if outcome and (comparison := self._states[index].comparison)
            else self._unjudged[index]
            for index, outcome in enumerate(self._campaign.outcomes())
        ]

    def _order_more(self) -> bool:
        """Act on work that was held back until nothing was training, and return whether there was some."""
        return False

    def _is_open(self, index: int) -> bool:
        return self._campaign.is_open(index)

    def _checked(self, state: ComparisonState, role: ArmKey) -> Checked:
        return self._store.checks[state.checks[role][0]]

    def _admitted(self) -> list[ComparisonState]:
        return [s for s in self._states.values() if s.comparison and s.index not in self._unjudged]

    def _admit(self, state: ComparisonState) -> None:
        """Begin a comparison if all its arms have passed their checks, and only once."""
        if state.comparison or state.index in self._unjudged:
            return
        if any(check_id not in self._store.checks for check_id, _ in state.checks.values()):
            return
        checks = [self._checked(state, role) for role in state.checks]
        for role, checked in zip(state.checks, checks, strict=True):
            if checked.status != "ok":
                self._give_up(state, state.blame(role, "check", *refusal(checked)))
                return
        baseline, idea, *rests = checks
        state.comparison = comparison_of(state.planned, baseline, idea, self._platform, self._design, *rests)
        if not state.planned.idea.trainer:
            self._order_yardsticks(state)
        if self._design.replicate:
            self._begin_replications()
        else:
            self._begin(state)

    def _begin_replications(self) -> None:
        """Wait for every check, so that numbers follow the order given and none goes to a broken idea."""
        admitted = self._admitted() if self._design.replicate else []
        if not admitted or len(admitted) + len(self._unjudged) < self._size or admitted[0].replication:
            return
        numbers = reserve(self._store.lake, self._store.sweep_id, [s.planned for s in admitted], self._design)
        for state, number in zip(admitted, numbers, strict=True):
            state.replication = number
            self._begin(state)

    def _begin(self, state: ComparisonState) -> None:
        assert state.comparison
        plan = replace(state.planned.plan, fixed_test_set=state.comparison.track.sampling == "fixed")
        self._campaign.begin(state.index, plan, state.replication, self._banks[state.index])

    def _serve_requests(self) -> None:
        for index, needs in self._campaign.requests():
            self._states[index].needs = needs
            self.progress.asked(index, needs)
            self._serve(self._states[index])

    def _serve(self, state: ComparisonState) -> None:
        """Order the runs that a comparison's open request lacks, or answer it if it lacks none."""
        assert state.comparison
        lacking = self._demand.ask(state.index, state.comparison, state.needs)
        # A run that fails in a follow-up costs only that, and leaves the verdict as it is.
        if not self._campaign.finished and (
            reason := state.fatal_failure(self._demand.failures(state.index))
        ):
            self._give_up(state, reason)
            return
        self._order_runs(state, lacking)
        if self._probes_trained_models(state):
            for _, job in self._measurements(state):
                self._scheduler.offer_probes(job)
        else:
            self._order_measurements(state)
        if not lacking:
            self._answer(state)

    def _order_runs(self, state: ComparisonState, lacking: Lacking) -> None:
        assert state.comparison
        for need, specs in lacking:
            self._scheduler.add_runs(
                state.index, state.comparison, need, specs, self._checked(state, need.role)
            )

    def _order_replays(self, priority: int, key: Hashable, job: Measure, checked: Checked) -> None:
        self._scheduler.add_replays(priority, key, job, checked)

    def _answer(self, state: ComparisonState) -> None:
        self._order_measurements(state)
        scores = self._demand.scores(state.index)
        if not self._campaign.finished and (reason := state.review(scores)):
            failure = Failure("input", reason.message, reason.detail)
            self._store.add_failure(state.planned.track, state.planned.idea, reason.stage, failure)
            self._give_up(state, reason)
        else:
            self._campaign.answer(state.index, scores)

    def _is_look(self, state: ComparisonState) -> bool:
        first, last = state.needs[0], state.needs[-1]
        return first.phase == "confirm" and first.role != last.role and not self._campaign.finished

    def _probes_trained_models(self, state: ComparisonState) -> bool:
        """Return whether the open request's runs can be probed as they end, without a replay."""
        assert state.comparison
        watches = any(prediction.each_step for prediction in state.comparison.idea.predictions)
        return self._is_look(state) and state.comparison.kernel == REFERENCE and not (watches or state.probed)

    def _order_measurements(self, state: ComparisonState) -> None:
        """At the first look with enough runs for a signature, replay those that have not been probed."""
        assert state.comparison
        enough = self._design.rules.paired or len(state.needs[-1].seeds) >= FEWEST_SIGNATURE_SEEDS
        if self._is_look(state) and enough and not state.probed:
            state.probed = True
            for role, job in self._measurements(state):
                key = (state.index, role, state.comparison.kernel)
                self._order_replays(state.index, key, job, self._checked(state, role))

    def _measurements(self, state: ComparisonState) -> Iterator[tuple[ArmKey, Measure]]:
        """Yield, for each arm, the runs of the open request that still lack a measurement."""
        comparison = state.comparison
        assert comparison
        idea, config = comparison.idea, state.needs[-1].config
        for need in state.needs:
            specs = [
                spec
                for spec in specs_of(comparison, need._replace(seeds=need.seeds[:SIGNATURE_SEEDS]))
                if any(
                    comparison.measurement_id(spec.run_id, prediction.name, config)
                    not in self._store.measurements
                    for prediction in idea.predictions
                )
            ]
            if specs:
                arm, device = comparison.arm(need.role), self._platform.device
                yield need.role, Measure(comparison.track, device, arm, idea, config, tuple(specs))

    def _order_yardsticks(self, state: ComparisonState) -> None:
        assert state.comparison
        track = state.comparison.track
        if seeds := [
            seed
            for seed in range(self._design.rules.yardstick_seeds)
            if (track.id, seed) not in self._store.yardsticks
        ]:
            self._store.yardsticks.update((track.id, seed) for seed in seeds)
            self._scheduler.add_job(self._size, Yardsticks(track, self._platform.device, tuple(seeds)))

    def _receive(self, update: Update) -> None:
        if isinstance(update.job, Train):
            self._receive_runs(update.job, update)
        if update.result:
            outcome = getattr(update.result, "message", "") or type(update.result).__name__
            log.debug("Ended %s on %s: %s", job_label(update.job), update.place.worker, outcome)
        match update.job, update.result:
            case Check() as job, Checked() as checked:
                users = self._users[job.track.name, job.arm.name, job.engine]
                self._store.add_check(users[0][0].checks[users[0][1]][0], job, checked)
                for state, _ in users:
                    self._admit(state)
            case Measure() as job, jobs.Measured() as measured:
                self._store.add_measurements(job, measured)
            case Yardsticks() as job, jobs.YardstickScores() as scores:
                self._store.add_yardsticks(job, scores)
            case Train() as job, jobs.LanesRefused() as refused:
                self._withdraw_lanes(job, refused.reason)
            case Train() as job, jobs.Cancelled():
                self._scheduler.requeue_unfinished(job)
            case Train() as job, Failure() as failure:
                self._training_failed(job, failure)
            case Check() as job, Failure() as failure:
                self._store.add_failure(job.track, job.arm, "check", failure)
                for state, role in self._users[job.track.name, job.arm.name, job.engine]:
                    cause = failure.kind, failure.message, failure.detail, failure.fault
                    self._give_up(state, state.blame(role, "check", *cause))
            case Measure() as job, Failure() as failure:
                self._store.add_failure(job.track, job.probes_of, "measure", failure)
                self.progress.note(f"The probes of {job.probes_of.name} gave nothing: {failure.message}")
            case Yardsticks() as job, Failure() as failure:
                self._store.add_failure(job.track, "", "yardsticks", failure)
                self.progress.note(f"The yardsticks of {job.track.name} gave nothing: {failure.message}")

    def _receive_runs(self, job: Train, update: Update) -> None:
        self.progress.heard(job, update.events)
        for event in update.events:
            if isinstance(event, RunOutput):
                self._store.outputs.append(event.run_id, event.text)
        if update.result:
            self.progress.ended(job)
            for spec in job.runs:
                self._store.outputs.publish(spec.run_id)
        if runs := [event for event in update.events if isinstance(event, RunResult)]:
            self._store.add_runs(job, runs, update.place)
            self._scheduler.finished(job, runs)
            for index in self._demand.arrived(run.run_id for run in runs):
                self._answer(self._states[index])

    def _training_failed(self, job: Train, failure: Failure) -> None:
        spec = next((spec for spec in job.runs if spec.run_id == failure.run_id), job.runs[-1])
        # These would fail in the same way again. In lanes, though, any run of the pack may be the slow one.
        certain = failure.kind in ("input", "unfit") or (failure.kind, job.kernel) == ("timeout", REFERENCE)
        if not (certain or job.after_failure) and self._scheduler.affords(replace(job, runs=(spec,))):
            self._scheduler.retry_alone(job, spec, failure)
            return
        failed = self._demand.failed[spec.run_id] = FailedRun(spec, failure)
        log.warning("%s failed on %s: %s\n%s", job.arm.name, job.track.name, failed.message, failure.detail)
        self._store.add_failure(
            job.track, job.arm, job.phase, replace(failure, message=failed.message), [spec.run_id]
        )
        for index in self._demand.waiting_for(spec.run_id):
            self._serve(self._states[index])
        self._scheduler.requeue_unfinished(job)
        self._scheduler.cancel_unwanted()

    def _give_up(self, state: ComparisonState, reason: Unjudged) -> None:
        if state.index not in self._unjudged:
            log.warning("%s will not be judged: %s", state.planned.idea.name, reason.message)
            self._unjudged[state.index] = reason
            self._demand.withdraw(state.index)
            self._campaign.fail(state.index)
            self._begin_replications()

    def _withdraw_lanes(self, job: Train, reason: str) -> None:
        """Start the arm's comparisons again on the reference loop, both arms alike."""
        users = self._users[job.track.name, job.arm.name, "auto"]
        check_id, check = users[0][0].checks[users[0][1]]
        checked = self._store.checks[check_id]
        if checked.kernels == (REFERENCE,):
            return
        log.info("%s leaves lanes for the reference loop: %s", job.arm.name, reason)
        self._store.add_check(check_id, check, replace(checked, kernels=(REFERENCE,), message=reason))
        again = [state for state, _ in users if state.comparison and state.index not in self._unjudged]
        for state in again:
            assert state.comparison
            state.comparison, state.probed = replace(state.comparison, kernel=REFERENCE), False
        if any(self._campaign.has_looked(state.index) for state in again):
            # Its looks may have swayed a round, so all is decided afresh. The others' runs are in the lake.
            self._start_again(self._campaign.design)
        else:
            self._begin_again(again)
        self._serve_requests()
        self._scheduler.cancel_unwanted()

    def _start_again(self, design: Design) -> None:
        """Decide every comparison from its beginning, in a new campaign."""
        self._campaign = FollowedCampaign(design, self._size)
        for index in self._unjudged:
            self._campaign.fail(index)
        self._begin_again(self._admitted())

    def _begin_again(self, states: list[ComparisonState]) -> None:
        for state in states:
            self._demand.withdraw(state.index)
            self._begin(state)
