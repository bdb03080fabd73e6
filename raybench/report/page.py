"""Renders the report as one HTML file that needs no other file and makes no request."""

import base64
import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
import polars as pl
from markupsafe import Markup, escape

from raybench.analysis.sentences import counted, error_line
from raybench.lake import Lake
from raybench.lake.standings import VERDICTS
from raybench.protocol.outcome import ROLES
from raybench.report import breakdowns, charts, scaling, tables, tuning
from raybench.report.entries import Entry
from raybench.report.escaping import Slugs, one_line
from raybench.report.listings import Listings, highlighted
from raybench.report.scales import number_text
from raybench.report.svg import svg
from raybench.version import __version__

DETAILED = 500
"""Verdicts beyond this many get a row in the leaderboard and no section."""
ALL_ON_ONE_SCROLL = 8
LOST_CONFIGS_SHOWN = 20


def page(lake: Lake, entries: Sequence[Entry], note: str, title: str) -> str:
    """Return the HTML of a leaderboard of these entries, with a section for each of the first `DETAILED`."""
    assets = files("raybench.report") / "templates"
    script = (assets / "report.js").read_text(encoding="utf-8")
    detailed, slugs = entries[:DETAILED], Slugs()
    verdicts = Counter(entry.row["verdict"] for entry in entries)
    template = _environment().get_template("report.html")
    return template.render(
        title=title,
        note=note,
        entries=entries,
        detailed=detailed,
        anchors=[slugs.new(entry.heading) for entry in detailed],
        paged=len(entries) > ALL_ON_ONE_SCROLL,
        verdicts={verdict: verdicts[verdict] for verdict in VERDICTS if verdicts[verdict]},
        ideas={entry.row["idea"] for entry in entries},
        tracks=sorted({entry.row["track"] for entry in entries}),
        updated=max(entry.row["written_at"] for entry in entries),
        gains=charts.gain_scale(entries),
        listings=Listings(lake, (entry.report.arm(role).arm_id for entry in detailed for role in ROLES)),
        provenance=_provenance(lake, {entry.row["sweep_id"] for entry in detailed}),
        style=Markup((assets / "report.css").read_text(encoding="utf-8")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("raybench.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=lambda value, digits=4: tables.NOTHING if value is None else number_text(value, digits),
        ratio=lambda value: tables.NOTHING if value is None else f"{value:,.2f}×",
        share=lambda position: f"{100 * position:.1f}%",
        percent=tables.percent,
        p_value=tables.p_value,
        config=tuning.config_text,
        highlighted=highlighted,
        prose=_prose,
        line=one_line,
        counted=counted,
        error_line=error_line,
        svg=svg,
    )
    environment.globals.update(
        ROLES=ROLES,
        VERDICTS=VERDICTS,
        LOST_CONFIGS_SHOWN=LOST_CONFIGS_SHOWN,
        version=__version__,
        breakdowns=breakdowns,
        charts=charts,
        scaling=scaling,
        tables=tables,
        tuning=tuning,
    )
    return environment


def _prose(text: str) -> Markup:
    """Escape text, and set its flags and whatever stands between backticks as code."""

    def as_code(found: re.Match[str]) -> str:
        return f"<code>{found[1]}</code>" if found[1] else f'<code class="flag">{found[0]}</code>'

    return Markup(re.sub(r"`([^`]+)`|(?<!\S)--[a-z][a-z-]*(?: \d+\b)?", as_code, str(escape(text))))


def _provenance(lake: Lake, sweep_ids: set[str]) -> dict[str, dict[str, Any]]:
    rows = lake.sweeps.filter(pl.col("sweep_id").is_in(sweep_ids)).select(
        "sweep_id", "git_commit", "versions"
    )
    return {
        sweep_id: {"commit": commit, **json.loads(versions or "{}")}
        for sweep_id, commit, versions in rows.collect().iter_rows()
    }
