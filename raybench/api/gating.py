"""Defines `rb.gate` and `rb.incumbent`."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from raybench import limits
from raybench.analysis.gate import decision_summary, line_summary, mean_score
from raybench.api.launch import ending_as_ctrl_c_does
from raybench.api.sweeping import Paths
from raybench.engine.gate import Gate, GateAnswer
from raybench.errors import InputError
from raybench.execution.executor import Info
from raybench.execution.one_at_a_time import quickest_executor
from raybench.inputs.arguments import as_words
from raybench.inputs.gate import GateOptions, kept_version, open_project
from raybench.lake.lake import Lake, Location
from raybench.lake.line import GateLine, number_made_by
from raybench.report.progress import Status, watching
from raybench.scripts import trees

EXIT_CODES = {"keep": 0, "crash": 1, "discard": 3}


class GateKeywords(TypedDict, total=False):
    """The keywords of `rb.gate`. None stands for the default."""

    script: str
    metric: str
    lower_is_better: bool
    test_metric: str | None
    metric_regex: str | None
    metric_file: str | None
    env: Mapping[str, Any] | str | Sequence[str] | None
    file: Paths | None
    protect: Paths | None
    keep_seed: str | Sequence[str] | None
    folder: str | os.PathLike[str] | None
    line: str | None
    start: str | os.PathLike[str] | None
    alpha: float | None
    note: str | None
    timed: bool
    lake: Location
    cluster: bool
    address: str | None
    workers: int | None
    gpus_per_trial: float | None
    cpus_per_trial: int | None
    timeout: float | None
    verbose: bool


@dataclass(frozen=True)
class GateDecision:
    """The gate's answer on one candidate. It is true if the candidate is kept."""

    decision: Literal["keep", "discard", "crash"]
    reason: str
    """`better` or `unchanged`; `not better`, `diverged` or `protected`; or the kind of the failure."""
    summary: str
    detail: str
    """The end of the output of a run that crashed."""
    line: str
    incumbent: int
    """The number of the incumbent that the candidate met. The start is 0."""
    metric: str
    score: float | None
    incumbent_score: float | None
    gain: float | None
    """The difference of the two means, positive if the candidate is better. A keep's is flattered by luck."""
    sd: float | None
    p_value: float | None
    alpha: float | None
    scores: list[float | None]
    incumbent_scores: list[float | None]
    run_ids: list[str]
    changed: list[str]
    stored: bool
    """Whether this is the answer that an earlier call got."""
    runs_trained: int
    warnings: list[str]

    def __bool__(self) -> bool:
        return self.decision == "keep"

    def __str__(self) -> str:
        return f"{self.decision}: {self.summary}"

    @property
    def exit_code(self) -> int:
        """What `raybench gate` exits with."""
        return EXIT_CODES[self.decision]

    def as_json(self) -> dict[str, Any]:
        """Return what `raybench gate --json` prints."""
        return asdict(self)


def gate(candidate: str | os.PathLike[str] = ".", **options: Unpack[GateKeywords]) -> GateDecision:
    """Keep or discard one version of a script against the incumbent, which is the last one kept in the lake.

    Most candidates cost one run. One that is kept becomes the incumbent. The checkout is never changed.

    Args:
        candidate: The files as they are now, or a revision, a patch, a folder, a file that stands in for the
            script, or `KNOB=VALUE`. A patch or a stand-in applies to the incumbent.
        options: The flags of `raybench gate`, with `_` for `-`.

    Returns:
        The decision, which is true if the candidate is kept. A candidate that crashes does not raise.

    Raises:
        InputError: An argument is wrong, or the incumbent gives no score to compare with.

    >>> if rb.gate(script="python train.py", metric="val_loss", lower_is_better=True):
    ...     subprocess.run(["git", "commit", "-am", "Keep"])
    """
    [word], given = as_words([os.fspath(candidate)], options)
    return open_gate(word, given, keep_warm=True)


def open_gate(word: str, given: Mapping[str, Any], *, keep_warm: bool) -> GateDecision:
    """Judge the candidate that `word` names. `keep_warm` leaves the workers running for the next call."""
    options = GateOptions.checked(given)
    lake, warnings = Lake(options.lake), list[str]()
    if options.lake and "://" in options.lake:
        options = options.model_copy(update={"lake": lake.location})
    lake.check_writable()
    with _call(options, lake, [word, options.start or ""], warnings, keep_warm=keep_warm) as call:
        answer = call.decide(word)
    return _decision(answer, call.trained, warnings)


def incumbent(
    lake: Location = None,
    *,
    line: str | None = None,
    measure: int | None = None,
    chart: str | os.PathLike[str] | None = None,
    export: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Describe a line of the gate: its incumbents, what they cost, and the total gain since its start.

    Args:
        lake: A `Lake`, a folder or an `s3://` address. The default is `RAYBENCH_LAKE`, or `./raybench-lake`.
        line: The line's name. The default is the lake's only line, or `main`.
        measure: Train the start and the incumbent this many times each, on seeds that no decision uses, with
            the command of the line's last call. Runs that the lake holds are not trained again.
        chart: A `.png`, `.svg` or `.pdf` file, for a chart of the incumbent over time.
        export: A new or empty folder, for the incumbent's files.

    Returns:
        What `raybench incumbent --json` prints. Its `total` is None until something has been measured.

    Raises:
        InputError: The lake has no such line, or a file cannot be written.

    >>> rb.incumbent(measure=8)["total"]["gain"]
    """
    found = GateLine.existing(Lake(lake), line)
    if chart:
        from raybench.report.gate import check_chart_name, write_chart

        check_chart_name(Path(chart))
    if export:
        _export(found, Path(export).expanduser())
    if measure is not None:
        _measure(found, measure)
    if chart:
        write_chart(found, Path(chart).expanduser())
    return line_summary(found)


def _measure(line: GateLine, runs: int) -> None:
    if not isinstance(runs, int) or runs < 2:
        raise InputError(f"--measure is {runs!r}.", "Give 2 or more runs for each of the two arms.")
    limits.SEEDS.check(runs, "--measure")
    if not line.number:
        return
    given = json.loads(max(line.rows, key=lambda row: row["written_at"])["options"])
    given["folder"] = given["folder"] if os.path.isdir(given["folder"]) else "."
    options = GateOptions.checked(given | {"line": line.name})
    line.lake.check_writable()
    command = shlex.join(
        ["raybench", "incumbent", "--lake", line.lake.location, "--line", line.name, "--measure", str(runs)]
    )
    with _call(options, line.lake, [], [], keep_warm=False) as call:
        call.measure_total(line, runs, command)


def _export(line: GateLine, folder: Path) -> None:
    try:
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty.", "Name a new folder, and copy what you need from it.")
        trees.write_files(kept_version(line.lake, line.incumbents[-1]).tree, folder)
    except OSError as error:
        raise InputError(f"Could not write {folder}: {error.strerror}.", "Name another folder.") from None


@contextmanager
def _call(
    options: GateOptions, lake: Lake, words: Sequence[str], warnings: list[str], *, keep_warm: bool
) -> Iterator[Gate]:
    """Yield a gate whose warnings are shown and added to `warnings`, and end its processes afterwards."""
    project, settings = open_project(options, lake, *words), options.settings(keep_ray=keep_warm)
    with ending_as_ctrl_c_does(), ExitStack() as stack:
        show = stack.enter_context(watching(quiet=True))

        def watcher(news: Status | str) -> None:
            if isinstance(news, str) and not isinstance(news, Info) and news not in warnings:
                warnings.append(news)
                show(news)

        try:
            yield Gate(options, project, lake, partial(quickest_executor, settings, stack), watcher)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note("Finished runs are in the lake. To go on, run the same command again.")
            raise


def _decision(answer: GateAnswer, trained: int, warnings: list[str]) -> GateDecision:
    row = answer.row
    scores, others = list(row.get("scores") or ()), list(row.get("incumbent_scores") or ())
    measured = {name: None if answer.unchanged else row[name] for name in ("gain", "sd", "p_value", "alpha")}
    others = scores if answer.unchanged else others
    return GateDecision(
        decision="keep" if answer.unchanged else row["decision"],
        reason="unchanged" if answer.unchanged else row["reason"],
        summary=decision_summary(row, stored=answer.stored, unchanged=answer.unchanged),
        detail=answer.detail,
        line=row["line"],
        incumbent=number_made_by(row) if answer.unchanged else row["incumbent"],
        metric=row["metric"],
        score=mean_score(scores),
        incumbent_score=mean_score(others),
        **measured,
        scores=scores,
        incumbent_scores=others,
        run_ids=list(row.get("run_ids") or ()),
        changed=[] if answer.unchanged else list(row["changed"]),
        stored=answer.stored,
        runs_trained=trained,
        warnings=warnings,
    )
