"""The text and the stored form of a failure."""

import math

import pytest

from frame_metrics.checks.results import FAILURE_COLUMNS, Failure, FailureKind


def make_failure(kind, **fields):
    defaults = {"metric": "wmape", "dimension": "k", "predicted": "p", "segment": "a"}
    return Failure(kind=kind, **defaults | fields)


@pytest.mark.parametrize(
    ("fields", "expected_subject"),
    [
        ({}, "p in k = a: wmape"),
        ({"segment": "a\x1b"}, r"p in k = a\x1b: wmape"),
        ({"dimension": "overall", "segment": "all", "is_unsegmented": True}, "p overall: wmape"),
        (
            {"dimension": "totals of k", "segment": "all", "is_unsegmented": True},
            "p on totals of k: wmape",
        ),
        ({"segment": ""}, "p: wmape"),
        ({"segment": "", "predicted": ""}, "wmape:"),
    ],
)
def test_str_names_model_and_segment(fields, expected_subject):
    failure = make_failure(FailureKind.UNSPECIFIED, detail="failed", **fields)
    assert str(failure) == f"{expected_subject} failed"


@pytest.mark.parametrize(
    ("kind", "fields", "expected", "expected_percentage"),
    [
        (
            FailureKind.BELOW_MINIMUM,
            {"value": 0.83544, "bound": 0.85},
            "is 0.8354; the minimum is 0.85",
            "is 83.5%; the minimum is 85%",
        ),
        (
            FailureKind.ABOVE_MAXIMUM,
            {"value": 0.1500001, "bound": 0.15},
            "is 0.1500001; the maximum is 0.15",
            "is 15.00001%; the maximum is 15%",
        ),
        (
            FailureKind.ABOVE_MAXIMUM,
            {"bound": 0.15, "detail": "every weight is zero"},
            "is undefined, because every weight is zero; the maximum is 0.15",
            "is undefined, because every weight is zero; the maximum is 15%",
        ),
        (
            FailureKind.INSUFFICIENT_GAIN,
            {"value": 0.2, "reference": 0.1, "bound": -0.005, "reference_name": "q"},
            "is 0.2 against 0.1 for q; it must be 0.005 better",
            "is 20% against 10% for q; it must be 0.5 points better",
        ),
        (
            FailureKind.WORSE_THAN_REFERENCE,
            {"value": 0.2, "reference": 0.1, "bound": 0.05, "reference_name": "q"},
            "is 0.2 against 0.1 for q; it may be at most 0.05 worse",
            "is 20% against 10% for q; it may be at most 5 points worse",
        ),
        (
            FailureKind.DRIFT,
            {"value": 0.6, "reference": 0.3, "bound": 0.351234, "period": "2026-07-01"},
            "is 0.6 in 2026-07-01, against a usual 0.3; the limit is 0.3512",
            "is 60% in 2026-07-01, against a usual 30%; the limit is 35.1%",
        ),
    ],
)
def test_format_reason_shows_value_and_bound(kind, fields, expected, expected_percentage):
    failure = make_failure(kind, **fields)
    assert failure.reason == expected
    assert failure.format_reason(as_percentage=True) == expected_percentage


@pytest.mark.parametrize("kind", FailureKind)
def test_from_dict_inverts_to_dict(kind):
    failure = make_failure(
        kind, period="2026-07-01", value=0.5, reference=math.inf, bound=0.1, detail="a detail"
    )
    assert failure.reason
    assert Failure.from_dict(failure.to_dict()) == failure


def test_from_dict_keeps_reason_of_a_failure_without_kind():
    values = ["p", "k", "a", "mae", None, "Infinity", "is undefined; the maximum is 1"]
    failure = Failure.from_dict(dict(zip(FAILURE_COLUMNS, values, strict=True)))
    assert failure.kind is FailureKind.UNSPECIFIED
    assert failure.format_reason(as_percentage=True) == values[-1]
    assert math.isnan(failure.value)
    assert failure.bound == math.inf
