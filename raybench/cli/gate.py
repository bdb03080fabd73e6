"""The `raybench gate` command."""

from typing import Any

import click

from raybench.cli.options import (
    given_flags,
    json_option,
    lake_option,
    placement_options,
    print_json,
    script_options,
)
from raybench.cli.unexpected import as_error
from raybench.errors import InputError


@click.command("gate")
@click.argument("candidate", default=".")
@script_options
@click.option("--note", metavar="TEXT", help="What the edit is, for the line's history.")
@click.option(
    "--alpha", metavar="P", type=float, help="The most chance of keeping a useless edit. [default: 0.05]"
)
@click.option("--line", metavar="NAME", help="Which of the lake's lines of incumbents. [default: main]")
@click.option("--start", metavar="ARM", help="The first incumbent of a new line. [default: HEAD]")
@click.option("--timed", is_flag=True, help="Train the incumbent afresh, in turn with the candidate.")
@lake_option
@placement_options
@click.option("--max-runs", hidden=True)
@click.option("--max-hours", hidden=True)
@click.option("--verbose", is_flag=True, help="Show the log as it is written.")
@json_option
def command(candidate: str, as_json: bool, **flags: Any) -> None:
    """Keep or discard one edit of a script, in an idea loop.

    CANDIDATE is `.`, the files as they are now, or any other arm of a script. It meets the
    incumbent: the last one kept in this lake, or else HEAD as it was at the first call.

    \b
    Exit codes:
      0  Keep it. It is now the incumbent.
      3  Discard it.
      1  It crashed or timed out.
      2  It was not judged, through no fault of its own. Stop the loop.

    \b
    Example:
      raybench gate --script "python train.py" --metric val_loss --lower-is-better && git commit -am Keep
    """
    from raybench.api.gating import open_gate
    from raybench.report.escaping import one_line

    try:
        decision = open_gate(candidate, given_flags(flags), keep_warm=False)
    except Exception as raised:
        # A loop takes exit code 1 for the candidate's crash, and would throw away one edit after another.
        error = as_error(raised)
        raise InputError(error.cause, error.fix, *error.fault) from raised
    if as_json:
        print_json(decision.as_json())
    else:
        click.echo("\n".join(map(one_line, [str(decision), *decision.detail.splitlines()])))
    raise SystemExit(decision.exit_code)
