"""The `raybench check` command."""

from typing import Any

import click

from raybench.cli.options import (
    given_flags,
    json_option,
    keep_going_option,
    print_json,
    script_options,
    table_options,
)


@click.command("check")
@click.argument("ideas", metavar="IDEA...", nargs=-1)
@click.option("--track", metavar="TRACK", multiple=True, help="A track's name or file; repeatable.")
@table_options
@script_options
@click.option("--baseline", metavar="IDEA", help="Build both arms on this idea.")
@click.option("--against", metavar="IDEA", help="Compare with this idea instead of the track's baseline.")
@click.option("--grid", metavar="KNOB=V1,V2", multiple=True, help="Try these values of a knob; repeatable.")
@click.option("--timeout", metavar="SECONDS", type=float, help="The longest that one run may take.")
@click.option("--pdb", is_flag=True, help="First make one run in this process, under the debugger.")
@keep_going_option
@json_option
def command(ideas: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Try an idea, a trainer, a script or a track for a few seconds.

    It is loaded, its self-check is run, and it takes a few steps, which show whether it is deterministic,
    active and fit for lanes. There is no Ray and no lake. Exits 1 if a sweep could not judge it.

    \b
    Examples:
      raybench check mine.py
      raybench check ideas/ --track vision --json
      raybench check --data houses.csv --target price
    """
    from raybench.authoring.checking import check
    from raybench.authoring.lines import check_lines
    from raybench.report import terminal

    reports = check(*ideas, **given_flags(flags))
    print_json(reports) if as_json else terminal.show(*map(check_lines, reports))
    statuses = {report["status"] for report in reports}
    raise SystemExit(0 if statuses == {"ok"} else 2 if statuses <= {"input", "unfit"} else 1)
