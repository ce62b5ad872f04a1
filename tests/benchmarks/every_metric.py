"""Time every metric through every interface, against a direct Polars expression.

python -m tests.benchmarks.every_metric [frames] [expressions]

`ROWS` is a comma-separated list of row counts. Every result of a frame is checked against the peer.
Each expression is checked once, in a `group_by` on rows with missing values.
"""

import os
import statistics
from collections import defaultdict
from functools import partial

import polars as pl

from tests.benchmarks.polars_peers import build_guarded_metrics, build_unguarded_metrics
from tests.benchmarks.timing import (
    assert_metrics_equal,
    measure_with_result,
    run_parts,
    scale_size,
)
from tests.catalogue import ALL_METRICS, METRIC_OPTIONS, create_sample_frame

ROW_COUNTS = [scale_size(int(text)) for text in os.environ.get("ROWS", "1000000").split(",")]
MAX_LISTED_METRICS = 8


def create_time_ordered_frame(row_count, missing_fraction=0.0):
    segment_count = min(100, row_count // 100)
    return create_sample_frame(0, row_count, segment_count, missing_fraction).sort("t")


def print_summary(title, ratios, target):
    """`ratios[row_count, interface][metric]` is the speedup over the peer."""
    print(f"\n### {title}\n\n| Rows | Interface | Geometric mean | Lowest | Below {target}x |")
    print("|--:|---|--:|---|---|")
    for (row_count, interface), ratio_by_metric in ratios.items():
        metrics = sorted(ratio_by_metric, key=ratio_by_metric.get)
        slow_metrics = [name for name in metrics if ratio_by_metric[name] < target]
        if len(slow_metrics) > MAX_LISTED_METRICS:
            listing = f"{len(slow_metrics)} of {len(metrics)}"
        else:
            listing = ", ".join(f"{name} {ratio_by_metric[name]:.2f}" for name in slow_metrics)
        mean = statistics.geometric_mean(ratio_by_metric.values())
        lowest = ratio_by_metric[metrics[0]]
        print(
            f"| {row_count:,} | {interface} | {mean:.2f}x | {lowest:.2f}x | {listing or 'none'} |"
        )


def call_metric(frame, name, **options):
    method = getattr(frame.regmetrics, name)
    return method("y", "p", engine="compiled", **METRIC_OPTIONS[name], **options)


def build_frame_interfaces(frame):
    """Return functions from a metric's name to its values by segment."""
    pandas_frame = frame.to_pandas()
    return {
        "pandas": partial(call_metric, pandas_frame, by="k"),
        "pandas groupby": lambda name: call_metric(pandas_frame.groupby("k"), name),
        "Polars": partial(call_metric, frame, by="k"),
        "LazyFrame": lambda name: call_metric(frame.lazy(), name, by="k").collect(),
    }


def build_expression_contexts(frame):
    """Return functions that evaluate an expression on `frame`, one for each Polars context."""
    lazy_frame = frame.lazy()
    rolling_frame = frame[: max(len(frame) // 40, 1000)]
    return {
        "select": frame.select,
        "group_by": lambda expression: frame.group_by("k").agg(expression),
        "over": lambda expression: frame.select(expression.over("k")),
        "rolling": lambda expression: rolling_frame.rolling("t", period="28i").agg(expression),
        "lazy select": lambda expression: lazy_frame.select(expression).collect(),
        "lazy group_by": lambda expression: lazy_frame.group_by("k").agg(expression).collect(),
    }


def benchmark_frames():
    peers = build_unguarded_metrics()
    ratios = defaultdict(dict)
    for row_count in ROW_COUNTS:
        frame = create_time_ordered_frame(row_count)
        interfaces = build_frame_interfaces(frame)
        run_peer = build_expression_contexts(frame)["lazy group_by"]
        warmup_frame = frame[:1000].to_pandas()
        for name in ALL_METRICS:
            peer_seconds, expected = measure_with_result(run_peer, peers[name].alias(name))
            call_metric(warmup_frame, name, by="k")  # Compiles the kernels.
            for interface, run_metric in interfaces.items():
                seconds, result = measure_with_result(run_metric, name)
                table = result.reset_index() if "pandas" in interface else result
                table.columns = ["k", name]  # The original name includes the options.
                assert_metrics_equal(table, expected, [name], ["k"])
                ratios[row_count, interface][name] = peer_seconds / seconds
    print_summary("Frames, against a lazy query without guards", ratios, target=1)


def benchmark_expressions():
    peers = build_guarded_metrics()
    expressions = {
        name: pl.col("y").regmetrics.evaluate("p", metrics={name: metric})[0]
        for name, metric in ALL_METRICS.items()
    }
    aggregate = build_expression_contexts(create_time_ordered_frame(3000, 0.1))["group_by"]
    for name, expression in expressions.items():
        expected = aggregate(peers[name].alias(name))
        assert_metrics_equal(aggregate(expression), expected, [name], ["k"])

    ratios = defaultdict(dict)
    for row_count in ROW_COUNTS:
        contexts = build_expression_contexts(create_time_ordered_frame(row_count))
        for interface, evaluate in contexts.items():
            for name, expression in expressions.items():
                peer_seconds, _ = measure_with_result(evaluate, peers[name])
                seconds, _ = measure_with_result(evaluate, expression)
                ratios[row_count, interface][name] = peer_seconds / seconds
    title = "Expressions, against guarded peers; `rolling` uses 1/40 of the rows"
    print_summary(title, ratios, target=0.5)


if __name__ == "__main__":
    run_parts({"frames": benchmark_frames, "expressions": benchmark_expressions})
