"""`fm.Report`: the report's data, with methods to export and display it."""

import html
import os
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from frame_metrics.backends.base import Backend, ResultConverter
from frame_metrics.backends.pandas.adapter import PANDAS
from frame_metrics.checks.check import ChecksFailedError
from frame_metrics.evaluation.labels import format_first_items
from frame_metrics.planning.query import QuerySpec
from frame_metrics.report.builder import build_report
from frame_metrics.report.config import ReportConfig
from frame_metrics.report.data import ReportData
from frame_metrics.report.json_schema import from_json, to_json
from frame_metrics.report.long_table import build_long_frame, count_long_rows
lazy from frame_metrics.rendering.documents import render_page
lazy from frame_metrics.rendering.exporters import write_report
lazy from frame_metrics.rendering.integrations import flatten_report
lazy from frame_metrics.rendering.summary import format_verdict

_MAX_FAILURES_IN_ERROR = 20


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Report(ReportData):
    """The scores of every segment and the results of the checks, from `df.regmetrics.report`.

    A report can be pickled, and holds no reference to the frame or file that it was computed from.
    """

    result_converter: ResultConverter = field(default_factory=lambda: ResultConverter(PANDAS))

    @classmethod
    def from_data(cls, data: ReportData, result_converter: ResultConverter | None = None) -> Self:
        """Wrap `data`. `result_converter` sets the library of `table`; pandas by default."""
        return cls(**vars(data), result_converter=result_converter or ResultConverter(PANDAS))

    @cached_property
    def table(self) -> Any:
        """One row per dimension, segment, model and metric, in the library of the input."""
        frame = build_long_frame(self.scores, self.metrics, self.result_converter.adapter)
        return self.result_converter.convert_table(frame)

    @property
    def verdict(self) -> str:
        """The outcome of the checks in one line, such as "1 of 2 checks failed"."""
        return format_verdict(self)

    @cached_property
    def html(self) -> str:
        """The page, as one self-contained HTML document."""
        return render_page(self)

    def raise_for_checks(self) -> None:
        """Raise `ChecksFailedError` if a check with severity "fail" failed."""
        if failures := self.failures:
            lines = format_first_items(failures, _MAX_FAILURES_IN_ERROR)
            raise ChecksFailedError("\n  ".join([f"{self.verdict}:", *lines]))

    def flat(self) -> dict[str, float]:
        """Return the finite values under names such as `xgb.mae.state.CA`, for MLflow."""
        return flatten_report(self)

    def to_json(self) -> str:
        """Return the text that `write` stores in a .json file."""
        return to_json(self)

    def write(self, path: str | os.PathLike[str]) -> Path:
        """Write a .html, .md, .json, .xml, .csv, .parquet or .xlsx file atomically."""
        return write_report(self, Path(path))

    def __getstate__(self) -> dict[str, object]:
        """Pickle the fields only: a cached `table` may belong to a database connection."""
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def _repr_html_(self) -> str:
        page = html.escape(self.html)  # an iframe isolates the page's styles from the notebook
        style = "width:100%;height:50rem;border:0"
        return f'<iframe sandbox="allow-scripts" srcdoc="{page}" style="{style}"></iframe>'

    def __repr__(self) -> str:
        value_count = count_long_rows(self.scores, self.metrics)
        return f"<Report {self.title!r}: {value_count:,} values. {self.verdict}.>"


def create_report(backend: Backend, query: QuerySpec, config: ReportConfig) -> Report:
    """Build a report. The accessor and the command both call this."""
    return Report.from_data(build_report(backend, query, config), backend.result_converter)


def read_report(path: str | os.PathLike[str]) -> Report:
    """Read a report from JSON. It has the scores, checks and findings, but no sampled rows."""
    return Report.from_data(from_json(Path(path)))
