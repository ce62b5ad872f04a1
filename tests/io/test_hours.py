"""Periods of hours over files whose times have UTC offsets."""

import pytest


@pytest.mark.parametrize("options", ["--time t --every 1h", "--by period(t,1h)"])
def test_report_separates_repeated_hour(run_report, options):
    rows = "t,y,p\n2024-10-27T02:30+02:00,1,2\n2024-10-27T02:30+01:00,1,4\n"
    scores = run_report(f"rows.csv -m mae {options}", {"rows.csv": rows})
    assert scores == {"all": 2, "2024-10-27 02:00+02:00": 1, "2024-10-27 02:00+01:00": 3}
