"""Every id that a lake stores, each hashed from an explicit list of fields.

Equal ids share a row, so an id must cover all that decides its result and nothing else. Changing a formula
here makes old lakes retrain, and `tests/golden` fails when that happens.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raybench.plugins.space import Axis
    from raybench.protocol.comparison import Platform
    from raybench.protocol.design import Design
    from raybench.protocol.plan import Plan
    from raybench.scripts.description import ScriptTask

SEMANTICS_VERSION = 5
"""This is part of every run's id. Raise it when a change makes the same run give another result."""
CHECKS_VERSION = "0.2.0"
"""This is part of every check's id. Change it when a stored check could no longer be trusted."""
REPLICATION_VERSION = 2
"""This is part of every replication's id. Raise it when a replication is tuned or tested in another way, so
that the new test takes new seeds and a new share of the budget instead of a second try at the old ones."""


def digest(*parts: Any) -> str:
    """Return a 96-bit hash of JSON-like values."""
    return _text_digest(json.dumps(parts, sort_keys=True))


def _text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def plugin_id(source_hash: str, file_hashes: Mapping[str, str]) -> str:
    """Identify one version of a track or an idea by its source and its data files."""
    return digest(source_hash, file_hashes)


def trainers_task_hash(
    track: str | None, metric: str, lower_is_better: bool, sampling: str | None, threads: int | None
) -> str:
    """Identify the task that trainers declare. It takes the place of a track's source hash."""
    return digest("trainers", track, metric, lower_is_better, sampling, *([threads] if threads else []))


def script_task_hash(task: "ScriptTask", lower_is_better: bool, packages: Sequence[str]) -> str:
    """Identify what the arms of a script share. Its place and its untracked files do not count."""
    scoring = (task.metric, task.test_metric, task.metric_regex, task.metric_file, lower_is_better)
    resources = (task.threads, task.gpus)
    return digest("script", task.folder, task.words, task.env, scoring, task.kept_seeds, resources, packages)


def script_arm_hash(file_hashes: Mapping[str, str], settings: Mapping[str, str]) -> str:
    """Identify one version of a script by its content, and never by the name of its branch."""
    return digest("script arm", file_hashes, settings)


def arm_id(part_ids: Sequence[str]) -> str:
    """Identify a stack of ideas, outermost first."""
    return digest(part_ids)


def arm_checks_id(arm: str, checks_hashes: Sequence[str]) -> str:
    """Identify an arm together with its probes and self-checks, which do not affect training."""
    return digest(arm, checks_hashes)


def comparison_id(track: str, baseline: str, idea: str) -> str:
    """Identify a comparison by the ids of its track and arms."""
    return digest(track, baseline, idea)


def run_ids(
    *,
    track: str,
    arm_name: str,
    arm: str,
    config: str,
    phase: str,
    split: str,
    kernel: str,
    platform: "Platform",
    seeds: Iterable[int],
) -> list[str]:
    """Identify the runs of one config, given as canonical JSON, on each of `seeds`."""
    shared = digest(track, arm_name, arm, config, (phase, split), kernel, _platform(platform))
    return [_text_digest(f"{shared}/{seed}") for seed in seeds]


def check_id(
    *,
    track: str,
    arm_checks: str,
    configs: Sequence[Mapping[str, Any]],
    engine: str,
    platform: "Platform",
) -> str:
    """Identify the check of an arm. A C compiler counts because it decides which kernels can qualify."""
    machine = _platform(platform), platform.has_compiler, CHECKS_VERSION
    return digest(track, arm_checks, configs, engine, machine)


def measurement_id(run: str, idea_checks: str, prediction: str, idea_config: str) -> str:
    """Identify one probe's reading of one run. `idea_config` is canonical JSON."""
    return digest(run, idea_checks, prediction, idea_config)


def replication_id(track: str, baseline: str, idea: str, plan: "Plan", design: "Design") -> str:
    """Identify a replication by all that decides its frozen configs and its test.

    A new id spends a new share of the lake's error budget. So the fields are listed one by one, and an option
    that is added later may be hashed only when it is set.
    """
    searched = {
        "baseline": _space(plan.baseline),
        "idea": _space(plan.idea),
        "inherited": plan.inherited,
        "lower_is_better": plan.lower_is_better,
        "fixed_test_set": plan.fixed_test_set,
        "descends": plan.descends,
        "may_decay": plan.may_decay,
        **({"climbs": True} if plan.parts and not design.races_seeds else {}),
    }
    tested = {
        "protocol": design.protocol,
        "seeds": design.seeds,
        "tune_seeds": design.tune_seeds,
        "budget": design.budget,
        "wins_only": False,  # Stopping early decides neither the configs nor the test.
        "margin": design.margin and {"size": design.margin.size, "relative": design.margin.relative},
        "claim": design.claim,
        "replicate": design.replicate,
        "procedure": REPLICATION_VERSION,
        **({"tune_at": design.tune_at} if design.tune_at else {}),
        **({"timed": True} if design.timed else {}),
    }
    return digest(track, baseline, idea, searched, tested)


def _platform(platform: "Platform") -> tuple[str | int, ...]:
    return platform.device, platform.torch_minor, platform.semantics, *filter(None, [platform.model])


def _space(space: Mapping[str, "Axis"]) -> dict[str, Any]:
    return {
        knob: {"scale": axis.scale, "values": axis.values, "low": axis.low, "high": axis.high}
        for knob, axis in space.items()
    }
