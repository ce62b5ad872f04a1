"""Time panel intervals, predictions in long form, SQL and expressions against direct queries.

python -m tests.benchmarks.panels [intervals] [models] [disjoint] [duckdb] [expressions] [spark]

Without a name, every part but `spark` runs. That part also prints Spark's physical plan.
"""

import os
import statistics
import sys
import tracemalloc
from functools import partial

import numpy as np
import polars as pl
lazy import duckdb
lazy from pyspark.sql import SparkSession

import frame_metrics as fm
from tests.benchmarks.timing import (
    CORE_METRICS,
    CORE_METRICS_POLARS,
    CORE_METRICS_SQL,
    assert_metrics_equal,
    create_predictions,
    print_comparison,
    print_table_header,
    scale_size,
    time_call,
)

DAY_COUNT = 365
MODEL_COUNT = 50
RUN_COUNT = 5

# The rules of frame_metrics for NaN, null, 0 / 0, zero denominators and constant or huge actuals.
GUARDED_SQL = """
    WITH masked AS (
        SELECT k, p, CASE WHEN NOT isnan(y) AND NOT isnan(p) THEN y END AS y FROM {table}
    ),
    errors AS (SELECT k, y, p, p - y AS e, abs(p - y) AS a, abs(y) AS size FROM masked)
    SELECT
        k,
        count(y) AS n,
        count(*) - count(y) AS n_missing,
        avg(CAST(a <= 0.2000000000000009e0 * size AS INT)) AS a20,
        sqrt(avg(e * e)) AS rmse,
        avg(a) AS mae,
        avg(CASE WHEN a = 0 THEN 0 WHEN size = 0 THEN a * CAST('inf' AS DOUBLE) ELSE a / size END)
            AS mape,
        2 * avg(CASE WHEN a = 0 THEN 0 ELSE a / (size + abs(p)) END) AS smape,
        avg(a) / nullif(avg(size), 0) AS wmape,
        avg(e) AS bias,
        CASE WHEN min(y) < max(y) AND greatest(max(y), -min(y)) < 1e140
            THEN 1 - avg(e * e) / var_pop(CASE WHEN size < 1e140 THEN y END) END AS r2
    FROM errors GROUP BY k
"""
UNGUARDED_SQL = f"SELECT k, {CORE_METRICS_SQL} FROM {{table}} GROUP BY k"


def compare_times(case, function, peers, run_count=RUN_COUNT):
    """Print a row for each peer, from the median times. Alternating the calls cancels drift."""
    functions = [function, *peers.values()]
    runs = [list(map(time_call, functions)) for _ in range(run_count)]
    seconds, *peer_times = map(statistics.median, zip(*runs, strict=True))
    for peer, peer_seconds in zip(peers, peer_times, strict=True):
        print_comparison(case, seconds, {peer: peer_seconds})


def aggregate_with_polars(frame, *keys):
    query = frame.lazy().group_by(*keys).agg if keys else frame.lazy().select
    return query(**CORE_METRICS_POLARS).collect()


def benchmark_intervals():
    """The peer computes no interval: it only scores each series and each day."""
    row_index = pl.int_range(pl.len())
    frame = create_predictions(max(scale_size(10_000_000), 10 * DAY_COUNT)).with_columns(
        store=row_index // DAY_COUNT, day=row_index % DAY_COUNT
    )
    options = {"metrics": CORE_METRICS, "series": "store", "order_by": "day", "ci": 0.95}
    evaluate = partial(frame.regmetrics.evaluate, "y", "p", **options)
    result = evaluate()
    assert_metrics_equal(result, aggregate_with_polars(frame))
    assert result["mae_low"].item() < result["mae"].item() < result["mae_high"].item()

    def score_series_and_days():
        return [aggregate_with_polars(frame, key) for key in ("store", "day")]

    compare_times("`ci` on a panel", evaluate, {"two Polars group-bys": score_series_and_days})


def benchmark_models():
    rows = create_predictions(scale_size(100_000))
    stacked = pl.concat(
        [
            rows.with_columns(p=pl.col("p") + index, model=pl.lit(f"model {index}"))
            for index in range(MODEL_COUNT)
        ],
        rechunk=True,
    )
    interleaved = stacked[np.arange(len(stacked)).reshape(MODEL_COUNT, -1).T.ravel()]
    for case, frame in (("stacked", stacked), ("interleaved", interleaved)):
        evaluate = partial(frame.regmetrics.evaluate, "y", "p", metrics=CORE_METRICS, model="model")
        aggregate = partial(aggregate_with_polars, frame, "model")
        assert_metrics_equal(evaluate().rename({"predicted": "model"}), aggregate(), keys=["model"])
        compare_times(f"`model=`, {case}", evaluate, {"Polars group-by": aggregate}, 9)


def benchmark_disjoint_models():
    model = "model " + (pl.int_range(pl.len()) % 1000).cast(pl.String)
    frame = create_predictions(max(scale_size(200_000), 5000)).with_columns(model=model)
    evaluate = partial(frame.regmetrics.evaluate, "y", "p", metrics=CORE_METRICS, model="model")
    aggregate = partial(aggregate_with_polars, frame, "model")
    assert_metrics_equal(evaluate().rename({"predicted": "model"}), aggregate(), keys=["model"])
    tracemalloc.start()
    evaluate()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    case = f"`model=`, 1,000 models with disjoint rows (peak {peak_bytes / 1e6:.0f} MB)"
    compare_times(case, evaluate, {"Polars group-by": aggregate}, 3)


def compare_with_sql(case, evaluate, run_sql):
    peers = {
        "SQL without guards": partial(run_sql, UNGUARDED_SQL),
        "SQL with the same guards": partial(run_sql, GUARDED_SQL),
    }
    result = evaluate()
    for run_peer in peers.values():
        assert_metrics_equal(result, run_peer(), keys=["k"])
    compare_times(case, evaluate, peers)


def evaluate_by_key(frame):
    return fm.regmetrics(frame).evaluate("y", "p", metrics=CORE_METRICS, by="k")


def benchmark_duckdb():
    connection = duckdb.connect()
    rows = create_predictions(max(scale_size(20_000_000), 1000), 100)
    connection.from_arrow(rows.to_arrow()).create("predictions")
    relation = connection.table("predictions")

    def run_sql(sql):
        return connection.sql(sql.format(table="predictions")).pl()

    compare_with_sql("DuckDB", lambda: evaluate_by_key(relation).pl(), run_sql)
    query = evaluate_by_key(relation).sql_query()
    peers = {"SQL with the same guards": partial(run_sql, GUARDED_SQL)}
    compare_times("DuckDB, without building the query", lambda: connection.sql(query).pl(), peers)


def benchmark_spark():
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
    with SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as spark:
        rows = spark.range(scale_size(5_000_000)).selectExpr("id % 100 AS k", "exp(randn(0)) AS y")
        frame = rows.selectExpr("*", "y * exp(0.2 * randn(1)) AS p").cache()
        evaluate_by_key(frame).explain()
        compare_with_sql(
            "Spark",
            lambda: pl.from_arrow(evaluate_by_key(frame).toArrow()),
            lambda sql: pl.from_arrow(spark.sql(sql, table=frame).toArrow()),
        )


def benchmark_expressions():
    frame = create_predictions(max(scale_size(5_000_000), 1000), 100)
    contexts = {
        "lazy `group_by`": lambda columns: frame.lazy().group_by("k").agg(columns).collect(),
        "lazy `select`": lambda columns: frame.lazy().select(columns).collect(),
        "eager `group_by`": lambda columns: frame.group_by("k").agg(columns),
        "eager `select`": frame.select,
    }
    for label, metrics in (("Eight expressions", CORE_METRICS), ("`mae`", ["mae"])):
        expressions = pl.col("y").regmetrics.evaluate("p", metrics=metrics)
        unguarded = [CORE_METRICS_POLARS[name].alias(name) for name in metrics]
        for context, run_query in contexts.items():
            keys = ["k"] if "group_by" in context else []
            assert_metrics_equal(run_query(expressions), run_query(unguarded), metrics, keys)
            peers = {"expressions without guards": partial(run_query, unguarded)}
            compare_times(f"{label}, {context}", partial(run_query, expressions), peers, 3)


PARTS = {
    "intervals": benchmark_intervals,
    "models": benchmark_models,
    "disjoint": benchmark_disjoint_models,
    "duckdb": benchmark_duckdb,
    "expressions": benchmark_expressions,
    "spark": benchmark_spark,
}

if __name__ == "__main__":
    print_table_header("Repeated calls with eight metrics")
    for name in sys.argv[1:] or [name for name in PARTS if name != "spark"]:
        PARTS[name]()
