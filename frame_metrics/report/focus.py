"""Select the primary metric and the focus model of a report, and rank its models."""

from collections import Counter
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from frame_metrics.checks.results import Failure
from frame_metrics.engines import Array
from frame_metrics.evaluation.dimension_scores import DimensionScores, find_dimension
from frame_metrics.report.data import ReportData
from frame_metrics.report.findings import ComplementTests
from frame_metrics.report.ranking import Standings

type Outcome = Literal["failed", "warned"]

_MAX_DISPLAYED_MODELS = 6


class ScoreAddress(NamedTuple):
    """Identifies one value of a report by its labels."""

    dimension: str
    segment: str
    model: str
    metric: str


class ReportFocus:
    """A report, with the metric and the model that its summary, tables and plots concentrate on.

    Attributes:
        metric_name, metric: The primary metric: the first that has a best value, else the first.
        overall_standings: The standings by the primary metric.
        overall_ranks: Each model's rank by the primary metric; NaN if it has none.
        ranked_models: The indices of the models, best first.
        model_index, model_name: The focus model: the one with the most failures, else the best.
        displayed_models: The indices of the focus model and of the best other models.
    """

    def __init__(self, report: ReportData) -> None:
        self.report = report
        self.models = report.models
        rankable = [name for name, metric in report.metrics.items() if metric.can_rank]
        self.metric_name = next(iter(rankable or report.metrics))
        self.metric = report.metrics[self.metric_name]
        self.overall_standings = self.get_standings(report.overall, self.metric_name)
        [self.overall_ranks] = self.overall_standings.ranks
        self.ranked_models: list[int] = np.argsort(self.overall_ranks, kind="stable").tolist()
        failure_counts = Counter(failure.predicted for failure in report.failures)
        self.model_index = max(
            self.ranked_models, key=lambda index: failure_counts[self.models[index]]
        )
        self.model_name = self.models[self.model_index]
        focus_first = dict.fromkeys([self.model_index, *self.ranked_models])
        self.displayed_models = list(focus_first)[:_MAX_DISPLAYED_MODELS]

    @property
    def is_ranked(self) -> bool:
        """Whether there are several models, and at least one has a rank."""
        return len(self.models) > 1 and not np.isnan(self.overall_ranks).all()

    @property
    def segment_scores(self) -> list[DimensionScores]:
        """The non-empty dimensions other than overall and time."""
        return [table for table in self.report.scores[1:] if len(table) and not table.keys.is_time]

    @property
    def time_scores(self) -> DimensionScores | None:
        """The time dimension, if there is one and it is not empty."""
        tables = (table for table in self.report.scores if len(table) and table.keys.is_time)
        return next(tables, None)

    @cached_property
    def outcomes(self) -> dict[ScoreAddress, Outcome]:
        """The worst check outcome of each value that violated a check."""
        outcomes: dict[ScoreAddress, Outcome] = {}
        by_outcome: tuple[tuple[Outcome, list[Failure]], ...] = (
            ("warned", self.report.warnings),
            ("failed", self.report.failures),
        )
        for outcome, failures in by_outcome:
            for failure in failures:
                address = ScoreAddress(
                    failure.dimension, failure.segment, failure.predicted, failure.metric
                )
                outcomes[address] = outcome
        return outcomes

    def get_shared_scores(self, table: DimensionScores) -> DimensionScores | None:
        """Return the same dimension on the rows that all models predicted, if they are ranked."""
        return find_dimension(self.report.shared_scores or (), table.keys.dimension)

    @property
    def is_ranked_by_pairs(self) -> bool:
        """Whether three or more models differ in their rows, and so rank by relative skill."""
        report = self.report
        return report.is_ranked_on_subset and len(self.models) > 2 and bool(report.standings)

    def get_standings(self, table: DimensionScores, metric_name: str) -> Standings:
        """Return the standings in a dimension. The ranks are NaN if the models are not ranked."""
        stored = self.report.standings.get(table.keys.dimension)
        if stored is not None and metric_name == self.metric_name:
            return stored
        shared = self.get_shared_scores(table)
        values = np.full((len(table), len(self.models)), np.nan)
        if shared is not None and not self.is_ranked_by_pairs:
            values = shared.get_values(metric_name)
        return Standings.from_values(self.report.metrics[metric_name], values)

    def get_marks(self, table: DimensionScores, metric_name: str) -> Array:
        """Return which values of `table` to mark: only where they are the values that rank."""
        standings = self.get_standings(table, metric_name)
        shared = self.get_shared_scores(table)
        if shared is None:
            return standings.is_marked
        if self.is_ranked_by_pairs:
            return standings.is_marked & standings.has_equal_coverage[:, None]
        values = table.get_values(metric_name)
        are_ranked = np.isclose(values, shared.get_values(metric_name), 1e-12, 0, equal_nan=True)
        return np.asarray(standings.is_marked & are_ranked.all(axis=1, keepdims=True))

    def count_segment_wins(self, table: DimensionScores) -> list[int]:
        """Count for each model the segments in which it alone is best by the primary metric."""
        is_first = self.get_standings(table, self.metric_name).ranks == 1
        is_unique = is_first.sum(axis=1, keepdims=True) == 1
        return list((is_first & is_unique).sum(axis=0).tolist())

    def get_segment_tests(self, dimension: str) -> ComplementTests | None:
        """Return the focus model's tests of a dimension's segments against the other rows."""
        findings = self.report.findings
        tests = list(self.report.screening.segment_tests)
        if findings.model == self.model_index:  # a file of an earlier release has the first model's
            tests += findings.against_rest
        return next((item for item in tests if item.dimension == dimension), None)

    def get_values(self, table: DimensionScores) -> Array:
        """Return each segment's value of the primary metric for the focus model."""
        return np.asarray(table.by_model[self.model_index].values[self.metric_name])

    def get_row_counts(self, table: DimensionScores) -> Array:
        """Return each segment's number of scored rows for the focus model."""
        return np.asarray(table.by_model[self.model_index].counts.used)

    def get_failed_metric(self, dimension: str | None = None) -> str:
        """Return the first metric that failed, in `dimension` if given; else the primary metric."""
        for failure in self.report.failures:
            if dimension in (None, failure.dimension) and failure.metric in self.report.metrics:
                return failure.metric
        return self.metric_name
