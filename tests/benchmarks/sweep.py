"""Time each feature at several sizes, to find superlinear growth and losses to direct code.

python -m tests.benchmarks.sweep [part of a case's name ...]

Times are the processor time of a repeated call, summed over threads, which other load distorts
little. A cell is our milliseconds and, if the case has a peer, the peer's time over ours.
"""

import datetime as dt
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cached_property, partial
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
lazy import duckdb

import frame_metrics as fm
from tests.benchmarks.timing import (
    CORE_METRICS,
    CORE_METRICS_POLARS,
    CORE_METRICS_SQL,
    build_polars_metrics,
    build_sql_metrics,
    create_predictions,
    scale_size,
)
lazy from frame_metrics.cli.commands import run_command

FIRST_DAY = dt.date(2026, 1, 1)
PANEL = {"series": "series", "order_by": "day"}
# A tenfold input that takes more than this many times as long is marked as superlinear.
MAX_GROWTH = 15
MIN_RATIO = 0.5


class Size(NamedTuple):
    row_count: int = max(scale_size(70_000), 4000)
    segment_count: int = 17
    model_count: int = 3
    period_count: int = 23


BASE_SIZE = Size()
SIZES = {
    "Small": Size(row_count=BASE_SIZE.row_count // 10),
    "Base": BASE_SIZE,
    "10x rows": Size(row_count=10 * BASE_SIZE.row_count),
    "10x segments": Size(segment_count=10 * BASE_SIZE.segment_count),
    "10x models": Size(model_count=10 * BASE_SIZE.model_count),
    "10x periods": Size(period_count=10 * BASE_SIZE.period_count),
}


class Inputs:
    """One daily panel in the form of each interface. Each form is created on first use."""

    def __init__(self, size, directory):
        self.size = size
        self.directory = directory
        self.models = [f"p{index}" for index in range(size.model_count)]
        rng = np.random.default_rng(1)
        row_index = pl.int_range(pl.len())
        series = row_index // size.period_count
        self.frame = create_predictions(size.row_count).with_columns(
            series=series,
            k="seg " + (series % size.segment_count).cast(pl.String),
            day=pl.lit(FIRST_DAY) + pl.duration(days=row_index % size.period_count),
            w=rng.uniform(size=size.row_count),
            **{name: pl.col("y") * rng.lognormal(0, 0.2, size.row_count) for name in self.models},
        )

    @cached_property
    def pandas(self):
        return self.frame.to_pandas()

    @cached_property
    def relation(self):
        connection = duckdb.connect()
        connection.from_arrow(self.frame.to_arrow()).create("predictions")
        return connection.table("predictions")

    @cached_property
    def long(self):
        return self.frame.drop("p").unpivot(
            self.models, index=["series", "k", "day", "y"], variable_name="model", value_name="p"
        )

    @cached_property
    def disjoint(self):
        """A long frame in which each series has one of 30 times as many models."""
        model = pl.col("series") % (30 * self.size.model_count)
        return self.frame.with_columns(model="model " + model.cast(pl.String))

    @cached_property
    def quantiles(self):
        levels = pl.DataFrame({"level": [0.1, 0.25, 0.5, 0.75, 0.9]})
        rows = self.frame.head(len(self.frame) // len(levels)).join(levels, how="cross")
        return rows.with_columns(p=pl.col("p") * (0.5 + pl.col("level")))

    @cached_property
    def report(self):
        return build_report(self)

    @cached_property
    def history(self):
        history = fm.History(self.directory / "history")
        history.add(build_report(self, history=history))
        return history

    def get_path(self, suffix):
        path = self.directory / f"predictions.{suffix}"
        if not path.exists():
            getattr(self.frame.select("y", "p", "k", "day"), f"write_{suffix}")(path)
        return path


class Case(NamedTuple):
    """Our call and, where there is any, the obvious code for the same result."""

    run: Callable[[Inputs], object]
    run_peer: Callable[[Inputs], object] | None = None


def evaluate(frame, predicted="p", metrics=CORE_METRICS, **options):
    return fm.regmetrics(frame).evaluate("y", predicted, metrics=metrics, **options)


def aggregate(frame, keys, expressions=CORE_METRICS_POLARS):
    return frame.lazy().group_by(keys).agg(**expressions).collect()


def build_model_expressions(models):
    return {
        f"{model} {name}": expression
        for model in models
        for name, expression in build_polars_metrics(model).items()
        if name in CORE_METRICS
    }


def aggregate_models(data):
    return aggregate(data.frame, "k", build_model_expressions(data.models))


def aggregate_relation(data):
    columns = [build_sql_metrics(model)[name] for model in data.models for name in CORE_METRICS]
    return data.relation.aggregate(", ".join(["k", *columns]), "k").pl()


def aggregate_mase(frame, keys):
    naive_error = pl.col("y").diff().abs().mean()
    mase = (pl.col("p") - pl.col("y")).abs().mean() / naive_error
    by_series = aggregate(frame.sort("day"), [*keys, "series"], {"mase": mase})
    return aggregate(by_series, keys, {"mase": pl.col("mase").mean()})


def aggregate_totals(data):
    totals = aggregate(data.frame, ["k", "day"], {name: pl.sum(name) for name in ("y", "p")})
    return aggregate(totals, "k")


def aggregate_pinball_loss(data):
    error = pl.col("y") - pl.col("p")
    loss = pl.max_horizontal(pl.col("level") * error, (pl.col("level") - 1) * error)
    return aggregate(data.quantiles, "k", {"wis": 2 * loss.mean()})


def build_report(data, **options):
    return data.frame.regmetrics.report("y", data.models, by="k", time="day", every="1d", **options)


def add_to_new_history(data):
    with tempfile.TemporaryDirectory(dir=data.directory) as directory:
        fm.History(directory).add(data.report)


def query_history_files(data):
    files = data.history.path / "*.parquet"
    return duckdb.sql(
        f"SELECT segment, predicted, sum(n * mae) / sum(n) FROM '{files}' "
        "WHERE dimension = 'k' GROUP BY ALL"
    ).df()


def report_file(suffix, data):
    arguments = ["--actual", "y", "--predicted", "p", "--by", "k"]
    with redirect_stdout(StringIO()):
        assert run_command(["report", str(data.get_path(suffix)), *arguments]) == 0


def query_file(suffix, data):
    path = data.get_path(suffix)
    return duckdb.sql(f"SELECT k, {CORE_METRICS_SQL} FROM '{path}' GROUP BY ROLLUP (k)").fetchall()


def compute_pandas_errors(data):
    return (data.pandas["p"] - data.pandas["y"]).abs()


MAE = build_polars_metrics()["mae"]
CASES = {
    "arrays: `mae`": Case(
        lambda data: fm.metrics.mae(data.frame["y"].to_numpy(), data.frame["p"].to_numpy()),
        lambda data: np.abs(data.frame["y"].to_numpy() - data.frame["p"].to_numpy()).mean(),
    ),
    "Polars: `evaluate`": Case(
        lambda data: evaluate(data.frame, data.models, by="k"), aggregate_models
    ),
    "pandas: `evaluate`": Case(
        lambda data: evaluate(data.pandas, data.models, by="k"), aggregate_models
    ),
    "LazyFrame: `evaluate`": Case(
        lambda data: evaluate(data.frame.lazy(), data.models, by="k").collect(), aggregate_models
    ),
    "DuckDB: `evaluate`": Case(
        lambda data: evaluate(data.relation, data.models, by="k").pl(), aggregate_relation
    ),
    "expressions: `evaluate`": Case(
        lambda data: (
            data.frame.lazy()
            .group_by("k")
            .agg(pl.col("y").regmetrics.evaluate("p", metrics=CORE_METRICS))
            .collect()
        ),
        lambda data: aggregate(data.frame, "k"),
    ),
    "pandas: `groupby`": Case(
        lambda data: data.pandas.groupby("k").regmetrics.mae("y", "p"),
        lambda data: compute_pandas_errors(data).groupby(data.pandas["k"]).mean(),
    ),
    "pandas: `rolling`": Case(
        lambda data: data.pandas.rolling(data.size.period_count).regmetrics.mae("y", "p"),
        lambda data: compute_pandas_errors(data).rolling(data.size.period_count).mean(),
    ),
    "`transform`": Case(
        lambda data: data.frame.regmetrics.transform("y", "p", metric="mae", by="k"),
        lambda data: data.frame.select(MAE.over("k")),
    ),
    "`worst_rows`": Case(
        lambda data: data.frame.regmetrics.worst_rows("y", "p"),
        lambda data: data.frame.top_k(10, by=(pl.col("p") - pl.col("y")).abs()),
    ),
    "`weight=`": Case(
        lambda data: evaluate(data.frame, by="k", weight="w"),
        lambda data: aggregate(
            data.frame, "k", {name: build_polars_metrics("p", "w")[name] for name in CORE_METRICS}
        ),
    ),
    "`medae`": Case(
        lambda data: evaluate(data.frame, metrics="medae", by="k"),
        lambda data: aggregate(data.frame, "k", {"medae": build_polars_metrics()["medae"]}),
    ),
    "`spearman`": Case(
        lambda data: evaluate(data.frame, metrics="spearman", by="k"),
        lambda data: aggregate(data.frame, "k", {"rho": pl.corr("y", "p", method="spearman")}),
    ),
    "`fm.period`": Case(
        lambda data: evaluate(data.frame, by=["k", fm.period("day", "1w")]),
        lambda data: aggregate(data.frame, ["k", pl.col("day").dt.truncate("1w")]),
    ),
    "`fm.bins`": Case(
        lambda data: evaluate(data.frame, by=fm.bins("y", 10)),
        lambda data: aggregate(data.frame, pl.col("y").qcut(10).alias("bin")),
    ),
    "`margins=`": Case(
        lambda data: evaluate(data.frame, by="k", margins=True),
        lambda data: (aggregate(data.frame, "k"), data.frame.select(**CORE_METRICS_POLARS)),
    ),
    "`sum_to=`": Case(
        lambda data: evaluate(data.frame, by="k", sum_to=["k", "day"]), aggregate_totals
    ),
    "`mase` by series": Case(
        lambda data: evaluate(data.frame, metrics="mase", by="k", average_over="series", **PANEL),
        lambda data: aggregate_mase(data.frame, ["k"]),
    ),
    "`model=`": Case(
        lambda data: evaluate(data.long, by="k", model="model"),
        lambda data: aggregate(data.long, ["k", "model"]),
    ),
    "`model=`, LazyFrame": Case(
        lambda data: evaluate(data.long.lazy(), by="k", model="model").collect(),
        lambda data: aggregate(data.long, ["k", "model"]),
    ),
    "`model=`, disjoint": Case(
        lambda data: evaluate(data.disjoint, model="model"),
        lambda data: aggregate(data.disjoint, "model"),
    ),
    "`model=`, disjoint, `mase`": Case(
        lambda data: evaluate(data.disjoint, metrics="mase", model="model", **PANEL),
        lambda data: aggregate_mase(data.disjoint, ["model"]),
    ),
    "`wis` on quantile rows": Case(
        lambda data: evaluate(
            data.quantiles, metrics="wis", by="k", quantile_level="level", **PANEL
        ),
        aggregate_pinball_loss,
    ),
    "`ci=`": Case(lambda data: evaluate(data.frame, data.models, by="k", ci=0.95)),
    "`ci=`, panel": Case(lambda data: evaluate(data.frame, data.models, by="k", ci=0.95, **PANEL)),
    "`ci=`, `medae`": Case(
        lambda data: evaluate(data.frame, data.models, metrics="medae", by="k", ci=0.95)
    ),
    "`compare`": Case(
        lambda data: data.frame.regmetrics.compare("y", data.models, baseline="p", by="k")
    ),
    "`rank_models`": Case(lambda data: data.frame.regmetrics.rank_models("y", data.models, by="k")),
    "`weak_segments`": Case(
        lambda data: data.frame.regmetrics.weak_segments("y", "p", features=["k", "w"])
    ),
    "`table`": Case(lambda data: data.frame.regmetrics.table("y", data.models, by="k").to_latex()),
    "`report`": Case(build_report),
    "`report` with checks": Case(
        lambda data: build_report(
            data, history=data.history, checks=["wmape<=50% by=k", "wmape drift=14d by=k"]
        )
    ),
    "`History.add`": Case(add_to_new_history),
    "`History.evaluate`": Case(lambda data: data.history.evaluate(by="k"), query_history_files),
    "`History.explain`": Case(
        lambda data: data.history.explain("wmape", by="k", last="7d", against="14d")
    ),
    **{
        f"command: {suffix}": Case(partial(report_file, suffix), partial(query_file, suffix))
        for suffix in ("parquet", "csv", "ndjson")
    },
}


def measure_processor_time(function, data):
    """Return the minimum seconds of 2 to 5 calls. The first also creates the inputs."""
    times = []
    while len(times) < 2 or (len(times) < 5 and sum(times[1:]) < 0.05):
        start_time = time.process_time()
        function(data)
        times.append(time.process_time() - start_time)
    return min(times)


def format_row(name, case, inputs_by_size):
    times = {}
    cells = []
    for size_name, data in inputs_by_size.items():
        seconds = times[size_name] = measure_processor_time(case.run, data)
        cell = f"{1000 * seconds:,.1f}"
        if case.run_peer is not None:
            ratio = measure_processor_time(case.run_peer, data) / seconds
            cell += f" ({ratio:.2f}x)" if ratio >= MIN_RATIO else f" (**{ratio:.2f}x**)"
        if seconds > MAX_GROWTH * times.get("Base", seconds):
            cell += " **superlinear**"
        cells.append(cell)
    return f"| {name} | {' | '.join(cells)} |"


def run_sweep(name_parts):
    print(f"| Case | {' | '.join(SIZES)} |\n|---|{'--:|' * len(SIZES)}")
    with tempfile.TemporaryDirectory() as root:
        inputs_by_size = {
            name: Inputs(size, Path(tempfile.mkdtemp(dir=root))) for name, size in SIZES.items()
        }
        for name, case in CASES.items():
            if not name_parts or any(part in name for part in name_parts):
                print(format_row(name, case, inputs_by_size), flush=True)


if __name__ == "__main__":
    run_sweep(sys.argv[1:])
