"""An evaluator for OpenEvolve and its like, in which only a program that passes the gate can be the best.

Set GATE for your script. Then, in the project's checkout:

    openevolve-run train.py path/to/openevolve_evaluator.py --config config.yaml

Each program stands in for the script. In the config, set `evaluator.timeout` above the time of ten runs, and
`evaluator.cascade_evaluation` to false. raybench is called as a command, because OpenEvolve forks its
workers, which is not safe in a process that has used polars.
"""

import json
import subprocess

GATE = ["--script", "python train.py", "--metric", "val loss", "--lower-is-better", "--timeout", "600"]
LINE = ["--line", "openevolve"]


def evaluate(program_path: str) -> dict[str, float | str]:
    """Return a `combined_score` that is 1 for the start, highest for the incumbent, and 0 for a failure.

    It rises with the gain over the start. A discarded program stays below the incumbent that it met, even if
    it scored better, so it can still be a parent but luck cannot make it the best.
    """
    answer = _raybench("gate", program_path, *GATE, "--alpha", "0.25")
    feedback = {"gate": f"{answer['decision']}: {answer['summary']}\n{answer['detail']}".strip()}
    if answer["reason"] not in ("better", "unchanged", "not better"):
        return {"combined_score": 0.0, **feedback}
    start, *kept = _raybench("incumbent")["incumbents"][: answer["incumbent"] + 1]
    lead = answer["gain"] or 0.0
    if answer["decision"] == "discard":
        lead = min(lead, 0.0) - (answer["sd"] or 0.0) / 10
    share = (sum(entry["gain"] for entry in kept) + lead) / abs(start["score"] or 1.0)
    return {"combined_score": 1 + share / (1 + abs(share)), **feedback}


def _raybench(*words: str) -> dict:
    done = subprocess.run(["raybench", *words, *LINE, "--json"], capture_output=True, text=True)
    if not done.stdout:  # The set-up is at fault, and not the program.
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)
