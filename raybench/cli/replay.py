import click

from raybench.cli.options import json_option, lake_option, print_json


@click.command("replay")
@click.argument("run_id")
@lake_option
@click.option("--pdb", is_flag=True, help="Stop in the idea's first line, and at an exception.")
@click.option("--edited", is_flag=True, help="Use the source files as they are now, not the lake's copy.")
@json_option
def command(run_id: str, lake: str | None, pdb: bool, edited: bool, as_json: bool) -> None:
    """Train one of a lake's runs again, in this process.

    It runs from the source that the lake kept, so that a debugger works, and its scores are compared with
    the stored ones. The start of RUN_ID is enough. Nothing is written.

    \b
    Examples:
      raybench replay 3f9a1c --pdb
      raybench query "select run_id, arm, seed from runs where status = 'diverged'"
    """
    from raybench.authoring.lines import replay_lines
    from raybench.authoring.replaying import replay
    from raybench.report import terminal

    replayed = replay(run_id, lake=lake, edited=edited, pdb=pdb)
    print_json(replayed) if as_json else terminal.show(replay_lines(replayed))
