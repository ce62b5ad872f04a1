"""The total rows of a spreadsheet are an error, unless --total-rows drops or keeps them."""

import polars as pl
import pytest

from frame_metrics.io import total_rows

pytestmark = pytest.mark.usefixtures("input_size")

DATA_ROWS = "g,y,p\na,10,11\nb,-20,-22\nc,35.5,33.5\nd,-40,-43\n"
WITH_SUBTOTALS = DATA_ROWS.replace("c,", "E Total,-10,-11\nc,") + "W Total,-4.5,-9.5\n"
FILES_WITH_TOTALS = {
    "footnote": (DATA_ROWS + "Total,-14.5,-20.5\n\nSource: finance,,\n", 6),
    "rounded": (DATA_ROWS + "Grand Total,-14.4,-20.6\n", 6),
    "unlabelled": (DATA_ROWS + ",-14.5,-20.5\n", 6),
    "first row": (DATA_ROWS.replace("a,", "All,-14.5,-20.5\na,"), 2),
    "subtotals": (WITH_SUBTOTALS + "Total,-14.5,-20.5\n", 4),
    "long file": (DATA_ROWS + "a,1,3\n" * 200 + "Summe,185.5,579.5\n", 206),
    "many subtotals": ("g,y,p\n" + "a,1,3\nb,0,2\nSubtotal,1,5\n" * 100, 4),
}


@pytest.mark.parametrize(
    ("content", "row_number"), FILES_WITH_TOTALS.values(), ids=FILES_WITH_TOTALS
)
def test_report_applies_total_rows_policy(run_report, content, row_number):
    assert f"row {row_number} is a row of totals" in run_report("a.csv", {"a.csv": content})
    assert run_report("a.csv --total-rows drop") == {"all": 2}
    assert run_report("a.csv --total-rows keep")["all"] > 2


@pytest.mark.parametrize(
    "content",
    [
        "g,y,p\nA,10,11\nB,20,19\nC,30,31\nD,60,61\n",
        "y,p\n10,11\n20,19\n30,31\n60,61\n",
        "g,y,p\nA,10,11\nB,20,19\nTotal,30,40\n",
        "g,y,p\nA,1,1\nB,2,2\nTotal Wine,4,4\n",
        "g,y,p\nA,0,0\nB,0,0\nTotal,0,0\n",
        "g,y,p\nA,1000.1,1000.1\nB,2000.1,2000.1\nTotal Wine,3001.1,3001.1\n",
    ],
    ids=range(6),
)
def test_report_keeps_data_rows_that_resemble_totals(run_report, content):
    assert run_report("a.csv", {"a.csv": content}) == run_report("a.csv --total-rows keep")


@pytest.mark.parametrize(
    "summary",
    [
        "Mean,-3.625,-5.125\n",
        "Durchschnitt,-3.6,-5.1\n",
        "Grand Total,-3.63,-5.13\n",
        "Total,-14.5,-20.5\nAvg.,-3.625,-5.125\n",
    ],
)
def test_report_applies_policy_to_row_of_averages(run_report, summary):
    assert "row 6 is a row of" in run_report("a.csv", {"a.csv": DATA_ROWS + summary})
    assert run_report("a.csv --total-rows drop") == {"all": 2}


@pytest.mark.parametrize(
    "rows", ["Good,10,12\nPoor,30,28\nAverage,20,25\n", "Good,5,6\nPoor,5,6\nAverage,5,6\n"]
)
def test_report_keeps_data_row_labelled_average(run_report, rows):
    contents = {"a.csv": "g,y,p\n" + rows}
    assert run_report("a.csv", contents) == run_report("a.csv --total-rows keep")


def test_report_finds_total_beyond_leading_rows(run_report, monkeypatch):
    monkeypatch.setattr(total_rows, "_EDGE_ROWS", 5)
    content = "g,y,p\n" + "a,1,3\n" * 300 + "Total,300,900\n"
    assert "row 302 is a row of totals" in run_report("a.csv", {"a.csv": content})


@pytest.mark.parametrize("suffix", ["csv", "parquet", "ndjson"])
def test_report_does_not_sum_hierarchy_totals_twice(run_report, suffix):
    # The forecast of the total is not the sum of the other forecasts.
    frame = pl.DataFrame({"node": ["u", "__total", "v"], "t": 1, "y": [4, 9, 5], "p": [5, 20, 8]})
    getattr(frame, f"write_{suffix}")(f"a.{suffix}")
    assert "'__total'" in run_report(f"a.{suffix} --totals-by t")
    assert list(run_report(f"a.{suffix} --totals-by t --total-rows drop").values())[-1] == 4
    assert list(run_report(f"a.{suffix} --totals-by t --total-rows keep").values())[-1] == 15
    assert run_report(f"a.{suffix} --by node")["__total"] == 11
