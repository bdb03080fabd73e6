"""Every key of a report and its type: the source of blank documents, and the test of others' documents.

A type stands for a value that may be null. A value stands for its type, and is the default. A list holds
the shape of its items, and a tuple that of each of a fixed number.
"""

from typing import Any, NamedTuple


class Optional(NamedTuple):
    """An object or list that may be null."""

    shape: Any


class Misshapen(Exception):
    """Says which value is not what a report has there."""


def _each(keys: str, shape: Any) -> dict[str, Any]:
    return dict.fromkeys(keys.split(), shape)


_COSTS = _each("steps examples backward_passes parameters seconds", float)
_SCORES = {"mean": float, "std": float, "n": int, "per_seed": [float]}
_ARM = {
    **_each("name arm_id", str),
    "hooks": [""],
    "reads_files": bool,
    "patched": [""],
    "best_cfg": dict,
    "sweep": [{"cfg": {}, "mean": float, "failures": int, "per_seed": [float]}],
    "edges": [""],
    "sampled_from": int,
    "val_per_seed": [float],
    "run_ids": [""],
    "test_blocks": Optional([float]),
    "cost": _COSTS,
    "update_norm": float,
    **_each("model model_shape engine kernel device engine_reason", str),
    "read_validation": bool,
}
_LOOK = {
    "n_seeds": 0,
    **_each("weight p_direct p", 1.0),
    "cross_check": Optional({"loser": "", "cfg": {}, "p_value": 1.0}),
}
_COMPARISON = {
    "n_pairs": int,
    "per_seed_diffs": [float],
    **_each("delta_mean delta_rel_pct", float),
    "idea_wins": int,
    "failures": _each("baseline idea", int),
    **_each("p_value p_exact", float),
    "ci95": (float, float),
    **_each("mde mde_rel_pct mde80 test_set_error", float),
    "generator_seed": int,
    "worst_seed": Optional({"seed": int, "diff": float}),
    **_each("failure_rate_bound p_adjusted", float),
    "ci_adjusted": (float, float),
    **_each("alpha_adjusted mde80_adjusted", float),
    "comparisons": int,
    "claim": str,
    "margin": float,
    "verdict": str,
    "system_worked": False,
    "seeds_needed": Optional({"effect": float, "seeds": int}),
    "looks": [_LOOK],
    "stop": str,
    "step_size_only": False,
    "replication": int,
    "replicated": False,
    "earlier_tests": 0,
}
_PREDICTION = {
    "name": "",
    "kind": "",
    **_each("low high", float),
    "sign": 0,
    **_each("status baseline_status detail", ""),
    **_each("idea baseline", [float]),
}
DOCUMENT = {
    "idea": str,
    "description": "",
    "practical_verdict": "not judged",
    **_each("verdict summary", ""),
    "findings": [_each("code severity message", "")],
    "worked": False,
    "system_verdict": "failed",
    "system_judged": False,
    "mechanism_ok": 0,
    "metrics": _each("baseline idea comparison cost mechanism", ""),
    "limitations": "",
    "unchecked": [_each("code reason", "")],
    "how_to_run": "",
    "files": [""],
    "failure": Optional(_each("stage kind message detail", "")),
    "bench_report": {
        "bench_version": int,
        **_each("sweep_id comparison_id track track_id model metric metric_direction sampling", str),
        "n_seeds": int,
        **_each("seeds tuning_seeds", [0]),
        "tuned_on": str,
        "yardsticks": _each("constant linear", float),
        "allowed": [""],
        "baseline": {**_ARM, "full": _SCORES},
        "idea": {**_ARM, **_SCORES},
        "comparison": _COMPARISON,
        "cost_ratio": _COSTS,
        "mechanism_signature": {
            "status": "undeclared",
            "confirmed": False,
            "seeds": [0],
            "predictions": [_PREDICTION],
        },
    },
}
_WORDS = {
    float: "a number",
    int: "a whole number",
    str: "text",
    bool: "true or false",
    dict: "an object",
    list: "a list",
}


def conformed(value: Any, shape: Any, path: str = "") -> Any:
    """`value` with defaults for what it lacks. Keys that the shape does not know are kept."""
    if isinstance(shape, Optional):
        return None if value is None else conformed(value, shape.shape, path)
    if isinstance(shape, dict):
        given = _typed(value, dict, path) or {}
        known = {
            key: conformed(given.get(key), item, f"{path}.{key}".lstrip(".")) for key, item in shape.items()
        }
        return {**known, **{key: item for key, item in given.items() if key not in shape}}
    if isinstance(shape, list):
        return [
            conformed(item, shape[0], f"{path}[{i}]")
            for i, item in enumerate(_typed(value, list, path) or [])
        ]
    if isinstance(shape, tuple):
        items = _typed(value, list, path) or [None] * len(shape)
        if len(items) != len(shape):
            raise Misshapen(f"{path} has {len(items)} items, not {len(shape)}")
        return [conformed(item, kind, path) for item, kind in zip(items, shape, strict=True)]
    if isinstance(shape, type):
        return _typed(value, shape, path)
    return shape if value is None else _typed(value, type(shape), path)


def _typed(value: Any, kind: type, path: str) -> Any:
    if value is None or (type(value) is kind and kind is not int):
        return value
    if isinstance(value, int | float) and kind in (int, float, bool):
        if kind is float and not isinstance(value, bool) and abs(value) < 2**63:
            return value
        if kind is not float and abs(value) < 2**63 and kind(value) == value:
            return kind(value)
    raise Misshapen(f"{path} is {str(value)[:40]!r}, not {_WORDS[kind]}")
