"""A report in the formats of other tools: JUnit XML for CI, and flat metrics for MLflow."""

import hashlib
import math
import re
from collections import Counter
from functools import cache
from itertools import compress
from xml.etree import ElementTree

from frame_metrics.checks.results import CheckResult
from frame_metrics.evaluation.labels import (
    OVERALL_DIMENSION,
    escape_control_characters,
    format_first_items,
)
from frame_metrics.report.data import ReportData
from frame_metrics.report.long_table import iterate_long_rows

_MAX_LISTED_FAILURES = 100  # in one test case

# MLflow accepts 250 characters in a name, and its file store uses the name as a file name.
_MAX_NAME_BYTES = 240
_NAME_DIGEST_LENGTH = 8
_UNSAFE_CHARACTERS = re.compile(r"[^\w-]+")
# The segment labels that can be recovered from their sanitized form, where "_" stands for a space.
_REVERSIBLE_LABEL = re.compile(r"(?:[^\W_]|-)++(?: (?:[^\W_]|-)++)*+")


def to_junit(report: ReportData) -> str:
    """Return JUnit XML with a test case for each check."""
    failed_count = sum(result.outcome == "failed" for result in report.checks)
    skipped_count = sum(result.outcome == "not evaluated" for result in report.checks)
    counts = {"tests": str(len(report.checks)), "failures": str(failed_count), "errors": "0"}
    title = escape_control_characters(report.title)
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(
        root, "testsuite", counts, name=title, skipped=str(skipped_count)
    )
    suite.extend([_build_test_case(result, title) for result in report.checks])
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=True) + "\n"


def _build_test_case(result: CheckResult, class_name: str) -> ElementTree.Element:
    """A check with severity "warn" passes, with its failures in the output."""
    name = escape_control_characters(result.check)
    test_case = ElementTree.Element("testcase", classname=class_name, name=name, time="0")
    failure_lines = format_first_items(result.failures, _MAX_LISTED_FAILURES)
    output_lines = []
    if result.outcome == "failed":
        failure = ElementTree.SubElement(test_case, "failure", message=failure_lines[0])
        failure.text = "\n".join(failure_lines)
    elif result.outcome == "not evaluated":
        ElementTree.SubElement(test_case, "skipped", message=result.outcome)
    else:
        output_lines += [f"warning: {line}" for line in failure_lines]
    output_lines += map(escape_control_characters, result.notes)
    if output_lines:
        ElementTree.SubElement(test_case, "system-out").text = "\n".join(output_lines)
    return test_case


def flatten_report(report: ReportData) -> dict[str, float]:
    """Return each finite number under a unique name, and "passed" as 1 or 0 if there are checks.

    A name is `model.metric`, followed by `.dimension.segment` unless the value is overall. It ends
    in a digest if another label could have the same sanitized form, in this run or any other; if it
    is too long; or if it collides with another name in any letter case.
    """
    values = _collect_values(report)
    sanitize = cache(_sanitize_name_part)  # the same few labels recur in every name
    names = [".".join(map(sanitize, parts)) for parts in values]
    is_reversible = cache(_REVERSIBLE_LABEL.fullmatch)
    is_unambiguous = [all(map(is_reversible, parts[3:])) for parts in values]
    name_counts = Counter(name.casefold() for name in compress(names, is_unambiguous))
    flat = {}
    for name, is_valid, (parts, value) in zip(names, is_unambiguous, values.items(), strict=True):
        if not math.isfinite(value):
            continue
        is_valid &= name_counts[name.casefold()] == 1 and len(name.encode()) <= _MAX_NAME_BYTES
        flat[name if is_valid else _append_digest(name, parts)] = float(value)
    if report.checks:
        flat["passed"] = float(report.passed)
    return flat


def _collect_values(report: ReportData) -> dict[tuple[str, ...], float]:
    """Return every number of the long table by the parts of its name."""
    values = {}
    for row in iterate_long_rows(report.scores, report.metrics):
        dimension, segment, model, metric, value, low, high, scored_count, missing_count = row
        location = () if dimension == OVERALL_DIMENSION else (dimension, segment)
        values[model, "n", *location] = scored_count
        values[model, "n_missing", *location] = missing_count
        values[model, f"{metric}_low", *location] = low
        values[model, f"{metric}_high", *location] = high
        values[model, metric, *location] = value
    return values


def _sanitize_name_part(text: str) -> str:
    return _UNSAFE_CHARACTERS.sub("_", text).strip("_") or "_"


def _append_digest(name: str, parts: tuple[str, ...]) -> str:
    digest = hashlib.sha256(ascii(parts).encode()).hexdigest()[:_NAME_DIGEST_LENGTH]
    truncated_name = name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    return f"{truncated_name}-{digest}"
