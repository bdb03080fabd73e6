"""The verdict document: the typed form of the JSON report on one idea and track.

The fields are the JSON's keys, in its order, and `docs/json.md` says what each means. To add a key, add a
field with a default, so that older documents still read.
"""

from raybench.analysis.document.arms import (
    ArmReport,
    BaselineReport,
    Costs,
    IdeaReport,
    ScoreSummary,
    TunedConfig,
)
from raybench.analysis.document.bench import (
    BENCH_VERSIONS,
    DIRECTIONS,
    BenchReport,
    ScriptReport,
    YardstickReport,
)
from raybench.analysis.document.budget import BudgetReport
from raybench.analysis.document.comparison import (
    AdjustedStatistics,
    ComparisonReport,
    CrossCheckReport,
    Divergences,
    LookReport,
    PlainStatistics,
    SeedsNeeded,
    UnpairedStatistics,
    WorstSeed,
)
from raybench.analysis.document.mechanism import PredictionReport, SignatureReport, WithdrawnPrediction
from raybench.analysis.document.row import verdict_row
from raybench.analysis.document.verdict import (
    NOT_JUDGED,
    Document,
    FailureReport,
    Finding,
    MetricSentences,
    UncheckedFinding,
    blocking_codes,
    read_documents,
)

__all__ = [
    "BENCH_VERSIONS",
    "DIRECTIONS",
    "NOT_JUDGED",
    "AdjustedStatistics",
    "ArmReport",
    "BaselineReport",
    "BenchReport",
    "BudgetReport",
    "ComparisonReport",
    "Costs",
    "CrossCheckReport",
    "Divergences",
    "Document",
    "FailureReport",
    "Finding",
    "IdeaReport",
    "LookReport",
    "MetricSentences",
    "PlainStatistics",
    "PredictionReport",
    "ScoreSummary",
    "ScriptReport",
    "SeedsNeeded",
    "SignatureReport",
    "TunedConfig",
    "UncheckedFinding",
    "UnpairedStatistics",
    "WithdrawnPrediction",
    "WorstSeed",
    "YardstickReport",
    "blocking_codes",
    "read_documents",
    "verdict_row",
]
