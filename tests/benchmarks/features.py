"""Time repeated calls on small frames, expressions, reports and intervals.

python -m tests.benchmarks.features [small] [expressions] [reports] [intervals]
"""

import shutil
import subprocess
import sys
import time
import tracemalloc
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import polars_ds
from fairlearn.metrics import MetricFrame
from scipy.stats import bootstrap
from sklearn.metrics import mean_absolute_error

import frame_metrics  # noqa: F401
from tests.benchmarks.coverage import simulate_features
from tests.benchmarks.timing import (
    CORE_METRICS,
    CORE_METRICS_POLARS,
    CORE_METRICS_SQL,
    assert_metrics_equal,
    create_predictions,
    measure_best_time,
    print_comparison,
    print_table_header,
    run_parts,
    scale_size,
    time_call,
)

ROW_COUNT = scale_size(10_000_000)
REPORT_DIMENSIONS = {
    "segments": ["region", "category", ("region", "category")],
    "time": "date",
    "every": "1w",
}
REPORT_SQL = f"""
    SELECT region, category, week, {CORE_METRICS_SQL}
    FROM (SELECT *, date_trunc('week', date) AS week FROM predictions)
    GROUP BY GROUPING SETS ((), (region), (category), (region, category), (week))
"""


def benchmark_small_frames():
    print_table_header("MAE of 1,000 rows")
    polars_frame = create_predictions(1000)
    for library, frame in (("pandas", polars_frame.to_pandas()), ("Polars", polars_frame)):
        peer_seconds = measure_best_time(
            lambda frame=frame: mean_absolute_error(frame["y"], frame["p"])
        )
        seconds = measure_best_time(lambda frame=frame: frame.regmetrics.mae("y", "p"))
        print_comparison(library, seconds, {"scikit-learn": peer_seconds})


def compare_queries(case, query, peer, peer_query, metrics, keys):
    assert_metrics_equal(query.collect(), peer_query.collect(), metrics, keys)
    seconds = measure_best_time(query.collect)
    print_comparison(case, seconds, {peer: measure_best_time(peer_query.collect)})


def benchmark_expressions():
    print_table_header("Expressions in a lazy query")
    frame = create_predictions(ROW_COUNT, 100).lazy()
    aggregate = frame.group_by("k").agg
    expressions = pl.col("y").regmetrics.evaluate("p", metrics=CORE_METRICS)
    for case, context, keys in (("group_by", aggregate, ["k"]), ("select", frame.select, [])):
        peer_query = context(**CORE_METRICS_POLARS)
        compare_queries(case, context(expressions), "Polars", peer_query, CORE_METRICS, keys)
    query = aggregate(r2=expressions[CORE_METRICS.index("r2")])
    peer_query = aggregate(r2=polars_ds.query_r2("y", "p"))
    compare_queries("r2 in group_by", query, "polars-ds", peer_query, ["r2"], ["k"])


def create_report_frame():
    rng = np.random.default_rng(1)
    regions = pl.Series([f"region {index}" for index in range(10)])
    categories = pl.Series([f"kind {index}" for index in range(30)])
    return create_predictions(ROW_COUNT, 100_000).with_columns(
        region=regions.gather(rng.integers(0, len(regions), ROW_COUNT)),
        category=categories.gather(rng.integers(0, len(categories), ROW_COUNT)),
        date=pl.Series(rng.integers(19_723, 20_088, ROW_COUNT)).cast(pl.Date),  # 365 days of 2024.
    )


def benchmark_reports():
    print_table_header("A report on 10 million rows: five dimensions, eight metrics")
    polars_frame = create_report_frame()
    connection = duckdb.connect()
    connection.from_arrow(polars_frame.to_arrow()).create("predictions")
    expected = connection.sql(REPORT_SQL).pl().sort("mae")
    peers = {"DuckDB `GROUPING SETS`": measure_best_time(lambda: connection.sql(REPORT_SQL).pl())}

    def build_report(frame, options=REPORT_DIMENSIONS):
        return frame.regmetrics.report("y", "p", metrics=CORE_METRICS, **options)

    for library, frame in (("Polars", polars_frame), ("pandas", polars_frame.to_pandas())):
        first_call_seconds = time_call(partial(build_report, frame))
        seconds = measure_best_time(lambda frame=frame: build_report(frame).table)
        table = pl.DataFrame(build_report(frame).table)
        wide_table = table.pivot("metric", index=["dimension", "segment"], values="value")
        assert_metrics_equal(wide_table.sort("mae"), expected)
        print_comparison(library, seconds, peers)
        if library == "Polars":
            print_comparison("Polars, first call", first_call_seconds, peers)

    print()
    for case, options in (
        ("five dimensions", REPORT_DIMENSIONS),
        ("100,000 segments", {"by": "k"}),
    ):
        start_time = time.perf_counter()
        html = build_report(polars_frame, options).html
        seconds = time.perf_counter() - start_time
        print(f"- HTML report, {case}: {seconds:.1f} s, {len(html.encode()) / 1e6:.2f} MB")
    command = [shutil.which("frame-metrics", path=Path(sys.executable).parent), "--help"]
    seconds = measure_best_time(partial(subprocess.check_output, command))
    print(f"- `frame-metrics --help`: {seconds:.2f} s")


def bootstrap_with_scipy(frame):
    for _, absolute_errors in (frame["p"] - frame["y"]).abs().groupby(frame["k"]):
        bootstrap((absolute_errors.to_numpy(),), np.mean, n_resamples=1000, method="percentile")


def bootstrap_with_fairlearn(frame):
    MetricFrame(
        metrics=mean_absolute_error,
        y_true=frame["y"],
        y_pred=frame["p"],
        sensitive_features=frame["k"],
        n_boot=100,
        ci_quantiles=[0.025, 0.975],
    )


def benchmark_intervals():
    print_table_header("Intervals")
    for segment_count in (100, 100_000):
        accessor = create_predictions(ROW_COUNT, segment_count).regmetrics
        evaluate = partial(accessor.evaluate, "y", "p", metrics=CORE_METRICS, by="k")
        print_comparison(
            f"10 million rows, {segment_count:,} segments",
            measure_best_time(partial(evaluate, ci=0.95)),
            {"without intervals": measure_best_time(evaluate)},
        )
    tracemalloc.start()
    evaluate(ci=0.95)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    frame = create_predictions(max(scale_size(100_000), 1000), 20).to_pandas()
    evaluate = partial(frame.regmetrics.evaluate, "y", "p", metrics="mae", by="k", ci=0.95)
    seconds = measure_best_time(evaluate)
    for peer, peer_seconds in {
        "fairlearn, 100 resamples": time_call(partial(bootstrap_with_fairlearn, frame)),
        "SciPy, 1,000 resamples": measure_best_time(partial(bootstrap_with_scipy, frame)),
    }.items():
        print_comparison("MAE, 100,000 rows, 20 segments", seconds, {peer: peer_seconds})

    print(f"\n- intervals for 100,000 segments: {peak_bytes / 1e6:.0f} MB for 240 MB of input")
    frame, features = simulate_features(0, scale_size(1_000_000), planted=True, feature_count=10)
    seconds = time_call(partial(frame.regmetrics.weak_segments, "y", "p", features=features))
    print(f"- weak segments, 10 features, 1 million rows: {seconds:.2f} s")


if __name__ == "__main__":
    run_parts(
        {
            "small": benchmark_small_frames,
            "expressions": benchmark_expressions,
            "reports": benchmark_reports,
            "intervals": benchmark_intervals,
        }
    )
