"""Remembers refuted predictions, so that deleting or rewriting one does not erase its result."""

from collections import defaultdict
from collections.abc import Collection

import polars as pl

from raybench.analysis.document import BenchReport, Document, PredictionReport, WithdrawnPrediction
from raybench.analysis.signature import conclude
from raybench.lake import Lake


class Refutations:
    """The earlier verdicts on some ideas in which a prediction was refuted."""

    def __init__(self, lake: Lake, ideas: Collection[str]) -> None:
        refuted = lake.scan("verdicts").filter(pl.col("idea").is_in(list(ideas)), signature="refuted")
        self._reports: defaultdict[tuple[str | None, ...], list[BenchReport]] = defaultdict(list)
        for text in (
            refuted.filter(imported=False).sort("written_at").select("document").collect().to_series()
        ):
            report = Document.model_validate_json(text).bench_report
            self._reports[report.track, report.idea.name].append(report)

    def add_to(self, report: BenchReport) -> None:
        """List the refuted predictions that the idea no longer makes, and settle its signature's status."""
        signature = report.mechanism_signature
        current = {prediction.name: prediction for prediction in signature.predictions}
        withdrawn: dict[str, WithdrawnPrediction] = {}
        for earlier in self._reports.get((report.track, report.idea.name), ()):
            same_code = earlier.comparison_id == report.comparison_id
            same_runs = same_code and earlier.idea.run_ids[:1] == report.idea.run_ids[:1]
            for old in earlier.mechanism_signature.predictions:
                new = current.get(old.name)
                if old.status != "refuted" or (new and not _was_rewritten(old, new, same_runs)):
                    continue
                if new and same_runs:
                    new.flaw = new.flaw or "rewritten"
                if same_code or old.name not in withdrawn:
                    withdrawn[old.name] = WithdrawnPrediction(
                        name=old.name,
                        kind=old.kind,
                        detail=old.detail,
                        sweep_id=earlier.sweep_id,
                        stands=same_code and new is None,
                    )
        signature.withdrawn = list(withdrawn.values())
        conclude(signature)


def _was_rewritten(old: PredictionReport, new: PredictionReport, same_runs: bool) -> bool:
    """On the same runs, only another probe or other limits can give another status."""
    limits = [
        (prediction.kind, prediction.low, prediction.high, prediction.sign) for prediction in (old, new)
    ]
    return new.status != "refuted" and (same_runs or limits[0] != limits[1])
