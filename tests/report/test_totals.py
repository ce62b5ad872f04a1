"""Levels of totals in a report, its checks and its history."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import frame_metrics as fm
from frame_metrics.checks.results import FailureKind
from frame_metrics.cli.commands import run_command
from frame_metrics.evaluation import subtotals
from tests.history.helpers import get_date, make_daily_report, make_daily_rows, select_days
from tests.interfaces import assert_close, to_column_lists

WEEKLY_KEYS = ["state", fm.period("ds", "1w")]


def test_report_matches_evaluate_at_every_level(backend_interface):
    data = make_daily_rows(21)
    options = {"metrics": ["wmape", "r2"], "weight": "w"}
    report = make_daily_report(
        backend_interface.create_frame(data),
        ["p", "q"],
        totals=[WEEKLY_KEYS, "dept"],
        checks="wmape<=99% totals=period(ds,1w),state by=state",
        **options,
    )
    table = pl.DataFrame(to_column_lists(report.table))
    levels = {
        "totals of state / ds (1w)": {"sum_to": WEEKLY_KEYS},
        "totals of state / ds (1w) by state": {"sum_to": WEEKLY_KEYS, "by": "state"},
        "totals of dept": {"sum_to": "dept"},
    }
    dimensions = table["dimension"].unique(maintain_order=True).to_list()
    assert dimensions == ["overall", *levels, "ds (1d)"]
    for dimension, level_options in levels.items():
        expected = data.regmetrics.evaluate("y", ["p", "q"], **level_options, **options)
        rows = table.filter(dimension=dimension, metric="wmape")
        assert_close(rows["value"], expected["wmape"])
        assert rows.select("n", "n_missing").equals(expected.select("n", "n_missing"))
    assert report.checks[0].tested == 6


@pytest.mark.parametrize("local", ["pandas", "polars", "polars-lazy"], indirect=True)
@pytest.mark.parametrize("max_subtotals", [subtotals.MAX_SUBTOTALS, 3])
@pytest.mark.parametrize("time_key", ["ds", fm.period("ds", "1mo")])
@pytest.mark.parametrize("time_dtype", ["date", "string", "zoned"])
def test_report_levels_in_a_shared_scan_match_separate_reports(
    local, max_subtotals, time_key, time_dtype, monkeypatch
):
    monkeypatch.setattr(subtotals, "MAX_SUBTOTALS", max_subtotals)
    row_index = pl.int_range(pl.len())
    time_columns = {
        "date": pl.col("ds"),
        "string": pl.col("ds").cast(pl.String),
        "zoned": pl.col("ds").cast(pl.Datetime).dt.replace_time_zone("Asia/Tokyo"),
    }
    data = make_daily_rows(40).with_columns(
        time_columns[time_dtype],
        pl.when(row_index % 13 > 0).then("state"),
        pl.when(row_index % 7 > 0).then("p"),
    )
    accessor = local.create_accessor(data)

    def score_levels(totals):
        options = {"metrics": ["wmape", "medae"], "weight": "w"}
        table = accessor.report("y", ["p", "q"], totals=totals, **options).table
        return pl.DataFrame(to_column_lists(table)).filter(pl.col("dimension") != "overall")

    levels = [WEEKLY_KEYS, [time_key], ["dept", "state"]]
    assert_frame_equal(score_levels(levels), pl.concat(score_levels([keys]) for keys in levels))


CANCELING_ERRORS = pl.DataFrame({"k": [*"aaaab"], "y": 10, "p": [8, 12, 9, 11, 10], "old": 12})


def get_failures(frame, check="mae<=0 totals=k", metrics="mae"):
    return frame.regmetrics.report("y", "p", checks=check, metrics=metrics).failures


def test_check_on_totals_scores_the_sums():
    assert get_failures(CANCELING_ERRORS) == []
    assert get_failures(CANCELING_ERRORS, "mae baseline=old min_gain=99% totals=k") == []
    [failure] = get_failures(CANCELING_ERRORS[1:])
    assert (failure.kind, failure.value, failure.bound) == (FailureKind.ABOVE_MAXIMUM, 1, 0)
    assert str(failure).startswith("p on totals of k:")


@pytest.mark.parametrize(
    ("column", "options"),
    [
        ("p", {}),
        ("old", {"check": "mae baseline=old totals=k"}),
        ("old", {"metrics": ["mae", "relative_mae(baseline=old)"]}),
    ],
)
def test_check_on_totals_counts_missing_input_rows(column, options):
    frame = CANCELING_ERRORS.with_columns(pl.when(pl.int_range(5) > 1).then(column))
    failure = get_failures(frame, **options)[0]
    assert (failure.kind, failure.value) == (FailureKind.MISSING_PREDICTIONS, 0.4)


def test_report_lists_totals_without_a_scale():
    keys = {"id": [*"aaaabbbbcccc"], "k": [*"xxxxxxxxyyyy"], "t": [1, 2, 3, 4] * 3}
    frame = pl.DataFrame(keys | {"y": [1, 2, 3, 4, 4, 3, 2, 1, 1, 3, 5, 9], "p": 3})
    train = frame.filter(pl.col("t") < 4)
    options = {"metrics": "mase", "series": "id", "order_by": "t", "train": train}
    report = frame.filter(t=4).regmetrics.report(
        "y", "p", totals=[("k", "t")], undefined="drop", **options
    )
    assert report.table["value"].to_list() == [2, 3]
    assert [(groups.keys, groups.names) for groups in report.unscored] == [("k", ["x"])]


def test_report_rejects_totals_of_interval_bounds():
    with pytest.raises(ValueError, match="coverage"):
        make_daily_report(make_daily_rows(1), metrics="coverage(lower=p, upper=q)", totals="state")


@pytest.mark.slow
def test_history_stores_only_totals_nested_in_its_periods(tmp_path):
    data = make_daily_rows(30)
    history = fm.History(tmp_path)
    options = {"history": history, "totals": [("state", "ds"), WEEKLY_KEYS]}
    history.add(make_daily_report(select_days(data, 0, 28), **options))
    expected = select_days(data, 22, 28).regmetrics.evaluate("y", "p", sum_to=["state", "ds"])
    assert_close(history.evaluate(last="1w", sum_to=["ds", "state"])["wmape"], expected["wmape"])

    last_day = data.filter(ds=get_date(29)).with_columns(pl.col("p") * 3)
    report = make_daily_report(last_day, checks="wmape drift=28d totals=state,ds", **options)
    assert not report.passed
    weekly_check = fm.Check("wmape", drift="28d", totals=WEEKLY_KEYS)
    with pytest.raises(ValueError, match=r"drift.*totals of state"):
        make_daily_report(last_day, checks=weekly_check, **options)


@pytest.mark.parametrize(
    "totals_arguments",
    [
        ["--config", "job.toml"],
        ["--totals-by", "state,period(ds,1w)", "--check", "wmape<=1% totals=state,period(ds,1w)"],
    ],
)
def test_command_accepts_totals_from_flags_and_toml(tmp_path, monkeypatch, totals_arguments):
    monkeypatch.chdir(tmp_path)
    data = make_daily_rows(14)
    data.write_csv("in.csv")
    (tmp_path / "job.toml").write_text(
        "totals = [['state', 'period(ds,1w)']]\n"
        "checks = [{ metric = 'wmape', max = '1%', totals = ['state', 'period(ds,1w)'] }]"
    )
    arguments = ["in.csv", "--actual", "y", "--predicted", "p", "-m", "wmape", "-o", "out.csv"]
    assert run_command(["report", *arguments, *totals_arguments]) == 1
    expected = data.regmetrics.wmape("y", "p", sum_to=WEEKLY_KEYS)
    assert_close(pl.read_csv("out.csv")["value"][1:], [expected])


def test_check_rejects_totals_for_missing_share():
    with pytest.raises(ValueError, match="totals"):
        fm.Check("missing_share", max=0.05, totals="state")
