"""The `raybench doctor` command."""

from collections.abc import Iterable
from typing import Any

import click

from raybench.cli.options import given_flags, json_option, print_json
from raybench.errors import InputError


@click.command("doctor")
@click.option("--cluster", is_flag=True, help="Ask the nodes of a running Ray cluster.")
@click.option(
    "--address", metavar="HOST:PORT|URL", help="The cluster. [default: RAY_ADDRESS, or this machine's]"
)
@click.option("--workers", metavar="N", type=int, help="As for a sweep.")
@click.option("--gpus-per-trial", metavar="X", type=float, help="As for a sweep.")
@click.option("--cpus-per-trial", metavar="N", type=int, help="As for a sweep.")
@click.option("--scripts", is_flag=True, help="Answer for scripts, which need not use this torch.")
@click.option("--sweep", is_flag=True, help="Also run a small sweep whose verdicts are known, and check it.")
@json_option
def command(scripts: bool, sweep: bool, as_json: bool, **flags: Any) -> None:
    """Say what a sweep would train on, and why.

    Exits 1 if a sweep would be refused, or if the one that --sweep runs goes wrong. That sweep needs no
    network, and leaves no lake. With --gpus-per-trial 1 it can pass only on a GPU.

    \b
    Examples:
      raybench doctor
      raybench doctor --cluster --json
      raybench doctor --sweep --gpus-per-trial 1
    """
    from raybench.doctor.diagnosis import diagnose
    from raybench.doctor.lines import diagnosis_lines, sweep_lines
    from raybench.execution.ray.addresses import is_jobs_api
    from raybench.execution.ray.executor import Settings
    from raybench.report.escaping import one_line

    def show(lines: Iterable[str]) -> None:
        for line in () if as_json else lines:
            click.echo(one_line(line))

    settings = Settings(**flags, scripts=scripts)
    if sweep and scripts:
        raise InputError("--sweep trains a track, and no script.", "Leave out --scripts.")
    if sweep and is_jobs_api(settings.cluster_address):
        raise InputError(
            "--sweep reads its lake, which the Jobs API would leave on the head.",
            "Run `raybench doctor --sweep --cluster` on the head.",
        )
    document: dict[str, Any] = diagnose(settings) | {"sweep": None}
    show(diagnosis_lines(document))
    if sweep and document["device"]:
        from raybench.doctor.known_sweep import known_sweep

        document["sweep"] = known_sweep(document, given_flags(flags))
        show(sweep_lines(document["sweep"]))
    if as_json:
        print_json(document)
    failed = document["errors"] or (sweep and not (document["sweep"] or {}).get("passed"))
    raise SystemExit(1 if failed else 0)
