"""Reads the command's input files, with each column typed for its role in the report."""

from collections.abc import Generator, Hashable, Iterable, Sequence
from contextlib import contextmanager
from copy import replace
from pathlib import Path
from typing import NamedTuple

from frame_metrics.checks.metric_resolution import resolve_check_metrics
from frame_metrics.formula.distributions import ForecastStatistic
from frame_metrics.formula.roles import TimeColumn
from frame_metrics.io import hub
from frame_metrics.io.actuals import join_actuals
from frame_metrics.io.columns import ColumnRoles
from frame_metrics.io.database import DatabaseInput, open_database
from frame_metrics.io.dataset import PolarsFrame, read_dataset, unify_key_types
from frame_metrics.io.formats import TEXT_SUFFIXES, detect_suffix
from frame_metrics.io.fragments import ReadContext
from frame_metrics.io.hub import Hub
from frame_metrics.io.labels import LabelRegistry
from frame_metrics.io.options import ReadOptions
from frame_metrics.io.time_range import TimeRange
from frame_metrics.planning.column_names import ComputedKey, omit_none, to_list
from frame_metrics.planning.computed_keys import BinsKey, HorizonKey, PeriodKey
from frame_metrics.planning.query import QuerySpec
from frame_metrics.report.config import ReportConfig


class InputFiles(NamedTuple):
    """The files of one run. `actuals` are joined to `predictions` on `join_keys`."""

    predictions: Sequence[Path]
    train: Sequence[Path]
    actuals: Sequence[Path]
    join_keys: Sequence[str]
    options: ReadOptions
    hub: Hub | None = None
    database: DatabaseInput | None = None  # It replaces the files.
    time_range: TimeRange | None = None

    @property
    def paths(self) -> list[Path]:
        return [*self.predictions, *self.train, *self.actuals]


@contextmanager
def open_inputs(
    files: InputFiles, query: QuerySpec, config: ReportConfig
) -> Generator[tuple[object, object]]:
    """Yield the rows to score and the training data. A database is connected inside the block."""
    time_range = files.time_range
    if files.database is not None:
        if files.options != ReadOptions(na=files.options.na) or files.options.na:
            raise ValueError(
                "options such as --na and --date-format apply only to files; clean the values of "
                "a database in --query"
            )
        with open_database(files.database) as table:
            yield (table if time_range is None else time_range.filter_table(table)), None
    elif time_range is None:
        yield load_inputs(files, query, config)
    else:
        predictions = time_range.select_partitions(files.predictions)
        if not predictions:
            raise time_range.build_empty_error()
        frame, train = load_inputs(files._replace(predictions=predictions), query, config)
        yield time_range.filter_frame(frame), train


def load_inputs(
    files: InputFiles, query: QuerySpec, config: ReportConfig
) -> tuple[PolarsFrame, PolarsFrame | None]:
    """Return the rows to score and the training data, with the columns that the report needs."""
    if files.actuals and not files.join_keys:
        raise ValueError("--actuals requires --on; set it to the columns that identify a row")
    if files.join_keys and not files.actuals:
        raise ValueError("--on requires --actuals; set it to the files of actuals, or omit --on")
    metrics, _ = resolve_check_metrics(query.metrics, config.checks)
    query = replace(query, metrics=metrics)

    has_text = any(detect_suffix(path) in TEXT_SUFFIXES for path in files.paths)
    labels = LabelRegistry(files.options.label_case) if has_text else None
    context = ReadContext(files.options, labels, sums_rows=bool(config.totals_columns))
    roles = _get_input_roles(query, config)
    if files.actuals:
        frame = _read_and_join(files, query, roles, context)
    else:
        frame = _read_predictions(files, roles, context)
    if not files.train:
        return frame, None
    train_roles = _get_train_roles(query, config)
    train = read_dataset(files.train, train_roles, context)
    frame, train = unify_key_types([frame, train], train_roles.labels)
    return frame, train


def _get_file_columns(names: Iterable[Hashable]) -> list[str]:
    """Return the `names` that are stored in files, omitting those that are computed."""
    return [str(name) for name in names if not isinstance(name, TimeColumn | ComputedKey)]


def _get_hourly_columns(keys: Iterable[Hashable]) -> list[str]:
    """Return the columns that have a period of hours among `keys`, which follows the instant."""
    periods = [key for key in keys if isinstance(key, PeriodKey)]
    return _get_file_columns(key.column for key in periods if key.period.unit == "hour")


def _get_roles(
    query: QuerySpec, numbers: Sequence[Hashable], keys: Sequence[Hashable]
) -> ColumnRoles:
    """Return the roles of `numbers`, `keys` and the time columns of `query`."""
    binned_columns = [key.column for key in keys if isinstance(key, BinsKey)]
    period_columns = [key.column for key in keys if isinstance(key, PeriodKey)]
    local_times = list(period_columns)
    if query.step is not None or HorizonKey() in keys:  # days are counted in local time
        local_times += omit_none(query.order_by, query.cutoff)
    return ColumnRoles(
        numbers=_get_file_columns([*numbers, *binned_columns]),
        labels=_get_file_columns(keys),
        local_times=_get_file_columns(local_times),
        instants=[*_get_file_columns(omit_none(query.order_by)), *_get_hourly_columns(keys)],
        dates=_get_file_columns(period_columns),
    )


def _get_input_roles(query: QuerySpec, config: ReportConfig) -> ColumnRoles:
    bins = config.segmentation.bins
    bins_by_column = bins if isinstance(bins, dict) else {}
    segment_columns = _get_file_columns(config.segment_columns)

    numbers = list(query.numeric_columns)
    for baseline in config.baselines:
        numbers += query.with_baseline(baseline).numeric_columns
    numbers = [name for name in numbers if not isinstance(name, ForecastStatistic)]
    numbers += [name for name in segment_columns if bins_by_column.get(name)]

    keys = [
        *config.segment_columns,
        *to_list(query.series),
        *query.averaging_keys,
        *config.totals_columns,
    ]
    if config.confidence is not None:
        keys += config.confidence.get_cluster_columns(query)
    keys += [*omit_none(query.model, query.quantile_level, query.sample_id), *query.forecast_keys]

    optional = []
    if query.model is not None:  # in long form, a baseline can name a model instead of a column
        optional = [name for name in numbers if name not in (*query.models, query.actual)]

    roles = _get_roles(query, numbers, keys)
    time_columns = to_list(config.segmentation.time)
    binnable = [] if bins == 0 else [name for name in segment_columns if name not in bins_by_column]
    return roles._replace(
        row_ids=_get_file_columns(config.row_ids),
        binnable=binnable,
        local_times=[*roles.local_times, *time_columns],
        instants=[
            *roles.instants,
            *to_list(query.cutoff),
            *_get_hourly_columns([config.segmentation.period]),
        ],
        dates=[*roles.dates, *time_columns] if config.segmentation.every else roles.dates,
        optional=_get_file_columns(optional),
    )


def _get_train_roles(query: QuerySpec, config: ReportConfig) -> ColumnRoles:
    totals_keys = [key for key in config.totals_columns if key != query.cutoff]
    numbers = list(query.training_value_columns)
    if totals_keys:  # the rows of a total are weighted
        numbers += omit_none(query.weight)
    keys = [*query.get_series_keys([]), *totals_keys]
    return _get_roles(replace(query, cutoff=None), numbers, keys)


def _read_predictions(files: InputFiles, roles: ColumnRoles, context: ReadContext) -> PolarsFrame:
    if files.hub is None:
        return read_dataset(files.predictions, roles, context)
    roles = roles._replace(
        labels=[*roles.labels, hub.TYPE_COLUMN, hub.MODEL_COLUMN],
        optional=[*roles.optional, hub.MODEL_COLUMN],
    )
    context = context._replace(directory_column=hub.MODEL_COLUMN)
    frame = read_dataset(files.predictions, roles, context)
    return hub.select_output_type(frame, files.hub.output_type, "model output")


def _read_actuals(files: InputFiles, roles: ColumnRoles, context: ReadContext) -> PolarsFrame:
    if files.hub is None:
        return read_dataset(files.actuals, roles, context)
    selectors = [hub.TYPE_COLUMN, hub.VERSION_COLUMN]
    roles = roles._replace(
        labels=[*roles.labels, *selectors], optional=[*roles.optional, *selectors]
    )
    frame = read_dataset(files.actuals, roles, context)
    frame = hub.select_output_type(frame, files.hub.output_type, "target data")
    return hub.select_latest_version(frame, files.join_keys)


def _read_and_join(
    files: InputFiles, query: QuerySpec, roles: ColumnRoles, context: ReadContext
) -> PolarsFrame:
    """Read the predictions and the actuals. Any other column can be in either set of files."""
    actual_columns = _get_file_columns(to_list(query.actual))
    id_columns = omit_none(query.quantile_level, query.sample_id)
    prediction_columns = _get_file_columns([*query.models, *to_list(query.model), *id_columns])
    assigned_columns = {*files.join_keys, *actual_columns, *prediction_columns}
    other_columns = [name for name in roles.columns if name not in assigned_columns]
    # A time that is both local and an instant keeps its UTC offset, which the join needs.
    time_keys = [name for name in files.join_keys if name in roles.times]
    join_roles = roles._replace(
        labels=[*roles.labels, *files.join_keys],
        local_times=[*roles.local_times, *time_keys],
        instants=[*roles.instants, *time_keys],
        optional=other_columns,
    )
    frame = join_actuals(
        _read_predictions(files, join_roles.drop_columns(actual_columns), context),
        _read_actuals(files, join_roles.drop_columns(prediction_columns), context),
        files.join_keys,
        model_column=None if query.model is None else str(query.model),
        cutoff_column=None if query.cutoff is None else str(query.cutoff),
        date_format=files.options.date_format,
        repeats_keys=bool(id_columns) or files.hub is not None,
        # A hub's target data also covers the years before its first forecast.
        keeps_unmatched_actuals=files.hub is None,
    )
    schema = frame.collect_schema()
    for name in other_columns:
        if name not in schema and name not in roles.optional:
            raise ValueError(f"column {name!r} is in neither the input files nor --actuals")
    return frame
