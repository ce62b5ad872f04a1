"""A label has one spelling in all the files of a run."""

import json

import polars as pl
import pytest

pytestmark = pytest.mark.usefixtures("input_size")

COMPOSED = "Z\u00fcrich"
DECOMPOSED = "Zu\u0308rich"
MIXED_CASE = "g,y,p\nOslo,0,1\n" + "Bern,0,2\n" * 60 + "OSLO,0,3\n"


def test_report_ignores_outer_spaces_and_unicode_form(run_report):
    pl.DataFrame({"g": [f"{DECOMPOSED} "], "y": 0.0, "p": 6.0}).write_parquet("c.parquet")
    contents = {
        "a.csv": f"g,y,p\n{COMPOSED},0,1\n\u00a0{DECOMPOSED}\t,0,2\n  ,0,8\n",
        "b.jsonl": json.dumps({"g": f" {COMPOSED}", "y": 0, "p": 3}),
    }
    scores = run_report("a.csv b.jsonl c.parquet --by g", contents)
    assert scores == {"all": 4, COMPOSED: 3, "(missing)": 8}


def test_report_uses_labels_as_stored_without_text_files(run_report):
    pl.DataFrame({"g": ["a", "A", "a "], "y": 0, "p": 1}).write_parquet("a.parquet")
    assert len(run_report("a.parquet --by g")) == 4


def test_report_applies_label_case_policy(run_report):
    message = run_report("a.csv --by g", {"a.csv": MIXED_CASE})
    assert all(part in message for part in ("'Oslo'", "'OSLO'", "'g'", "--label-case"))
    assert run_report("a.csv --by g --label-case merge") == {"all": 2, "Bern": 2, "Oslo": 2}
    kept = run_report("a.csv --by g --label-case keep")
    assert kept == {"all": 2, "Bern": 2, "Oslo": 1, "OSLO": 3}


@pytest.mark.parametrize("variant", ["Acme Inc.", "\uff21cme Inc"])
def test_report_applies_label_case_policy_to_similar_spelling(run_report, variant):
    contents = {"a.csv": f"g,y,p\nAcme Inc,0,1\n{variant},0,3\n"}
    assert "--label-case" in run_report("a.csv --by g", contents)
    assert run_report("a.csv --by g --label-case merge") == {"all": 2, "Acme Inc": 2}


def test_report_compares_label_case_with_actuals(run_report):
    contents = {"p.csv": "id,p\nStraße,1\nb,3\n", "y.csv": "id,y\nSTRASSE,0\nb ,0\n"}
    assert "--label-case" in run_report("p.csv --actuals y.csv --on id", contents)
    assert run_report("p.csv --actuals y.csv --on id --label-case merge") == {"all": 2}


def test_report_compares_label_case_with_training_data(run_report):
    contents = {"a.csv": "id,t,y,p\nab,3,5,7\n", "b.csv": "id,t,y\nAB,1,1\nAB,2,5\n"}
    command_line = "a.csv --train b.csv --series id --order-by t -m mase"
    assert "--label-case" in run_report(command_line, contents)
    assert run_report(f"{command_line} --label-case merge") == {"all": 0.5}


def test_report_allows_row_ids_that_differ_in_case(run_report):
    assert run_report("a.csv --row-ids g", {"a.csv": MIXED_CASE}) == {"all": 2}
