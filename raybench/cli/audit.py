"""The `raybench audit` command."""

import click

from raybench.cli.options import allow_option, json_option, print_json, reports_argument


@click.command("audit")
@reports_argument
@allow_option
@json_option
def command(reports: tuple[str, ...], allow: tuple[str, ...], as_json: bool) -> None:
    """Recompute reports, and list their findings.

    REPORT is a report of protocol v1, the output of `raybench sweep --json`, a folder of such files, or
    - for standard input. Text around the JSON is ignored.

    \b
    Example:
      raybench audit old-reports/ sweep.json
    """
    from raybench.external.audit import audit_files
    from raybench.external.terminal import audit_lines

    audits = audit_files(reports, allow)
    if as_json:
        print_json([audit.as_json() for audit in audits])
    else:
        click.echo("\n".join(audit_lines(audits)))
