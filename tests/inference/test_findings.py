"""The findings of a report with intervals, and checks with a significance level."""

import numpy as np
import polars as pl
import pytest

import frame_metrics as fm


def create_stores(seed=0, store_count=20, rows_per_store=100, error_scale=lambda store, y: 1):
    """Return two equally accurate models. A20 is 0.87 where `error_scale` returns 1."""
    generator = np.random.default_rng(seed)
    store = np.arange(store_count).repeat(rows_per_store)
    y = generator.lognormal(3, 0.5, len(store))
    p, q = y * (1 + generator.normal(0, 0.132, (2, len(y))) * error_scale(store, y))
    return pl.DataFrame({"store": store, "y": y, "p": p, "q": q})


def inflate_store_7(store, y):
    return np.where(store == 7, 10, 1)


def get_worse_segments(report):
    return [
        test.segment
        for dimension in report.findings.against_rest
        for test in dimension.listed
        if test.is_worse
    ]


def get_failed_segments(data, check, **options):
    report = data.regmetrics.report("y", "p", checks=check, **options)
    return [failure.segment for failure in report.failures]


@pytest.mark.parametrize("metric", ["a20", "mae", "wmape", "r2", "mdape"])
@pytest.mark.parametrize("options", [{}, {"series": "store"}])
def test_against_rest_flags_a_store_with_ten_times_the_error(metric, options):
    data = create_stores(error_scale=inflate_store_7)
    report = data.regmetrics.report("y", "p", metrics=metric, by="store", ci=0.95, **options)
    assert get_worse_segments(report) == ["7"]


def test_against_rest_scores_the_complement_on_every_backend(backend_interface):
    data = create_stores(error_scale=lambda store, y: np.where(store < 17, 2, 1))
    data = data.with_columns(noisy=pl.when(pl.col("store") < 17).then(1).otherwise(0))
    accessor = backend_interface.create_accessor(data)
    [tests] = accessor.report("y", "p", metrics="wmape", by="noisy", ci=0.95).findings.against_rest
    assert (tests.tested, tests.worse, tests.listed[0].segment) == (2, 1, "1")
    assert tests.listed[0].rest == pytest.approx(data.filter(noisy=0).regmetrics.wmape("y", "p"))


def test_against_rest_flags_a_noisy_top_decile():
    data = create_stores(error_scale=lambda store, y: np.where(y > np.quantile(y, 0.9), 2, 1))
    report = data.regmetrics.report("y", "p", metrics="a20", segments="y", bins=10, ci=0.95)
    assert get_worse_segments(report) == [report.table["segment"][-1]]


@pytest.mark.slow
def test_against_rest_controls_the_family_wise_error_rate():
    options = {"metrics": "wmape", "by": "store", "ci": 0.95}
    reports = (create_stores(seed).regmetrics.report("y", "p", **options) for seed in range(100))
    assert sum(bool(get_worse_segments(report)) for report in reports) <= 7


def test_findings_list_missing_and_unreliable_intervals():
    # Store 19 has three rows, and store 0 has an outlier.
    data = create_stores()[:1903].with_columns(p=pl.col("p") + 500 * (pl.int_range(1903) == 0))
    findings = data.regmetrics.report("y", "p", metrics="rmse", by="store", ci=0.95).findings
    [skipped] = findings.untested
    assert "1 of 20" in skipped.subject
    assert skipped.reason == "fewer than 5 rows"
    warnings = {
        warning.segment: warning for warning in findings.doubts if warning.dimension == "store"
    }
    assert (warnings["19"].is_blank, warnings["19"].reason) == (True, "fewer than 5 rows")
    assert (warnings["0"].model, warnings["0"].metric) == ("p", "rmse")
    assert not warnings["0"].is_blank
    assert "few rows" in warnings["0"].reason


@pytest.mark.parametrize("metric", ["sae", "scaled_sae"])
def test_against_rest_skips_a_total(metric):
    report = create_stores().regmetrics.report(
        "y", "p", metrics=metric, by="store", series=[], ci=0.95
    )
    [skipped] = report.findings.untested
    assert "is a total" in skipped.reason


@pytest.mark.slow
def test_write_includes_the_findings_in_html(tmp_path):
    data = create_stores(error_scale=inflate_store_7)[:1903]
    report = data.regmetrics.report("y", ["p", "q"], metrics="rmse", by="store", ci=0.95)
    page = report.write(tmp_path / "page.html").read_text()
    for fragment in ("few rows", "1 of 20 segments of store", "fewer than 5 rows"):
        assert fragment in page


def test_best_lead_is_significant_only_if_it_is_against_every_model():
    accessor = create_stores().with_columns(poor=pl.col("p") * 1.3).regmetrics
    tied = accessor.report("y", ["poor", "p", "q"], metrics="mae", ci=0.95).findings.best_lead
    assert ({tied.best, tied.rival}, tied.is_real) == ({"p", "q"}, False)
    lead = accessor.report("y", ["poor", "q"], metrics="mae", ci=0.95).findings.best_lead
    assert (lead.best, lead.rival, lead.is_real) == ("q", "poor", True)
    assert lead.interval[0] < lead.difference < lead.interval[1] < 0


@pytest.mark.slow
def test_sure_check_controls_the_false_failure_rate():
    runs = [create_stores(seed) for seed in range(40)]

    def count_failed_runs(check):
        return sum(bool(get_failed_segments(data, check)) for data in runs)

    assert count_failed_runs("a20>=0.85 by=store") >= 35
    assert count_failed_runs("a20>=0.85 by=store sure=95%") <= 2


@pytest.mark.parametrize(
    "check", ["a20>=0.85", "wmape<=0.11", "mae baseline=q", "a20 baseline=q", "pbias baseline=q"]
)
def test_sure_check_fails_a_significant_violation_and_notes_the_others(check):
    data = create_stores().with_columns(p=pl.col("p") * pl.when(store=7).then(1.25).otherwise(1))
    report = data.regmetrics.report("y", "p", checks=f"{check} by=store sure=95%")
    assert [failure.segment for failure in report.failures] == ["7"]
    assert "not significantly" in report.checks[0].notes[0]
    assert "95%" in report.checks[0].check


def test_sure_check_uses_the_value_of_a_segment_without_an_interval():
    data = pl.DataFrame({"y": 1.0, "p": [1, 1, 2, 1, 1, 1], "store": [0, 0, 0, 1, 1, 1]})
    assert get_failed_segments(data, "a20>=0.85 by=store sure=95%") == ["0"]


def test_sure_check_uses_the_clusters_of_the_call():
    stores = create_stores(store_count=10, rows_per_store=1)
    copies = stores.join(pl.DataFrame({"copy": range(200)}), how="cross")
    check = fm.Check("mae", max=0.9 * copies.regmetrics.mae("y", "p"), sure=0.95)
    assert get_failed_segments(copies, check)
    assert not get_failed_segments(copies, check, series="store")


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ("a20>=0.8 sure=95", "50%"),
        ("n>=10 sure=95%", "exact"),
        ("mae previous=a.json sure=95%", "previous.*baseline"),
        ("max_error<=1 sure=95%", "extreme value"),
    ],
)
def test_sure_check_rejects_unsupported_settings(check, message):
    with pytest.raises(ValueError, match=message):
        get_failed_segments(create_stores(), check)
