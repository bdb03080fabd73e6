"""The `raybench new` command."""

import shlex

import click

from raybench.cli.options import json_option, print_json

NEXT_STEPS = {
    "idea": ("check {}", "sweep {}"),
    "track": ("check {}", "sweep clip --track {}"),
    "trainer": ("check {}", "sweep {}"),
    "study": ("sweep {} --dry-run", "sweep {}"),
}


@click.command("new")
@click.argument("kind", type=click.Choice(list(NEXT_STEPS)))
@click.argument("path", required=False)
@json_option
def command(kind: str, path: str | None, as_json: bool) -> None:
    """Start an idea, a track, a trainer or a study.

    The file runs as it is written, and no file is ever overwritten.

    \b
    Examples:
      raybench new idea ideas/grad_noise.py
      raybench new track
    """
    from raybench.authoring.starting import new
    from raybench.report.escaping import one_line

    file = str(new(kind, path))
    if as_json:
        print_json(file)
        return
    click.echo(f"Wrote {one_line(file)}. Next:")
    for step in NEXT_STEPS[kind]:
        click.echo(f"  raybench {one_line(step.format(shlex.quote(file)))}")
