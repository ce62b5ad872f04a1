"""The report's JSON format: strict, versioned, and at full precision. See docs/reports.md.

Every stored key and enumerated value is a literal in this module, so renaming a class, field or
enum member cannot change the format. A reader ignores keys that it does not know, and the keys that
were added within format 2 are optional.
"""

import datetime as dt
import json
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from frame_metrics.backends.score_table import ScoreTable
from frame_metrics.checks.results import CheckResult, Failure
from frame_metrics.engines import Array
from frame_metrics.errors import format_value
from frame_metrics.evaluation.dimension_scores import DimensionScores, KeyColumn, SegmentIndex
from frame_metrics.evaluation.labels import format_key
from frame_metrics.evaluation.missing_values import UndefinedCause, UndefinedCount, UnscoredGroups
from frame_metrics.history.period_scores import WindowOmission
from frame_metrics.history.serialization import deserialize_metric, serialize_metric
from frame_metrics.inference.weak_segments import WeakSegment
from frame_metrics.planning.bins import Bin
from frame_metrics.planning.outputs import Outputs, RowCounts, ValueName, ValuePart
from frame_metrics.report.data import ReportData
from frame_metrics.report.findings import (
    ComplementTests,
    Difference,
    Differences,
    Findings,
    IntervalWarning,
    Lead,
    SegmentTest,
    SkippedTest,
)
from frame_metrics.report.long_table import iterate_long_rows
from frame_metrics.report.ranking import Standings
from frame_metrics.report.requirements import Requirement
from frame_metrics.report.screening import Screening

type JsonObject = dict[str, Any]

FORMAT_NAME = "frame-metrics report"
FORMAT_VERSION = 2

_NUMBER_KEYS = ("value", "low", "high", "n", "n_missing")
_ROW_KEYS = ("dimension", "segment", "predicted", "metric", *_NUMBER_KEYS)
_REQUIREMENT_KEYS = (  # in the order of the fields of `Requirement`
    *("min", "max", "window", "reference", "allowed_worsening", "relative", "drift", "min_change"),
    *("totals", "by", "predicted", "min_rows", "max_missing", "max_missing_actuals", "as_of"),
    "sure",
)
_STORED_CAUSES = {
    UndefinedCause.NO_ACTUAL: "no row has an actual",
    UndefinedCause.NO_PREDICTION: "no row with an actual has a prediction",
    UndefinedCause.INCOMPLETE: "no row has every value that is needed",
    UndefinedCause.NO_WEIGHT: "every weight is zero",
    UndefinedCause.NO_SCALE: "a series has no history, or a scale of zero",
    UndefinedCause.INFINITE: "a row holds an infinite value",
    UndefinedCause.UNDEFINED_GROUP: "a member of the average is undefined",
    UndefinedCause.FORMULA: "its formula has no value",
}
_CAUSES_BY_STORED_TEXT = {text: cause for cause, text in _STORED_CAUSES.items()}


def to_json(report: ReportData) -> str:
    """Serialize a report in the latest format."""
    shared_rows = None
    if report.shared_scores is None:
        ranked_on = None
    elif report.is_ranked_on_subset:
        ranked_on = "shared_table"
        shared_rows = _encode_scores(report.shared_scores, report.metrics)
    else:
        ranked_on = "table"
    document = {
        "format": FORMAT_NAME,
        "format_version": FORMAT_VERSION,
        "title": report.title,
        "passed": report.passed,
        "ci": report.ci,
        "options": report.options,
        "models": report.models,
        "metrics": [serialize_metric(name, metric) for name, metric in report.metrics.items()],
        "dimensions": [_encode_dimension(table.keys) for table in report.scores],
        "checks": list(map(_encode_check_result, report.checks)),
        "findings": _encode_findings(report.findings),
        "screening": _encode_screening(report.screening),
        "requirements": {
            check: dict(zip(_REQUIREMENT_KEYS, map(_encode_number, requirement), strict=True))
            for check, requirement in report.requirements.items()
        },
        "undefined": list(map(_encode_undefined, report.undefined)),
        "unscored": list(map(_encode_unscored, report.unscored)),
        "lacking": list(map(_encode_omission, report.omissions)),
        "ranked_on": ranked_on,
        "table": _encode_scores(report.scores, report.metrics),
        "shared_table": shared_rows,
        "standings": {name: _encode_standings(item) for name, item in report.standings.items()},
    }
    return json.dumps(document, allow_nan=False, ensure_ascii=False) + "\n"


def from_json(path: Path) -> ReportData:
    """Read a report of any supported format version."""
    try:
        document = json.loads(path.read_bytes())
        version = document["format_version"] if document["format"] == FORMAT_NAME else None
        if version in range(1, FORMAT_VERSION + 1):
            return _decode_report(document)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is not a valid frame-metrics report in JSON ({type(error).__name__}: {error})"
        ) from None
    raise ValueError(
        f"{path} has report format {format_value(version)}; "
        f"this version reads formats 1 to {FORMAT_VERSION}"
    )


def _decode_report(document: JsonObject) -> ReportData:
    scores = _decode_scores(document, "table")
    report = ReportData(
        title=document["title"],
        scores=scores,
        metrics={stored["name"]: deserialize_metric(stored) for stored in document["metrics"]},
        checks=tuple(map(_decode_check_result, document["checks"])),
        ci=document["ci"],
    )
    if document["format_version"] == 1:
        # Format 1 has no shared table: models have the same rows only if none is missing.
        return replace(
            report, shared_scores=None if report.overall.missing_counts.any() else scores
        )

    match document["ranked_on"]:
        case None:
            shared_scores = None
        case "table":
            shared_scores = scores
        case table_key:
            shared_scores = _decode_scores(document, table_key)
    return replace(
        report,
        findings=_decode_findings(document["findings"]),
        screening=_decode_screening(document.get("screening", {})),
        requirements={
            check: _decode_requirement(stored)
            for check, stored in document.get("requirements", {}).items()
        },
        options=document["options"],
        shared_scores=shared_scores,
        standings={
            name: _decode_standings(stored, len(report.models))
            for name, stored in document.get("standings", {}).items()
        },
        undefined=list(map(_decode_undefined, document["undefined"])),
        unscored=list(map(_decode_unscored, document["unscored"])),
        omissions=list(map(_decode_omission, document["lacking"])),
    )


# Numbers


def _encode_number(value: object) -> object:
    """Encode NaN as null and an infinity as a string, because strict JSON has neither."""
    if not isinstance(value, float) or math.isfinite(value):
        return value
    if math.isnan(value):
        return None
    return "Infinity" if value > 0 else "-Infinity"


def _decode_number(stored: float | str | None) -> float:
    return math.nan if stored is None else float(stored)


def _decode_pair(stored: Sequence[float | str | None]) -> tuple[float, float]:
    first, second = map(_decode_number, stored)
    return first, second


def _map_optional[Value, Result](
    convert: Callable[[Value], Result], value: Value | None
) -> Result | None:
    return None if value is None else convert(value)


# Dimensions and scores


def _encode_dimension(segments: SegmentIndex) -> JsonObject:
    stored: JsonObject = {"name": segments.dimension, "is_time": segments.is_time}
    if segments.columns is not None:
        stored["totals"] = segments.totals
        stored["keys"] = [
            {
                "name": column.name,
                "every": column.every,
                "is_ordered": column.is_ordered,
                "values": list(map(_encode_key_value, column.values)),
            }
            for column in segments.columns
        ]
    return stored


def _decode_dimension(stored: JsonObject, labels: list[str]) -> SegmentIndex:
    if "keys" not in stored:
        return SegmentIndex(stored["name"], labels, stored["is_time"])
    columns = [
        KeyColumn(
            name=key["name"],
            values=list(map(_decode_key_value, key["values"])),
            every=key["every"],
            is_ordered=key["is_ordered"],
        )
        for key in stored["keys"]
    ]
    if any(len(column.values) != len(labels) for column in columns):
        raise ValueError(f"the keys of dimension {stored['name']} do not match its segments")
    return SegmentIndex(stored["name"], labels, stored["is_time"], columns, tuple(stored["totals"]))


def _encode_key_value(value: object) -> object:
    """Encode a bin or a time as a tagged object, and a type that JSON lacks as its label."""
    match value:
        case None | bool() | int():
            return value
        case str():  # a string with a lone surrogate has no UTF-8 encoding
            return value if value.isprintable() else {"escaped": json.dumps(value)}
        case float() | Decimal() if math.isfinite(value):
            return float(value)
        case Bin():
            return {"bin": [_encode_number(value.low), _encode_number(value.high)]}
        case dt.datetime():
            return {"datetime": dt.datetime.isoformat(value)}
        case dt.date():
            return {"date": value.isoformat()}
        case _:
            return format_key(value)


def _decode_key_value(stored: Any) -> object:
    match stored:
        case {"escaped": text}:
            return json.loads(text)
        case {"bin": edges}:
            return Bin(*_decode_pair(edges))
        case {"datetime": text}:
            return dt.datetime.fromisoformat(text)
        case {"date": text}:
            return dt.date.fromisoformat(text)
        case _:
            return stored


def _encode_scores(tables: Sequence[DimensionScores], metrics: Collection[str]) -> list[JsonObject]:
    return [
        dict(zip(_ROW_KEYS, map(_encode_number, row), strict=True))
        for row in iterate_long_rows(tables, metrics)
    ]


def _decode_scores(document: JsonObject, table_key: str) -> list[DimensionScores]:
    """Decode a long table, whose rows are ordered by dimension, segment, model and metric."""
    rows_by_dimension = {
        name: list(rows)
        for name, rows in groupby(document[table_key], lambda row: row["dimension"])
    }
    models = document["models"]
    metrics = [stored["name"] for stored in document["metrics"]]
    tables = []
    for dimension in document["dimensions"]:
        rows = rows_by_dimension.get(dimension["name"], [])
        labels = [row["segment"] for row in rows[:: len(models) * len(metrics)]]
        columns = np.array([[_decode_number(row[key]) for row in rows] for key in _NUMBER_KEYS])
        numbers = columns.reshape(len(_NUMBER_KEYS), len(labels), len(models), len(metrics))
        by_model = [_decode_outputs(numbers[:, :, index], metrics) for index in range(len(models))]
        tables.append(ScoreTable(_decode_dimension(dimension, labels), by_model, models))
    return tables


def _decode_outputs(numbers: Array, metrics: Sequence[str]) -> Outputs[Array]:
    """Convert one model's numbers, indexed by [number key, segment, metric]."""
    value, low, high, scored_count, missing_count = numbers
    values: dict[ValueName, Array] = {}
    for index, name in enumerate(metrics):
        values[name] = value[:, index]
        values[ValuePart("low", name)] = low[:, index]
        values[ValuePart("high", name)] = high[:, index]
    # The format does not count complete rows of weight zero, so all complete rows count as scored.
    counts = RowCounts(
        used=scored_count[:, 0], missing=missing_count[:, 0], complete=scored_count[:, 0]
    )
    return Outputs(counts, values, {})


# Checks


def _encode_check_result(result: CheckResult) -> JsonObject:
    return {
        "passed": result.passed,
        "check": result.check,
        "tested": result.tested,
        "failures": list(map(_encode_failure, result.failures)),
        "severity": result.severity,
        "missing": result.missing,
        "notes": result.notes,
        "failed_periods": result.failed_periods,
        "metric": result.metric,
        "evaluated": result.is_evaluated,
    }


def _decode_check_result(stored: JsonObject) -> CheckResult:
    """Decode a check result. Format 1 has only `check`, `tested` and `failures`."""
    return CheckResult(
        check=stored["check"],
        tested=stored["tested"],
        failures=tuple(map(Failure.from_dict, stored["failures"])),
        severity=stored.get("severity", "fail"),
        missing=stored.get("missing", 0.0),
        notes=tuple(stored.get("notes", ())),
        failed_periods=tuple(stored.get("failed_periods", ())),
        metric=stored.get("metric", ""),
        is_evaluated=stored.get("evaluated", True),
    )


def _encode_failure(failure: Failure) -> JsonObject:
    return {key: _encode_number(value) for key, value in failure.to_dict().items()}


def _decode_requirement(stored: JsonObject) -> Requirement:
    requirement = Requirement(*(stored[key] for key in _REQUIREMENT_KEYS))
    return requirement._replace(
        min=_map_optional(_decode_number, stored["min"]),
        max=_map_optional(_decode_number, stored["max"]),
    )


# Findings


def _encode_screening(screening: Screening) -> JsonObject:
    return {
        "confidence_set": screening.confidence_set,
        "against_rest": list(map(_encode_segment_tests, screening.segment_tests)),
        "horizon_dimensions": screening.horizon_dimensions,
    }


def _decode_screening(stored: JsonObject) -> Screening:
    return Screening(
        confidence_set=stored.get("confidence_set", ()),
        segment_tests=list(map(_decode_segment_tests, stored.get("against_rest", ()))),
        horizon_dimensions=stored.get("horizon_dimensions", ()),
    )


def _encode_findings(findings: Findings) -> JsonObject:
    return {
        "differences": _map_optional(_encode_differences, findings.differences),
        "weak": _map_optional(_encode_weak_segments, findings.weak),
        "weak_sample": findings.weak_sample,
        "model_index": findings.model,
        "best_lead": _map_optional(_encode_lead, findings.best_lead),
        "against_rest": list(map(_encode_segment_tests, findings.against_rest)),
        "doubts": list(map(_encode_interval_warning, findings.doubts)),
        "untested": [
            {"subject": skipped.subject, "reason": skipped.reason} for skipped in findings.untested
        ],
    }


def _decode_findings(stored: JsonObject) -> Findings:
    return Findings(
        differences=_map_optional(_decode_differences, stored["differences"]),
        weak=_map_optional(_decode_weak_segments, stored["weak"]),
        weak_sample=stored["weak_sample"],
        model=stored.get("model_index", 0),
        best_lead=_map_optional(_decode_lead, stored["best_lead"]),
        against_rest=list(map(_decode_segment_tests, stored["against_rest"])),
        doubts=list(map(_decode_interval_warning, stored["doubts"])),
        untested=[
            SkippedTest(subject=skipped["subject"], reason=skipped["reason"])
            for skipped in stored["untested"]
        ],
    )


def _encode_differences(differences: Differences) -> JsonObject:
    shown = [
        {
            "dimension": difference.dimension,
            "segment": difference.segment,
            "winner": difference.winner,
            "loser": difference.loser,
            "values": list(map(_encode_number, difference.values)),
            "interval": list(map(_encode_number, difference.interval)),
        }
        for difference in differences.shown
    ]
    return {"shown": shown, "clear": differences.clear, "tried": differences.tried}


def _decode_differences(stored: JsonObject) -> Differences:
    shown = [
        Difference(
            dimension=difference["dimension"],
            segment=difference["segment"],
            winner=difference["winner"],
            loser=difference["loser"],
            values=_decode_pair(difference["values"]),
            interval=_decode_pair(difference["interval"]),
        )
        for difference in stored["shown"]
    ]
    return Differences(shown=shown, clear=stored["clear"], tried=stored["tried"])


def _encode_weak_segments(segments: Sequence[WeakSegment]) -> list[JsonObject]:
    return [
        {
            "condition": segment.condition,
            "description": segment.description,
            "n": segment.n,
            "value": _encode_number(segment.value),
            "low": _encode_number(segment.low),
            "high": _encode_number(segment.high),
            "rest": _encode_number(segment.rest),
            "p_value": _encode_number(segment.p_value),
        }
        for segment in segments
    ]


def _decode_weak_segments(stored: Sequence[JsonObject]) -> list[WeakSegment]:
    return [
        WeakSegment(
            condition=segment["condition"],
            description=segment.get("description", ""),
            n=segment["n"],
            value=_decode_number(segment["value"]),
            low=_decode_number(segment["low"]),
            high=_decode_number(segment["high"]),
            rest=_decode_number(segment["rest"]),
            p_value=_decode_number(segment["p_value"]),
        )
        for segment in stored
    ]


def _encode_standings(standings: Standings) -> JsonObject:
    """Encode each array by [segment, model] as one list."""
    members = standings.in_confidence_set
    return {
        "rank": list(map(_encode_number, standings.ranks.ravel().tolist())),
        "relative_skill": list(map(_encode_number, standings.relative_skill.ravel().tolist())),
        "in_mcs": None if members is None else members.ravel().tolist(),
        "has_same_rows": standings.has_equal_coverage.tolist(),
    }


def _decode_standings(stored: JsonObject, model_count: int) -> Standings:
    ranks, relative_skill = (
        np.array(list(map(_decode_number, stored[key])), np.float64).reshape(-1, model_count)
        for key in ("rank", "relative_skill")
    )
    members = stored["in_mcs"]
    return Standings(
        ranks=ranks,
        has_equal_coverage=np.array(stored["has_same_rows"], bool),
        relative_skill=relative_skill,
        in_confidence_set=None if members is None else np.array(members, bool).reshape(ranks.shape),
    )


def _encode_lead(lead: Lead) -> JsonObject:
    return {
        "best": lead.best,
        "rival": lead.rival,
        "difference": _encode_number(lead.difference),
        "interval": list(map(_encode_number, lead.interval)),
        "is_real": lead.is_real,
    }


def _decode_lead(stored: JsonObject) -> Lead:
    return Lead(
        best=stored["best"],
        rival=stored["rival"],
        difference=_decode_number(stored["difference"]),
        interval=_decode_pair(stored["interval"]),
        is_real=stored["is_real"],
    )


def _encode_segment_tests(tests: ComplementTests) -> JsonObject:
    listed = [
        {
            "segment": test.segment,
            "value": _encode_number(test.value),
            "rest": _encode_number(test.rest),
            "p_value": _encode_number(test.p_value),
            "is_worse": test.is_worse,
        }
        for test in tests.listed
    ]
    return {
        "dimension": tests.dimension,
        "tested": tests.tested,
        "worse": tests.worse,
        "listed": listed,
    }


def _decode_segment_tests(stored: JsonObject) -> ComplementTests:
    listed = [
        SegmentTest(
            segment=test["segment"],
            value=_decode_number(test["value"]),
            rest=_decode_number(test["rest"]),
            p_value=_decode_number(test["p_value"]),
            is_worse=test["is_worse"],
        )
        for test in stored["listed"]
    ]
    return ComplementTests(
        dimension=stored["dimension"], tested=stored["tested"], worse=stored["worse"], listed=listed
    )


def _encode_interval_warning(warning: IntervalWarning) -> JsonObject:
    return {
        "dimension": warning.dimension,
        "segment": warning.segment,
        "model": warning.model,
        "metric": warning.metric,
        "is_blank": warning.is_blank,
        "reason": warning.reason,
    }


def _decode_interval_warning(stored: JsonObject) -> IntervalWarning:
    return IntervalWarning(
        dimension=stored["dimension"],
        segment=stored["segment"],
        model=stored["model"],
        metric=stored["metric"],
        is_blank=stored["is_blank"],
        reason=stored["reason"],
    )


# Missing and undefined values


def _encode_undefined(undefined: UndefinedCount) -> JsonObject:
    return {
        "metric": undefined.metric,
        "cause": _STORED_CAUSES[undefined.cause],
        "places": undefined.value_count,
    }


def _decode_undefined(stored: JsonObject) -> UndefinedCount:
    cause = _CAUSES_BY_STORED_TEXT[stored["cause"]]
    return UndefinedCount(metric=stored["metric"], cause=cause, value_count=stored["places"])


def _encode_unscored(unscored: UnscoredGroups) -> JsonObject:
    return {
        "metric": unscored.metric,
        "kind": unscored.kind,
        "keys": unscored.keys,
        "names": unscored.names,
        "total": unscored.group_count,
        "rows": unscored.row_count,
        "dropped": unscored.is_dropped,
    }


def _decode_unscored(stored: JsonObject) -> UnscoredGroups:
    return UnscoredGroups(
        metric=stored["metric"],
        kind=stored["kind"],
        keys=stored["keys"],
        names=stored["names"],
        group_count=stored["total"],
        row_count=stored["rows"],
        is_dropped=stored["dropped"],
    )


def _encode_omission(omission: WindowOmission) -> JsonObject:
    return {
        "kind": omission.kind,
        "name": omission.name,
        "lacking": list(omission.period_labels),
        "periods": omission.window_length,
    }


def _decode_omission(stored: JsonObject) -> WindowOmission:
    return WindowOmission(
        kind=stored["kind"],
        name=stored["name"],
        period_labels=list(stored["lacking"]),
        window_length=stored["periods"],
    )
