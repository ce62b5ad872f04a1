"""The public API calls whose outputs `test_frozen_outputs.py` compares with a fixture.

`CALLS` maps a case name to a function of no arguments. Each runs in an empty working directory.
"""

import datetime as dt
import json
import math
import random
import shlex
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

import frame_metrics as fm
from frame_metrics.cli.commands import run_command

MODELS = ["p", "q"]
METRICS = ["a20", "mae", "rmse", "wmape", "bias", "r2", "medae"]
MERGEABLE_METRICS = ["a20", "mae", "r2"]
SCALED_METRICS = ["mase", "rmsse", "mda", "theil_u2", "mae"]
PANEL = {"series": "store", "order_by": "day"}
FIRST_DAY = dt.date(2024, 1, 3)
TRAIN_DAY_COUNT = 35
SCORED_DAY_COUNT = 42
STORE_COUNT = 8

REQUIRED_OPTIONS = {
    "tolerance": 0.15,
    "quantile": 0.8,
    "n_features": 2,
    "power": 1.5,
    "baseline": "q",
    "lower": "lo",
    "upper": "hi",
    "level": 0.8,
    "columns": ["lo", "p", "hi"],
    "quantiles": [0.1, 0.5, 0.9],
    "std": "lo",
}

CALLS = {}


def draw_normal(generator):
    """Box-Muller transform of `random()`, the one stream that Python keeps stable."""
    radius = math.sqrt(-2 * math.log(1 - generator.random()))
    return radius * math.cos(2 * math.pi * generator.random())


@cache
def build_sales():
    """Build a daily panel with two models. Model p is noisier in the region "south"."""
    generator = random.Random(23)
    rows = []
    for store_index in range(STORE_COUNT):
        region = ["east", "north", "south"][store_index % 3]
        for day_index in range(TRAIN_DAY_COUNT + SCORED_DAY_COUNT):
            level = 20 + 6 * store_index + 3 * (day_index % 7)
            actual = round(level * math.exp(0.2 * draw_normal(generator)), 1)
            noise = 0.4 if region == "south" else 0.1
            predicted = round(actual * math.exp(0.02 + noise * draw_normal(generator)), 2)
            day = FIRST_DAY + dt.timedelta(days=day_index)
            rows.append(
                {
                    "store": f"s{store_index}",
                    "region": region,
                    "day": day,
                    "day_index": day_index,
                    "cutoff": day - dt.timedelta(days=day_index % 7 + 1),
                    "fold": int(generator.random() * 5),
                    "repeat": day_index % 2,
                    "price": round(1 + 99 * generator.random(), 2),
                    "y": actual,
                    "p": predicted,
                    "q": round(actual * math.exp(0.3 * draw_normal(generator)), 2),
                    "lo": round(predicted * 0.8, 2),
                    "hi": round(predicted * 1.3, 2),
                    "w": 1 + int(generator.random() * 4),
                }
            )
    return pl.DataFrame(rows)


@cache
def build_dataset(name):
    sales = build_sales()
    is_train = pl.col("day_index") < TRAIN_DAY_COUNT
    scored = sales.filter(~is_train)
    row_index = pl.int_range(pl.len())
    match name:
        case "all":
            return sales
        case "train":
            return sales.filter(is_train)
        case "scored":
            return scored
        case "missing":
            return scored.with_columns(
                y=pl.when(row_index % 31 == 3).then(0.0).when(row_index % 29 != 5).then("y"),
                p=pl.when(row_index % 23 != 7).then("p"),
                w=pl.when(row_index % 41 != 11).then("w"),
                region=pl.when(row_index % 17 != 2).then("region"),
                price=pl.when(row_index % 37 != 1).then("price"),
            )
        case "long":
            keys = ["store", "region", "day", "y", "w"]
            return scored.unpivot(MODELS, index=keys, variable_name="name")[:-3]


def build_frame(name="scored", backend="pandas"):
    frame = build_dataset(name)
    match backend:
        case "pandas":
            return frame.to_pandas()
        case "polars":
            return frame
        case "lazy":
            return frame.lazy()
        case "duckdb":
            import duckdb

            return duckdb.from_arrow(frame.to_arrow())


def call_method(method, *args, dataset="scored", backend="pandas", **options):
    if "train" in options:
        options["train"] = build_frame(options["train"], backend)
    accessor = fm.regmetrics(build_frame(dataset, backend))
    return getattr(accessor, method)(*args, **options)


def add_call(name, method, *args, backends=("pandas",), **options):
    for backend in backends:
        call = partial(call_method, method, *args, backend=backend, **options)
        CALLS[f"{name}-{backend}"] = call


def add_evaluate(name, predicted="p", metrics=METRICS, **options):
    add_call(name, "evaluate", "y", predicted, metrics=metrics, **options)


def register_call(function):
    CALLS[function.__name__.removeprefix("run_")] = function
    return function


EVERY_BACKEND = ("pandas", "polars", "lazy", "duckdb")
IN_PROCESS = ("pandas", "polars", "lazy")
PANDAS_AND_SQL = ("pandas", "duckdb")


def build_every_metric():
    """Build each built-in metric, with a value for each option that has no default."""
    metrics = {}
    for name, family, options in fm.catalog().select("name", "family", "options").rows():
        if family == "custom" or name == "sample_crps":
            continue
        values = {key: REQUIRED_OPTIONS[key] for key in options if key in REQUIRED_OPTIONS}
        metrics[name] = getattr(fm.metrics, name)(**values)
    return metrics


def evaluate_every_metric(**options):
    """Return the values by metric name, so that a new metric does not alter the comparison."""
    metrics = build_every_metric()
    table = call_method("evaluate", "y", "p", metrics=metrics, **options)
    return {name: list(table[name]) for name in metrics}


for _name, _options in {
    "plain": {},
    "weighted": {"weight": "w", "by": "region", **PANEL},
    "missing": {"dataset": "missing", "backend": "polars", "by": "region"},
    "train": {"train": "train", **PANEL},
}.items():
    CALLS[f"every_metric-{_name}"] = partial(evaluate_every_metric, **_options)

# Keys, weights and reshaping.
add_evaluate("by", MODELS, by="region", weight="w", dataset="missing", backends=EVERY_BACKEND)
add_evaluate("by_two_keys", by=["region", "repeat"], engine="numpy")
add_evaluate("compiled", by="region", weight="w", engine="compiled")
add_evaluate("default_metrics", metrics=["a20", "within(tolerance=0.05)", "mape(zeros='drop')"])
add_evaluate("quantile_bins", by=fm.bins("price", 4), dataset="missing", backends=EVERY_BACKEND)
add_evaluate("edge_bins", metrics="totals", by=fm.bins("p", [30, 55.5]), margins=True)
add_evaluate("weeks", by=fm.period("day", "1w"), backends=EVERY_BACKEND)
add_evaluate("two_periods", by=[fm.period("day", "1mo"), fm.period("day", "2w")])
add_evaluate("horizon", by=fm.horizon(), cutoff="cutoff", backends=EVERY_BACKEND, **PANEL)
add_evaluate("margins", by=["region", "repeat"], margins=True, backends=EVERY_BACKEND)
add_evaluate("long_form", "value", model="name", dataset="long", backends=PANDAS_AND_SQL, **PANEL)
add_evaluate(
    "sum_to",
    MODELS,
    sum_to=["region", fm.period("day", "1w")],
    by="region",
    weight="w",
    dataset="missing",
    backends=EVERY_BACKEND,
)
add_call("single_value", "rmse", "y", "p", backends=EVERY_BACKEND)
add_call("single_by", "mae", "y", "p", by="region", backends=IN_PROCESS)
add_call("single_models", "mae", "y", MODELS, backends=IN_PROCESS)
add_call("single_by_models", "a20", "y", {"first": "p", "second": "q"}, by="region")
add_call("multi_output", "mae", ["y", "lo"], ["p", "hi"], multi_output=[1, 3])

# Forecast panels.
add_evaluate(
    "panel", MODELS, SCALED_METRICS, by="region", train="train", backends=EVERY_BACKEND, **PANEL
)
add_evaluate(
    "cutoff", "p", ["mase", "rmsse"], train="all", cutoff="cutoff", backends=PANDAS_AND_SQL, **PANEL
)
add_evaluate("step", "p", ["mase(season=7)"], step="1d", dataset="missing", **PANEL)
add_evaluate(
    "average_over_series",
    metrics=SCALED_METRICS,
    average_over="series",
    average_weight="price",
    train="train",
    leading_zeros="drop",
    undefined="drop",
    backends=("pandas", "lazy"),
    **PANEL,
)
add_evaluate("average_over_fold", average_over="fold", std=True, backends=PANDAS_AND_SQL)
add_evaluate(
    "summed_train", metrics=["rmsse"], sum_to=["region", "day"], order_by="day", train="train"
)

# Intervals and comparisons under each dependence structure.
for _name, _options in {
    "independent": {"by": "region"},
    "weighted": {"weight": "w", "dataset": "missing"},
    "cluster": {"cluster": "store"},
    "time": {"order_by": "day"},
    "series": {"series": "store"},
    "panel": PANEL,
    "cutoff": {"cutoff": "cutoff", **PANEL},
    "average": {"average_over": "series", **PANEL},
    "folds": {"folds": ["repeat", "fold"]},
    "few_clusters": {"cluster": "store", "by": "region"},
}.items():
    add_evaluate(f"ci_{_name}", ci=0.95, **_options)
    add_call(f"compare_{_name}", "compare", "y", "p", baseline="q", metrics=METRICS, **_options)
add_evaluate("ci_scaled", metrics=["mase", "rmsse"], ci=0.9, train="train", **PANEL)
add_evaluate("ci_ranks", metrics=["spearman", "rae", "pearson", "kge", "smape"], ci=0.9)
add_evaluate("ci_merged", metrics=MERGEABLE_METRICS, ci=0.95, by="region", backends=EVERY_BACKEND)
add_evaluate(
    "ci_merged_panel", metrics=MERGEABLE_METRICS, ci=0.95, backends=("lazy", "duckdb"), **PANEL
)
add_call("compare_all_pairs", "compare", "y", ["p", "q", "lo"], metrics="mae", backends=IN_PROCESS)
add_call("weak_segments", "weak_segments", "y", "p", features=["region", "price"], dataset="all")
add_call("worst_rows", "worst_rows", "y", "p", n=4, row_ids="store", backends=EVERY_BACKEND)
add_call("worst_rows_relative", "worst_rows", "y", "q", n=3, relative=True)


@register_call
def run_tables():
    option_sets = [{"by": "region", "ranks": True}, {"over": "fold"}, {"ci": 0.95, "digits": 2}]
    tables = []
    for options in option_sets:
        table = call_method("table", "y", MODELS, metrics=MERGEABLE_METRICS, **options)
        tables.append([line for line in table.to_markdown().splitlines() if line.startswith("|")])
    return tables


@register_call
def run_windows():
    frame = build_frame("missing").query("store in ['s0', 's1'] and day_index < 47")
    one_series = frame.query("store == 's0'").set_index("day")
    return [
        one_series.rolling(4, min_periods=2).regmetrics.evaluate("y", "p", metrics=METRICS),
        one_series.rolling("3D").regmetrics.mae("y", "p", weight="w"),
        one_series.expanding().regmetrics.r2("y", "p"),
        one_series.resample("W").regmetrics.evaluate("y", "p", metrics=METRICS),
        frame.groupby("store").rolling(3).regmetrics.rmse("y", "p"),
        frame.groupby("region", dropna=False).regmetrics.wmape("y", MODELS),
    ]


@register_call
def run_expressions():
    frame = build_frame("missing", "polars")
    namespace = pl.col("y").regmetrics
    metrics = [*METRICS, "spearman", "rae", "mase"]
    expressions = namespace.evaluate("p", metrics=metrics, weight="w", **PANEL)
    return [
        frame.select(expressions),
        frame.lazy()
        .group_by("repeat")
        .agg(namespace.evaluate("p", metrics=METRICS))
        .sort("repeat"),
        frame.head(8).select(namespace.pct_error("p"), namespace.is_within("p")),
    ]


@register_call
def run_arrays():
    frame = build_frame("missing")
    actual, predicted, weight = (frame[name].to_numpy() for name in ("y", "p", "w"))
    return [
        fm.metrics.mae([10, 20, 30], [11, 22, 33]),
        fm.metrics.rmse(actual, predicted, weight=weight),
        fm.metrics.mae(frame[["y", "lo"]].to_numpy(), frame[["p", "hi"]].to_numpy()),
        fm.metrics.mase(actual, predicted, train=np.arange(9.0) ** 2),
        fm.metrics.coverage(actual, predicted, lower=frame["lo"], upper=frame["hi"]),
        fm.evaluate(actual, {"first": predicted, "second": frame["q"]}, by=frame["region"]),
        fm.evaluate(pl.Series(actual), [predicted, weight], metrics="mae"),
        frame["y"].regmetrics.a20(frame["p"]),
        frame.regmetrics.mae("y", pd.col("p") * 0.9, weight=weight),
        frame.head(8).regmetrics.abs_error("y", "p"),
    ]


def read_report_json(path):
    """Read a report's JSON, with its tables as lists of row values."""
    document = json.loads(Path(path).read_text(encoding="utf-8"))
    for key in ("table", "shared_table"):
        if document[key] is not None:
            document[key] = [list(row.values()) for row in document[key]]
    return document


def serialize_report(report):
    return read_report_json(report.write("serialized.json"))


def build_report(**options):
    return call_method("report", "y", MODELS, **({"metrics": ["wmape", "a20"]} | options))


def run_report(**options):
    return serialize_report(build_report(**options))


CHECKS = [
    "a20>=0.6",
    "wmape<=20% by=region min_rows=30",
    "bias>=-0.5<=0.5 predicted=p severity=warn",
    "n>=1000",
    "missing_share<=0.01",
    "wmape<=3% totals=region,period(day,1w)",
]
for _backend in EVERY_BACKEND:
    CALLS[f"report_checks-{_backend}"] = partial(
        run_report, backend=_backend, dataset="missing", segments=["price"], bins=3, checks=CHECKS
    )
CALLS["report_intervals"] = partial(
    run_report,
    segments=["region", ("region", "repeat")],
    time="day",
    every="2w",
    ci=0.95,
    checks=["a20>=0.8 by=region sure=95%", "wmape baseline=q min_gain=10% by=region sure=95%"],
)
CALLS["report_panel"] = partial(
    run_report, metrics=["mase"], by="region", train="train", checks=["mase baseline=q"], **PANEL
)


@register_call
def run_previous_report():
    build_report(dataset="train", by="region").write("previous.json")
    checks = ["wmape previous=previous.json max_worsening=2% by=region"]
    report = build_report(by="region", checks=checks)
    return [serialize_report(report), report.flat(), fm.read_report("previous.json").table]


@register_call
def run_history():
    history = fm.History("runs")
    options = {"by": "region", "time": "day", "every": "1d", "history": history}
    options["metrics"] = ["wmape", "rmse"]
    sales = build_frame("all").query("day_index < 19")
    history.add(sales.query("day_index < 17").regmetrics.report("y", "p", **options))
    latest = sales.query("day_index >= 17")
    degraded = latest.assign(p=latest["p"].where(latest["region"] != "east", latest["p"] * 3))
    checks = ["wmape drift=14d by=region", "n drift=14d"]
    report = degraded.regmetrics.report("y", "p", checks=checks, **options)
    history.add(report)
    return [
        serialize_report(report),
        history.evaluate(last="7d", by="region"),
        history.evaluate(every="1w"),
        history.explain("wmape", by="region", last="2d", against="14d"),
        serialize_report(history.report(last="3d")),
    ]


@register_call
def run_command_on_csv():
    build_dataset("missing").write_csv("scored.csv")
    arguments = shlex.split(
        "report scored.csv --actual y --predicted p --predicted q -m wmape --weight w --by region "
        "--by 'bins(price,[50])' --time day --every 1mo --check 'wmape<=20% by=region' -o out.json"
    )
    return [run_command(arguments), read_report_json("out.json")]


@register_call
def run_command_with_actuals():
    build_dataset("long").drop("y").write_parquet("predictions.parquet")
    build_dataset("scored").select("store", "day", "y").write_csv("actuals.csv")
    arguments = shlex.split(
        "report predictions.parquet --actuals actuals.csv --on store,day --actual y "
        "--predicted value --model name -m mae --totals-by 'region,period(day,1w)' -o out.json"
    )
    return [run_command(arguments), read_report_json("out.json")]
