"""The contents and the limits of the page's tables of all segments."""

import base64
import re
from dataclasses import replace

import numpy as np
import pandas as pd

import frame_metrics as fm
from frame_metrics.rendering import full_tables
from frame_metrics.report.focus import ReportFocus


def create_tables(report):
    focus = ReportFocus(report)
    return full_tables.create_full_tables(focus, focus.segment_scores)


def get_labels(table):
    return re.findall("<th>(.*?)</th>", table.static_rows)


def create_frame(segment_count):
    """Return one row per segment, in which the relative error grows with the key."""
    keys = np.arange(segment_count)
    return pd.DataFrame({"k": keys, "y": 100.0, "p": 101.0 + keys, "q": 300.0 + keys})


def test_full_table_embeds_every_score_of_20000_segments():
    frame = create_frame(20_000)
    [table] = create_tables(frame.regmetrics.report("y", ["q", "p"], metrics="mae", by="k"))
    keys = list(range(20_000))[::-1]
    assert list(map(int, get_labels(table))) == keys
    assert table.models == ["p", "q"]
    values = np.frombuffer(base64.b64decode(table.values)).reshape(-1, 2, 20_000)
    assert np.array_equal(values[0], (frame[["p", "q"]] - 100).to_numpy()[keys].T)
    assert "omits" not in " ".join(table.notes)


def test_full_table_over_the_limit_keeps_violations_and_contributors(monkeypatch):
    monkeypatch.setattr(full_tables, "MAX_DIMENSION_SEGMENTS", 5)
    frame = create_frame(40)
    frame.loc[3, ["y", "p"]] *= 1000
    report = frame.regmetrics.report("y", "p", metrics="mape", checks="mape>=0.015 by=k")
    [table] = create_tables(report)
    assert get_labels(table) == ["39", "38", "37", "3", "0"]
    assert table.static_rows.count('class="failed"') == 1
    assert table.extent == "5 of 40 segments"
    assert "omits 35 segments" in " ".join(table.notes)


def test_full_tables_share_the_limits_of_the_page(monkeypatch):
    monkeypatch.setattr(full_tables, "MAX_PAGE_SEGMENTS", 23)
    monkeypatch.setattr(full_tables, "MAX_PAGE_SCORES", 50)
    frame = create_frame(40).assign(small=np.arange(40) % 3, half=np.arange(40) // 2)
    report = frame.regmetrics.report(
        "y",
        ["p", "q"],
        metrics=["mae", "bias"],
        checks=[f"mae>=0 by={key}" for key in ("k", "small", "half")],
    )
    tables = create_tables(report)
    assert [len(get_labels(table)) for table in tables] == [10, 3, 10]
    assert tables[0].metric_titles == ["MAE"]
    assert "1 of 2 metrics and 2 of 2 models" in " ".join(tables[0].notes)


def test_page_has_full_tables_after_a_json_round_trip_unless_omitted(tmp_path):
    frame = create_frame(40).assign(k=lambda rows: "shop " + rows["k"].astype(str))
    report = frame.regmetrics.report("y", "p", metrics="mae", by="k")
    restored = fm.read_report(report.write(tmp_path / "report.json"))
    assert len(set(re.findall(r"<th>shop \d+<", restored.html))) == 40
    assert "<details" not in replace(report, sections=("models",)).html
