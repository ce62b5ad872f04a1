"""Time DuckDB, Dask and Spark on Parquet files, against direct queries on the same engine.

python -m tests.benchmarks.scale [duckdb] [dask] [spark]
"""

import os
import tempfile
from functools import partial
from pathlib import Path

import polars as pl
lazy import dask.dataframe as dd
lazy import duckdb
lazy from pyspark.sql import SparkSession

import frame_metrics as fm
from tests.benchmarks.timing import (
    CORE_METRICS,
    CORE_METRICS_SQL,
    assert_metrics_equal,
    create_predictions,
    measure_best_time,
    print_comparison,
    print_table_header,
    run_parts,
    scale_size,
)

ROWS_PER_FILE = scale_size(10_000_000)


def write_parquet_files(directory, file_count):
    """Return the paths of `file_count` files, writing those that do not exist yet."""
    paths = [Path(directory, f"{seed}.parquet") for seed in range(file_count)]
    for seed, path in enumerate(paths):
        if not path.exists():
            create_predictions(ROWS_PER_FILE, 1000, seed).write_parquet(path)
    return list(map(str, paths))


def compare_with_peer(case, run_query, run_peer_query):
    assert_metrics_equal(run_query(), run_peer_query(), keys=["k"])
    seconds = measure_best_time(run_query)
    print_comparison(case, seconds, {"direct query": measure_best_time(run_peer_query)})


def evaluate_by_key(frame):
    return fm.regmetrics(frame).evaluate("y", "p", metrics=CORE_METRICS, by="k")


def benchmark_duckdb(directory):
    relation = duckdb.read_parquet(write_parquet_files(directory, 10))
    compare_with_peer(
        "DuckDB, 100 million rows",
        lambda: evaluate_by_key(relation).pl(),
        lambda: relation.aggregate(f"k, {CORE_METRICS_SQL}", "k").pl(),
    )


def aggregate_with_dask(frame):
    y = frame["y"]
    p = frame["p"]
    absolute_error = (p - y).abs()
    terms = {
        "a20": absolute_error <= 0.2 * y.abs(),
        "mse": absolute_error**2,
        "mae": absolute_error,
        "mape": absolute_error / y.abs(),
        "smape": 2 * absolute_error / (y.abs() + p.abs()),
        "absolute_actual": y.abs(),
        "bias": p - y,
    }
    aggregations = dict.fromkeys(terms, "mean") | {"y": "var", "p": "count"}
    table = frame.assign(**terms).groupby("k").agg(aggregations).compute().reset_index()
    population_variance = table["y"] * (1 - 1 / table["p"])
    return table.assign(
        rmse=table["mse"] ** 0.5,
        wmape=table["mae"] / table["absolute_actual"],
        r2=1 - table["mse"] / population_variance,
    )


def benchmark_dask(directory):
    frame = dd.read_parquet(write_parquet_files(directory, 1))
    compare_with_peer(
        "Dask, 10 million rows",
        lambda: evaluate_by_key(frame).compute(),
        partial(aggregate_with_dask, frame),
    )


def benchmark_spark(directory):
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
    with SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as spark:
        frame = spark.read.parquet(*write_parquet_files(directory, 10))
        peer_sql = f"SELECT k, {CORE_METRICS_SQL} FROM {{predictions}} GROUP BY k"
        compare_with_peer(
            "Spark, 100 million rows",
            lambda: pl.from_arrow(evaluate_by_key(frame).toArrow()),
            lambda: pl.from_arrow(spark.sql(peer_sql, predictions=frame).toArrow()),
        )


if __name__ == "__main__":
    print_table_header("Other engines on Parquet files, 1,000 segments")
    with tempfile.TemporaryDirectory() as input_directory:
        run_parts(
            {
                "duckdb": partial(benchmark_duckdb, input_directory),
                "dask": partial(benchmark_dask, input_directory),
                "spark": partial(benchmark_spark, input_directory),
            }
        )
