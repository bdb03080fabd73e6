"""A line of incumbents, and the gate's decisions along it, as the lake holds them."""

import json
from typing import Any

import polars as pl

from raybench.errors import InputError, suggest
from raybench.ids import digest
from raybench.lake.agreement import agree
from raybench.lake.lake import Lake
from raybench.protocol.gate import Experience, Ruling

Row = dict[str, Any]

DEFAULT_LINE = "main"
SUCCESSIONS = "successions"
"""The folder in which gates agree on each next incumbent."""
CROWNING = ("start", "keep")
DRAWN = ("not better", "diverged")
"""The reasons that rest on a candidate's scores. Asking again must not draw new ones."""


class GateLine:
    """One line as it was when it was read. Incumbent 0 is its start, and each keep adds one."""

    def __init__(self, lake: Lake, name: str) -> None:
        self.lake, self.name = lake, name
        # A discard may be written after the keep that ended its incumbent's reign.
        order = pl.col("incumbent"), pl.col("decision") == "keep", pl.col("written_at")
        rows = lake.decisions.filter(pl.col("line") == name).sort(order).drop("diff")
        self.rows: list[Row] = rows.collect().to_dicts()
        self.incumbents = [row for row in self.rows if row["decision"] in CROWNING]
        """The row that made each incumbent."""

    @classmethod
    def settled(cls, lake: Lake, name: str) -> "GateLine":
        """Read a line, after completing any keep that a killed gate left half written."""
        while (line := cls(lake, name)).crown(None):
            pass
        return line

    @classmethod
    def existing(cls, lake: Lake, name: str | None) -> "GateLine":
        """Read the named line, or else the lake's only one."""
        lake.check_exists()
        names = lake.decisions.select("line").unique().collect()["line"].to_list()
        if not names:
            raise InputError(f"The gate has not been used on {lake.location}.", "Call `raybench gate` first.")
        name = name or (names[0] if len(names) == 1 else DEFAULT_LINE)
        if name not in names:
            raise InputError(
                f"The lake has no line {name!r}.", f"Name one with --line. {suggest(name, names)}"
            )
        return cls(lake, name)

    @property
    def number(self) -> int | None:
        """The number of the present incumbent, or None if the line has not started."""
        return number_made_by(self.incumbents[-1]) if self.incumbents else None

    def experience(self, setting_id: str, lower_is_better: bool) -> Experience:
        """Return what the rule has learnt. Scores from another command or machine teach it nothing."""
        experience = Experience(lower_is_better)
        for row in self.rows:
            scores = row["scores"] if row["setting_id"] == setting_id else None
            if scores and row["decision"] in ("keep", "discard"):
                reason: Any = "better" if row["decision"] == "keep" else "not better"
                experience.add(Ruling(reason, scores, row["incumbent_scores"], row["timed"], row["gain"]))
            elif row["decision"] in CROWNING:
                experience.replace_incumbent(scores or ())
        return experience

    def stored(self, setting_id: str, arm_id: str) -> Row | None:
        """Return the answer that this candidate has had against the present incumbent, if any."""
        asked = self.number, setting_id, arm_id
        same = (row for row in self.rows if (row["incumbent"], row["setting_id"], row["arm_id"]) == asked)
        return next((row for row in same if row["reason"] in DRAWN), None)

    def add(self, row: Row) -> None:
        self.lake.append("decisions", [row], row["sweep_id"])

    def crown(self, row: Row | None) -> Row | None:
        """Propose the next incumbent. Store and return the row that won, which may be another gate's."""
        successor = 0 if self.number is None else self.number + 1
        topic = f"{SUCCESSIONS}/{digest(self.name)}/{successor}"
        agreed = agree(self.lake, topic, json.dumps(row).encode() if row else None)
        if agreed is None:
            return None
        self.add(winner := json.loads(agreed))
        return winner


def number_made_by(row: Row) -> int:
    """Return the number of the incumbent that a start or a keep made."""
    return row["incumbent"] + 1
