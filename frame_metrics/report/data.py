"""The data model of a report. Every page and file is rendered from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from frame_metrics.checks.results import CheckResult, Failure
from frame_metrics.checks.runner import with_failed_checks
from frame_metrics.evaluation.dimension_scores import DimensionScores
from frame_metrics.evaluation.missing_values import UndefinedCount, UnscoredGroups
from frame_metrics.history.period_scores import PeriodScores, WindowOmission
from frame_metrics.history.recording import Recording
from frame_metrics.history.scoring_options import ScoringOptions
from frame_metrics.metrics.registry import Metric
from frame_metrics.report.backtest import Backtest
from frame_metrics.report.distribution_data import DistributionScores, ForecastBands
from frame_metrics.report.findings import Findings
from frame_metrics.report.ranking import Standings
from frame_metrics.report.requirements import Requirement
from frame_metrics.report.row_diagnostics import RowDiagnostics
from frame_metrics.report.screening import Screening

_OUTCOME_ORDER = ("failed", "warned", "not evaluated", "passed")


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ReportData:
    """The scores, check results and findings of a report.

    Attributes:
        scores: A score table for each dimension, the overall one first and time last.
        shared_scores: The scores on the rows that every model predicted, by which models are
            ranked. It is `scores` itself if all models have the same rows, and None if the models
            cannot be ranked.
        standings: By dimension, the standings on the first metric that can rank, where they do not
            follow from `shared_scores`: with `ci`, or if three or more models differ in their rows.
        screening: The tests that the summary rests on without `ci`.
        requirements: The settings of each check, by `CheckResult.check`.
        options: The options that affect the scores; None for a file of format 1.
        omissions: For a report on a history, what is absent from some periods of the window.

    These are not stored in JSON:
        recording: The run's scores and aggregate state by period, if it has `every`.
        stored_periods: The periods that were read from a history.
        backtest: The scores by level and horizon.
        sections: The sections of the page; None to select them from the data.
        diagnostics: The row sample and the worst rows.
        distribution: For probabilistic forecasts, their calibration and the components of WIS.
        bands: For those, if the report has `time`, their central intervals by period.
        input_paths: The files that checks read, which must not be overwritten.
    """

    title: str
    scores: Sequence[DimensionScores]
    metrics: Mapping[str, Metric]
    checks: tuple[CheckResult, ...] = ()
    ci: float | None = None
    findings: Findings = field(default_factory=Findings)
    screening: Screening = field(default_factory=Screening)
    requirements: Mapping[str, Requirement] = frozendict()
    backtest: Backtest = field(default_factory=Backtest)
    options: ScoringOptions | None = None
    shared_scores: Sequence[DimensionScores] | None = None
    standings: Mapping[str, Standings] = frozendict()
    undefined: Sequence[UndefinedCount] = ()
    unscored: Sequence[UnscoredGroups] = ()
    omissions: Sequence[WindowOmission] = ()
    recording: Recording | None = None
    stored_periods: PeriodScores | None = None
    sections: tuple[str, ...] | None = None
    diagnostics: RowDiagnostics = field(default_factory=RowDiagnostics)
    distribution: DistributionScores | None = None
    bands: ForecastBands | None = None
    input_paths: tuple[Path, ...] = ()

    @property
    def overall(self) -> DimensionScores:
        return self.scores[0]

    @property
    def models(self) -> Sequence[str]:
        return self.overall.models

    @property
    def is_ranked_on_subset(self) -> bool:
        """Whether models are ranked on fewer rows than some of them were scored on."""
        return self.shared_scores is not None and self.shared_scores is not self.scores

    @property
    def is_backtest(self) -> bool:
        return (self.options or {}).get("cutoff") is not None

    @property
    def run_periods(self) -> PeriodScores | None:
        """The run's scores and state by segment and period, with each period's failed checks."""
        periods = None if self.recording is None else self.recording.period_scores
        return None if periods is None else with_failed_checks(periods, self.checks)

    @property
    def timeline(self) -> PeriodScores | None:
        """The periods of the run together with those from the history."""
        periods = self.run_periods
        if periods is None:
            return self.stored_periods
        return periods.with_stored_periods(self.stored_periods)

    @property
    def passed(self) -> bool:
        """Whether no check with severity "fail" failed."""
        return not self.failures

    @property
    def failures(self) -> list[Failure]:
        """The failures of the checks with severity "fail"."""
        return self._get_failures("fail")

    @property
    def warnings(self) -> list[Failure]:
        """The failures of the checks with severity "warn"."""
        return self._get_failures("warn")

    @property
    def checks_by_outcome(self) -> list[CheckResult]:
        """The check results, ordered failed, warned, not evaluated, passed."""
        return sorted(self.checks, key=lambda result: _OUTCOME_ORDER.index(result.outcome))

    def _get_failures(self, severity: str) -> list[Failure]:
        return [
            failure
            for result in self.checks
            if result.severity == severity
            for failure in result.failures
        ]
