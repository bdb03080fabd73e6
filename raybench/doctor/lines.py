"""The text that `raybench doctor` prints."""

from collections import Counter
from collections.abc import Iterator

from raybench.analysis.fields import Json


def diagnosis_lines(diagnosis: Json) -> Iterator[str]:
    for machine in diagnosis["machines"]:
        yield machine["name"]
        yield from (f"  {label:<10} {text}" for label, text in _facts(machine))
    yield diagnosis["summary"]
    yield from (f"Warning: {warning}" for warning in diagnosis["warnings"])
    yield from (f"Error: {error}" for error in diagnosis["errors"])


def _facts(machine: Json) -> Iterator[tuple[str, str]]:
    yield "processor", f"{machine['cores']} x {machine['processor']}, {_gib(machine['memory'])}"
    for text, count in Counter(map(_gpu, machine["gpus"])).items():
        yield "GPUs", f"{count} x {text}"
    yield ("driver", f"for CUDA {machine['driver_cuda']}") if machine["gpus"] else ("GPUs", "none")
    yield "software", f"Python {machine['python']}, torch {machine['torch']}"
    broken = ", which does not work" if machine["compiler_error"] else ""
    yield "compiler", f"{machine['compiler'] or 'none, so lanes on the CPU are slower'}{broken}"
    yield "slots", str(machine["slots"])


def _gpu(gpu: Json) -> str:
    mode = ", one process at a time" if gpu["exclusive"] else ""
    return f"{gpu['name']}, {_gib(gpu['memory'])}, compute capability {gpu['capability']}{mode}"


def _gib(size: int) -> str:
    return f"{size / (1 << 30):.0f} GiB"


def sweep_lines(sweep: Json) -> Iterator[str]:
    for check in sweep["checks"]:
        if check["passed"]:
            yield f"ok      {check['name']}."
        else:
            yield f"FAILED  {check['name']}. Expected {check['expected']}, and found {check['found']}."
    outcome = f"A whole sweep {'works' if sweep['passed'] else 'does not work'} on {sweep['device']}."
    yield outcome if sweep["device"] == "cuda" else f"{outcome} No GPU was tested."
