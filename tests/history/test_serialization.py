"""The digests of stored aggregates are those of release 0.2.0, for every built-in metric.

`format_1_digests.json` was recorded with the serialization code of 0.2.0. Never regenerate it: a
changed digest orphans every period that users have stored for that metric.
"""

import copy
import datetime as dt
import hashlib
import json
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

import frame_metrics as fm
from tests.catalogue import ALL_METRICS

EXPECTED = json.loads(Path(__file__).with_name("format_1_digests.json").read_text())
PANEL = {"series": "store", "order_by": "ds", "train": True}
SCENARIOS = {
    "plain": {},
    "weighted": {"weight": "w", "missing": "raise"},
    "totals": {"totals": [("store", "ds")]},
    "weighted_totals": {"totals": [("store", "ds")], "weight": "w", "missing": "raise"},
    "panel": PANEL,
    "weighted_panel_with_step": {**PANEL, "weight": "w", "step": "1d"},
    "panel_dropping_rows": {**PANEL, "leading_zeros": "drop", "undefined": "drop"},
    "panel_totals": {**PANEL, "totals": [("store", "ds")]},
}
QUICK_SCENARIOS = ("weighted_totals", "panel")


def make_frame(first_date, day_count):
    dates = [first_date + dt.timedelta(days=offset) for offset in range(day_count)]
    actual = np.random.default_rng(0).uniform(5, 10, 2 * day_count)
    return pl.DataFrame(
        {
            "store": ["a"] * day_count + ["b"] * day_count,
            "ds": dates * 2,
            "y": actual,
            "p": actual + 1,
            "lo": actual - 1,
            "hi": actual + 2,
            "w": 2.0,
        }
    )


def compute_digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def describe_stored_period(directory, metrics, options):
    """Store one period, and return the parts of its file that identify its aggregate state."""
    if "train" in options:
        options = {**options, "train": make_frame(dt.date(2026, 5, 1), 5)}
    history = fm.History(directory)
    report = make_frame(dt.date(2026, 6, 1), 3).regmetrics.report(
        "y", "p", metrics=metrics, time="ds", every="1w", engine="numpy", history=history, **options
    )
    history.add(report)
    schema = pq.read_schema(directory / "2026-06-01.parquet")
    header = json.loads(schema.metadata[b"frame_metrics"])
    [shard] = header["shards"]
    recipes = shard["dimensions"][-1]["recipes"]
    assert not any(name.startswith("state ") for name in schema.names)
    file_columns = [item for stored in shard["dimensions"] for item in stored["columns"].items()]
    assert {file_column for _, file_column in file_columns} <= set(schema.names)
    state_columns = sorted({name for name, _ in file_columns if name.startswith("state ")})
    return {
        "options": shard["options"],
        "dimensions": [
            [item["name"], item["keys"], item["totals"]] for item in shard["dimensions"]
        ],
        "state_columns": [name.removeprefix("state ") for name in state_columns],
        # A recipe contains the name of each state column that its metric reads.
        "recipes": {name: recipe and compute_digest(recipe) for name, recipe in recipes.items()},
    }


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param(name, marks=() if name in QUICK_SCENARIOS else pytest.mark.slow)
        for name in SCENARIOS
    ],
)
def test_add_writes_the_digests_of_release_0_2_0(tmp_path, scenario):
    expected = dict(EXPECTED[scenario])
    del expected["header_keys"]  # the layout of the header is that of format 2
    metrics = {name: ALL_METRICS[name] for name in expected["recipes"]}
    if "d2_pinball" in metrics:  # 0.2.0 stored it for totals, which now reject it
        metrics["d2_pinball"] = copy.replace(metrics["d2_pinball"], scores_quantiles=False)
    stored = describe_stored_period(tmp_path, metrics, SCENARIOS[scenario])
    assert stored["recipes"] == expected["recipes"]
    assert stored == expected
