"""Draws combinations of options, dtypes and missing values, and compares them with `oracle.py`.

Every call is made twice, because the second call takes the cached paths. A test's seed and
interface determine its case. To search more cases, set FRAME_METRICS_DIFFERENTIAL_SEEDS to the
number of seeds per interface.
"""

import bisect
import datetime as dt
import math
import os
import random
from dataclasses import dataclass, field

import polars as pl
import pytest

import frame_metrics as fm
from tests import oracle
from tests.interfaces import INTERFACES, assert_close, to_column_lists

SEED_COUNT = int(os.environ.get("FRAME_METRICS_DIFFERENTIAL_SEEDS", "16"))
CLUSTER_SEED_COUNT = SEED_COUNT // 4

FRAME_INTERFACES = [
    "pandas",
    "pandas-kernel",
    "pandas-nullable",
    "pandas-arrow",
    "polars",
    "polars-kernel",
    "polars-lazy",
    "duckdb",
]
CLUSTER_INTERFACES = [
    pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("dask", "spark")
]
EXPRESSION_INTERFACES = [name for name in INTERFACES if name.startswith("expression")]
WINDOW_INTERFACES = ["pandas", "pandas-kernel", "pandas-nullable", "pandas-arrow"]

FIRST_DAY = dt.date(2024, 2, 22)
BIN_EDGES = [3, 7]
BIN_LABELS = ["(-inf, 3]", "(3, 7]", "(7, inf]"]
VALUE_DTYPES = [pl.Float64, pl.Float32, pl.Int64, pl.Int32, pl.UInt8, pl.Decimal(9, 2)]
KEY_VALUES_BY_DTYPE = {
    pl.String: ["", "north", "south-west of the river"],
    pl.Int64: [-(2**40), 0, 7],
    pl.Int32: [1, 2, 3],
    pl.Float64: [-1.5, 0.25, 2.5],
    pl.Boolean: [False, True],
    pl.Date: [dt.date(1969, 12, 31), dt.date(2024, 2, 29)],
}
# The oracle groups by the columns "week" and "bin"; the package computes them from "day" and "x".
COMPUTED_KEYS = {"week": fm.period("day", "1w"), "bin": fm.bins("x", BIN_EDGES)}
RESULT_COLUMNS = {"week": "day", "bin": "x"}


@dataclass
class Dataset:
    """The same rows as dicts for the oracle, and as a frame with drawn dtypes for the package."""

    rows: list
    frame: pl.DataFrame = field(repr=False)


@dataclass
class Call:
    models: list
    metrics: list
    by: list
    weight: str | None
    sum_to: list | None = None
    margins: bool = False
    ci: float | None = None
    is_long_form: bool = False
    series: str | None = None


def draw_column(generator, values, row_count):
    missing_fraction = generator.choice([0, 0, 0.1, 0.4])
    column = generator.choices(values, k=row_count)
    # The first row is never missing, so that every library can infer the column's dtype.
    return column[:1] + [
        None if generator.random() < missing_fraction else value for value in column[1:]
    ]


def create_numeric_series(generator, values):
    """Store `values` in a drawn dtype. A float column has missing values as null or as NaN."""
    series = pl.Series(values, dtype=pl.Int64).cast(generator.choice(VALUE_DTYPES))
    if series.dtype.is_float() and generator.random() < 0.5:
        return series.fill_null(math.nan)
    return series


def draw_dataset(generator, *, allow_missing_days=True):
    """Draw whole numbers, which every dtype stores exactly, with many ties and some zeros."""
    row_count = generator.choice([1, 3, 12, 40, 90])
    columns = {"id": list(range(row_count))}
    series = {"id": pl.Series(columns["id"])}
    for name in ("y", "p", "q", "x", "w"):
        columns[name] = draw_column(generator, range(1, 4) if name == "w" else range(12), row_count)
        series[name] = create_numeric_series(generator, columns[name])
    for name in ("k1", "k2"):
        dtype = generator.choice(list(KEY_VALUES_BY_DTYPE))
        columns[name] = draw_column(generator, KEY_VALUES_BY_DTYPE[dtype], row_count)
        series[name] = pl.Series(columns[name], dtype=dtype)
    days = [FIRST_DAY + dt.timedelta(days=offset) for offset in range(15)]
    if allow_missing_days:
        columns["day"] = draw_column(generator, days, row_count)
    else:
        columns["day"] = generator.choices(days, k=row_count)
    series["day"] = pl.Series(columns["day"], dtype=pl.Date)

    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    for row in rows:
        row["week"] = row["day"] and row["day"] - dt.timedelta(days=row["day"].weekday())
        row["bin"] = None if row["x"] is None else get_bin_label(row["x"])
    return Dataset(rows, pl.DataFrame(series))


def get_bin_label(value):
    return BIN_LABELS[bisect.bisect_left(BIN_EDGES, value)]


def draw_call(generator, interface):
    keys = generator.sample(["k1", "k2", "week", "bin"], k=3)
    call = Call(
        models=generator.choice([["p"], ["p", "q"]]),
        metrics=generator.sample(list(oracle.METRICS), k=generator.randint(1, 4)),
        by=keys[: generator.randint(0, 2)],
        weight=generator.choice([None, "w"]),
    )
    call.is_long_form = len(call.models) > 1 and generator.random() < 0.6
    call.margins = bool(call.by) and generator.random() < 0.3
    if generator.random() < 0.35:
        call.sum_to = keys[: len(call.by) + 1]
    if call.is_long_form and generator.random() < 0.5:
        call.series = "id"  # without it, the rows of the two models can tie
    if supports_intervals(call, interface) and generator.random() < 0.3:
        call.ci = 0.9
    return call


def supports_intervals(call, interface):
    """An extreme has no interval, nor has a quantile of dependent rows outside memory."""
    has_dependent_rows = call.series is not None or call.sum_to is not None
    if "medae" in call.metrics and has_dependent_rows and interface.kind == "cluster":
        return False
    return "max_error" not in call.metrics


def convert_to_long_form(frame):
    """Stack the models. A null prediction stays as a row for model p, and is omitted for q."""
    stacked = [
        frame.with_columns(value=pl.col(model).cast(pl.Float64), name=pl.lit(model)).drop("p", "q")
        for model in ("p", "q")
    ]
    return pl.concat([stacked[0], stacked[1].drop_nulls("value")])


def to_keys(names):
    return None if names is None else [COMPUTED_KEYS.get(name, name) for name in names]


def evaluate_twice(interface, dataset, call):
    """Run `call` twice on one frame, assert equal results, and return them as lists by column."""
    options = {"predicted": call.models}
    frame = dataset.frame
    if call.is_long_form:
        frame = convert_to_long_form(frame)
        options = {"predicted": "value", "model": "name", "series": call.series}
    accessor = interface.create_accessor(frame)
    first, second = (
        to_column_lists(
            accessor.evaluate(
                "y",
                metrics=call.metrics,
                by=to_keys(call.by) or None,
                weight=call.weight,
                sum_to=to_keys(call.sum_to),
                margins=call.margins,
                ci=call.ci,
                engine=interface.engine,
                **options,
            )
        )
        for _ in range(2)
    )
    assert list(second) == list(first)
    for name, values in first.items():
        is_score = name.removesuffix("_low").removesuffix("_high") in call.metrics
        if is_score:
            assert_close(second[name], values, message=f"{name} on the second call of {call}")
        else:
            assert second[name] == values, call
    return first


def format_key(value):
    """Format a key alike for all backends: margins make keys text, and pandas makes ints floats."""
    match value:
        case None | str():
            return value
        case bool():
            return str(value)
        case dt.date():
            return f"{value:%Y-%m-%d}"
    return str(int(value)) if value == int(value) else str(value)


def get_result_keys(table, key_columns):
    columns = [table[RESULT_COLUMNS.get(name, name)] for name in key_columns]
    return [tuple(map(format_key, row)) for row in zip(*columns, strict=True)]


def assert_matches_oracle(table, dataset, call):
    scores = oracle.evaluate(
        dataset.rows,
        call.models,
        call.metrics,
        by=call.by,
        margins=call.margins,
        weight=call.weight,
        sum_to=call.sum_to,
    )
    expected = {tuple(map(format_key, keys)): row for keys, row in scores.items()}
    result_keys = get_result_keys(table, [*call.by, "predicted"])
    if call.margins:
        assert sorted(result_keys, key=repr) == sorted(expected, key=repr), call
    else:
        assert result_keys == list(expected), call
    for name in ("n", "n_missing", *call.metrics):
        expected_values = [expected[keys][name] for keys in result_keys]
        assert_close(table[name], expected_values, message=f"{name} of {call}")


def assert_valid_intervals(table, call):
    """The oracle has no intervals. Each must contain its value, or else have a note."""
    for metric in call.metrics:
        bounds = zip(table[f"{metric}_low"], table[metric], table[f"{metric}_high"], strict=True)
        for index, (low, value, high) in enumerate(bounds):
            if low is None or high is None:
                assert value is None or table["ci_note"][index], call
            else:
                assert low - 1e-9 <= value <= high + 1e-9, call


def check_evaluate(interface, seed):
    generator = random.Random(f"{interface.name} {seed}")
    call = draw_call(generator, interface)
    # A period in sum_to makes the totals a panel, in which a missing time is an error.
    dataset = draw_dataset(generator, allow_missing_days="week" not in (call.sum_to or []))
    table = evaluate_twice(interface, dataset, call)
    assert_matches_oracle(table, dataset, call)
    if call.ci is not None:
        assert_valid_intervals(table, call)


@pytest.mark.parametrize("seed", range(SEED_COUNT))
@pytest.mark.parametrize("interface", FRAME_INTERFACES, indirect=True)
def test_evaluate_matches_oracle(interface, seed):
    check_evaluate(interface, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(CLUSTER_SEED_COUNT))
@pytest.mark.parametrize("interface", CLUSTER_INTERFACES, indirect=True)
def test_evaluate_matches_oracle_on_clusters(interface, seed):
    check_evaluate(interface, seed)


@pytest.mark.parametrize("seed", range(SEED_COUNT))
@pytest.mark.parametrize("interface", EXPRESSION_INTERFACES, indirect=True)
def test_expressions_match_oracle(interface, seed):
    generator = random.Random(f"{interface.name} {seed}")
    dataset = draw_dataset(generator)
    metrics = generator.sample(list(oracle.METRICS), k=3)
    by = generator.sample(["k1", "k2"], k=generator.randint(0, 2))
    weight = generator.choice([None, "w"])
    expected = oracle.evaluate(dataset.rows, ["p"], metrics, by=by, weight=weight).values()
    for _ in range(2):
        table = interface.evaluate(dataset.frame, metrics, by or None, weight=weight)
        for metric in metrics:
            expected_values = [scores[metric] for scores in expected]
            assert_close(table[metric], expected_values, message=f"{metric}, {by=}, {weight=}")


@pytest.mark.parametrize("seed", range(SEED_COUNT))
@pytest.mark.parametrize("interface", WINDOW_INTERFACES, indirect=True)
def test_windows_match_oracle(interface, seed):
    generator = random.Random(f"{interface.name} windows {seed}")
    dataset = draw_dataset(generator)
    metric = generator.choice(list(oracle.METRICS))
    by = generator.choice([[], ["k1"]])
    weight = generator.choice([None, "w"])
    window_size = generator.choice([None, 1, 3, 8])
    min_periods = generator.randint(1, window_size or 4)

    frame = interface.create_frame(dataset.frame)
    groups = frame.groupby(by, dropna=False) if by else frame
    if window_size is None:
        windows = groups.expanding(min_periods)
    else:
        windows = groups.rolling(window_size, min_periods=min_periods)
    options = {"window_size": window_size, "min_periods": min_periods, "weight": weight}
    expected = [
        value
        for rows in oracle.group_rows(dataset.rows, by).values()
        for value in oracle.evaluate_windows(rows, metric, **options)
    ]
    for _ in range(2):
        method = getattr(windows.regmetrics, metric)
        result = method("y", "p", weight=weight, engine=interface.engine)
        assert_close(result, expected, message=f"{metric}, {by=}, {options}")
