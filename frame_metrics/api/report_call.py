"""A call of `report`, which the frame accessor and the command both construct and run."""

from collections.abc import Hashable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from typing import Any

from frame_metrics.api.pipeline import (
    MetricSelection,
    select_metrics,
    validate_ungrouped,
)
from frame_metrics.api.report import Report, create_report
from frame_metrics.backends.dispatch import create_backend
from frame_metrics.checks.metric_resolution import resolve_check_metrics
from frame_metrics.evaluation.distributions import (
    find_distribution_form,
    with_all_quantiles,
    without_all_quantiles,
)
from frame_metrics.evaluation.inputs import Inputs, normalize_inputs
from frame_metrics.metrics.registry import MetricsLike
from frame_metrics.planning.query import QuerySpec
from frame_metrics.report.config import ReportConfig


@dataclass(frozen=True, eq=False)
class ReportCall:
    """The validated arguments of `report`, without the frame."""

    actual: Inputs
    predicted: Inputs
    selection: MetricSelection
    options: Mapping[str, Any]
    config: ReportConfig

    @classmethod
    def from_arguments(
        cls,
        actual: Inputs,
        predicted: Inputs,
        metric_groups: Sequence[MetricsLike],
        options: Mapping[str, Any],
        **report_options: Any,
    ) -> ReportCall:
        """Build a call from the common `options` and the keywords of `ReportConfig`."""
        config = ReportConfig.from_options(**report_options)
        selection = MetricSelection(
            metric_groups,
            needs_intervals=config.confidence is not None,
            # Without `series`, lags would differ between the dimensions of a report.
            allows_lags=options.get("series") is not None or not config.segment_columns,
        )
        return cls(actual, predicted, selection, options, config)

    def build_preliminary_query(self, *, has_train: bool) -> QuerySpec:
        """Return the query before a frame exists, to tell a file reader which columns to read.

        All inputs must be column names.
        """
        metrics = select_metrics(self.selection, self.options, has_train=has_train)
        return QuerySpec(self.actual, self.predicted, metrics, has_train=has_train, **self.options)

    def with_train(self, train: object) -> ReportCall:
        return replace(self, options={**self.options, "train": train})

    def run(self, frame: object, *, row_keys: Sequence[Hashable] = ()) -> Report:
        """Create the report on `frame`. `row_keys` pair the rows of long-form predictions."""
        extra_keys: list[object] = [self.config.columns, list(row_keys)]
        if (confidence := self.config.confidence) is not None:
            extra_keys += [confidence.cluster, confidence.folds]
        metrics = select_metrics(
            self.selection,
            self.options,
            has_train=self.options.get("train") is not None,
            frame=frame,
            predicted=self.predicted,
        )
        if find_distribution_form(create_backend(frame), self.predicted, self.options):
            # The reduction keeps only the quantiles that are read: by checks and the page, too.
            metrics = with_all_quantiles(resolve_check_metrics(metrics, self.config.checks)[0])
        backend, query = normalize_inputs(
            frame,
            self.actual,
            self.predicted,
            metrics,
            self.options,
            *extra_keys,
            compares=self.config.compares_models,
        )
        validate_ungrouped(backend, "report")
        return create_report(backend, without_all_quantiles(query), self.config)
