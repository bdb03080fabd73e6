"""The loop of a sweep: ask the protocol what it needs, take it from the lake or train it, and answer."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from raybench import jobs
from raybench.engine.checks import check_job, comparison_of, refusal
from raybench.engine.demand import Demand, specs_of
from raybench.engine.progress import Tally
from raybench.engine.replication import reserve
from raybench.engine.scheduler import SHARED, Scheduler
from raybench.engine.store import Store
from raybench.engine.verdicts import Decision, Unjudged
from raybench.execution.workers import Finished, Workers
from raybench.inputs.comparisons import LoadFailure, Planned, PlannedComparison
from raybench.inputs.options import Options
from raybench.jobs import REFERENCE, Check, Checked, Failure, Measure, Train, Yardsticks
from raybench.protocol.campaign import Campaign
from raybench.protocol.comparison import Comparison, Platform
from raybench.protocol.design import SIGNATURE_SEEDS
from raybench.protocol.needs import Need
from raybench.protocol.outcome import ROLES, Role

TICK_SECONDS = 0.25


class Driver:
    def __init__(
        self, planned: Planned, options: Options, store: Store, workers: Workers, platform: Platform
    ) -> None:
        self._design = options.design()
        self._store = store
        self._platform = platform
        self._pairings = {
            index: entry for index, entry in enumerate(planned) if isinstance(entry, PlannedComparison)
        }
        self._size = len(planned)
        self._campaign = Campaign(self._design, self._size)
        self._demand = Demand(store, keep_weights=options.keep_weights)
        self._scheduler = Scheduler(workers, self._demand.wanted, keep_weights=options.keep_weights)
        self.tally = Tally(self._pairings, self._design, self._demand, self._size)
        self._checks = {
            (index, role): check_job(pairing, role, platform, options.engine)
            for index, pairing in self._pairings.items()
            for role in ROLES
        }
        self._users: defaultdict[tuple[str, str], list[tuple[int, Role]]] = defaultdict(list)
        """The comparisons that each arm takes part in, by the names of the track and the arm."""
        for user, (_, job) in self._checks.items():
            self._users[job.track.name, job.arm.name].append(user)
        self._comparisons: dict[int, Comparison] = {}
        self._replications: dict[int, int] = {}
        self._unjudged: dict[int, Unjudged] = {}
        self._failed_runs: dict[str, Unjudged] = {}
        self._probed: set[int] = set()
        for index, entry in enumerate(planned):
            if isinstance(entry, LoadFailure):
                failure = entry.idea.failure
                store.add_failure(entry.track, entry.idea.name, "load", failure)
                self._give_up(index, Unjudged("load", failure.kind, failure.message, failure.detail))

    def run(self, tick: Callable[[], None]) -> list[Decision]:
        for (index, role), *_ in self._users.values():
            check_id, job = self._checks[index, role]
            if check_id not in self._store.checks:
                self._scheduler.add_job(SHARED if role == "baseline" else index, job)
        for index in self._pairings:
            self._admit(index)
        while True:
            self._serve_requests()
            self._scheduler.submit()
            if not self._scheduler.busy:
                break
            tick()
            for done in self._scheduler.wait(TICK_SECONDS):
                self._receive(done)
                self._serve_requests()
        return [
            self._unjudged[index] if outcome is None else (self._comparisons[index], outcome)
            for index, outcome in enumerate(self._campaign.outcomes())
        ]

    def is_open(self, index: int) -> bool:
        return self._campaign.is_open(index)

    def _checked(self, index: int, role: Role) -> Checked:
        return self._store.checks[self._checks[index, role][0]]

    def _admit(self, index: int) -> None:
        """Begin a comparison if both its arms have passed their checks, and only once."""
        if index in self._comparisons or index in self._unjudged:
            return
        if any(self._checks[index, role][0] not in self._store.checks for role in ROLES):
            return
        pairing, checks = self._pairings[index], [self._checked(index, role) for role in ROLES]
        for role, checked in zip(ROLES, checks, strict=True):
            if checked.status != "ok":
                self._give_up(index, self._blame(index, role, Unjudged("check", *refusal(checked))))
                return
        self._comparisons[index] = comparison_of(pairing, checks[0], checks[1], self._platform, self._design)
        if not pairing.idea.trainer:
            self._order_yardsticks(self._comparisons[index])
        if self._design.replicate:
            self._begin_replications()
        else:
            self._begin(index)

    def _begin_replications(self) -> None:
        """Once every check is in, so that numbers follow the order given and none goes to a broken idea."""
        admitted = self._comparisons.keys() - self._unjudged.keys() if self._design.replicate else set()
        if not admitted or len(admitted) + len(self._unjudged) < self._size or self._replications:
            return
        pairings = [self._pairings[index] for index in sorted(admitted)]
        numbers = reserve(self._store.lake, self._store.sweep_id, pairings, self._design)
        self._replications = dict(zip(sorted(admitted), numbers, strict=True))
        for index in self._replications:
            self._begin(index)

    def _begin(self, index: int) -> None:
        fixed = self._comparisons[index].track.sampling == "fixed"
        plan = replace(self._pairings[index].plan, fixed_test_set=fixed)
        self._campaign.begin(index, plan, self._replications.get(index))

    def _serve_requests(self) -> None:
        for index, needs in self._campaign.requests():
            comparison = self._comparisons[index]
            self.tally.asked(index, needs)
            lacking = self._demand.ask(index, comparison, needs)
            failed = (self._failed_runs.get(spec.run_id) for _, specs in lacking for spec in specs)
            if reason := next(filter(None, failed), None):
                self._give_up(index, reason)
                continue
            for need, specs in lacking:
                self._scheduler.add_runs(index, comparison, need, specs, self._checked(index, need.role))
            if needs[0].phase == "confirm" and index not in self._probed:
                self._probed.add(index)
                self._order_measurements(index, needs)
            if not lacking:
                self._campaign.answer(index, self._demand.scores(index))

    def _order_measurements(self, index: int, first_look: list[Need]) -> None:
        comparison = self._comparisons[index]
        idea, config = comparison.idea, first_look[-1].config
        for need in first_look:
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
                arm = comparison.arm(need.role)
                job = Measure(comparison.track, self._platform.device, arm, idea, config, tuple(specs))
                key = (index, need.role, comparison.kernel)
                self._scheduler.add_replays(index, key, job, self._checked(index, need.role))

    def _order_yardsticks(self, comparison: Comparison) -> None:
        track = comparison.track
        if seeds := [
            seed for seed in range(SIGNATURE_SEEDS) if (track.id, seed) not in self._store.yardsticks
        ]:
            self._store.yardsticks.update((track.id, seed) for seed in seeds)
            self._scheduler.add_job(self._size, Yardsticks(track, self._platform.device, tuple(seeds)))

    def _receive(self, done: Finished) -> None:
        match done.job, done.result:
            case Train() as job, jobs.Trained() as trained:
                self._store.add_runs(job, trained, done)
                self.tally.trained(len(trained.runs))
                for index in self._demand.arrived(spec.run_id for spec in job.runs):
                    self._campaign.answer(index, self._demand.scores(index))
            case Check() as job, Checked() as checked:
                users = self._users[job.track.name, job.arm.name]
                self._store.add_check(self._checks[users[0]][0], job, checked)
                for index, _ in users:
                    self._admit(index)
            case Measure() as job, jobs.Measured() as measured:
                self._store.add_measurements(job, measured)
            case Yardsticks() as job, jobs.YardstickScores() as scores:
                self._store.add_yardsticks(job, scores)
            case Train() as job, jobs.LanesRefused() as refusal:
                self._withdraw_lanes(job, refusal.reason)
            case Train() as job, Failure() as failure:
                self._training_failed(job, failure)
            case Check() as job, Failure() as failure:
                self._store.add_failure(job.track, job.arm, "check", failure)
                for index, role in self._users[job.track.name, job.arm.name]:
                    self._give_up(index, self._blame(index, role, Unjudged("check", *vars(failure).values())))
            case Measure() as job, Failure() as failure:
                self._store.add_failure(job.track, job.probes_of, "measure", failure)
                self.tally.notes.append(f"The probes of {job.probes_of.name} gave nothing: {failure.message}")
            case Yardsticks() as job, Failure() as failure:
                self._store.add_failure(job.track, "", "yardsticks", failure)
                self.tally.notes.append(f"The yardsticks of {job.track.name} gave nothing: {failure.message}")

    def _training_failed(self, job: Train, failure: Failure) -> None:
        run_ids = [spec.run_id for spec in job.runs]
        users = self._users[job.track.name, job.arm.name]
        if len(users) > 1 and len(run_ids) > 1:
            # The pack mixes runs that different ideas asked for. Only those who need the bad one may suffer.
            self._scheduler.retry_singly(job)
            return
        self._store.add_failure(job.track, job.arm, job.phase, failure, run_ids)
        reason = self._blame(*users[0], Unjudged(job.phase, *vars(failure).values()))
        self._failed_runs.update(dict.fromkeys(run_ids, reason))
        for index in self._demand.waiting_for(run_ids):
            self._give_up(index, reason)
        self._scheduler.drop_unwanted()

    def _blame(self, index: int, role: Role, reason: Unjudged) -> Unjudged:
        if role == "idea":
            return reason
        pairing = self._pairings[index]
        return reason._replace(
            message=f"In {pairing.baseline.name} on {pairing.track.name}: {reason.message}"
        )

    def _give_up(self, index: int, reason: Unjudged) -> None:
        if index not in self._unjudged:
            self._unjudged[index] = reason
            self._demand.withdraw(index)
            self._campaign.fail(index)
            self._begin_replications()

    def _withdraw_lanes(self, job: Train, reason: str) -> None:
        """Start the arm's comparisons again on the reference loop, both arms alike."""
        users = self._users[job.track.name, job.arm.name]
        check_id, check = self._checks[users[0]]
        checked = self._store.checks[check_id]
        if checked.kernels == (REFERENCE,):
            return
        self._store.add_check(check_id, check, replace(checked, kernels=(REFERENCE,), message=reason))
        again = [index for index, _ in users if index in self._comparisons and index not in self._unjudged]
        for index in again:
            self._comparisons[index] = replace(self._comparisons[index], kernel=REFERENCE)
            self._probed.discard(index)
        if any(map(self._campaign.has_looked, again)):
            # Its looks may have swayed a round, so all is decided afresh. The others' runs are in the lake.
            self._campaign = Campaign(self._design, self._size)
            for index in self._unjudged:
                self._campaign.fail(index)
            again = [index for index in self._comparisons if index not in self._unjudged]
        for index in again:
            self._demand.withdraw(index)
            self._begin(index)
        self._scheduler.drop_unwanted()
