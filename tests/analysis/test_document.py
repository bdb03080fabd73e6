import json
import math
import subprocess
import sys

import numpy as np
import pytest
from golden import pins
from pydantic import ValidationError
from schemas import conforming

import raybench as rb
from raybench.analysis.document import ComparisonReport, Costs, Document
from raybench.analysis.fields import first_problem

ADDED_KEYS = (
    "flops",
    "trained_examples",
    "trainable_parameters",
    "reads_other_rows",
    "data_sources",
    "hides_schedule",
    "script",
    *("unpaired", "n_baseline", "cut_short", "bank_ideas", "tuned_at", "timed", "budget"),
    "speedup",
    "ladder",
    "over_tracks",
    "ablation",
    "further_metrics",
    "tags",
)


def without(value, keys):
    if isinstance(value, dict):
        return {key: without(item, keys) for key, item in value.items() if key not in keys}
    return [without(item, keys) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("sweep", pins.SWEEPS)
def test_a_document_of_0_1_0_is_written_back_as_it_was_read(sweep):
    for old in pins.golden("documents")[sweep]:
        new = Document(**old).as_json()
        for look in new["bench_report"]["comparison"]["looks"]:
            look["cross_check"] = without(look["cross_check"], {"kind"})
        assert json.dumps(
            without(new, {"error", "tuning_luck", "withdrawn", *ADDED_KEYS, *pins.VARYING})
        ) == json.dumps(old)


def test_documents_of_0_1_0_fit_the_schema_once_they_are_read():
    old = [document for sweep in pins.golden("documents").values() for document in sweep]
    old += map(json.loads, rb.Lake(pins.HERE.parent / "lake" / "format_1").verdicts.collect()["document"])
    read = conforming([Document(**document).as_json() for document in old])
    assert {"helps", "not judged"} <= {document["practical_verdict"] for document in read}


def test_numbers_keep_their_type_and_only_finite_ones_are_kept():
    costs = Costs(steps=np.int64(3), examples=3.0, backward_passes=-0.0, parameters=math.inf, seconds=np.nan)
    assert json.dumps(list(costs.as_json().values())[:5]) == "[3, 3.0, 0.0, null, null]"


def test_null_takes_the_default_and_unknown_keys_are_kept_last():
    comparison = ComparisonReport(later=None, ci95=None, replicated=None, failures=None, n_pairs=8.0)
    assert json.dumps(comparison.as_json()) == json.dumps(
        {**ComparisonReport().as_json(), "n_pairs": 8, "later": None}
    )


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"p_value": "0.5"}, "p_value is '0.5', not a number"),
        ({"p_value": True}, "p_value is 'True', not a number"),
        ({"n_pairs": 8.5}, "n_pairs is '8.5', not a whole number"),
        ({"replicated": 2}, "replicated is '2', not true or false"),
        ({"claim": 1}, "claim is '1', not text"),
        ({"ci95": [1]}, "ci95 is '[1]', not the two ends of an interval"),
        ({"looks": "x"}, "looks is 'x', not a list"),
        ({"looks": [{"cross_check": []}]}, "looks[0].cross_check is '[]', not an object"),
    ],
)
def test_a_value_of_the_wrong_type_is_named(given, problem):
    with pytest.raises(ValidationError) as raised:
        ComparisonReport(**given)
    assert first_problem(raised.value) == problem


def test_help_and_number_formatting_do_not_wait_for_pydantic():
    code = (
        "import sys, raybench.analysis.sentences; from raybench.cli.main import main; "
        "main(['--help'], standalone_mode=False); sys.exit('pydantic' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
