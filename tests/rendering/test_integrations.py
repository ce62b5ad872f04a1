"""A report in the formats of other tools: JUnit XML and flat metrics for MLflow."""

from xml.etree import ElementTree

import polars as pl
import pytest

from tests.checks.helpers import SMALL_DATA


def test_to_junit_has_test_case_for_each_check(tmp_path):
    checks = ["mae<=99", "mae<=1 by=k", "mae<=1 severity=warn"]
    title = "<a>\x1b&\uffff"  # markup, and characters that XML cannot hold
    report = pl.DataFrame(SMALL_DATA).regmetrics.report("y", "q", checks=checks, title=title)
    [suite] = ElementTree.parse(report.write(tmp_path / "checks.xml")).getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("3", "1")
    passed, failed, warned = suite
    assert (passed.get("name"), list(passed)) == ("mae <= 99", [])
    assert failed.find("failure").text.splitlines() == list(map(str, report.failures))
    [output] = warned
    assert (output.tag, output.text) == ("system-out", f"warning: {report.warnings[0]}")


def test_flatten_report_names_each_finite_value():
    rows = pl.DataFrame(SMALL_DATA)[3:]
    report = rows.regmetrics.report("y", "p", metrics="mae", by="k", checks="n>=1")
    assert report.flat() == {
        "p.mae": 6,
        "p.n": 1,
        "p.n_missing": 1,
        "p.mae.k.b": 6,
        "p.n.k.b": 1,
        "p.n_missing.k.b": 0,
        "p.n.k.c": 0,
        "p.n_missing.k.c": 1,
        "passed": 1,
    }


def test_flatten_report_gives_each_label_its_own_name_across_runs():
    def get_name(label):
        rows = pl.DataFrame({"y": [1.0], "p": 2.0, "k": [label]})
        flat = rows.regmetrics.report("y", "p", metrics="mae", by="k").flat()
        return next(name for name in flat if name.startswith("p.mae.k."))

    names = list(map(get_name, ["a b", "a_b", "a.b", "a  b", "a b+", "1.5", "1,5"]))
    assert len(set(names)) == len(names)
    assert names[0] == "p.mae.k.a_b"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:codecs.open:DeprecationWarning")  # inside MLflow
def test_flatten_report_gives_names_that_mlflow_stores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    mlflow = pytest.importorskip("mlflow")
    keys = ["a/b", "a b", "A b", "../x", "..", "", None, "東京" * 99, "東京" * 98, "a:\n%", "-1.5"]
    frame = pl.DataFrame({"y": 1.0, "m/1": range(len(keys)), "k": keys, "j": "x"})
    metrics = ["within(tolerance=0.05)", "r2", "mae"]
    flat = frame.regmetrics.report("y", "m/1", metrics=metrics, segments=["k", ("k", "j")]).flat()
    assert len(flat) == (1 + 2 * len(keys)) * 4  # two counts and two metrics; r2 is undefined
    with mlflow.start_run() as run:
        mlflow.log_metrics(flat)
    assert mlflow.get_run(run.info.run_id).data.metrics == flat
