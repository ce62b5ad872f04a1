"""The options of a confidence interval, and the dependence structure that a query implies."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from frame_metrics import options
from frame_metrics.errors import format_value
from frame_metrics.metrics.registry import Metric
from frame_metrics.planning.column_names import Columns, omit_none, to_list
from frame_metrics.planning.query import QuerySpec

# The minimum number of clusters or time blocks from which a variance is estimated.
MIN_UNITS = 3


class Dependence(NamedTuple):
    """Which rows are correlated: those in one cluster, and those that are close in time.

    Attributes:
        cluster_columns: The columns whose combined values identify a cluster.
        time_columns: Time columns in order of preference. A segment uses the first one in which
            it has at least `MIN_UNITS` time blocks.
        allows_row_fallback: Whether a segment with too few clusters and time blocks is treated
            as independent rows. Otherwise it has no interval.
        clusters_are_folds: Whether the clusters are cross-validation folds.
    """

    cluster_columns: Sequence[Hashable] = ()
    time_columns: Sequence[Hashable] = ()
    allows_row_fallback: bool = True
    clusters_are_folds: bool = False

    @property
    def is_independent(self) -> bool:
        return not self.cluster_columns and not self.time_columns


@dataclass(frozen=True)
class ConfidenceOptions:
    """The validated arguments `ci` (as `level`), `cluster`, `seed` and `folds`."""

    level: float
    cluster: Columns | None = None
    seed: int = 0
    folds: Columns | None = None

    def __post_init__(self) -> None:
        options.validate_option("ci", self.level, options.Level)
        options.validate_option("seed", self.seed, options.Count)
        if self.cluster is not None and self.folds is not None:
            raise ValueError(
                f"folds={format_value(self.folds)} cannot be combined with "
                f"cluster={format_value(self.cluster)}: the folds are the clusters. Omit one."
            )

    @staticmethod
    def from_arguments(
        level: float | None, cluster: Columns | None, seed: int, folds: Columns | None = None
    ) -> ConfidenceOptions | None:
        """Return the options, or None if `level` is None and so no interval is requested."""
        if level is not None:
            return ConfidenceOptions(level, cluster, seed, folds)
        for parameter, value in (("cluster", cluster), ("folds", folds)):
            if value is not None:
                raise ValueError(
                    f"{parameter}={format_value(value)} only affects intervals; "
                    f"pass ci= too, or omit {parameter}"
                )
        return None

    def get_dependence(self, query: QuerySpec) -> Dependence:
        """Return the explicit clusters, or else what the query's series and time columns imply."""
        if self.cluster is not None or self.folds is not None:
            return self._get_explicit_dependence(query)
        time_columns = omit_none(query.cutoff, query.order_by)
        averaging_columns = [name for name in query.averaging_keys if name not in time_columns]
        series_columns = [name for name in to_list(query.series) if name not in time_columns]
        return Dependence(
            cluster_columns=averaging_columns or series_columns,
            time_columns=time_columns,
            allows_row_fallback=not query.averaging_keys,
        )

    def _get_explicit_dependence(self, query: QuerySpec) -> Dependence:
        has_folds = self.folds is not None
        columns = to_list(self.folds if has_folds else self.cluster)
        if query.averaging_keys and set(columns) != set(query.averaging_keys):
            parameter = "folds" if has_folds else "cluster"
            raise ValueError(
                f"{parameter}={format_value(columns)} differs from average_over="
                f"{format_value(query.averaging_keys)}, whose groups are the clusters; "
                f"omit {parameter}, or pass the same columns"
            )
        return Dependence(columns, allows_row_fallback=not columns, clusters_are_folds=has_folds)

    def get_cluster_columns(self, query: QuerySpec) -> list[Hashable]:
        return list(self.get_dependence(query).cluster_columns)


def get_no_interval_reason(metric: Metric) -> str | None:
    """Return why `metric` has no valid interval, as a predicate of its name, or None."""
    if metric.uses_extreme_value:
        return "depends on an extreme value"
    if metric.uses_cumulative_sum:
        return "depends on a cumulative sum, whose terms are not independent"
    return None


def require_interval_support(query: QuerySpec) -> None:
    """Raise ValueError if a metric of `query` has no valid confidence interval."""
    for name, metric in query.metrics.items():
        if reason := get_no_interval_reason(metric):
            raise ValueError(
                f"confidence intervals and tests are not supported for metric "
                f"{format_value(name)}, which {reason}; use another metric, or omit ci or sure"
            )
