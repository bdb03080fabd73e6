"""The `raybench sweep` command."""

import json
from typing import Any

import click

from raybench.cli.options import (
    allow_option,
    given_flags,
    json_option,
    keep_going_option,
    lake_option,
    placement_options,
    print_json,
    script_options,
    table_options,
)


@click.command()
@click.argument("ideas", metavar="IDEA...", nargs=-1)
@click.option(
    "--track",
    metavar="TRACK",
    multiple=True,
    help="A track's name or file; repeatable. [default: each idea's own]",
)
@table_options
@script_options
@click.option("--baseline", metavar="IDEA", help="Build both arms on this idea.")
@click.option("--against", metavar="IDEA", help="Compare with this idea instead of the track's baseline.")
@click.option(
    "--grid",
    metavar="KNOB=V1,V2",
    multiple=True,
    help="Replace a knob's grid; repeatable. Put `baseline.` or `idea.` in front for one arm only.",
)
@click.option(
    "--budget", metavar="N", type=int, help="The most configs for each arm. A larger grid is sampled."
)
@click.option(
    "--tune-seeds",
    metavar="N",
    type=int,
    help="Seeds for each config while tuning. [default: 4; lean: up to 2]",
)
@click.option(
    "--tune-at",
    metavar="KNOB=VALUE",
    multiple=True,
    help="Tune on shorter runs, as in steps=500; repeatable.",
)
@click.option(
    "--seeds", metavar="N", type=int, help="One look at N seeds. [default: looks at 8 to 64; lean: 1 to 8]"
)
@click.option("--wins-only", is_flag=True, help="Stop an idea as soon as it looks worse than the baseline.")
@click.option("--margin", metavar="1%|X", help="The largest change that does not matter; allows `no effect`.")
@click.option(
    "--claim", type=click.Choice(["better", "no-worse"]), help="no-worse: within --margin, or better."
)
@click.option(
    "--replicate", is_flag=True, help="Tune and confirm on seeds that nothing in this lake has used."
)
@click.option("--ablate", is_flag=True, help="Leave out each part of a stack, to find what it contributes.")
@click.option(
    "--speedup", is_flag=True, help="Find how long the tuned baseline must train to match the idea."
)
@click.option("--length", metavar="KNOB[=N]", help="The knob that sets a script's length, for --speedup.")
@click.option("--across", metavar="KNOB=V1,V2,V3", help="Compare at each value, and give the gain's trend.")
@click.option(
    "--protocol",
    type=click.Choice(["default", "exact", "lean", "v1"]),
    help="lean takes a handful of runs, and is a script's default. exact is default. v1 flatters ideas.",
)
@click.option("--timed", is_flag=True, help="Train new baseline runs in turn with the idea's.")
@click.option("--max-runs", metavar="N", type=int, help="Start at most N runs, counting every resume.")
@click.option("--max-hours", metavar="H", type=float, help="Train for at most H device hours, likewise.")
@allow_option
@click.option(
    "--fail-unless",
    type=click.Choice(["helps", "no-worse", "replicated"]),
    help="Exit 3 unless every verdict is this, with no blocking finding.",
)
@click.option(
    "--tag", metavar="NAME=VALUE", multiple=True, help="Label the verdicts, for queries; repeatable."
)
@keep_going_option
@lake_option
@click.option(
    "--keep-weights", is_flag=True, help="Save each confirmed model as weights/RUN_ID.pt in the lake."
)
@click.option("--keep-trained", is_flag=True, help="The same, without the frozen weights.")
@click.option(
    "--ranks", metavar="N", type=int, help="Processes that share a track's run. Default: one a GPU."
)
@click.option(
    "--engine",
    type=click.Choice(["auto", "reference", "lanes"]),
    help="reference: never train runs as lanes. lanes: try them even for a few runs.",
)
@placement_options
@click.option(
    "--checkpoint-every",
    metavar="SECONDS",
    type=float,
    help="How often a run is saved; 0 for never. [default: 120]",
)
@click.option(
    "--log-to",
    type=click.Choice(["tensorboard", "mlflow", "wandb"]),
    multiple=True,
    help="Log every run's curves there; repeatable.",
)
@click.option("--dry-run", is_flag=True, help="Show the arms, the grids and the runs to train, and stop.")
@click.option("--quiet", is_flag=True, help="Show no progress.")
@click.option(
    "--verbose", is_flag=True, help="Show the sweep's log as it is written, in place of its progress."
)
@json_option
@click.option("--brief", is_flag=True, help="Print JSON with one line of under 1 kB for each verdict.")
def command(ideas: tuple[str, ...], as_json: bool, brief: bool, **flags: Any) -> None:
    """Judge ideas against a tuned baseline.

    IDEA is a built-in's name, a .py file, file.py:Class, a folder, a study file, or a stack such as a+b.
    With --script it is a git revision, `.`, a patch, a folder, a stand-in for the script, or KNOB=VALUE.

    \b
    Examples:
      raybench sweep clip weight_ema
      raybench sweep ideas/ --track tabular --track vision --cluster
      raybench sweep dropout --data houses.csv --target price --group street
      raybench sweep trainers.py:boosting --against trainers.py:forest
      raybench sweep my-branch --script "python train.py" --metric val_loss --lower-is-better
      raybench sweep study.toml --seeds 16
      raybench sweep mine.py --replicate --fail-unless replicated
    """
    from raybench.api.launch import launch
    from raybench.api.result import DryRun
    from raybench.report import terminal

    result = launch(ideas, given_flags(flags), keep_ray=False)
    if isinstance(result, DryRun):
        print_json(result.document) if as_json or brief else terminal.show(terminal.dry_run(result.document))
        return
    if brief:
        click.echo("[\n" + ",\n".join(map(json.dumps, result.brief)) + "\n]")
    elif as_json:
        print_json(result.documents)
        terminal.show(terminal.failures(result.typed_documents), stderr=True)
    else:
        terminal.show(
            terminal.verdicts(result.typed_documents), terminal.footer(result.status, result.lake.location)
        )
    raise SystemExit(result.exit_code)
