"""The part of a document that gives one answer over all the tracks on which its idea was judged."""

from raybench.analysis.fields import Float, Int, Interval, JsonModel, Str


class TrackGain(JsonModel):
    """One track's verdict, and its gain in percent on the seeds that all the tracks have."""

    track: Str = ""
    verdict: Str = ""
    gain_pct: Float | None = None
    ci95: Interval = [None, None]
    left_out: Str | None = None
    """Why it is not in the mean."""


class OverTracksReport(JsonModel):
    """The idea's mean gain over several tracks, in percent of each baseline's score. Positive is better."""

    verdict: Str = ""
    covers: Str = ""
    summary: Str = ""
    gain_pct: Float | None = None
    ci95: Interval = [None, None]
    """The interval for these tracks."""
    ci95_like_tasks: Interval = [None, None]
    """The interval for tasks like them."""
    n_seeds: Int | None = None
    tracks: list[TrackGain] = []
