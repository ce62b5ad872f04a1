"""Period files: both formats, SQL on their sums, and files that were rewritten or damaged."""

import shutil
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import frame_metrics as fm
from frame_metrics.history import period_file
from tests.history.helpers import (
    assert_history_matches,
    get_date,
    make_daily_report,
    make_daily_rows,
    select_days,
)
from tests.interfaces import assert_close

FORMAT_1_DIRECTORY = Path(__file__).with_name("format_1")  # written by release 0.2.0
# Never regenerate it. June 1 is whole, after one replacement and an acknowledgement, and June 2 has
# a shard for each key. Both hold FIXTURE_ROWS.
FORMAT_2_DIRECTORY = Path(__file__).with_name("format_2")
FIXTURE_ROWS = pl.DataFrame({"k": list("aabb"), "y": [1.0, 2, 4, 10], "p": [2.0, 2, None, 5]})
FIXTURE_METRICS = ["wmape", "r2", "max_error", "medae"]


def query_history(history, columns, conditions):
    connection = pytest.importorskip("duckdb").connect()
    files = f"read_parquet('{history.path}/*.parquet', union_by_name = true)"
    return connection.sql(f"SELECT {columns} FROM {files} WHERE {conditions}").pl()


def add_fixture_rows(history, day_index):
    rows = FIXTURE_ROWS.with_columns(ds=get_date(day_index))
    history.add(make_daily_report(rows, metrics=FIXTURE_METRICS, by="k"))


def test_add_writes_scores_that_duckdb_reads(history):
    rows = make_daily_rows(2).with_columns(y=pl.col("y") * (pl.col("dept") > 8))
    history.add(make_daily_report(rows, by="dept"))
    stored = query_history(history, 'period, "key dept", n, wmape', "dimension = 'dept'")
    stored = stored.sort("period", "key dept")
    expected = rows.regmetrics.evaluate("y", "p", by=["ds", "dept"])
    assert stored.drop("wmape").rows() == expected.select("ds", "dept", "n").rows()
    assert stored["wmape"].to_list() == pytest.approx(expected["wmape"].to_list())


@pytest.mark.parametrize("options", [{}, {"weight": "w"}])
def test_add_writes_sums_that_sql_rolls_up(history, options):
    formulas = {
        "wmape": "sum(sum_abs_error) / sum(sum_abs_actual)",
        "rmse": "sqrt(sum(sum_squared_error) / sum(sum_weight))",
        "mape": "sum(sum_abs_pct_error) / sum(sum_weight)",
        "pbias": "sum(sum_error) / sum(sum_actual)",
        "mean_predicted": "sum(sum_predicted) / sum(sum_weight)",
        "max_error": "max(max_abs_error)",
    }
    rows = make_daily_rows(4)
    for (dept,), part in rows.group_by("dept"):
        report = make_daily_report(part, by="state", metrics=list(formulas), **options)
        history.add(report, shard=str(dept))
    conditions = "dimension = 'state' AND segment = 'TX' AND period > '2026-06-01'"
    result = query_history(history, ", ".join(formulas.values()), conditions)
    window = select_days(rows, 1, 3).filter(state="TX")
    expected = window.regmetrics.evaluate("y", "p", metrics=list(formulas), **options)
    assert_close(result.row(0), expected.select(*formulas).row(0))


def test_evaluate_reads_metrics_named_like_format_2_columns(history):
    rows = make_daily_rows(2)
    metrics = {"shard": "medae", "SUM_WEIGHT": "mae"}
    history.add(make_daily_report(rows, metrics=metrics))
    expected = rows.regmetrics.evaluate("y", "p", by="ds", metrics=metrics)
    for name in metrics:
        assert_close(history.evaluate(every="1d")[name], expected[name])


def test_add_merges_with_and_upgrades_files_of_release_0_2_0(tmp_path):
    history = fm.History(shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "runs"))
    before = history.evaluate(every="1d", by="k")
    assert history.evaluate(every="1d")["medae"].tolist() == [1, 1]
    add_fixture_rows(history, 2)
    merged = history.evaluate(metrics=["wmape", "r2", "max_error"])
    assert_close(merged.iloc[0, 1:].tolist(), [9, 3, 15 / 36, 1 - 53 / 116, 5])
    assert history.evaluate(every="1d", by="k", end=get_date(1)).equals(before)
    sums = query_history(history, "sum(sum_abs_error), sum(sum_abs_actual)", "dimension = 'k'")
    assert sums.row(0) == (15, 36)


def test_evaluate_merges_files_of_both_formats(history):
    add_fixture_rows(history, 2)
    shutil.copytree(FORMAT_1_DIRECTORY, history.path, dirs_exist_ok=True)
    merged = history.evaluate(metrics=["wmape", "r2", "max_error"])
    assert_close(merged.iloc[0, 1:].tolist(), [9, 3, 15 / 36, 1 - 53 / 116, 5])


def test_history_reads_format_2_fixture(tmp_path):
    history = fm.History(shutil.copytree(FORMAT_2_DIRECTORY, tmp_path / "runs"))
    add_fixture_rows(history, 2)
    metrics = ["wmape", "r2", "max_error"]
    assert_history_matches(history, pl.concat([FIXTURE_ROWS] * 3), metrics=metrics)
    assert fm.History(history.path, shard="b").evaluate(start=get_date(1), end=get_date(1))[
        "medae"
    ].tolist() == [5]
    [entry] = history.list_acknowledgements().itertuples()
    assert (entry.start, entry.segment, entry.note) == ("2026-06-01", "k=a", "outage")
    history.restore(get_date(0))
    assert history.evaluate(end=get_date(0))["n"].tolist() == [2]


@pytest.mark.parametrize(
    ("row_group_size", "write_statistics"), [(None, True), (3, True), (3, False)]
)
def test_evaluate_reads_recompressed_and_sorted_file(history, row_group_size, write_statistics):
    rows = make_daily_rows(2)
    for (is_low,), part in rows.group_by(pl.col("dept") < 10):
        history.add(make_daily_report(part, ["p", "q"], by="state"), shard=str(is_low))
    for path in history.path.glob("*.parquet"):
        table = pq.read_table(path).sort_by("rmse")
        options = {"row_group_size": row_group_size, "write_statistics": write_statistics}
        pq.write_table(table, path, compression="zstd", **options)
    result = history.evaluate(by="state").sort_values(["state", "predicted"])
    expected = rows.regmetrics.evaluate("y", ["p", "q"], by="state")
    for name in ("n", "rmse"):
        assert_close(result[name], expected[name])


def test_evaluate_reads_recompressed_file_of_format_1(tmp_path):
    history = fm.History(shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "runs"))
    expected = history.evaluate(every="1d")
    for path in history.path.iterdir():
        pq.write_table(pq.read_table(path), path, compression="gzip")
    assert history.evaluate(every="1d").equals(expected)


DAMAGES = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "no metadata": lambda path: pl.read_parquet(path.read_bytes()).write_parquet(path),
    "doubled": lambda path: pq.write_table(pa.concat_tables([pq.read_table(path)] * 2), path),
    "no column": lambda path: pq.write_table(pq.read_table(path).drop_columns("sum_weight"), path),
    "another period": lambda path: shutil.copy(path.with_name("2026-06-01.parquet"), path),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_add_replaces_damaged_file_only_with_overwrite(history, damage):
    rows = make_daily_rows(2)
    history.add(make_daily_report(rows))
    DAMAGES[damage](history.path / "2026-06-02.parquet")
    rerun = make_daily_report(select_days(rows, 1, 1), history=history)
    for call in (history.evaluate, lambda: history.add(rerun)):
        with pytest.raises(ValueError, match=r"2026-06-02\.parquet is not a valid"):
            call()
    history.add(rerun, overwrite=True)
    assert_history_matches(history, rows)


def test_history_rejects_newer_format_even_with_overwrite(history, monkeypatch):
    report = make_daily_report(make_daily_rows(1))
    history.add(report)
    monkeypatch.setattr(period_file, "FORMAT_VERSION", 1)
    for call in (history.evaluate, lambda: history.add(report, overwrite=True)):
        with pytest.raises(ValueError, match="has history format 2"):
            call()
