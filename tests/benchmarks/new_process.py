"""Time calls in a new process, including the JIT compilation.

python -m tests.benchmarks.new_process [substring of a case's name ...] [import]

Each implementation runs `RUNS` times (default 2), each in its own process with an empty home
directory. Data is loaded before the timer starts, and results are checked against the first peer.
"""

import compileall
import gc
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
lazy import duckdb
lazy from utilsforecast import evaluation, losses

import frame_metrics
from tests.benchmarks.timing import (
    CORE_METRICS,
    CORE_METRICS_SQL,
    assert_metrics_equal,
    build_polars_metrics,
    build_sql_metrics,
    create_predictions,
    print_comparison,
    print_table_header,
    scale_size,
    with_string_keys,
)

RUN_COUNT = int(os.environ.get("RUNS", "2"))
WARM_CALL_COUNT = 6
ONE_MILLION = scale_size(1_000_000)
TEN_MILLION = 10 * ONE_MILLION
POLARS_PEER = "Polars query"
DUCKDB_PEER = "DuckDB"
PREDICTED = pl.col("p")


class Call(NamedTuple):
    metrics: list
    keys: list


class Measurement(NamedTuple):
    seconds: float
    peak_megabytes: float
    tables: list


DEFAULT_CALL = Call(CORE_METRICS, ["k"])


@dataclass
class Case:
    """Calls of `evaluate` on a frame in memory.

    Attributes:
        create_input: Returns the data, in the measured process.
        is_warm: Time the fastest of several repetitions instead of the first.
        drop_nulls: The peers exclude rows whose prediction is null.
        sort_result: The peers sort their result by key, as frame_metrics always does.
        interfaces: The ways of calling frame_metrics. Each is compared with the fastest peer.
    """

    create_input: Callable
    calls: tuple = (DEFAULT_CALL,)
    models: tuple = ("p",)
    weight: str | None = None
    engine: str = "auto"
    is_warm: bool = False
    drop_nulls: bool = False
    sort_result: bool = False
    peers: tuple = (POLARS_PEER, DUCKDB_PEER)
    interfaces: tuple = ("pandas", "Polars")

    def prepare_calls(self, implementation):
        """Load the data, and return one function for each call."""
        frame = self.create_input()
        if implementation == DUCKDB_PEER:
            connection = load_into_duckdb(frame)
            return [partial(self.query_duckdb, connection, "input", call) for call in self.calls]
        if implementation == POLARS_PEER:
            return [partial(self.query_polars, frame.lazy(), call) for call in self.calls]
        accessor = (frame.to_pandas() if implementation == "pandas" else frame).regmetrics
        evaluate = partial(
            accessor.evaluate, "y", list(self.models), weight=self.weight, engine=self.engine
        )
        return [partial(evaluate, metrics=call.metrics, by=call.keys) for call in self.calls]

    def build_peer_columns(self, metrics, build_metrics):
        """The columns of model "p", which are the ones checked, have the plain metric names."""
        columns = {}
        for model in self.models:
            expressions = build_metrics(model, self.weight)
            suffix = "" if model == "p" else f"_{model}"
            columns |= {metric + suffix: expressions[metric] for metric in metrics}
        return columns

    def query_polars(self, frame, call):
        columns = self.build_peer_columns(call.metrics, build_polars_metrics)
        frame = frame.cast({"y": pl.Float64, "p": pl.Float64})
        if self.drop_nulls:
            frame = frame.drop_nulls("p")
        query = frame.group_by(call.keys).agg(**columns) if call.keys else frame.select(**columns)
        return (query.sort(call.keys) if self.sort_result else query).collect()

    def query_duckdb(self, connection, table, call):
        columns = self.build_peer_columns(call.metrics, build_sql_metrics)
        select_list = ", ".join(
            [*call.keys, *(f"{sql} AS {name}" for name, sql in columns.items())]
        )
        where_clause = "WHERE p IS NOT NULL" if self.drop_nulls else ""
        order_clause = "ORDER BY k" if self.sort_result else ""
        query = f"SELECT {select_list} FROM {table} {where_clause} GROUP BY ALL {order_clause}"
        return connection.sql(query).to_arrow_table()

    def check_results(self, tables, expected_tables):
        for call, table, expected in zip(self.calls, tables, expected_tables, strict=True):
            first_model = table.filter(predicted="p") if "predicted" in table else table
            assert_metrics_equal(first_model, expected, call.metrics, call.keys)


@dataclass
class FileCase(Case):
    """One call on a LazyFrame. `create_input` returns the path of a Parquet file."""

    interfaces: tuple = ("LazyFrame",)

    def prepare_calls(self, implementation):
        [call] = self.calls
        path = self.create_input()
        if implementation == DUCKDB_PEER:
            return [partial(self.query_duckdb, connect_to_duckdb(), f"'{path}'", call)]
        frame = pl.scan_parquet(path)
        if implementation == POLARS_PEER:
            return [partial(self.query_polars, frame, call)]
        options = {"metrics": call.metrics, "by": call.keys}
        return [lambda: frame.regmetrics.evaluate("y", "p", **options).collect()]


@dataclass
class CommandCase(Case):
    """A whole program that writes the overall metrics and those by two keys of a Parquet file."""

    peers: tuple = ("a DuckDB script",)
    interfaces: tuple = ("the command",)

    def prepare_calls(self, implementation):
        input_path = self.create_input()
        output_path = Path.home() / "output.csv"
        if implementation in self.interfaces:
            command = [Path(sys.executable).with_name("frame-metrics"), "report", input_path]
            command += ["--actual", "y", "--predicted", "p", "--by", "k", "--by", "j"]
            command += ["-m", ",".join(CORE_METRICS), "-o", output_path]
        else:
            statement = f"""
                COPY (
                    SELECT k, j, {CORE_METRICS_SQL} FROM '{input_path}'
                    GROUP BY GROUPING SETS ((), (k), (j))
                ) TO '{output_path}'
            """
            command = [sys.executable, "-c", f"import duckdb; duckdb.sql({statement!r})"]

        def run_command():
            subprocess.check_output(command)
            return pl.read_csv(output_path, infer_schema_length=None)

        return [run_command]

    def check_results(self, tables, expected_tables):
        wide_table = tables[0].pivot("metric", index=["dimension", "segment"], values="value")
        assert_metrics_equal(wide_table.sort("mae"), expected_tables[0].sort("mae"))


@dataclass
class PanelCase(Case):
    """Five metrics of three models on a forecast panel, with scales from the training data."""

    peers: tuple = ("utilsforecast on pandas", "utilsforecast on Polars")
    models: tuple = ("p", "q", "r")

    METRICS = frozendict(
        mae="mae", rmse="rmse", smape="smape", mase="mase(season=7)", rmsse="rmsse(season=7)"
    )

    def prepare_calls(self, implementation):
        forecasts, train = self.create_input()
        if "pandas" in implementation:
            forecasts = forecasts.to_pandas()
            train = train.to_pandas()
        models = list(self.models)
        if implementation in self.interfaces:
            options = {"by": "unique_id", "order_by": "ds", "train": train}
            evaluate = forecasts.regmetrics.evaluate
            return [partial(evaluate, "y", models, metrics=dict(self.METRICS), **options)]
        scaled_losses = [partial(loss, seasonality=7) for loss in (losses.mase, losses.rmsse)]
        metrics = [losses.mae, losses.rmse, losses.smape, *scaled_losses]
        return [partial(evaluation.evaluate, forecasts, metrics, models, train)]

    def check_results(self, tables, expected_tables):
        expected = expected_tables[0].pivot("metric", index="unique_id", values="p")
        expected = expected.with_columns(pl.col("smape") * 2)  # utilsforecast omits the factor 2.
        assert_metrics_equal(tables[0].filter(predicted="p"), expected, self.METRICS, ["unique_id"])


@dataclass
class TotalsCase(Case):
    """A report on the totals of a retail panel at five levels. The peers score only the totals."""

    LEVELS = (
        ("ds",),
        ("state", "ds"),
        ("store", "ds"),
        ("dept", "week"),
        ("store", "dept", "week"),
    )
    METRICS = ("wmape", "rmse", "bias")

    def prepare_calls(self, implementation):
        frame = self.create_input()
        if implementation == DUCKDB_PEER:
            return [partial(self.query_totals_in_duckdb, load_into_duckdb(frame))]
        if implementation == POLARS_PEER:
            weekly = frame.lazy().with_columns(week=pl.col("ds").dt.truncate("1w"))
            columns = self.build_peer_columns(self.METRICS, build_polars_metrics)
            queries = [
                weekly.group_by(keys).agg(pl.sum("y", "p")).select(**columns)
                for keys in self.LEVELS
            ]
            return [lambda: pl.concat(queries).collect()]
        week = frame_metrics.period("ds", "1w")
        totals = [tuple(week if key == "week" else key for key in keys) for keys in self.LEVELS]
        report = (frame.to_pandas() if implementation == "pandas" else frame).regmetrics.report
        return [lambda: report("y", "p", metrics=self.METRICS, totals=totals).table]

    def query_totals_in_duckdb(self, connection):
        grouping_sets = ", ".join(f"({', '.join(keys)})" for keys in self.LEVELS)
        select_list = ", ".join(f"{build_sql_metrics()[name]} AS {name}" for name in self.METRICS)
        query = f"""
            SELECT {select_list} FROM (
                SELECT grouping(ds, state, store, dept, week) AS level, sum(y) AS y, sum(p) AS p
                FROM (SELECT *, date_trunc('week', ds) AS week FROM input)
                GROUP BY GROUPING SETS ({grouping_sets})
            ) GROUP BY level
        """
        return connection.sql(query).to_arrow_table()

    def check_results(self, tables, expected_tables):
        totals = tables[0].filter(pl.col("dimension") != "overall")
        wide_table = totals.pivot("metric", index="dimension", values="value")
        assert_metrics_equal(wide_table.sort("rmse"), expected_tables[0].sort("rmse"), self.METRICS)


def connect_to_duckdb():
    connection = duckdb.connect()
    connection.sql("SET enable_progress_bar = false")
    return connection


def load_into_duckdb(frame):
    connection = connect_to_duckdb()
    connection.from_arrow(frame.to_arrow()).create("input")
    return connection


def create_keyed_frame(row_count, segment_count, key_type):
    frame = create_predictions(row_count, segment_count)
    return with_string_keys(frame) if key_type == "string" else frame


def make_frame_factory(*expressions, **named_expressions):
    """Return a function that creates 10 million rows in 100 segments, with columns changed."""
    return lambda: create_predictions(TEN_MILLION, 100).with_columns(
        *expressions, **named_expressions
    )


def create_forecast_panel():
    """Return 28 steps of forecasts by three models, and 100 training steps, of 100,000 series."""
    rng = np.random.default_rng(0)
    train_steps = 100
    total_steps = train_steps + 28
    series, step = np.divmod(np.arange(scale_size(100_000) * total_steps), total_steps)
    frame = pl.DataFrame({"unique_id": series, "ds": step, "y": rng.gamma(3, 9, len(step))})
    test = frame.filter(pl.col("ds") >= train_steps)
    forecasts = {model: pl.col("y") + rng.normal(0, 5, len(test)) for model in ("p", "q", "r")}
    train = frame.filter(pl.col("ds") < train_steps)
    return test.with_columns(**forecasts).rechunk(), train.rechunk()


def create_retail_panel():
    """Return 400 days of 2,500 items in 7 departments, for 10 stores in 3 states."""
    row_index = pl.int_range(pl.len())
    frame = create_predictions(TEN_MILLION).with_columns(
        ds=(row_index % 400 + 20_000).cast(pl.Date),
        dept=row_index // 400 % 2500 % 7,
        store=row_index // ONE_MILLION,
    )
    return frame.with_columns(state="state " + (pl.col("store") % 3).cast(pl.String))


def write_parquet_input(segment_count):
    """Return the path of a file of 40 million rows, which is reused by later runs."""
    row_count = 4 * TEN_MILLION
    path = Path(tempfile.gettempdir(), f"frame-metrics-{row_count}-{segment_count}.parquet")
    if not path.exists():
        frame = create_predictions(row_count, segment_count)
        frame.with_columns(j=pl.int_range(pl.len()) % 12).write_parquet(path)
    return path


def build_size_cases():
    """Return the cases for each combination of row count, key type and segment count."""
    cases = {}
    for millions, is_warm in ((10, False), (50, False), (10, True)):
        prefix = f"{'warm' if is_warm else 'first'} call, {millions}M rows"
        row_count = millions * ONE_MILLION
        cases[f"{prefix}, no segments"] = Case(
            partial(create_predictions, row_count), (Call(CORE_METRICS, []),), is_warm=is_warm
        )
        for segment_count in (100, 100_000):
            for key_type in ("integer", "string"):
                create_input = partial(create_keyed_frame, row_count, segment_count, key_type)
                name = f"{prefix}, {segment_count:,} {key_type} keys"
                cases[name] = Case(create_input, is_warm=is_warm)
    return cases


def build_cases():
    row_hash = PREDICTED.hash()
    with_three_keys = make_frame_factory(
        text="seg " + pl.col("k").cast(pl.String), many=(row_hash % 20_000).cast(pl.Int64)
    )
    twelve_calls = (
        Call(CORE_METRICS, ["k"]),
        Call(["mae", "rmse"], []),
        Call(["a20", "mape", "r2"], ["k"]),
        Call(["wmape", "bias", "smape"], ["k"]),
        Call(CORE_METRICS, ["text"]),
        Call(["rmse", "r2"], ["text"]),
        Call(["a20", "mape", "r2"], ["text"]),
        Call(["wmape", "bias", "smape"], ["text"]),
        Call(CORE_METRICS, ["many"]),
        Call(["mape"], ["k", "text"]),
        Call(["a20", "mape", "r2"], ["many"]),
        Call(["wmape", "bias", "smape"], ["many"]),
    )
    create_million_rows = partial(create_predictions, ONE_MILLION, 100)
    other_models = {f"m{offset}": PREDICTED + offset for offset in range(1, 5)}
    unique_key = row_hash // 2**40
    return build_size_cases() | {
        "twelve different calls": Case(with_three_keys, twelve_calls),
        "forty equal calls, 1M rows": Case(create_million_rows, (DEFAULT_CALL,) * 40),
        "one call, 1M rows": Case(create_million_rows),
        "warm call, 1,000 rows": Case(partial(create_predictions, 1000, 30), is_warm=True),
        "NumPy alone": Case(make_frame_factory(), engine="numpy"),
        "varied: 10% missing": Case(
            make_frame_factory(pl.when(row_hash % 10 > 0).then(PREDICTED)), drop_nulls=True
        ),
        "varied: weights": Case(make_frame_factory(w=PREDICTED.sqrt()), weight="w"),
        # Without a20, because the peers have no float32 rounding margin at its boundary.
        "varied: float32": Case(
            make_frame_factory(pl.col("y", "p").cast(pl.Float32)), (Call(CORE_METRICS[1:], ["k"]),)
        ),
        "varied: five models": Case(
            make_frame_factory(**other_models), models=("p", *other_models)
        ),
        "varied: a median": Case(make_frame_factory(), (Call(["medae"], ["k"]),)),
        "varied: two keys": Case(
            make_frame_factory(j=(row_hash % 12).cast(pl.Int8)), (Call(CORE_METRICS, ["k", "j"]),)
        ),
        "nearly unique integers": Case(make_frame_factory(k=unique_key), sort_result=True),
        "nearly unique strings": Case(
            make_frame_factory(k=unique_key.cast(pl.String)), sort_result=True
        ),
        "forecast panel": PanelCase(create_forecast_panel),
        "totals at five levels": TotalsCase(create_retail_panel),
        "40M rows of Parquet, 1,000 segments": FileCase(partial(write_parquet_input, 1000)),
        "40M rows of Parquet, 200,000 segments": FileCase(partial(write_parquet_input, 200_000)),
        "command, 1,000 and 12 segments": CommandCase(partial(write_parquet_input, 1000)),
    }


def read_peak_megabytes():
    """Return the peak resident memory of this process on Linux, and 0 elsewhere."""
    status_path = Path("/proc/self/status")
    if not status_path.exists():
        return 0
    return int(re.search(r"VmHWM:\s*(\d+)", status_path.read_text())[1]) / 1000


def write_measurement(case_name, implementation, output_path):
    """Run one case in this process, and pickle the fields of its `Measurement`."""
    case = build_cases()[case_name]
    calls = case.prepare_calls(implementation)
    gc.collect()  # Otherwise a collection that the imports made due may be timed.
    times = []
    for _ in range(WARM_CALL_COUNT if case.is_warm else 1):
        start_time = time.perf_counter()
        results = [call() for call in calls]
        times.append(time.perf_counter() - start_time)
    peak_megabytes = read_peak_megabytes()
    tables = [pl.DataFrame(result) for result in results]
    Path(output_path).write_bytes(pickle.dumps((min(times), peak_megabytes, tables)))


def measure_in_subprocess(case_name, implementation):
    with tempfile.TemporaryDirectory() as home_directory:
        output_path = Path(home_directory, "measurement.pickle")
        source = f"import sys, {__spec__.name} as module; module.write_measurement(*sys.argv[1:])"
        command = [sys.executable, "-c", source, case_name, implementation, output_path]
        subprocess.check_call(command, env=os.environ | {"HOME": home_directory})
        return Measurement(*pickle.loads(output_path.read_bytes()))


def benchmark_case(name, case):
    if isinstance(case, FileCase | CommandCase):
        case.create_input()  # Writing the file must not count towards the peak memory.
    measurements = {}
    for implementation in case.peers + case.interfaces:
        runs = (measure_in_subprocess(name, implementation) for _ in range(RUN_COUNT))
        measurements[implementation] = min(runs, key=lambda run: run.seconds)
    seconds_by_peer = {peer: measurements[peer].seconds for peer in case.peers}
    for interface in case.interfaces:
        measurement = measurements[interface]
        case.check_results(measurement.tables, measurements[case.peers[0]].tables)
        label = f"{name}, {interface}"
        if isinstance(case, FileCase):
            label += f" ({measurement.peak_megabytes:.0f} MB)"
        print_comparison(label, measurement.seconds, seconds_by_peer)


def benchmark_import():
    source = (
        "import time, pandas, polars\n"
        "start_time = time.perf_counter()\n"
        "import frame_metrics\n"
        "print(time.perf_counter() - start_time)"
    )
    seconds = min(float(subprocess.check_output([sys.executable, "-c", source])) for _ in range(5))
    print(f"\nImporting frame_metrics after pandas and Polars takes {1000 * seconds:.0f} ms.")


def main(name_filters):
    compileall.compile_dir(frame_metrics.__path__[0], quiet=1)  # As an installation does.
    print_table_header("A new process")
    for name, case in build_cases().items():
        if not name_filters or any(name_filter in name for name_filter in name_filters):
            benchmark_case(name, case)
    if not name_filters or "import" in name_filters:
        benchmark_import()


if __name__ == "__main__":
    main(sys.argv[1:])
