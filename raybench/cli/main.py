"""The `raybench` command: finds a subcommand, and turns errors into messages and exit codes."""

from importlib import import_module
from typing import Any

import click

from raybench.errors import RaybenchError
from raybench.version import __version__

COMMANDS = {
    "sweep": "sweep",
    "gate": "gate",
    "incumbent": "incumbent",
    "list": "list_",
    "new": "new",
    "check": "check",
    "replay": "replay",
    "doctor": "doctor",
    "compare": "compare",
    "audit": "audit",
    "import": "import_",
    "query": "query",
    "status": "status",
    "logs": "logs",
    "report": "report",
    "compact": "compact",
}
"""Each command's module in this package, which defines `command` and keeps heavy imports inside it."""


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"raybench.cli.{COMMANDS[cmd_name]}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RaybenchError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(error.exit_code)
        except KeyboardInterrupt as interrupt:
            click.echo("\n".join(["Interrupted.", *getattr(interrupt, "__notes__", [])]), err=True)
            ctx.exit(130)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="raybench")
def main() -> None:
    """Does this training idea beat a properly tuned baseline, and for the reason claimed?"""
