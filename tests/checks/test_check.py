"""The settings of a check: parsing, validation, description, and the metric that it names."""

import pickle
import time
from dataclasses import replace

import polars as pl
import pytest

import frame_metrics as fm
from tests.checks.helpers import SMALL_DATA, run_checks

MAX_MESSAGE_LENGTH = 500


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mape<=150%", fm.Check("mape", max="150%")),
        (" bias >= -5 <= 5e0 ", fm.Check("bias", min=-5, max=5)),
        ("within(tolerance=0.1)>=.5", fm.Check("within(tolerance=0.1)", min=0.5)),
        ("mae<=1 by=a,b min_rows=30", fm.Check("mae", max=1, by=["a", "b"], min_rows=30)),
        (r"mae previous='C:\my runs\#1.json'", fm.Check("mae", previous=r"C:\my runs\#1.json")),
        ("mae<=1 totals=period(ds,1w)", fm.Check("mae", max=1, totals=[fm.period("ds", "1w")])),
    ],
)
def test_parse_equals_constructor(text, expected):
    assert fm.Check.parse(text) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("wmape<0.1", "operator '<' is not supported"),
        ("a20>0.8", "operator '>' is not supported"),
        ("n==5", "operator '=='"),
        ("n=>5", "operator '=>'"),
        ("n≥5", "operator '≥'"),
        ("bias>=-1<1", "operator '<'"),
        ("a20>=__import__('os')", "followed by a number"),
        ("mae<=", "followed by a number"),
        ("mae<=1,5", "'1,5'"),
        ("mae<=1e999", "max must be a number"),
        ("", "start with a metric"),
        ("<=1", "start with a metric"),
        ("within(tolerance=0.1>=1", r"end with '\)'"),
        ("mae-x<=1", "character '-'"),
        ("mae<=1 region", "name=value.*'region'"),
        ("mae<=1 by='a", "quote"),
        ("mae<=1<=2", "'max' twice"),
        ("mae<=1 min_rows=many", "min_rows"),
        ("mae baseline=q relative=true", "relative"),
    ],
)
def test_parse_names_the_cause_of_an_error(text, cause):
    with pytest.raises(ValueError, match=cause):
        fm.Check.parse(text)


@pytest.mark.parametrize(
    ("prefix", "repeated", "count", "suffix"),
    [
        ("", "x", 10_000_000, "<=1"),
        ("", "x", 90_000, "<=1"),
        ("mae<=", "1", 90_000, "x"),
        ("mae<=", "1", 90_000, ""),
        ("mae", "<=1", 30_000, ""),
        ("mae", "(", 90_000, ""),
        ("mae(", ")x", 45_000, ""),
        ("mae", " ", 90_000, "?"),
        ("mae drift=", "9", 90_000, "d"),
        ("mae<=1 ", "x", 90_000, "=1"),
        ("mae<=1 by=", "x", 90_000, ""),
        ("mae<=1 by=bins(", ",", 90_000, ""),
        ("mae<=1 severity=", "x", 90_000, ""),
    ],
)
def test_report_rejects_an_enormous_check_briefly(prefix, repeated, count, suffix):
    frame = pl.DataFrame(SMALL_DATA)
    start_time = time.process_time()
    with pytest.raises(ValueError) as error:
        run_checks(frame, prefix + repeated * count + suffix)
    assert time.process_time() - start_time < 2
    assert len(str(error.value)) < MAX_MESSAGE_LENGTH


@pytest.mark.parametrize("bound", [10**400, float("nan"), True, "high", [1]], ids=type)
def test_check_rejects_a_bound_that_is_not_a_finite_number(bound):
    with pytest.raises(ValueError, match="max must be"):
        fm.Check("mae", max=bound)


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ("a20>=80", r"0 to 1; for 80% write 0\.8"),
        ("a20", "needs min, max"),
        ("a2>=0.8", "unknown metric 'a2'"),
        ("mape<=10", '"10%" or "1000%"'),
        ("pbias>=-5<=0.05", '"-5%"'),
        ("wmape baseline=q max_worsening=5", '"5%"'),
        ("mae<=1 max_missing=20", '"20%"'),
        ("mae<=1 severity=error", "severity"),
        ("mae<=1 min_gain=1", "min_gain needs baseline"),
        ("mae>=2<=1", "min=2"),
        ("mae baseline=p predicted=p", "both 'p'"),
        ("mae baseline=q previous=a.json", "baseline or previous"),
        ("mae previous=a.json sure=95%", r"previous='a\.json'"),
        ("n baseline=q", "baseline cannot be used with n"),
        ("coverage(lower=p, upper=q) baseline=q", "level"),
        ("a20>=0.8 bye=k", "did you mean 'by'"),
        ("a20>=0.8 predicted=pp", "did you mean 'p'"),
    ],
)
def test_report_rejects_invalid_check(check, message):
    with pytest.raises(ValueError, match=message):
        run_checks(pl.DataFrame(SMALL_DATA), check)


def test_check_keeps_percentage_through_replace_and_pickle():
    check = replace(fm.Check("mape", max="150%"), by="k")
    assert pickle.loads(pickle.dumps(check)).max == 1.5


def test_check_infers_relative_from_percent_sign():
    assert fm.Check("mae", baseline="q", max_worsening="5%").relative


def test_check_rejects_fraction_above_one_without_percent_sign():
    with pytest.raises(ValueError, match="150%"):
        fm.Check("mape", max=1.5)
    with pytest.raises(ValueError, match='"5%"'):
        fm.Check("mae", baseline="q", max_worsening=5, relative=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("bias>=-5<=5 predicted=p", "bias >= -5 and <= 5 for p"),
        (
            "mae baseline=q by=a,b min_rows=3",
            "mae no worse than q in each a / b with at least 3 rows",
        ),
        ("mae previous=runs/a.json max_worsening=5%", "mae at most 5% worse than a.json"),
        ("mae baseline=q min_gain=1 sure=95%", "mae at least 1 better than q (fails if 95% sure)"),
        (
            "n drift=28d totals=k max_missing=0",
            "n no drift from 28d on totals of k (at most 0% missing)",
        ),
    ],
)
def test_str_describes_every_setting(text, expected):
    assert str(fm.Check.parse(text)) == expected


@pytest.fixture
def seasonal_rows():
    """MASE is 2 with season=2, and 10 / 48 with the default season."""
    return pl.DataFrame({"y": [0, 10, 1, 11, 2, 12]}).with_columns(p=pl.col("y") + 2)


@pytest.mark.parametrize(
    ("checks", "metrics", "expected_values"),
    [
        ("mase<=0", "mase(season=2)", [2]),
        ("MASE<=0", {"m": "mase(season=2)"}, [2]),
        (fm.Check(fm.metrics.mase, max=0), "mase(season=2)", [2]),
        ("mase(season=1)<=0", {"mase": "mase(season=2)"}, [10 / 48]),
        (["mase(season=2)<=0", "mase<=0"], "mae", [2, 10 / 48]),
        ("mase()<=0", ["mase", "mase(season=2)"], [10 / 48]),
        ("pinball<=0", "pinball(quantile=0.5)", [1]),
    ],
)
def test_resolve_check_metrics_prefers_metric_of_report(
    seasonal_rows, checks, metrics, expected_values
):
    report = run_checks(seasonal_rows, checks, metrics=metrics)
    assert [failure.value for failure in report.failures] == pytest.approx(expected_values, 1e-12)


def test_resolve_check_metrics_rejects_ambiguous_name(seasonal_rows):
    with pytest.raises(ValueError, match=r"mase\(\) or mase\(season=2\)"):
        run_checks(seasonal_rows, "mase<=9", metrics=["mase", "mase(season=2)"])
