"""Input data and an HTML reader that the report and rendering tests share."""

import datetime as dt
from dataclasses import replace
from html.parser import HTMLParser

import pandas as pd
import polars as pl

from tests.catalogue import create_sample_frame

COLUMNS = ["dimension", "segment", "predicted", "metric", "value", "low", "high", "n", "n_missing"]
SMALL = {
    "y": [10, 10, 10, 10, 10],
    "p": [10, 11, 15, 16, None],
    "q": [12, 12, 12, 12, 50],
    "k": list("aabbc"),
}
DAILY_OPTIONS = {"metrics": "wmape", "by": "state", "time": "ds", "every": "1d"}


def create_dated_frame(row_count=240):
    """Return a sample frame with 60 dates and a string key, all with missing values."""
    date = pl.lit(dt.date(2023, 12, 20)) + pl.duration(days=pl.col("t") % 60)
    return create_sample_frame(0, row_count, missing_fraction=0.05).with_columns(
        date=pl.when(pl.col("t") > 0).then(date),
        kind=pl.when(pl.col("t") % 3 > 0).then(pl.lit("x")),
    )


def create_incident_frame(day_count=28):
    """Return daily actuals of 10 with errors of 1, except errors of 4 in TX in the last 7 days."""
    dates = pd.date_range("2026-06-01", periods=day_count)
    frame = pd.MultiIndex.from_product([["CA", "TX"], dates], names=["state", "ds"]).to_frame(False)
    is_incident = (frame["state"] == "TX") & (frame["ds"] >= dates[-7])
    return frame.assign(y=10.0, p=11.0 + 3 * is_incident)


def create_non_finite_report():
    """Return the report that report_v1.json stores. It has infinite and undefined values."""
    data = {"y": [0.0, 3, 3, 3], "p": [1.0, 4, 3.1, None], "k": ["zero", "é", "é", None]}
    return pd.DataFrame(data).regmetrics.report(
        "y", "p", metrics=["mape", "r2"], by="k", checks="mape<=0.5 by=k", title="Nightly"
    )


class ParsedPage(HTMLParser):
    """The tags, link targets, text and h2 headings of an HTML document."""

    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.links = []
        self.text = ""
        self.headings = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        if self.cdata_elem is None:  # outside a script or a style sheet
            self.text += data
        if self.lasttag == "h2" and data.strip():
            self.headings.append(data)


def get_header_text(report):
    """Return the text of the page between the title and the first section."""
    html = replace(report, sections=()).html  # skips the figures, which are slow to draw
    return ParsedPage(html.partition("</header>")[0].partition("</h1>")[2]).text
