"""The join of --actuals to the predictions."""

import datetime as dt
import math
from pathlib import Path

import polars as pl
import pytest

from frame_metrics.cli.commands import run_command

PREDICTIONS = "id,ds,p\n1,2024-01-01,11\n1,2024-01-02,22\n2,2024-01-01,35\n3,2024-01-01,9\n"
ACTUALS = (
    "ds,id,y,state\n2024-01-02,1.0,20,a\n2024-01-01,1.0,10,a\n2024-01-01,2,30,b\n2024-01-01,4,7,c\n"
)
CONTENTS = {"p.csv": PREDICTIONS, "y.csv": ACTUALS}
JOIN = "p.csv --actuals y.csv --on id,ds"


@pytest.mark.usefixtures("input_size")
def test_report_counts_unmatched_rows_as_missing(run_report):
    scores = run_report(f"{JOIN} --by state", CONTENTS)
    assert [scores[segment] for segment in ("all", "a", "b")] == [8 / 3, 1.5, 5]
    assert math.isnan(scores["c"])
    assert math.isnan(scores["(missing)"])
    assert pl.read_csv("scores.csv").select("n", "n_missing").row(0) == (3, 2)


@pytest.mark.parametrize(
    ("command_line", "contents", "fragment"),
    [
        (
            JOIN,
            {"y.csv": ACTUALS + "2024-01-01,2,31,b\n"},
            "actuals have the duplicate key id=2, ds=2024-01-01",
        ),
        (
            JOIN,
            {"p.csv": PREDICTIONS + "3,2024-01-01,9\n"},
            "predictions have the duplicate key id=3",
        ),
        (f"{JOIN} --by shop", {}, "'shop' is in neither"),
        ("p.csv --actuals y.csv", {}, "--actuals requires --on"),
        ("p.csv --on id", {}, "--on requires --actuals"),
        ("p.csv --actuals y.csv --on id,day", {}, "unknown column 'day'"),
    ],
)
def test_report_names_cause_of_invalid_join(run_report, command_line, contents, fragment):
    assert fragment in run_report(command_line, CONTENTS | contents)


def test_report_rejects_join_without_matches(run_report):
    message = run_report(JOIN, CONTENTS | {"y.csv": "id,ds,y\n1,day 1,10\n"})
    assert "no prediction matches an actual by --on id,ds" in message
    assert "day 1" in message


def test_report_joins_actuals_to_long_form_predictions(run_report):
    long_form = "id,ds,m,p\n1,2024-01-01,new,11\n2,2024-01-01,new,31\n1,2024-01-01,old,14\n"
    run_report(f"{JOIN} --model m --series id --order-by ds", CONTENTS | {"p.csv": long_form})
    rows = Path("scores.csv").read_text().splitlines()[1:]
    assert rows == ["overall,all,new,mae,1.0,,,2,2", "overall,all,old,mae,4.0,,,1,3"]


def test_report_pairs_long_form_models_by_join_keys(run_report):
    contents = {"p.csv": "id,m,p\n1,a,0\n2,a,3\n2,b,2\n3,b,9\n", "y.csv": "id,y\n1,0\n2,0\n3,0\n"}
    command_line = "p.csv --actuals y.csv --on id --model m --actual y --predicted p"
    assert isinstance(run_report(command_line, contents), dict)
    check = "mae baseline=b max_missing=90%"
    assert run_command(["report", *command_line.split(), "--check", check]) == 1


@pytest.mark.usefixtures("input_size")
@pytest.mark.parametrize(
    ("prediction_keys", "actual_keys", "options"),
    [
        ("9/30/2024 10/13/2024", "09/30/2024 10/13/2024", ""),
        ("2024-01-01 2024-01-02", "2024-01-01 2024-01-02T00:00:00", ""),
        ("2024-01-01 2024-01-02", "20240101 20240102", ""),
        ("2024-01-01 2024-01-02", "1/1/2024 2/1/2024", "--date-format %d/%m/%Y"),
        ("01/02/2024 01/03/2024", "01/02/2024 01/03/2024", ""),
        ("2024 202401", "2024 202401", ""),
        ("A-1 2024-01", "A-1 2024-01", ""),
    ],
)
def test_report_joins_times_in_different_formats(run_report, prediction_keys, actual_keys, options):
    first_key, second_key = prediction_keys.split()
    contents = {
        "p.csv": f"ds,p\n{first_key},11\n{second_key},23\n",
        "y.csv": "ds,y\n{},10\n{},20\n".format(*actual_keys.split()),
    }
    scores = run_report(f"p.csv --actuals y.csv --on ds --by ds {options}", contents)
    assert scores == {"all": 2, first_key: 1, second_key: 3}


@pytest.mark.parametrize(
    ("first_key", "second_key"), [("1/2/2024", "10/2/2024"), ("10-1-12", "10-01-12")]
)
def test_report_joins_identical_texts_without_parsing(run_report, first_key, second_key):
    contents = {
        "p.csv": f"ds,p\n{first_key},1\n{second_key},5\n",
        "y.csv": f"ds,y\n{second_key},2\n{first_key},0\n",
    }
    assert run_report("p.csv --actuals y.csv --on ds", contents) == {"all": 2}


@pytest.mark.parametrize("prediction_format", ["csv", "parquet"])
@pytest.mark.parametrize("actual_format", ["csv", "parquet"])
@pytest.mark.parametrize("options", ["", "--time ds", "--order-by ds", "--time ds --every 1d"])
def test_report_joins_times_by_instant(run_report, prediction_format, actual_format, options):
    times = dt.datetime(2024, 1, 1) + pl.duration(hours=pl.col("y"))
    frame = pl.DataFrame({"y": range(4), "p": range(1, 5)})
    frame = frame.with_columns(ds=times.dt.replace_time_zone("Europe/Berlin"))
    getattr(frame.drop("y"), f"write_{prediction_format}")(f"p.{prediction_format}")

    def run_join(actual_times):
        getattr(frame.select("y", actual_times), f"write_{actual_format}")(f"y.{actual_format}")
        return run_report(f"p.{prediction_format} --actuals y.{actual_format} --on ds {options}")

    scores = run_join(pl.col("ds").dt.convert_time_zone("UTC"))
    assert set(scores.values()) == {1}
    assert all(segment.startswith(("all", "2024-01-01")) for segment in scores)
    assert "with a UTC offset" in run_join(pl.col("ds").dt.replace_time_zone(None))
