"""Input normalization: converts the arguments of a call to a backend and a query on named columns.

Every entry point calls `normalize_inputs`. A call on arrays first calls `normalize_arrays`, which
builds a frame and the arguments of the equivalent call on that frame.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import polars as pl
lazy import pandas as pd

from frame_metrics.backends.base import Backend
from frame_metrics.backends.column_values import (
    ColumnReference,
    Values,
    is_expression,
    to_pandas_series,
    to_polars_series,
    validate_row_alignment,
)
from frame_metrics.backends.dispatch import create_backend
from frame_metrics.backends.pandas.grouped_series import (
    GroupedSeries,
    is_grouped_series,
    ungroup_series,
)
from frame_metrics.errors import build_non_numeric_error
from frame_metrics.evaluation.distributions import (
    has_matrix,
    holds_sample_lists,
    reduce_distributions,
    require_point_metrics,
    to_sample_lists,
)
from frame_metrics.evaluation.input_labels import (
    TimeIndex,
    align_outputs,
    find_time_index,
    rank_times,
)
from frame_metrics.evaluation.input_parsing import (
    ArrayInputParser,
    FrameInputParser,
    NewColumn,
    ParsedInput,
    require_values,
)
from frame_metrics.evaluation.pipeline import prepare_rows
from frame_metrics.metrics.registry import Metric, MetricsLike, resolve_metrics
from frame_metrics.planning.column_names import (
    Columns,
    ComputedKey,
    ShadowingName,
    is_list_like,
    validate_column_name,
)
from frame_metrics.planning.query import QuerySpec

# A column name, values or an expression; a list of those; or a dict that labels them.
type Inputs = object
# An alias is evaluated lazily, so a NamedTuple field of this type does not import pandas.
type EagerFrame = pd.DataFrame | pl.DataFrame

# The options that take column names in a call on a frame, and values in a call on arrays.
COLUMN_OPTIONS = (
    "by",
    "weight",
    "series",
    "order_by",
    "cutoff",
    "average_over",
    "average_weight",
    "cluster",
    "folds",
    "task",
    "sum_to",
    "model",
    "quantile_level",
    "sample_id",
    "forecast_unit",
)


def normalize_inputs(
    frame: object,
    actual: Inputs,
    predicted: Inputs,
    metrics: Mapping[str, Metric],
    options: Mapping[str, object],
    *extra_keys: object,
    compares: bool = False,
) -> tuple[Backend, QuerySpec]:
    """Create the backend and the query of a call.

    Values and expressions become named columns of the backend, `options["train"]` becomes its
    training data, quantiles and samples are reduced to one row per forecast, and predictions in
    long form are pivoted to one column per model.

    Args:
        extra_keys: The call's other arguments that name columns, such as `by`. A pivot keeps them.
        compares: Whether the call compares models row by row, so that a pivot must pair the rows
            unambiguously.
    """
    backend = create_backend(frame)
    if (
        not options
        and isinstance(actual, str)
        and isinstance(predicted, str)
        and not holds_sample_lists(backend, predicted)
    ):
        return backend, _create_plain_query(actual, predicted, *metrics.items())
    predicted, options = _convert_sample_matrices(predicted, options, metrics)

    train = options.get("train")
    query_options: dict[str, Any] = {
        option: backend.normalize_names(value)
        for option, value in options.items()
        if option != "train"
    }
    # Models are named first: results show their labels, so they have priority in a collision.
    namer = _ColumnNamer(backend.with_training_data(train))
    actual = namer.parse("actual", actual)
    models = namer.name_models(
        align_outputs("predicted", actual, namer.parse("predicted", predicted))
    )
    if "baseline" in query_options:
        query_options["baseline"] = namer.name_baseline(query_options["baseline"])
    actuals = namer.name_columns("actual", actual)
    if "weight" in query_options:
        query_options["weight"] = namer.name_columns("weight", query_options["weight"])

    query = QuerySpec(actuals, models, metrics, has_train=train is not None, **query_options)
    extra_keys += (query.forecast_keys,)  # They pair the forecasts of different models.
    backend, query = reduce_distributions(namer.build_backend(query), query, extra_keys)
    return prepare_rows(backend, query, extra_keys, compares_models=compares)


def _convert_sample_matrices(
    predicted: Inputs, options: Mapping[str, object], metrics: MetricsLike | None
) -> tuple[Inputs, Mapping[str, object]]:
    """Read 2-D predictions as samples, instead of as several models, if a metric needs that."""
    is_long = options.get("quantile_level") is not None or options.get("sample_id") is not None
    if is_long or not has_matrix(predicted) or metrics is None or metrics == {}:
        return predicted, options
    if not any(metric.statistics for metric in resolve_metrics(metrics).values()):
        return predicted, options
    if "baseline" in options:
        options = {**options, "baseline": to_sample_lists(options["baseline"])}
    return to_sample_lists(predicted), options


@lru_cache(maxsize=256, typed=True)
def _create_plain_query(actual: str, predicted: str, *metrics: tuple[str, Metric]) -> QuerySpec:
    """Create a query without options. Cached with its plans, for loops over small frames."""
    require_point_metrics(dict(metrics))
    return QuerySpec(actual, predicted, dict(metrics))


class _ColumnNamer:
    """Assigns a column name to each input of a call, and adds the new columns to the backend."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._parser = FrameInputParser(backend)
        self._new_columns: dict[Hashable, object] = {}
        self._models_by_dict_key: dict[Hashable, Hashable] = {}

    def parse(self, parameter: str, argument: Inputs) -> ParsedInput:
        return self._parser.parse(parameter, argument)

    def name_columns(self, parameter: str, argument: Inputs) -> Columns:
        """Name an input whose labels no result shows, such as the actuals."""
        parsed = self._parser.parse(parameter, argument)
        names = []
        for column in parsed.columns:
            if isinstance(column, NewColumn):
                names.append(self._add_column(self._find_unused_name(parameter), column))
            else:
                names.append(column)
        return names if parsed.is_list else names[0]

    def name_models(self, parsed: ParsedInput) -> Columns:
        """Name predictions by their labels. The default is "prediction" or, in a list, an index."""
        names = []
        for index, column in enumerate(parsed.columns):
            if not isinstance(column, NewColumn):
                names.append(column)
                continue
            label = column.label
            if label is None:
                label = index if parsed.is_list else "prediction"
            label = self._backend.normalize_label(label)
            name = ShadowingName(index, label) if self._is_used(label) else label
            names.append(self._add_column(name, column))
        if parsed.dict_keys is not None and len(names) > 1:
            self._models_by_dict_key = dict(zip(parsed.dict_keys, names, strict=True))
        return names if parsed.is_list else names[0]

    def name_baseline(self, baseline: Inputs) -> Columns:
        """Name the baseline. A key of a dict of several models has priority over a column name."""
        name = self.name_columns("baseline", baseline)
        return self._models_by_dict_key.get(name, name) if isinstance(name, Hashable) else name

    def build_backend(self, query: QuerySpec) -> Backend:
        """Add the new columns to the backend, and to its training data where `query` reads them."""
        backend = self._backend
        if not self._new_columns:
            return backend
        if backend.training_data is not None:
            training_columns = self._select_training_columns(query)
            if training_columns:
                training_data = backend.training_data.with_columns(training_columns)
                backend = backend.with_training_backend(training_data)
        return backend.with_columns(self._new_columns)

    def _select_training_columns(self, query: QuerySpec) -> dict[Hashable, object]:
        names = list(query.training_value_columns)
        if names and query.sum_to is not None:
            names.append(query.weight)  # it multiplies the training rows before they are summed
        columns = {name: self._new_columns[name] for name in names if name in self._new_columns}
        # Values have one item per scored row, so they say nothing about the training rows.
        if not all(
            isinstance(column, ColumnReference) or is_expression(column)
            for column in columns.values()
        ):
            raise TypeError(
                "with train=, give the actual as a name or an expression, not as values; "
                "with sum_to=, the same applies to weight"
            )
        return columns

    def _add_column(self, name: Hashable, column: NewColumn) -> Hashable:
        self._new_columns[name] = column.values
        return name

    def _is_used(self, name: Hashable) -> bool:
        return name in self._new_columns or self._backend.has_column(name)

    def _find_unused_name(self, prefix: str) -> str:
        candidates = (f"{prefix}_{suffix}" if suffix else prefix for suffix in count())
        return next(name for name in candidates if not self._is_used(name))


class ArrayInputs(NamedTuple):
    """A frame built from arrays, and the arguments of the equivalent call on that frame."""

    frame: EagerFrame | GroupedSeries
    actual: Columns
    predicted: Inputs
    options: dict[str, Any]
    metric_columns: dict[str, Any]


def normalize_arrays(
    actual: object,
    predicted: object,
    options: Mapping[str, object] = frozendict(),
    metric_columns: Mapping[str, object] = frozendict(),
    metrics: Any = None,
) -> ArrayInputs:
    """Convert a call on arrays to a call on a frame: Polars if `actual` is, otherwise pandas.

    Args:
        actual: Values, or a groupby, window or resampler of a pandas Series.
        options: The call's options. Those in `COLUMN_OPTIONS` take values, `baseline` takes
            predictions, and `train` takes the past actuals of one series.
        metric_columns: The values of the metric's own column options, such as `lower`.
        metrics: The call's metrics, unless they are in `options`.
    """
    if metrics is None:
        metrics = options.get("metrics", options.get("metric"))
    predicted, options = _convert_sample_matrices(predicted, options, metrics)
    grouped = actual if is_grouped_series(actual) else None
    if grouped is not None:
        actual = ungroup_series(grouped)
    is_polars = isinstance(actual, pl.Series | pl.DataFrame)
    builder = _FrameBuilder("actual", actual)
    metric_options = {
        option: builder.add_option(option, value) for option, value in metric_columns.items()
    }
    frame_options = {
        option: builder.add_option(option, value) if option in COLUMN_OPTIONS else value
        for option, value in options.items()
    }
    validate_row_alignment(builder.row_count, builder.columns.items())
    if is_list_like(options.get("baseline")):
        frame_options["baseline"] = builder.parse_predictions("baseline", options["baseline"])
    predictions = builder.parse_predictions("predicted", predicted)
    passed_values = list(builder.columns.values())[len(builder.outputs.columns) :]

    times = None
    if options.get("order_by") is None:
        predicted_values = (column.values for column in _get_new_columns(predictions))
        times = find_time_index([*builder.columns.values(), *predicted_values])
    if options.get("train") is not None:
        frame_options |= _build_training_options(builder, frame_options, times, is_polars=is_polars)
    elif times is not None:
        frame_options["order_by"] = builder.add_option("order_by", times)

    frame: EagerFrame | GroupedSeries = builder.build_frame(is_polars=is_polars)
    if grouped is not None:
        frame = GroupedSeries(grouped, frame, passed_values)
    return ArrayInputs(frame, builder.actual, predictions, frame_options, metric_options)


def _build_training_options(
    builder: _FrameBuilder,
    options: Mapping[str, Any],
    times: TimeIndex | None,
    *,
    is_polars: bool,
) -> dict[str, object]:
    """Return `train` as a frame, with its `series` and `order_by`. `times` is the scored index.

    If only one side has times, they order that side, and `train` precedes the scored rows.
    """
    training = _FrameBuilder("train", options["train"], outputs=builder.outputs)
    training_times = find_time_index(training.columns.values())
    order_by = options.get("order_by")
    if options.get("series") is not None:
        raise TypeError(
            "train as values is one series, and cannot be combined with series; for a panel, pass "
            "frames"
        )
    if training_times is None:
        if order_by is not None or options.get("cutoff") is not None:
            raise TypeError(
                "train as values is one series in time order; to combine it with order_by or "
                "cutoff, pass it as a Series with a time index"
            )
        if times is not None:
            order_by = builder.add_option("order_by", rank_times(times))
            training.columns[order_by] = np.arange(-training.row_count, 0)
    elif order_by is None and times is None:
        training.sort_rows(training_times)
    else:
        if order_by is None:
            order_by = builder.add_option("order_by", times)
        validate_column_name("order_by", order_by)
        training.columns[order_by] = training_times
    validate_row_alignment(training.row_count, training.columns.items())
    return {"train": training.build_frame(is_polars=is_polars), "series": [], "order_by": order_by}


class _FrameBuilder:
    """Collects the actuals and the option values of a call on arrays as the columns of a frame.

    Args:
        parameter: The name of the argument `actual`: "actual" or "train".
        outputs: For training data, the scored actuals, whose column order it must follow.
    """

    def __init__(self, parameter: str, actual: object, outputs: ParsedInput | None = None) -> None:
        values = require_values(parameter, actual)
        self.outputs = ArrayInputParser().parse(parameter, values)
        if outputs is not None:
            self.outputs = align_outputs(parameter, outputs, self.outputs)
        # The actuals' own labels are dropped, so that the training frame gets the same names.
        unlabelled = [NewColumn(None, column.values) for column in _get_new_columns(self.outputs)]
        self.row_count = len(unlabelled[0].values if unlabelled else values)
        self.columns: dict[Hashable, Values] = {}
        self.actual = self._add_columns("actual", unlabelled)
        self._parser = ArrayInputParser((self.row_count, len(unlabelled)))

    def add_option(self, option: str, argument: object) -> object:
        """Add the values in `argument` as columns, and return the argument with their names."""
        if isinstance(argument, str):
            is_keyword = option == "average_over" and argument == "series"
            return argument if is_keyword else require_values(option, argument)
        if not is_list_like(argument) or (isinstance(argument, list) and not argument):
            return argument
        if isinstance(argument, list) and any(isinstance(item, ComputedKey) for item in argument):
            return [
                self.add_option(f"{option}_{index}", item) for index, item in enumerate(argument)
            ]
        return self._add_columns(option, _get_new_columns(self._parser.parse(option, argument)))

    def parse_predictions(self, parameter: str, argument: object) -> ParsedInput:
        """Parse and validate predictions. `normalize_inputs` names them and adds them."""
        parsed = align_outputs(parameter, self.outputs, self._parser.parse(parameter, argument))
        for column in _get_new_columns(parsed):
            values = column.values
            if isinstance(values, np.ndarray) and values.size and isinstance(values[0], str):
                raise build_non_numeric_error(parameter, "text")
            validate_row_alignment(self.row_count, [*self.columns.items(), (parameter, values)])
        return parsed

    def sort_rows(self, times: TimeIndex) -> None:
        """Sort the training rows by `times`, which must identify each row."""
        if times.hasnans or not times.is_unique:
            raise ValueError(
                "the index of train has a repeated or missing time, but train as values is one "
                "series; for a panel, pass frames"
            )
        order = times.argsort()
        self.columns = {
            name: to_pandas_series(values).take(order) for name, values in self.columns.items()
        }

    def build_frame(self, *, is_polars: bool) -> EagerFrame:
        """Build the frame. A pandas frame takes the index of the first Series among the columns."""
        columns = self.columns
        if is_polars:
            return pl.DataFrame(
                {str(name): to_polars_series(values) for name, values in columns.items()}
            )
        indexes = (values.index for values in columns.values() if isinstance(values, pd.Series))
        index = next(indexes, pd.RangeIndex(self.row_count))
        arrays = {name: to_pandas_series(values).array for name, values in columns.items()}
        return pd.DataFrame(arrays, index, copy=False)

    def _add_columns(self, option: str, columns: Sequence[NewColumn]) -> Columns:
        """Add columns under their own labels if those are unused, otherwise named by `option`."""
        names = []
        for index, column in enumerate(columns):
            name = self._find_identical_column(column)
            if name is None:
                default_name = option if len(columns) == 1 else f"{option}_{index}"
                name = column.label if self._is_usable_label(column.label) else default_name
                self.columns[name] = column.values
            names.append(name)
        return names[0] if len(names) == 1 else names

    def _is_usable_label(self, label: Hashable) -> bool:
        return isinstance(label, str) and label not in self.columns and label not in COLUMN_OPTIONS

    def _find_identical_column(self, column: NewColumn) -> Hashable:
        """Return the name of a key with the same values, as when `by` repeats a key of `sum_to`."""
        for name, values in self.columns.items():
            if str(name).startswith("actual"):
                continue
            if values is column.values:
                return name
            if name == column.label and _are_equal(values, column.values):
                return name
        return None


def _get_new_columns(parsed: ParsedInput) -> list[NewColumn]:
    return [column for column in parsed.columns if isinstance(column, NewColumn)]


def _are_equal(left: Values, right: Values) -> bool:
    return to_pandas_series(left).equals(to_pandas_series(right))
