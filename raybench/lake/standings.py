"""Which of a lake's many verdicts stand, and how far each can be trusted."""

import polars as pl

from raybench.protocol.outcome import WINS

CONTEST = ("track", "idea", "baseline", "protocol", "imported")
"""Verdicts that agree on these answer one question, perhaps about different versions of the idea."""
VERDICTS = (*WINS, "inconclusive", "no effect", "harms", "not judged")

_FIXED = pl.col("sampling").eq_missing("fixed")
REPLICATED = pl.col("replicated") & ~_FIXED
"""Version 0.1.0 stored `replicated` on fixed test sets too, where the lake's budget does not cover it."""
_TEST = ("comparison_id", *CONTEST, "baseline_config", "idea_config", "n_seeds", "replication")


def with_standing(verdicts: pl.LazyFrame) -> pl.LazyFrame:
    """Add the gains, `comparisons_covered` and `needs_replicate`."""
    judged = pl.col("verdict") != "not judged"
    # Running a sweep again repeats its verdicts from the cache, which tests nothing new.
    covered = verdicts.filter(judged).select(_TEST).unique().select(pl.len()).collect().item()
    sign = pl.when("lower_is_better").then(-1).otherwise(1)
    scale = pl.when(pl.col("baseline_mean") != 0).then(sign * 100 / pl.col("baseline_mean").abs())
    ends = {end: pl.col(end) * scale for end in ("ci_low", "ci_high")}
    beyond_its_budget = (
        (pl.col("comparisons").fill_null(1) < covered)
        | pl.col("findings").list.contains("retested").fill_null(False)
        | pl.col("protocol").eq_missing("v1")
        | pl.col("imported").fill_null(False)
    )
    return verdicts.with_columns(
        replicated=REPLICATED,
        gain_pct=(pl.col("delta_mean") * scale).replace(-0.0, 0.0),
        gain_low_pct=pl.when("lower_is_better").then(ends["ci_high"]).otherwise(ends["ci_low"]),
        gain_high_pct=pl.when("lower_is_better").then(ends["ci_low"]).otherwise(ends["ci_high"]),
        needs_replicate=pl.col("verdict").is_in(WINS) & ~REPLICATED.fill_null(False) & beyond_its_budget,
        comparisons_covered=pl.lit(covered, pl.Int64),
    )


def standing_verdicts(verdicts: pl.LazyFrame) -> pl.LazyFrame:
    """For each contest, the verdict on the version of the code that was judged last.

    Among that version's verdicts the latest replication counts, won or lost, since the others are on
    seeds that had been seen; without one, the latest. A failure stands while it is the last word on its
    idea and track, and displaces the verdicts on other versions of the idea.
    """
    key, when, subject = (
        ["sweep_id", "track", "idea"],
        ("written_at", "sweep_id"),
        ("track", "idea", "imported"),
    )
    failed = pl.col("verdict") == "not judged"
    rows = verdicts.select(*CONTEST, *when, "comparison_id", "idea_id", "replication", "verdict").sort(when)
    failures = rows.unique(subject, keep="last").filter(failed)
    judged = (
        rows.filter(~failed)
        .filter(pl.col("comparison_id").eq_missing(pl.col("comparison_id").last().over(CONTEST)))
        .sort(pl.col("replication").fill_null(0), *when)
        .unique(CONTEST, keep="last")
        .join(failures.select(*subject, failing=pl.col("idea_id").fill_null("")), on=subject, how="left")
        .filter(pl.col("failing").is_null() | (pl.col("failing") == pl.col("idea_id")))
    )
    chosen = pl.concat([judged.select(key), failures.select(key)])
    return with_standing(verdicts).join(chosen, on=key, how="semi", nulls_equal=True)


def best_first(standings: pl.LazyFrame) -> pl.LazyFrame:
    """Sort by verdict, and then by the lower end of the gain's interval.

    A comparison stops when its gain looks large, so the gains of noisy winners are inflated and would rank
    them too high. The lower end is not inflated.
    """
    rank = pl.col("verdict").replace_strict(VERDICTS, range(len(VERDICTS)), default=len(VERDICTS))
    gains = -pl.col("gain_low_pct"), -pl.col("gain_pct")
    return standings.sort(rank, "blocked", *gains, *CONTEST, nulls_last=True)


def coverage_note(standings: pl.DataFrame) -> str:
    """What a reader must know before believing the top of a leaderboard."""
    if standings.is_empty():
        return "There are no verdicts yet."
    covered, unproven = standings["comparisons_covered"][0], standings.filter("needs_replicate")
    fixed = unproven.filter(_FIXED).height if "sampling" in unproven.columns else 0
    open_wins = unproven.height - fixed
    note = f"The leaderboard covers {covered:,} comparison{'' if covered == 1 else 's'} in all."
    if open_wins:
        note += (
            " The 5% error budget holds within one sweep, not across them, so "
            f"{open_wins:,} {'win needs' if open_wins == 1 else 'wins need'} `raybench sweep --replicate`."
        )
    if fixed:
        note += (
            f" {fixed:,} {'win is' if fixed == 1 else 'wins are'} on a fixed test set, whose luck every "
            "comparison shares, so only new test data can show more."
        )
    return note
