"""The first step of every entry point: from the arguments of a call to a backend and a query.

    frame accessor -------------------------+
    arrays and Series -- normalize_arrays --+--> prepare_call --> (backend, query)
    command ------------ io.open_inputs ----+

`prepare_call` expands the metric families with `select_metrics`, and calls `normalize_inputs`.
A method with a fixed set of metrics calls `normalize_inputs` directly.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from frame_metrics.backends.base import Backend
from frame_metrics.backends.dispatch import create_backend
from frame_metrics.evaluation.distributions import find_distribution_form
from frame_metrics.evaluation.inputs import Inputs, normalize_inputs
from frame_metrics.evaluation.preaggregation import get_totals_time_column
from frame_metrics.inference.confidence import get_no_interval_reason
from frame_metrics.metrics.registry import Metric, MetricsLike, resolve_metrics
from frame_metrics.planning.query import QuerySpec, plan_metric


class MetricSelection(NamedTuple):
    """The metrics of a call, and what the members of a family must support to be included.

    A metric that is named explicitly is always included, and raises later if it is unsupported.

    Attributes:
        groups: Values of the `metrics` argument, whose metrics are concatenated.
        needs_intervals: Exclude the metrics that have no confidence interval.
        needs_ranking: Exclude the metrics that have no best value.
        allows_lags: Include the metrics that need a time order.
    """

    groups: Sequence[MetricsLike] = ()
    needs_intervals: bool = False
    needs_ranking: bool = False
    allows_lags: bool = True


def prepare_call(
    frame: object,
    actual: Inputs,
    predicted: Inputs,
    selection: MetricSelection,
    options: Mapping[str, Any],
    *extra_keys: object,
    compares_models: bool = False,
) -> tuple[Backend, QuerySpec]:
    """Return the backend of `frame` and the query of a call.

    `extra_keys` are the call's other column arguments, such as `by`, which must survive the
    pivot of long-form predictions. `compares_models` requires the models' rows to be paired.
    """
    has_train = options.get("train") is not None
    metrics = select_metrics(
        selection, options, has_train=has_train, frame=frame, predicted=predicted
    )
    return normalize_inputs(
        frame, actual, predicted, metrics, options, *extra_keys, compares=compares_models
    )


def select_metrics(
    selection: MetricSelection,
    options: Mapping[str, Any],
    *,
    has_train: bool,
    frame: object = None,
    predicted: Inputs = None,
) -> dict[str, Metric]:
    """Resolve `selection` to metrics by output name.

    Without `frame`, a family keeps the metrics that some backend supports.
    """

    def is_supported(metric: Metric) -> bool:
        backend = None if frame is None else create_backend(frame)
        if metric.statistics:
            form = find_distribution_form(backend, predicted, options)
            needs_samples = any(statistic.needs_samples for statistic in metric.statistics)
            if form is None or (needs_samples and form != "samples"):
                return False
        sum_to = options.get("sum_to")
        plan = plan_metric(metric)
        if backend is not None and not backend.supports_metric(metric):
            return False
        if plan.time_windows and not (selection.allows_lags and _has_time_order(backend, options)):
            return False
        if plan.scales_by_scored_rows and options.get("cutoff") is not None and not has_train:
            return False
        if sum_to is not None and not metric.supports_sum_to:
            return False
        if selection.needs_intervals and get_no_interval_reason(metric):
            return False
        return metric.can_rank or not selection.needs_ranking

    metrics: dict[str, Metric] = {}
    for group in selection.groups:
        metrics |= resolve_metrics(group, is_supported, has_distributions=True)
    return metrics


def _has_time_order(backend: Backend | None, options: Mapping[str, Any]) -> bool:
    order_by = options.get("order_by")
    sum_to = options.get("sum_to")
    if sum_to is not None and get_totals_time_column(sum_to, order_by) is None:
        return False
    return order_by is not None or backend is None or backend.has_row_order


def validate_ungrouped(backend: Backend, method_name: str) -> None:
    """Raise a TypeError if `backend` is a groupby or a window object."""
    if backend.is_grouped:
        raise TypeError(
            f"{method_name} is not supported on a groupby or window; call it on the frame itself"
        )
