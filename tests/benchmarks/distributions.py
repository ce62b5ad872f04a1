"""Time sample CRPS against scoringrules, and WIS on quantile rows against Polars.

python -m tests.benchmarks.distributions [samples] [quantiles]

scoringrules' fastest backend needs Numba, which lags behind NumPy's releases. So it runs in the
interpreter that SCORINGRULES_PYTHON names: one with `pip install scoringrules numba`.
"""

import json
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import polars as pl

import frame_metrics as fm
from frame_metrics.planning.forecasts import DEFAULT_LEVELS
from tests.benchmarks.timing import (
    measure_best_time,
    print_comparison,
    print_table_header,
    run_parts,
    scale_size,
)

FORECAST_COUNT = scale_size(200_000)
SAMPLE_COUNT = 100
QUANTILE_ROW_COUNT = scale_size(20_000_000)
UNIT = ["location", "reference_date", "horizon"]
# Prints the best time and the score of each backend, with its fastest estimators of this CRPS.
PEER_SCRIPT = """
import json, sys, timeit
import numpy as np, scoringrules
forecast_count, sample_count = map(int, sys.argv[1:])
generator = np.random.default_rng(0)
actual = generator.normal(size=forecast_count)
samples = generator.normal(size=(forecast_count, sample_count))
results = {}
for backend in ("numba", "numpy"):
    for estimator in ("qd", "pwm"):
        scoringrules.set_config(numba=backend == "numba")
        def score():
            return scoringrules.crps_ensemble(actual, samples, estimator=estimator).mean()
        value = float(score())
        results[f"{backend} {estimator}"] = min(timeit.repeat(score, number=1, repeat=3)), value
print(json.dumps(results))
"""


def create_samples(forecast_count):
    generator = np.random.default_rng(0)
    actual = generator.normal(size=forecast_count)
    return actual, generator.normal(size=(forecast_count, SAMPLE_COUNT))


def measure_extra_megabytes(forecast_count):
    actual, samples = create_samples(forecast_count)
    tracemalloc.start()
    fm.metrics.sample_crps(actual, samples)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes / 1e6


def benchmark_samples():
    interpreter = os.environ.get("SCORINGRULES_PYTHON", sys.executable)
    command = [interpreter, "-c", PEER_SCRIPT, str(FORECAST_COUNT), str(SAMPLE_COUNT)]
    peers = json.loads(subprocess.check_output(command))
    peer_seconds = {f"scoringrules, {name}": seconds for name, (seconds, _) in peers.items()}
    actual, samples = create_samples(FORECAST_COUNT)
    for estimator, peer in (("empirical", "numba qd"), ("fair", "numba pwm")):
        value = fm.metrics.sample_crps(actual, samples, estimator=estimator)
        np.testing.assert_allclose(value, peers[peer][1], rtol=1e-9)

    frame = pl.DataFrame({"y": actual, "samples": samples})
    print_table_header(f"Sample CRPS of {FORECAST_COUNT:,} forecasts of {SAMPLE_COUNT} samples")
    for case, score in {
        "2-D array": lambda: fm.metrics.sample_crps(actual, samples),
        "Polars array column": lambda: frame.regmetrics.sample_crps("y", "samples"),
    }.items():
        print_comparison(case, measure_best_time(score), peer_seconds)
    for count in (FORECAST_COUNT, 4 * FORECAST_COUNT):
        print(f"\nExtra memory for {count:,} forecasts: {measure_extra_megabytes(count):.1f} MB")


def create_quantile_rows():
    """Create a hub's rows: 10 models, 50 locations, 4 horizons and 23 levels, by week."""
    week_count = max(round(QUANTILE_ROW_COUNT / (10 * 50 * 4 * len(DEFAULT_LEVELS))), 1)
    generator = np.random.default_rng(0)
    dimensions = {
        "model_id": [f"team{index}-model" for index in range(10)],
        "reference_date": np.datetime64("2018-01-06")
        + np.arange(0, 7 * week_count, 7).astype("m8[D]"),
        "location": [f"{index:02}" for index in range(50)],
        "horizon": range(4),
    }
    models, tasks, *other_dimensions = (
        pl.DataFrame({name: dimensions[name]}) for name in dimensions
    )
    for dimension in other_dimensions:
        tasks = tasks.join(dimension, how="cross", maintain_order="left_right")
    tasks = tasks.with_columns(y=generator.lognormal(5, 1, len(tasks)))
    forecasts = models.join(tasks, how="cross", maintain_order="left_right")
    forecasts = forecasts.with_columns(
        value=pl.col("y") * generator.lognormal(0, 0.3, len(forecasts))
    )
    levels = pl.DataFrame({"level": DEFAULT_LEVELS})
    rows = forecasts.join(levels, how="cross", maintain_order="left_right")
    return rows.with_columns(pl.col("value") * (0.5 + pl.col("level"))).rechunk()


def benchmark_quantiles():
    """Both peers use the streaming engine, which is faster than the in-memory one here."""
    rows = create_quantile_rows()
    residual = pl.col("y") - pl.col("value")
    loss = 2 * (pl.col("level") * residual - residual.clip(upper_bound=0))

    def score_forecasts():
        """Average per forecast, and drop those without every level. Duplicates are not found."""
        forecasts = rows.lazy().group_by("model_id", *UNIT).agg(wis=loss.mean(), levels=pl.len())
        complete = forecasts.filter(pl.col("levels") == len(DEFAULT_LEVELS))
        return complete.group_by("model_id").agg(pl.col("wis").mean()).collect(engine="streaming")

    def score_rows():
        """Ignore the forecasts, which is right only if every one is complete and valid."""
        return rows.lazy().group_by("model_id").agg(wis=loss.mean()).collect(engine="streaming")

    def score():
        return rows.regmetrics.evaluate(
            "y",
            "value",
            metrics="wis",
            model="model_id",
            quantile_level="level",
            forecast_unit=UNIT,
        )

    expected = score_forecasts().sort("model_id")["wis"]
    np.testing.assert_allclose(score()["wis"], expected, rtol=1e-9)
    seconds = measure_best_time(score)
    print_table_header(f"WIS by model from {len(rows):,} quantile rows")
    for case, peer in (("Peer per forecast", score_forecasts), ("Peer per row", score_rows)):
        print_comparison(case, seconds, {"Polars": measure_best_time(peer)})


if __name__ == "__main__":
    run_parts({"samples": benchmark_samples, "quantiles": benchmark_quantiles})
