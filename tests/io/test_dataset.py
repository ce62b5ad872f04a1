"""The type of each label or time column is inferred once, from all files."""

import datetime as dt

import polars as pl
import pytest

from frame_metrics.io.columns import ColumnRoles
from frame_metrics.io.dataset import read_dataset
from frame_metrics.io.fragments import ReadContext
from frame_metrics.io.options import ReadOptions

pytestmark = pytest.mark.usefixtures("input_size")

MONTHLY = "a.csv --time t --every 1mo"


def create_contents(*cells):
    """Return a.csv with `cells` in the column t, and an MAE of 1."""
    return {"a.csv": "t,y,p\n" + "".join(f"{cell},1,2\n" for cell in cells)}


@pytest.mark.parametrize(
    ("stored_value", "text", "label"),
    [
        (1.0, "1", "1"),
        (1, "1.0", "1"),
        (1.5, "1.50", "1.5"),
        (True, "True", "true"),
        (dt.datetime(2024, 1, 31), "2024-01-31", "2024-01-31"),
        (2**53 + 1, str(2**53 + 1), str(2**53 + 1)),
    ],
)
def test_report_unifies_key_across_parquet_and_csv(run_report, stored_value, text, label):
    pl.DataFrame({"y": [1], "p": [2], "g": [stored_value]}).write_parquet("a.parquet")
    scores = run_report("a.parquet b.csv --by g", {"b.csv": f"y,p,g\n1,4,{text}\n"})
    assert scores == {"all": 2, label: 2}


def test_report_unifies_series_key_with_training_file(run_report):
    pl.DataFrame({"y": [1, 5], "id": 1, "t": [8, 9]}).write_parquet("past.parquet")
    options = "--train past.parquet --series id --order-by t -m mase"
    assert run_report(f"now.csv {options}", {"now.csv": "y,p,id,t\n5,7,1,10\n"}) == {"all": 0.5}


@pytest.mark.parametrize("labels", [["007", "7"], ["1.1", "1.10"], ["1", "NA"], ["1e3", "1000"]])
def test_report_keeps_distinct_labels_apart(run_report, labels):
    assert set(run_report("a.csv --by t", create_contents(*labels))) == {"all", *labels}


def test_report_ignores_empty_files(run_report):
    pl.DataFrame(schema=dict.fromkeys("ypt", pl.String)).write_parquet("e.parquet")
    contents = create_contents(*(index / 4 for index in range(30)))
    contents |= {"b.csv": "", "c.csv": "t,y,p", "d.json": "[]"}
    expected = run_report("a.csv --by t", contents)
    assert len(expected) == 6
    assert run_report("b.csv a.csv c.csv d.json e.parquet --by t") == expected


def test_report_names_invalid_file_among_merged_files(run_report):
    contents = {f"in/g={day}/a.csv": f"t,y,p\n2024-01-{day},1,{day}\n" for day in (30, 31, 32)}
    assert run_report("in --by g", contents) == {"all": 30, "30": 29, "31": 30, "32": 31}
    message = run_report("in --time t").replace("\\", "/")
    assert "32/a.csv: '2024-01-32' in column 't', row 2" in message


def test_report_infers_date_order_from_all_files(run_report):
    contents = create_contents("01/02/2024") | {"b.csv": "t,y,p\n13/02/2024,1,2\n"}
    assert run_report(f"b.csv {MONTHLY}", contents) == {"all": 1, "2024-02-01": 1}


@pytest.mark.parametrize(
    ("cells", "months"),
    [
        ([201011, 201101], ["2010-11", "2011-01"]),
        (["20101105.0"], ["2010-11"]),
        ([1706745600000], ["2024-02"]),
        ([946684800000], ["2000-01"]),
        (["31/01/99"], ["1999-01"]),
        (["2024-02-01T00:30+0900"], ["2024-02"]),
        (
            ["Thu Feb 01 00:30:00 +0900 2024", "2024-02-01 00:30:00 AM +09", "2024-02-01T00+09"],
            ["2024-02"],
        ),
    ],
)
def test_report_parses_date_formats(run_report, cells, months):
    segments = run_report(MONTHLY, create_contents(*cells))
    assert [segment[:7] for segment in segments] == ["all", *months]


@pytest.mark.parametrize(
    "cell",
    [
        "24/01/15",
        "15.01.24",
        "240115",
        "201013",
        "Jan-24",
        "45306",
        "7",
        "2000.25",
        "1 2 2024",
        "Thu 01/02/2024",
    ],
)
def test_report_requires_format_for_ambiguous_date(run_report, cell):
    assert "--date-format" in run_report(MONTHLY, create_contents(cell))


@pytest.mark.parametrize("date_format", ["%Y-%Y", "%Q", "%", "%G", "%d/%m"])
def test_report_rejects_invalid_date_format(run_report, date_format):
    message = run_report(f"{MONTHLY} --date-format {date_format}", create_contents("1/2/2024"))
    assert f"--date-format {date_format!r}" in message


@pytest.mark.parametrize("options", ["", "--date-format %Y-%m-%dT%H:%M%z"])
def test_report_groups_by_local_time_and_orders_by_instant(run_report, options):
    content = (
        "t,y,p\n2024-10-27T02:10+0100,5,5\n2024-10-27T02:50+0200,2,1\n2024-10-27T00:30+0200,1,1\n"
    )
    command_line = f"a.csv --time t --every 1d --order-by t -m mda {options}"
    assert run_report(command_line, {"a.csv": content}) == {"all": 0.5, "2024-10-27": 0.5}


def test_report_orders_by_integer_steps(run_report):
    content = "t,y,p\n3.0,5,5\n2.0,2,1\n1.0,1,1\n"
    assert run_report("a.csv --order-by t -m mda", {"a.csv": content}) == {"all": 0.5}


@pytest.mark.parametrize("options", ["", "--step 1d"])
def test_report_counts_horizon_in_local_days(run_report, options):
    times = ["2024-03-31T00:00Z", "2024-04-01T00:00+01:00", "2024-04-02T00:00+01:00"]
    rows = [f"0,{horizon},{time},2024-03-30T00:00Z\n" for horizon, time in enumerate(times, 1)]
    command_line = f"a.csv --order-by t --cutoff c --by horizon() {options}"
    scores = run_report(command_line, {"a.csv": "y,p,t,c\n" + "".join(rows)})
    assert scores == {"all": 2, "1": 1, "2": 2, "3": 3}


def test_report_matches_na_markers_by_text_and_value(run_report):
    pl.DataFrame({"y": [1, -999], "p": [3, 5]}).write_parquet("b.parquet")
    contents = {"a.csv": "y,p\n1,3\n-999.0,20\n?,1\n"}
    assert run_report("a.csv b.parquet --na=-999 --na ?", contents) == {"all": 2}


def test_read_dataset_reads_text_file_once(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("g,y,p\n" + "a,1,2\n" * 100)
    roles = ColumnRoles(numbers=["y", "p"], labels=["g"])
    frame = read_dataset([path], roles, ReadContext(ReadOptions())).lazy()
    path.unlink()
    assert frame.collect().rows() == [(1, 2, "a")] * 100
    assert frame.select("p").head(70).collect().shape == (70, 1)


def write_parquet_files(first, second):
    """Write the two Series as the column g of two files, with absolute errors of 1 and 3."""
    pl.DataFrame({"g": first}).with_columns(y=0, p=1).write_parquet("a.parquet")
    pl.DataFrame({"g": second}).with_columns(y=0, p=3).write_parquet("b.parquet")


@pytest.mark.parametrize(
    ("first", "second", "segment_count"),
    [
        (pl.Series([2**60, 2**60 + 1]), pl.Series([0.5]), 3),
        (pl.Series([2**64 - 1, 2**64 - 2], dtype=pl.UInt64), pl.Series([-1]), 3),
        (pl.Series(["1.25", "1.75"]).cast(pl.Decimal(5, 2)), pl.Series([1]), 3),
        (pl.Series([0.1], dtype=pl.Float32), pl.Series([0.1]), 1),
        (pl.Series([1, 2]).cast(pl.Datetime("ns")), pl.Series([1]).cast(pl.Datetime("ms")), 3),
    ],
    ids=range(5),
)
def test_report_widens_labels_without_loss(run_report, first, second, segment_count):
    write_parquet_files(first, second)
    run_report("a.parquet b.parquet --by g")
    assert len(pl.read_csv("scores.csv", infer_schema=False)) == 1 + segment_count


def test_report_keeps_float32_boundary_beside_text_file(run_report):
    pl.DataFrame({"y": [3.0], "p": [3.3]}).cast(pl.Float32).write_parquet("a.parquet")
    pl.DataFrame({"y": [1.0], "p": [1.1]}).cast(pl.Float32).write_parquet("b.parquet")
    assert run_report("a.parquet b.parquet c.csv -m a10", {"c.csv": "y,p\n1,1\n"}) == {"all": 1}


def test_report_rejects_incompatible_stored_types(run_report):
    times = pl.Series([dt.datetime(2024, 1, 1)])
    write_parquet_files(times, times.dt.replace_time_zone("Asia/Tokyo"))
    assert "with one type" in run_report("a.parquet b.parquet --order-by g")
    write_parquet_files(times, pl.Series([1.0]))
    assert "must be numeric" in run_report("a.parquet b.parquet --predicted g")
